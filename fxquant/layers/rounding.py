"""Fake quantization with straight-through gradients. This is the hot path of training."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

Clamp = tuple[float | None, float | None]
_MARK = 2.0**-20


class Grid(NamedTuple):
    """The values ``scale * n``, for whole numbers n from ``lowest`` to ``highest``."""

    scale: float
    lowest: int
    highest: int


def is_on_host(x: Tensor) -> bool:
    """Whether reading a tensor as Python numbers is free: no device to wait for, no compiler."""
    return x.is_cpu and not torch.compiler.is_compiling()


def extremes(x: Tensor) -> tuple[Tensor, Tensor]:
    if not x.is_contiguous() and x.dim() in (4, 5):
        x = x.movedim(1, -1)  # aminmax would copy a channels-last tensor
    return torch.aminmax(x.detach())


def snap(x: Tensor, grid: Grid) -> Tensor:
    return (x / grid.scale).round_().clamp_(grid.lowest, grid.highest).mul_(grid.scale)


class SnapKeepingOutput(torch.autograd.Function):
    """Keeps only its output, which the next layer keeps anyway.

    Clipped values are left a millionth of their size outside the grid. That tells them, in
    backward, from the values that merely rounded to the lowest or highest code.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, grid: Grid, is_relu: bool) -> Tensor:
        scale, lowest, highest = grid
        below, above = _MARK * max(-lowest, 1e-4), _MARK * max(highest, 1e-4)
        y = x / scale
        if is_relu:
            torch.threshold_(y, 0.0, -1.0)
        y.round_().clamp_(lowest - below, highest + above).mul_(scale)
        ctx.save_for_backward(y)
        ctx.limits = (lowest - below / 2) * scale, (highest + above / 2) * scale
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return torch.ops.aten.hardtanh_backward(grad, *ctx.saved_tensors, *ctx.limits), None, None


class SnapKeepingInput(torch.autograd.Function):
    """For a result that the user's code may write to."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, grid: Grid, is_relu: bool) -> Tensor:
        ctx.save_for_backward(x)
        ctx.limits = (
            0.0 if is_relu else (grid.lowest - 0.5) * grid.scale,
            (grid.highest + 0.5) * grid.scale,
        )
        return snap(x, grid)

    backward = SnapKeepingOutput.backward


def snap_on_device(
    x: Tensor, scale: Tensor, lowest: Tensor, highest: Tensor, is_ready: Tensor
) -> Tensor:
    """The same in tensors alone, and in float32 whatever the input is."""
    return _SnapWithMask.apply(x, scale, lowest, highest, is_ready)


class _SnapWithMask(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, scale: Tensor, lowest: Tensor, highest: Tensor, is_ready: Tensor
    ) -> Tensor:
        codes = (x.float() / scale).round_()
        clipped = codes.clamp(lowest, highest)
        ctx.save_for_backward((clipped == codes) | ~is_ready)
        return torch.where(is_ready, clipped.mul_(scale).to(x.dtype), x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad * ctx.saved_tensors[0], None, None, None, None


class RoundToScale(torch.autograd.Function):
    """For weights and biases, whose scale is chosen so that nothing clips."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, scale: Tensor) -> Tensor:
        return (x / scale).round_().mul_(scale)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None
