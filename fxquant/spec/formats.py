"""Number formats and weight layouts: the data that plans and layers share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fxquant.spec.config import Precision
from fxquant.spec.targets import Target


@dataclass(frozen=True)
class ActivationFormat:
    bits: int = 8
    signed: bool = False
    symmetric: bool = False
    fixed_range: tuple[float, float] | None = None
    power_of_two: bool = False
    rounding: str = "half_even"
    learned: bool = False

    @classmethod
    def of(
        cls, precision: Precision, target: Target, fixed_range: tuple[float, float] | None = None
    ) -> "ActivationFormat":
        return cls(
            precision.activation_bits or 8,
            target.signed_activations,
            target.symmetric_activations or precision.symmetric_activations,
            fixed_range,
            target.power_of_two_scales,
            target.rounding,
            precision.learn_ranges and fixed_range is None,
        )

    @property
    def limits(self) -> tuple[int, int]:
        lowest = -(1 << self.bits - 1) if self.signed else 0
        return lowest, lowest + (1 << self.bits) - 1


@dataclass(frozen=True)
class WeightFormat:
    bits: int = 8
    limit: int = 127
    depthwise_limit: int = 127
    per_channel: bool = True
    symmetric: bool = True
    power_of_two: bool = False
    bias_bits: int | None = 32  # None: the bias stays float
    learned: bool = False
    has_spare_code: bool = False  # a symmetric grid also uses -limit - 1

    @classmethod
    def of(cls, precision: Precision, target: Target) -> "WeightFormat":
        widest = max((1 << precision.weight_bits - 1) - 1, 1)
        is_symmetric = precision.symmetric_weights is not False or precision.weight_bits == 1
        has_room = widest < min(target.weight_limit, target.depthwise_weight_limit)
        return cls(
            precision.weight_bits,
            min(widest, target.weight_limit),
            min(widest, target.depthwise_weight_limit),
            target.per_channel and precision.per_channel,
            is_symmetric,
            target.power_of_two_scales,
            precision.bias_bits or target.bias_bits,
            precision.learn_ranges,
            is_symmetric and has_room and 2 <= precision.weight_bits <= 4,
        )

    @property
    def has_free_scales(self) -> bool:
        return self.per_channel and not self.power_of_two

    @property
    def commutes_with_fold(self) -> bool:
        """Whether scaling a row scales its grid alike, so that BatchNorm may come after."""
        return self.has_free_scales and not self.has_spare_code  # which a negative factor mirrors


@dataclass(frozen=True)
class Layout:
    """How an op reads its weight. In rows, the output channels come first."""

    kind: str
    groups: int = 1
    transposed: bool = False  # a linear weight stored as (in, out)

    @property
    def rank(self) -> int:
        """Of a batched input whose channels are on axis 1."""
        return 2 + int(self.kind[-2]) if self.kind.startswith("conv") else 2

    @property
    def channel_axis(self) -> int:
        return 1 - self.rank

    def is_depthwise(self, rows: Tensor) -> bool:
        is_plain = self.kind in ("conv1d", "conv2d", "conv3d")
        return is_plain and 1 < self.groups == len(rows) and rows.shape[1] == 1

    def to_rows(self, weight: Tensor) -> Tensor:
        if self.kind.startswith("conv_transpose"):
            return weight.unflatten(0, (self.groups, -1)).transpose(1, 2).flatten(0, 1)
        return weight.t() if self.transposed else weight

    from_rows = to_rows  # both rearrangements are their own inverse

    def geometry(
        self, options: dict[str, Any], size: Sequence[int]
    ) -> tuple[list[int], list[tuple[int, int]], list[int]]:
        """A convolution's stride, padding at both ends, and dilation, for each axis."""

        def each_axis(value: Any) -> list[int]:
            return (
                list(value) * (len(size) // len(value))
                if isinstance(value, list | tuple)
                else [value] * len(size)
            )

        dilation, padding = each_axis(options.get("dilation", 1)), options.get("padding", 0)
        if isinstance(padding, str):
            totals = [
                d * (k - 1) * (padding == "same") for k, d in zip(size, dilation, strict=True)
            ]
        else:
            totals = [2 * side for side in each_axis(padding)]
        return each_axis(options.get("stride", 1)), [(t // 2, t - t // 2) for t in totals], dilation

    def scale_inputs(self, rows: Tensor, factors: Tensor) -> Tensor:
        """The rows, with the weights of each input channel multiplied by its factor."""
        factors = factors[: self.groups * rows.shape[1]]
        shape = (self.groups, 1, -1, *[1] * (rows.dim() - 2))
        return (rows.unflatten(0, (self.groups, -1)) * factors.view(shape)).flatten(0, 1)
