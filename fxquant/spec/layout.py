"""How an op reads its weight."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fxquant.stored import Stored


@dataclass(frozen=True)
class Layout(Stored):
    """A weight's *rows* are the weight with its output channels on the first axis."""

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
        self, options: Mapping[str, Any], size: Sequence[int]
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
