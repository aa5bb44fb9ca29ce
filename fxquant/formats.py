"""Number formats and weight layouts: the data that plans and layers share."""

from dataclasses import dataclass

from torch import Tensor

from fxquant.config import Precision
from fxquant.targets import Target


@dataclass(frozen=True)
class ActivationFormat:
    bits: int = 8
    signed: bool = False
    symmetric: bool = False
    fixed_range: tuple[float, float] | None = None

    @classmethod
    def of(
        cls, precision: Precision, target: Target, fixed_range: tuple[float, float] | None = None
    ) -> "ActivationFormat":
        bits = precision.activation_bits or 8
        return cls(bits, target.signed_activations, target.symmetric_activations, fixed_range)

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

    @classmethod
    def of(cls, precision: Precision, target: Target) -> "WeightFormat":
        widest = max((1 << precision.weight_bits - 1) - 1, 1)
        limits = min(widest, target.weight_limit), min(widest, target.depthwise_weight_limit)
        return cls(precision.weight_bits, *limits, target.per_channel)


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

    def is_depthwise(self, rows: Tensor) -> bool:
        return (
            self.kind in ("conv1d", "conv2d", "conv3d")
            and 1 < self.groups == len(rows)
            and rows.shape[1] == 1
        )

    def to_rows(self, weight: Tensor) -> Tensor:
        if self.kind.startswith("conv_transpose"):
            return weight.unflatten(0, (self.groups, -1)).transpose(1, 2).flatten(0, 1)
        return weight.t() if self.transposed else weight

    from_rows = to_rows  # both rearrangements are their own inverse
