"""Observing, choosing qparams and rounding, each written once for every ``NumberFormat``."""

import struct
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fxquant.spec.number_format import PER_TENSOR, WHOLE, Block, NumberFormat, Rounding

# A tensor with one entry for each block, or a Python number for a single block on the host.
Number = Any
SMALLEST_SCALE = 1e-12
# In steps. A row's largest weight starts on the range's end, and has a gradient however it rounds.
MARGIN = 2.0**-10


class QParams(NamedTuple):
    """The values ``scale * n``, for the steps n from ``lowest`` to ``highest``.

    A step is a code less the zero point.
    """

    scale: Number
    lowest: Number
    highest: Number

    def zero_point(self, number_format: NumberFormat) -> Number:
        return number_format.limits[0] - self.lowest


class StraightThrough(torch.autograd.Function):
    """Has the value of ``rounded`` and the gradient of ``exact``."""

    @staticmethod
    def forward(ctx: Any, exact: Tensor, rounded: Tensor) -> Tensor:
        return rounded.view_as(rounded)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


def extremes(x: Tensor, block: Block = PER_TENSOR) -> tuple[Tensor, Tensor]:
    """The least and the largest value of each block."""
    x = x.detach()
    if block.first is WHOLE and block.spans_rows:
        if not x.is_contiguous() and x.dim() in (4, 5):
            x = x.movedim(1, -1)  # aminmax would copy a channels-last tensor
        return torch.aminmax(x)
    if (
        block.first == 1 and block.spans_rows and x.dim() > 1
    ):  # the same as below, for less on each step
        rest = list(range(1, x.dim()))
        return x.amin(rest), x.amax(rest)
    blocks, axes = _split(x, block)
    counts = block.counts(x.shape)
    return blocks.amin(axes).view(counts), blocks.amax(axes).view(counts)


def root_mean_squares(x: Tensor, block: Block) -> Tensor:
    blocks, axes = _split(x.detach(), block)
    norms = torch.linalg.vector_norm(blocks, dim=axes).view(block.counts(x.shape))
    if blocks.numel() == x.numel():
        return norms * (norms.numel() / x.numel()) ** 0.5
    return norms * _split(torch.ones_like(x), block)[0].sum(axes).view(norms.shape).rsqrt()


def _split(x: Tensor, block: Block) -> tuple[Tensor, list[int]]:
    """``x``, and its axes that run within a block. Zeros, which any range holds, fill it up."""
    axes, rank = [], x.dim()
    for index, size in enumerate(block.sizes(rank)):
        axis = index + x.dim() - rank
        if size is WHOLE:
            axes.append(axis)
        elif size > 1:
            x = F.pad(x, (0, 0) * (rank - 1 - index) + (0, -x.shape[axis] % size))
            x = x.unflatten(axis, (-1, size))
            axes.append(axis + 1)
    return (x, axes) if axes else (x[..., None], [rank])


def spread(values: Number, x: Tensor, block: Block) -> Number:
    """One value for each block, shaped to broadcast over ``x``."""
    if not isinstance(values, Tensor) or not values.dim():
        return values
    if values.dim() > 1 or block.first not in (WHOLE, 1) or x.dim() == 1:
        for axis, size in enumerate(block.sizes(x.dim())):
            if size is not WHOLE and size > 1:
                values = values.repeat_interleave(size, axis).narrow(axis, 0, x.shape[axis])
    return values.view(*values.shape, *[1] * (x.dim() - values.dim()))


def per_row(values: Tensor, rows: Tensor) -> Tensor:
    """One value for each row, or for all, shaped to broadcast over ``rows``."""
    return values.view(-1, *[1] * (rows.dim() - 1))


def choose_qparams(
    low: Number, high: Number, number_format: NumberFormat, gain: Tensor | None = None
) -> QParams:
    """The qparams that span ``low`` to ``high``, which enclose zero, times ``gain``."""
    first, last = number_format.limits
    if number_format.symmetric:
        lowest, highest = first - number_format.middle_code, last - number_format.middle_code
        reach = torch.maximum(-low, high) if isinstance(low, Tensor) else max(-low, high)
        reach /= highest
        scale = _positive_float32(reach)
    else:
        scale = _positive_float32((high - low) / (last - first))
        lowest = (low / scale).round() if isinstance(low, Tensor) else round(low / scale)
        highest = lowest + (last - first)
    scale = scale if gain is None else scale * gain
    return QParams(legal_scale(scale, number_format), lowest, highest)


