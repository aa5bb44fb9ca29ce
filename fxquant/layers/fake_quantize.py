"""Fake quantization of activations, with straight-through gradients: the hot path of training."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fxquant.layers import affine
from fxquant.layers.affine import QParams
from fxquant.spec.number_format import NumberFormat

Clamp = tuple[float | None, float | None]  # the limits of a ReLU or its kin
_MARK = 2.0**-20


def clamped(x: Tensor, clamp: Clamp | None) -> Tensor:
    if clamp is None:
        return x
    low, high = clamp
    if high is None:
        return F.relu(x) if low == 0 else x.clamp_min(low or 0)
    return F.hardtanh(x, -math.inf if low is None else low, high)


def covers(qparams: QParams, clamp: Clamp) -> bool:
    """Whether saturating does all that the clamp would. The qparams are Python numbers."""
    low, high = clamp
    return (low is None or qparams.lowest >= low / qparams.scale - 0.5) and (
        high is None or qparams.highest <= high / qparams.scale + 0.5
    )


class SavingOutput(torch.autograd.Function):
    """Saves only its output, which the next layer saves anyway. The qparams are Python numbers.

    Clipped values are left a millionth of their size outside the range. That tells them, in
    backward, from the values that merely rounded to the lowest or highest code.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, qparams: QParams, number_format: NumberFormat, is_relu: bool
    ) -> Tensor:
        scale, lowest, highest = qparams
        below, above = _MARK * max(-lowest, 1e-4), _MARK * max(highest, 1e-4)
        y = x / scale
        if is_relu:
            torch.threshold_(y, 0.0, -1.0)
        affine.round_(y, number_format.rounding).clamp_(lowest - below, highest + above).mul_(scale)
        ctx.save_for_backward(y)
        ctx.limits = (lowest - below / 2) * scale, (highest + above / 2) * scale
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        grad = torch.ops.aten.hardtanh_backward(grad, *ctx.saved_tensors, *ctx.limits)
        return grad, None, None, None


class SavingInput(torch.autograd.Function):
    """For a result that must be exact, or that the user's code may write to."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, qparams: QParams, number_format: NumberFormat, is_relu: bool
    ) -> Tensor:
        ctx.save_for_backward(x)
        ctx.limits = (
            0.0 if is_relu else (qparams.lowest - 0.5) * qparams.scale,
            (qparams.highest + 0.5) * qparams.scale,
        )
        return affine.fake_quantize(x, qparams, number_format)

    backward = SavingOutput.backward


class SavingMask(torch.autograd.Function):
    """The same in tensors alone, and in float32 whatever the input is. Unless on, it gives x."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        scale: Tensor,
        lowest: Tensor | int,
        highest: Tensor | int,
        is_on: Tensor,
        number_format: NumberFormat,
    ) -> Tensor:
        steps = affine.nearest_steps(x.float(), QParams(scale, lowest, highest), number_format)
        clipped = steps.clamp(lowest, highest)  # type: ignore[arg-type]
        if torch.compiler.is_compiling() and x.is_cpu:  # there it stores booleans one at a time
            ctx.save_for_backward((1 - (clipped - steps).abs() * is_on).relu().bfloat16())
        else:
            ctx.save_for_backward((clipped == steps) >= is_on)
        return torch.where(is_on, clipped.mul_(scale).to(x.dtype), x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad * ctx.saved_tensors[0], None, None, None, None, None
