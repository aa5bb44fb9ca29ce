"""An activation quantizer in two launches, and one for backward, for which it keeps a bit mask."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxquant.layers import ranges
from fxquant.layers.fake_quantize import Clamp
from fxquant.layers.kernels import launch, sizes
from fxquant.layers.kernels.launch import Kernel
from fxquant.layers.kernels.sizes import MASK, MASK_BYTES, MOST_PROGRAMS, OBSERVE, ROUND, TILE
from fxquant.spec.number_format import WHOLE, NumberFormat

_QUANTIZE = Kernel("activations", "quantize_activation", vectorizes=True)
_GRADIENT = Kernel("activations", "activation_gradient", vectorizes=True)
_GATE = Kernel("activations", "apply_rounded_gate", vectorizes=True)
_MOST_VALUES = 2**31 - 2 * MOST_PROGRAMS * TILE  # the kernels count in 32 bits
_TILES_FOR_ONE = 8  # one program is through with so many before a second launch would begin
_UNSMOOTHED = (0, 1, 1)


class Site(NamedTuple):
    """A quantizer's state, and the options of one call."""

    codes: NumberFormat
    range: Tensor
    switches: Tensor
    smoothing: Tensor | None
    channel_axis: int | None
    clamp: Clamp | None
    may_observe: bool
    is_divided: bool = False  # while quantizing, the layer before it has divided by the factors

    @property
    def divisors(self) -> Tensor | None:
        """Those that its own result is divided by."""
        return None if self.is_divided else self.smoothing


def takes(x: Tensor) -> bool:
    return launch.takes(x) and 0 < x.numel() < _MOST_VALUES


def fits(x: Tensor, log_gain: Tensor | None, site: Site) -> bool:
    codes, smoothing, clamp = site.codes, site.smoothing, site.clamp
    return (
        sizes.has_kernel(codes)
        and codes.block.first is WHOLE
        and codes.block.spans_rows
        and x.get_device() == site.range.get_device()
        and (log_gain is None or launch.is_plain(log_gain))
        and (smoothing is None or x.dim() >= -(site.channel_axis or 0))
        and (smoothing is None or x.shape[site.channel_axis or 0] < smoothing.numel())
        and sizes.has_kernel_for(clamp)
    )


def fake_quantize(x: Tensor, log_gain: Tensor | None, site: Site) -> Tensor:
    """Smooth and clamp ``x``, move the range, and round to it, each as the switches say."""
    is_learned = log_gain is not None and log_gain.requires_grad
    if (x.requires_grad or is_learned) and torch.is_grad_enabled():
        return _FakeQuantize.apply(x, log_gain, site)
    return _run(x, log_gain, site, False)[0]


def gated(x: Tensor, kind: str, switches: Tensor) -> Tensor:
    """The values of ``x * gate(x)``, with the gate rounded if the switch is on."""
    count, y = x.numel(), torch.empty_like(x)
    reads = launch.laid_out(x, y.stride()), switches
    _GATE(-(-count // TILE), reads, (y,), (count, int(kind == "hardswish")))
    return y


def _run(
    x: Tensor, log_gain: Tensor | None, site: Site, for_backward: bool
) -> tuple[Tensor, Tensor, Tensor | None, tuple[int, ...]]:
    codes, stored, switches, smoothing, axis, clamp, may_observe, is_divided = site
    count, y, slopes, multiple = x.numel(), torch.empty_like(x), None, 0.0
    tiles = -(-count // TILE)
    workspace = x.new_empty(4 * MASK + for_backward * tiles * MASK_BYTES, dtype=torch.uint8)
    if log_gain is not None:
        multiple = ranges.reach_per_norm(codes.dtype.bits, count)
        slopes = x.new_empty(count, dtype=torch.float16) if for_backward else None
    indexing = (count, *_UNSMOOTHED)
    if smoothing is not None and axis is not None:
        indexing = count, smoothing.numel() - 1, y.shape[axis], max(y.stride(axis), 1)
    floor, ceiling = clamp or (None, None)
    numbers = (
        *indexing,
        math.nan if floor is None else float(floor),
        math.nan if ceiling is None else float(ceiling),
        *sizes.step_limits(codes),
        multiple,
        int(may_observe),
        int(is_divided),
        int(for_backward),
    )
    reads = launch.laid_out(x, y.stride()), switches, smoothing, log_gain
    writes, programs = (y, stored, workspace, slopes), min(tiles, MOST_PROGRAMS)
    if not may_observe:
        _QUANTIZE(programs, reads, writes, (*numbers, ROUND))
    elif tiles <= _TILES_FOR_ONE:
        _QUANTIZE(1, reads, writes, (*numbers, OBSERVE | ROUND))
    else:
        _QUANTIZE(programs, reads, writes, (*numbers, OBSERVE), (*numbers, ROUND))
    return y, workspace, slopes, indexing


class _FakeQuantize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, log_gain: Tensor | None, site: Site) -> Tensor:
        y, workspace, slopes, ctx.indexing = _run(x, log_gain, site, True)
        ctx.save_for_backward(workspace, slopes)
        ctx.strides, ctx.site, ctx.log_gain = y.stride(), site, log_gain
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        workspace, slopes = ctx.saved_tensors
        if not launch.takes_gradient(grad):
            return *_gradients_in_torch(ctx, grad, workspace, slopes), None
        grad, tiles = launch.laid_out(grad, ctx.strides), -(-ctx.indexing[0] // TILE)
        programs = (
            1 if slopes is not None and tiles <= _TILES_FOR_ONE else min(tiles, MOST_PROGRAMS)
        )
        x_grad = torch.empty_like(grad)
        shares = None if slopes is None else grad.new_empty(programs, dtype=torch.float32)
        reads = grad, workspace, ctx.site.divisors, slopes
        _GRADIENT(programs, reads, (x_grad, shares), ctx.indexing)
        return x_grad, shares if shares is None or programs == 1 else shares.sum(0, True), None


def _gradients_in_torch(
    ctx: Any, grad: Tensor, workspace: Tensor, slopes: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """What the kernel gives, in ops that can be differentiated again."""
    places = torch.arange(8, dtype=torch.uint8, device=workspace.device)
    bits = (workspace[4 * MASK :, None] >> places) & 1
    numbers = workspace[: 4 * sizes.PARTIALS].view(torch.float32)
    x_grad = grad * bits.flatten().as_strided(grad.shape, ctx.strides)
    if (smoothing := ctx.site.divisors) is not None:
        axis, is_on = ctx.site.channel_axis, numbers[sizes.QUANTIZING] * smoothing[-1] > 0
        inverses = torch.where(is_on, smoothing[-1] / smoothing[: grad.shape[axis]], 1.0)
        x_grad = x_grad * inverses.view(-1, *[1] * (-1 - axis)).to(grad.dtype)
    if slopes is None:
        return x_grad, None
    slopes = slopes.as_strided(grad.shape, ctx.strides)
    outer = torch.where(slopes < 0, numbers[sizes.LOWEST], numbers[sizes.HIGHEST])
    total = (grad * torch.where(slopes.abs() == 1, outer, slopes)).sum()
    return x_grad, total * numbers[sizes.SCALE] * (ctx.log_gain - ctx.log_gain.detach()).exp()
