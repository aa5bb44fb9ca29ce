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
    rounding: str = "half_even"


def round_(x: Tensor, mode: str) -> Tensor:
    if mode == "half_even":
        return x.round_()
    if mode == "half_away":
        return x.add_(x.sign(), alpha=0.5).trunc_()
    return (x.add_(0.5) if mode == "half_up" else x).floor_()


def is_on_host(x: Tensor) -> bool:
    """Whether reading a tensor as Python numbers is free: no device to wait for, no compiler."""
    return x.is_cpu and not torch.compiler.is_compiling()


def extremes(x: Tensor) -> tuple[Tensor, Tensor]:
    if not x.is_contiguous() and x.dim() in (4, 5):
        x = x.movedim(1, -1)  # aminmax would copy a channels-last tensor
    return torch.aminmax(x.detach())


def snap(x: Tensor, grid: Grid) -> Tensor:
    return round_(x / grid.scale, grid.rounding).clamp_(grid.lowest, grid.highest).mul_(grid.scale)


class SnapKeepingOutput(torch.autograd.Function):
    """Keeps only its output, which the next layer keeps anyway.

    Clipped values are left a millionth of their size outside the grid. That tells them, in
    backward, from the values that merely rounded to the lowest or highest code.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, grid: Grid, is_relu: bool) -> Tensor:
        scale, lowest, highest, rounding = grid
        below, above = _MARK * max(-lowest, 1e-4), _MARK * max(highest, 1e-4)
        y = x / scale
        if is_relu:
            torch.threshold_(y, 0.0, -1.0)
        round_(y, rounding).clamp_(lowest - below, highest + above).mul_(scale)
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


class SnapWithMask(torch.autograd.Function):
    """The same in tensors alone, and in float32 whatever the input is."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        scale: Tensor,
        lowest: Tensor,
        highest: Tensor,
        is_set: Tensor,
        mode: str,
    ) -> Tensor:
        codes = round_(x.float() / scale, mode)
        clipped = codes.clamp(lowest, highest)
        if torch.compiler.is_compiling():  # its CPU kernels store booleans one at a time
            ctx.save_for_backward((1 - (clipped - codes).abs() * is_set).relu().bfloat16())
        else:
            ctx.save_for_backward((clipped == codes) | ~is_set)
        return torch.where(is_set, clipped.mul_(scale).to(x.dtype), x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad * ctx.saved_tensors[0], None, None, None, None, None


def snap_with_learned_scale(
    x: Tensor, scale: Tensor, lowest: Any, highest: Any, mode: str
) -> Tensor:
    """Also gives the scale a gradient, as in LSQ."""
    steps = (x.float() / scale).clamp(lowest, highest)
    return ((steps + (round_(steps.detach().clone(), mode) - steps).detach()) * scale).to(x.dtype)


class StraightThrough(torch.autograd.Function):
    """Has the value of ``rounded`` and the gradient of ``exact``."""

    @staticmethod
    def forward(ctx: Any, exact: Tensor, rounded: Tensor) -> Tensor:
        return rounded.view_as(rounded)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


def next_power_of_two(scale: Tensor) -> Tensor:
    return torch.exp2(torch.log2(scale).sub(1e-6).ceil())
