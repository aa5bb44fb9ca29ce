"""The activation quantizer of one call site."""

import math
import struct
import warnings
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fxquant.errors import FallbackWarning
from fxquant.layers import rounding
from fxquant.layers.rounding import Clamp, Grid
from fxquant.layers.state import State
from fxquant.layers.switches import Switches
from fxquant.spec.formats import ActivationFormat

_MOMENTUM = 0.05
_NARROWEST = 1e-8  # the range of a tensor of zeros


class Quantizer(State):
    """Rounds a tensor to an integer grid, and keeps the range that the grid spans."""

    range: Tensor  # low and high; equal until it has seen data
    log_gain: nn.Parameter | None  # a learned factor on the range
    # Divides each channel before rounding. The layers after it multiply their weights by it.
    balance: Tensor | None

    def __init__(self, name: str, number_format: ActivationFormat, switches: Switches) -> None:
        super().__init__()
        self.name, self.format, self.switches = name, number_format, switches
        self.limits, self.is_balanced = number_format.limits, False
        start = number_format.fixed_range or (0.0, 0.0)
        self.register_buffer("range", torch.tensor(start, dtype=torch.float32))
        self.register_buffer("balance", None)
        gain = nn.Parameter(torch.zeros(1, dtype=torch.float32)) if number_format.learned else None
        self.register_parameter("log_gain", gain)

    def extra_repr(self) -> str:
        return f"{self.name}, bits={self.format.bits}"

    def reserve_balance(self, channels: int) -> None:
        if self.balance is None or len(self.balance) < channels:
            self.balance = self.range.new_ones(channels)

    def refresh(self) -> None:
        self.is_balanced = self.balance is not None and bool((self.balance != 1).any())

    @property
    def is_calibrated(self) -> bool:
        low, high = self.range.tolist()
        return low < high

    def set_range(self, low: float, high: float) -> None:
        low = min(low, 0.0)
        self.range.copy_(torch.tensor((low, max(high, 0.0 if low < 0 else _NARROWEST))))
        if self.log_gain is not None:
            self.log_gain.detach().zero_()

    def grid(self) -> Grid | None:
        low, high = self.range.tolist()
        if not low < high:
            return None
        (first, last), number_format = self.limits, self.format
        if number_format.power_of_two or number_format.symmetric or number_format.learned:
            scale, lowest = (part.item() for part in self.grid_on_device()[:2])
        else:
            scale = struct.unpack("f", struct.pack("f", (high - low) / (last - first)))[0]
            lowest = round(low / scale)
        return Grid(scale, int(lowest), int(lowest) + last - first, number_format.rounding)

    def grid_on_device(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The scale, the lowest and the highest step, and whether the range is set."""
        low, high = self.range.detach().unbind()
        steps, half = self.limits[1] - self.limits[0], 1 << self.format.bits - 1
        scale = (
            torch.maximum(-low, high) / (half - 1)
            if self.format.symmetric
            else (high - low) / steps
        )
        scale = torch.where(low < high, scale, 1.0)
        lowest = torch.full_like(scale, -half) if self.format.symmetric else (low / scale).round()
        if self.log_gain is not None:
            scale = scale * self.log_gain[0].exp()
        if self.format.power_of_two:
            scale = rounding.StraightThrough.apply(
                scale, rounding.next_power_of_two(scale.detach())
            )
        return scale, lowest, lowest + steps, low < high

    def scale(self) -> Tensor | float | None:
        if rounding.is_on_host(self.range):
            return None if (grid := self.grid()) is None else grid.scale
        scale, _, _, is_set = self.grid_on_device()
        return torch.where(is_set, scale.detach(), 1e-6)

    def forward(
        self, x: Any, clamp: Clamp | None = None, escapes: bool = False, balance: int | None = None
    ) -> Any:
        """Round ``x``, after the activation ``clamp``. ``escapes`` if the result may be written to.

        ``balance`` is the channel axis, if the layers after this one make up for a balance.
        """
        switches = self.switches
        if not (switches.is_active and isinstance(x, Tensor) and x.numel()):
            return clamped(x, clamp)
        if switches.on_tensor is not None:
            switches.on_tensor(self, clamped(x, clamp), balance)
        original = x
        if balance is not None and self.is_balanced:
            x = balanced(x, self.balance, balance)
        if self.training and switches.observing and not self.format.fixed_range:
            self._observe(x, clamp)
        if not (switches.quantizing and x.is_floating_point()):
            return clamped(original, clamp)
        if self.log_gain is not None and torch.is_grad_enabled():
            scale, lowest, highest, is_set = self.grid_on_device()
            x = clamped(x, clamp)
            y = rounding.snap_with_learned_scale(x, scale, lowest, highest, self.format.rounding)
            return torch.where(is_set, y, x)
        if rounding.is_on_host(x) and x.dtype is torch.float32:
            return self._snap_on_host(x, clamp, escapes)
        grid = self.grid_on_device()
        if torch.compiler.is_compiling():  # or the compiler works the grid out for each element
            scale, lowest, highest = torch.stack(grid[:3]).unbind()
            grid = scale, lowest, highest, grid[3]
        return rounding.SnapWithMask.apply(clamped(x, clamp), *grid, self.format.rounding)

    def _snap_on_host(self, x: Tensor, clamp: Clamp | None, escapes: bool) -> Tensor:
        grid = self.grid()
        if grid is None:
            self._warn_uncalibrated()
            return clamped(x, clamp)
        if clamp is not None and not covers(grid, clamp):
            x, escapes = clamped(x, clamp), True
        if not (x.requires_grad and torch.is_grad_enabled()):
            return rounding.snap(x, grid)
        # In eval mode the result must be exactly on the grid, as it is when deployed.
        is_exact = escapes or not self.training
        snap = rounding.SnapKeepingInput if is_exact else rounding.SnapKeepingOutput
        return snap.apply(x, grid, clamp is not None and clamp[0] == 0 == grid.lowest)

    def _observe(self, x: Tensor, clamp: Clamp | None) -> None:
        if not torch.compiler.is_compiling() and torch._C._current_graph_task_id() != -1:
            return  # a checkpointed forward, run again for backward
        floor = -math.inf if clamp is None or clamp[0] is None else clamp[0]
        ceiling = math.inf if clamp is None or clamp[1] is None else clamp[1]
        momentum = 0.0 if self.format.learned else _MOMENTUM
        smallest, largest = rounding.extremes(x)
        if rounding.is_on_host(x):
            low, high = smallest.item(), largest.item()
            if math.isfinite(low) and math.isfinite(high):  # one overflow must not poison the range
                low, high = min(max(low, floor), 0.0), min(max(high, _NARROWEST), ceiling)
                old_low, old_high = self.range.tolist()
                step = momentum if old_high - old_low > 2 * _NARROWEST else 1.0
                self.range.numpy()[:] = (
                    old_low + step * (low - old_low),
                    old_high + step * (high - old_high),
                )
        else:
            ends = smallest.float().clamp(floor, 0.0), largest.float().clamp_min(_NARROWEST)
            batch = torch.stack(ends).clamp_max(ceiling)
            is_set = self.range[1] - self.range[0] > 2 * _NARROWEST
            moved = torch.where(is_set, self.range.lerp(batch, momentum), batch)
            self.range.copy_(
                torch.where(smallest.isfinite() & largest.isfinite(), moved, self.range)
            )

    def _warn_uncalibrated(self) -> None:
        if not self.training:
            warnings.warn(
                "Quantizers that have seen no data let values through in float. "
                "Run fxquant.calibrate(prepared, loader), or train, first.",
                FallbackWarning,
                stacklevel=1,
            )


def covers(grid: Grid, clamp: Clamp) -> bool:
    """Whether saturating to the grid does all that the clamp would."""
    low, high = clamp
    return (low is None or grid.lowest >= low / grid.scale - 0.5) and (
        high is None or grid.highest <= high / grid.scale + 0.5
    )


def clamped(x: Tensor, clamp: Clamp | None) -> Tensor:
    if clamp is None:
        return x
    low, high = clamp
    if high is None:
        return F.relu(x) if low == 0 else x.clamp_min(low or 0)
    return F.hardtanh(x, -math.inf if low is None else low, high)


def balanced(x: Tensor, balance: Any, axis: int) -> Tensor:
    return x * (1 / balance[: x.shape[axis]]).view(-1, *[1] * (-1 - axis)).to(x.dtype)
