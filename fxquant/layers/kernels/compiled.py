"""The CPU's kernels as ops that ``torch.compile`` calls and does not look into.

Its own loops work out every switch and factor again for each value. These ops read them once.
"""

import math
from typing import Any

import torch
from torch import Tensor

from fxquant.layers import affine
from fxquant.layers.affine import QParams
from fxquant.layers.bias import LARGEST_CODE, rounded_bias
from fxquant.layers.fake_quantize import Clamp, clamped
from fxquant.layers.kernels import launch, on_cpu
from fxquant.layers.kernels.on_cpu import Runs

_ANY_LAYOUT = (torch.Tag.flexible_layout,)  # the compiler moves convolutions to channels-last
_UNROUNDED = QParams(1.0, -math.inf, math.inf)


def _runs(x: Tensor, divisors: Tensor | None, axis: int) -> Runs:
    is_smoothed = divisors is not None and bool((divisors != 1).any())
    runs = Runs.of(x, divisors if is_smoothed else None, axis)
    assert runs is not None
    return runs


@torch.library.custom_op("fxquant::extremes", mutates_args=(), tags=_ANY_LAYOUT)
def extremes(x: Tensor, divisors: Tensor | None, axis: int) -> Tensor:
    """The least and the largest value after smoothing, with zero among them."""
    x = on_cpu.dense(x)
    return x.new_tensor(on_cpu.extremes(x, _runs(x, divisors, axis)), dtype=torch.float32)


@extremes.register_fake
def _(x: Tensor, divisors: Tensor | None, axis: int) -> Tensor:
    return x.new_empty(2, dtype=torch.float32)


def fake_quantize(
    x: Tensor,
    qparams: QParams,
    is_on: Tensor,
    divisors: Tensor | None,
    axis: int,
    clamp: Clamp | None,
) -> Tensor:
    """Smooth and clamp ``x``, and round it if ``is_on``. Backward keeps a bit for each value."""
    numbers = torch.stack([torch.as_tensor(n, dtype=torch.float32) for n in (*qparams, is_on)])
    return _round(x, numbers, divisors, axis, *(clamp or (None, None)))[0]


def _empty_results(x: Tensor, divisors: Tensor | None, axis: int) -> tuple[Tensor, Tensor, Tensor]:
    """The mask's size goes by the shape alone, as the compiler chooses layouts after tracing."""
    lengths = [Runs().length]
    if divisors is not None:
        lengths += x.shape[axis], math.prod(x.shape[axis:][1:])
    words: Any = 0
    for length in lengths:
        words = torch.sym_max(words, on_cpu.mask_words(x.numel(), length) if length > 1 else 0)
    strides = x.new_empty(x.dim(), dtype=torch.int64)
    return torch.empty_like(x), x.new_empty(words, dtype=torch.int16), strides


@torch.library.custom_op("fxquant::round_activation", mutates_args=(), tags=_ANY_LAYOUT)
def _round(
    x: Tensor,
    numbers: Tensor,
    divisors: Tensor | None,
    axis: int,
    floor: float | None,
    ceiling: float | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The result, the mask, and the strides in whose order the mask is."""
    y, mask, strides = _empty_results(x, divisors, axis)
    x, (*qparams, is_on) = launch.laid_out(x, y.stride()), numbers.tolist()
    if on_cpu.mask_words(x.numel(), (runs := _runs(x, divisors, axis)).length) > len(mask):
        runs = _runs(x := x.contiguous(), divisors, axis)
    clamp = None if floor is None and ceiling is None else (floor, ceiling)
    rounding = on_cpu.Rounding(runs, QParams(*qparams) if is_on else _UNROUNDED, clamp, False)
    result = y if x.stride() == y.stride() else torch.empty_like(x)
    on_cpu.round_into(result, mask.zero_(), None, x, rounding)
    if not is_on:  # only the mask is of use
        result = clamped(affine.smoothed(x, divisors, axis), clamp)
    return y if result is y else y.copy_(result), mask, strides.new_tensor(x.stride())


@_round.register_fake
def _(x: Tensor, numbers: Tensor, divisors: Tensor | None, axis: int, *clamp: Any) -> Any:
    return _empty_results(x, divisors, axis)


@torch.library.custom_op("fxquant::mask_gradient", mutates_args=(), tags=_ANY_LAYOUT)
def _mask_gradient(
    grad: Tensor, mask: Tensor, strides: Tensor, divisors: Tensor | None, axis: int
) -> Tensor:
    result, ordered = torch.empty_like(grad), launch.laid_out(grad, tuple(strides.tolist()))
    runs = _runs(ordered, divisors, axis)
    if ordered is grad:
        return on_cpu.masked(grad, result, mask, runs)
    return result.copy_(on_cpu.masked(ordered, ordered, mask, runs))


@_mask_gradient.register_fake
def _(grad: Tensor, *others: Any) -> Tensor:
    return torch.empty_like(grad)


def _save_mask(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    divisors, ctx.axis = inputs[2:4]
    ctx.save_for_backward(*output[1:], divisors)


def _backward(ctx: Any, grad: Tensor, *unused: Any) -> tuple[Tensor | None, ...]:
    is_fixed = all(type(size) is int for size in grad.shape)  # Inductor cannot sort free strides
    if is_fixed and grad.dim() == 4 and ctx.axis == -3:
        # As the mask is. A max pool's gradient would not be.
        grad = grad.contiguous(memory_format=torch.channels_last)
        grad = grad.as_strided(grad.shape, grad.stride())  # which holds the compiler to it
    return _mask_gradient(grad, *ctx.saved_tensors, ctx.axis), None, None, None, None, None


_round.register_autograd(_backward, setup_context=_save_mask)


@torch.library.custom_op("fxquant::round_operands", mutates_args=())
def round_operands(
    rows: Tensor,
    bias: Tensor,
    input_scale: Tensor | None,
    gains: Tensor,
    offsets: Tensor,
    signs: Tensor,
    lowest: float,
    highest: float,
) -> tuple[Tensor, Tensor]:
    """As ``RoundedOperands``, without gradients. A row adds its offsets times its sign."""
    rows = rows.contiguous()
    if not signs.any():
        number = None if input_scale is None else input_scale.item()
        y, rounded = on_cpu.RoundedOperands.apply(rows, bias, gains, (lowest, highest), number)
        return y, rounded.clone()
    scale = (rows.abs().flatten(1).amax(1) / highest).clamp_min(affine.SMALLEST_SCALE)
    scale = scale * gains[: len(rows)]
    if input_scale is not None:
        scale = scale.maximum(bias.abs() / (input_scale * LARGEST_CODE))
    rounded = rounded_bias(bias, scale, input_scale, 32)
    assert rounded is not None
    shifts = (offsets[:-1] / offsets[-1]).nan_to_num_().round_().view_as(rows)
    steps = (rows / affine.per_row(scale, rows)).round_() + shifts * affine.per_row(signs, rows)
    return steps.clamp_(lowest, highest).mul_(affine.per_row(scale, rows)), rounded.clone()


@round_operands.register_fake
def _(rows: Tensor, bias: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    return rows.new_empty(rows.shape), bias.new_empty(bias.shape)
