"""The quantizer of one weight. Its grid follows the weight; what is tuned is kept beside it."""

import dataclasses
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fxquant.layers import rounding
from fxquant.layers.state import State
from fxquant.spec.formats import WeightFormat

_SMALLEST_SCALE = 1e-12
# With so few steps, a grid out to the largest weight wastes most of them. In multiples of the RMS:
_REACH = {1: 0.8, 2: 1.2, 3: 2.1, 4: 2.9}


class WeightGrid(NamedTuple):
    """The values ``scale * n``, for n from ``lowest`` to ``highest``; for each row, or for all."""

    scale: Tensor
    lowest: Any
    highest: Any


def per_row(values: Any, rows: Tensor) -> Any:
    return values.view(-1, *[1] * (rows.dim() - 1)) if isinstance(values, Tensor) else values


class WeightQuantizer(State):
    log_clip: Tensor  # a factor on each row's range
    correction: Tensor  # added to each bias, to undo the mean error of rounding
    offsets: Tensor  # added to the nearest codes; empty until `refine`

    def __init__(self, name: str, number_format: WeightFormat, rows: int) -> None:
        super().__init__()
        self.name, self.format = name, number_format
        self.is_clipped = self.is_corrected = False
        zeros = torch.zeros(rows, dtype=torch.float32)
        if number_format.learned:
            self.log_clip = nn.Parameter(zeros.clone())
        else:
            self.register_buffer("log_clip", zeros.clone())
        self.register_buffer("correction", zeros)
        self.register_buffer("offsets", torch.zeros(0, dtype=torch.int8))

    def extra_repr(self) -> str:
        return f"{self.name}, bits={self.format.bits}"

    def without_state(self) -> "WeightQuantizer":
        """For a weight that a graph meets after preparation, when the keys are fixed."""
        self._non_persistent_buffers_set.update(self._buffers)
        if self.format.learned:
            self.format = dataclasses.replace(self.format, learned=False)
            self.register_buffer("log_clip", self._parameters.pop("log_clip").detach(), False)  # type: ignore[union-attr]
        return self

    def refresh(self) -> None:
        self.is_clipped, self.is_corrected = bool(self.log_clip.any()), bool(self.correction.any())

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        if (offsets := state.get(f"{prefix}offsets")) is not None:
            self.offsets = self.offsets.new_empty(offsets.shape)
        super()._load_from_state_dict(state, prefix, *args)

    def grid(self, rows: Tensor, is_depthwise: bool, log_clip: Tensor | None = None) -> WeightGrid:
        rows, number_format = rows.detach(), self.format
        axes = tuple(range(number_format.per_channel, rows.dim()))
        high, depth = rows.amax(axes).view(-1), rows.amin(axes).neg_().view(-1)
        if number_format.bits in _REACH and number_format.symmetric:
            rms = (
                torch.linalg.vector_norm(rows, dim=axes).view(-1)
                * (len(high) / rows.numel()) ** 0.5
            )
            high = depth = torch.minimum(
                torch.maximum(high, depth), rms * _REACH[number_format.bits]
            )
        if number_format.symmetric:
            highest = number_format.depthwise_limit if is_depthwise else number_format.limit
            scale = torch.maximum(high, depth).div_(highest).clamp_min_(_SMALLEST_SCALE)
            lowest = -highest - number_format.has_spare_code
        else:
            steps, depth = (1 << number_format.bits) - 1, depth.clamp_min(0)
            scale = ((high.clamp_min(0) + depth) / steps).clamp_min_(_SMALLEST_SCALE)
            lowest = -(depth / scale).round()  # type: ignore[assignment]
            highest = lowest + steps
        if log_clip is not None or self.is_clipped or number_format.learned:
            scale = scale * (self.log_clip[: len(scale)] if log_clip is None else log_clip).exp()
        return WeightGrid(self.legal(scale), lowest, highest)

    def legal(self, scale: Tensor) -> Tensor:
        if not self.format.power_of_two:
            return scale
        return rounding.StraightThrough.apply(scale, rounding.next_power_of_two(scale.detach()))

    def steps(self, rows: Tensor, grid: WeightGrid, factor: Tensor | None = None) -> Tensor:
        """The multiple of the scale that each weight becomes. ``factor`` has been folded in."""
        steps = rows.detach() / per_row(grid.scale.detach(), rows)
        steps = steps.gt_(0).mul_(2).sub_(1) if self.format.bits == 1 else steps.round_()
        if is_refined := self.offsets.shape == rows.shape:
            steps += (
                self.offsets
                if factor is None
                else self.offsets * per_row(factor.detach().sign(), rows)
            )
        fits = self.format.bits not in _REACH and self.format.symmetric and not self.is_clipped
        if is_refined or self.format.learned or not fits:
            steps.clamp_(per_row(grid.lowest, rows), per_row(grid.highest, rows))
        return steps

    def fake(self, rows: Tensor, grid: WeightGrid, factor: Tensor | None = None) -> Tensor:
        scale, steps = per_row(grid.scale, rows), self.steps(rows, grid, factor)
        if not (self.format.learned and torch.is_grad_enabled()):
            return rounding.StraightThrough.apply(rows, steps.mul_(scale.detach()))
        exact = (rows / scale).clamp(per_row(grid.lowest, rows), per_row(grid.highest, rows))
        return rounding.StraightThrough.apply(exact, steps) * scale