def _positive_float32(scale: Number) -> Number:
    if isinstance(scale, Tensor):
        return scale.clamp_min_(SMALLEST_SCALE)
    return struct.unpack("f", struct.pack("f", max(scale, SMALLEST_SCALE)))[0]


def legal_scale(scale: Tensor, number_format: NumberFormat) -> Tensor:
    if number_format.bfloat16_scales and not number_format.power_of_two:
        # Upwards, so that the range still holds the largest value.
        wider = (scale.detach() * (1 + 2.0**-8)).bfloat16().float()
        return StraightThrough.apply(scale, wider)
    if not number_format.power_of_two:
        return scale
    return StraightThrough.apply(scale, next_power_of_two(scale.detach()))


def next_power_of_two(scale: Tensor) -> Tensor:
    return torch.exp2(torch.log2(scale).sub(1e-6).ceil())


def round_(x: Tensor, mode: Rounding) -> Tensor:
    if mode == "half_even":
        return x.round_()
    if mode == "half_away":
        return x.add_(x.sign(), alpha=0.5).trunc_()
    if mode == "sign":
        return x.gt_(0).mul_(2).sub_(1)
    return (x.add_(0.5) if mode == "half_up" else x).floor_()


def nearest_steps(
    x: Tensor, qparams: QParams, number_format: NumberFormat, in_place: bool = False
) -> Tensor:
    """The multiple of its scale that each value rounds to, before saturating."""
    scale = spread(qparams.scale, x, number_format.block)
    return round_(x.div_(scale) if in_place else x / scale, number_format.rounding)


def saturate_(steps: Tensor, qparams: QParams, block: Block) -> Tensor:
    return steps.clamp_(spread(qparams.lowest, steps, block), spread(qparams.highest, steps, block))


def fake_quantize(x: Tensor, qparams: QParams, number_format: NumberFormat) -> Tensor:
    """What ``x`` is after quantizing and dequantizing. It has no useful gradient."""
    steps = saturate_(nearest_steps(x, qparams, number_format), qparams, number_format.block)
    return steps.mul_(spread(qparams.scale, x, number_format.block))


def with_scale_gradient(x: Tensor, steps: Tensor, qparams: QParams, block: Block) -> Tensor:
    """``steps * scale``, with the gradients of LSQ for ``x`` and for the scale."""
    scale, lowest, highest = (spread(part, x, block) for part in qparams)
    exact = (x / scale).clamp(lowest - MARGIN, highest + MARGIN)
    return StraightThrough.apply(exact, steps) * scale


def dequantize(codes: Tensor, scale: Tensor, zero_point: Tensor | None, block: Block) -> Tensor:
    steps = codes if zero_point is None else codes.float() - spread(zero_point, codes, block)
    return steps * spread(scale, codes, block)


def dynamic_qparams(x: Tensor, number_format: NumberFormat) -> QParams:
    """Those that span each block of ``x`` itself."""
    low, high = extremes(x, number_format.block)
    return choose_qparams(low.clamp_max(0), high.clamp_min(0), number_format)


def fake_quantize_dynamically(x: Tensor, number_format: NumberFormat) -> Tensor:
    """Nothing is clipped, so the whole gradient goes through."""
    if not (x.is_floating_point() and x.numel()):
        return x
    exact = x.detach().float()
    exact = exact[None] if x.dim() == 1 else exact
    rounded = fake_quantize(exact, dynamic_qparams(exact, number_format), number_format)
    rounded = (rounded[0] if x.dim() == 1 else rounded).to(x.dtype)
    if not x.requires_grad:
        return rounded
    return StraightThrough.apply(x, rounded)


def smoothed(x: Tensor, factors: Tensor | None, axis: int) -> Tensor:
    """``x`` with each channel divided by its factor. ``axis`` counts from the end."""
    if factors is None:
        return x
    return x * (1 / factors[: x.shape[axis]]).view(-1, *[1] * (-1 - axis)).to(x.dtype)
