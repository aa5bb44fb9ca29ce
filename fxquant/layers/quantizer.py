"""The activation quantizer of one call site."""

import math
import struct
import warnings
from collections.abc import Callable
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fxquant.errors import CalibrationError, FallbackWarning
from fxquant.formats import ActivationFormat
from fxquant.layers import rounding
from fxquant.layers.rounding import Clamp, Grid
from fxquant.layers.switches import Switches

_MOMENTUM = 0.05
_NARROWEST = 1e-8


class Float32State(nn.Module):
    """Its buffers follow the model from device to device, but not to a lower precision."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def move(tensor: Tensor) -> Tensor:
            moved = fn(tensor)
            return moved if moved.dtype == tensor.dtype else tensor.to(moved.device)

        return super()._apply(move, recurse)


class Quantizer(Float32State):
    """Rounds a tensor to an integer grid, and keeps the range that the grid spans."""

    range: Tensor  # low and high; equal until it has seen data

    def __init__(self, name: str, number_format: ActivationFormat, switches: Switches) -> None:
        super().__init__()
        self.name, self.format, self.switches = name, number_format, switches
        self.limits = number_format.limits
        self.register_buffer(
            "range", torch.tensor(number_format.fixed_range or (0.0, 0.0), dtype=torch.float32)
        )
        self.recorder: Callable[[Tensor], None] | None = None  # set while calibrating

    def extra_repr(self) -> str:
        return f"{self.name}, bits={self.format.bits}"

    @property
    def is_calibrated(self) -> bool:
        low, high = self.range.tolist()
        return low < high

    def grid(self) -> Grid | None:
        low, high = self.range.tolist()
        if not low < high:
            return None
        first, last = self.limits
        if self.format.symmetric:
            middle = (first + last + 1) // 2
            return Grid(_float32(max(-low, high) / (last - middle)), first - middle, last - middle)
        scale = _float32((high - low) / (last - first))
        lowest = round(low / scale)
        return Grid(scale, lowest, lowest + last - first)

    def grid_on_device(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The scale, the lowest and highest step, and whether the range is set."""
        low, high = self.range.detach().double().unbind()
        first, last = self.limits
        if self.format.symmetric:
            middle = (first + last + 1) // 2
            scale = (torch.maximum(-low, high) / (last - middle)).float()
            lowest = torch.full_like(scale, first - middle)
        else:
            scale = ((high - low) / (last - first)).float()
            lowest = (low / scale.clamp_min(1e-30)).round().float()
        return scale.clamp_min(1e-30), lowest, lowest + (last - first), low < high

    def scale(self) -> Tensor | float | None:
        if rounding.is_on_host(self.range):
            return (grid := self.grid()) and grid.scale
        scale, _, _, is_ready = self.grid_on_device()
        return torch.where(is_ready, scale, 1.0)

    def forward(self, x: Any, clamp: Clamp | None = None, escapes: bool = False) -> Any:
        """``clamp`` is an activation to apply first. ``escapes`` if the result may be written to."""
        switches = self.switches
        if not (switches.is_active and isinstance(x, Tensor) and x.numel()):
            return _clamped(x, clamp)
        if self.recorder is not None:
            x = _clamped(x, clamp)
            self.recorder(x)
            return x
        if self.training and switches.observing and not self.format.fixed_range:
            self._observe(x, clamp)
        if not (switches.quantizing and x.is_floating_point()):
            return _clamped(x, clamp)
        if not (rounding.is_on_host(x) and x.dtype is torch.float32):
            return rounding.snap_on_device(_clamped(x, clamp), *self.grid_on_device())
        return self._snap_on_host(x, clamp, escapes)

    def _snap_on_host(self, x: Tensor, clamp: Clamp | None, escapes: bool) -> Tensor:
        grid = self.grid()
        if grid is None:
            self._warn_uncalibrated()
            return _clamped(x, clamp)
        is_relu = clamp is not None and clamp[0] == 0 == grid.lowest
        if clamp is not None and self.format.symmetric:  # the grid reaches beyond the clamp
            x = _clamped(x, clamp)
        if not (x.requires_grad and torch.is_grad_enabled()):
            return rounding.snap(x, grid)
        # In eval mode the result must be exactly on the grid, as it is when deployed.
        is_exact = escapes or not self.training
        snap = rounding.SnapKeepingInput if is_exact else rounding.SnapKeepingOutput
        return snap.apply(x, grid, is_relu)

    def _observe(self, x: Tensor, clamp: Clamp | None) -> None:
        if not torch.compiler.is_compiling() and torch._C._current_graph_task_id() != -1:
            return  # a checkpointed forward, run again for backward
        floor, ceiling = clamp or (None, None)
        floor, ceiling = (
            -math.inf if floor is None else floor,
            math.inf if ceiling is None else ceiling,
        )
        smallest, largest = rounding.extremes(x)
        if rounding.is_on_host(x):
            low, high = smallest.item(), largest.item()
            if math.isfinite(low) and math.isfinite(high):  # one overflow must not poison the range
                low, high = min(max(low, floor), 0.0), min(max(high, _NARROWEST), ceiling)
                old_low, old_high = self.range.tolist()
                step = _MOMENTUM if old_high - old_low > 2 * _NARROWEST else 1.0
                values = self.range.numpy()
                values[:] = old_low + step * (low - old_low), old_high + step * (high - old_high)
        else:
            low, high = smallest.float(), largest.float()
            batch = torch.stack(
                (low.clamp(floor, 0.0), high.clamp_min(_NARROWEST).clamp_max(ceiling))
            )
            is_set = self.range[1] - self.range[0] > 2 * _NARROWEST
            moved = torch.where(is_set, self.range.lerp(batch, _MOMENTUM), batch)
            self.range.copy_(torch.where(low.isfinite() & high.isfinite(), moved, self.range))

    def set_range(self, low: float, high: float) -> None:
        if not (math.isfinite(low) and math.isfinite(high)):
            raise CalibrationError(f"{self.name} was given a range that is not finite.")
        low = min(low, 0.0)
        self.range.copy_(torch.tensor((low, max(high, 0.0 if low < 0 else _NARROWEST))))

    def _warn_uncalibrated(self) -> None:
        if not self.training:
            warnings.warn(
                "Quantizers that have seen no data let values through in float. "
                "Run fxquant.calibrate(prepared, loader), or train, first.",
                FallbackWarning,
                stacklevel=1,
            )


def _clamped(x: Tensor, clamp: Clamp | None) -> Tensor:
    if clamp is None:
        return x
    low, high = clamp
    return F.relu(x) if high is None else F.hardtanh(x, -math.inf if low is None else low, high)


def _float32(value: float) -> float:
    return struct.unpack("f", struct.pack("f", value))[0]
