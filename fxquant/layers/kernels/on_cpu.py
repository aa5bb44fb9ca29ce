"""Fake quantization on the CPU in one pass, in place where nothing else can see the tensor."""

import ctypes
import functools
import math
import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxquant.layers.affine import QParams
from fxquant.layers.bias import LARGEST_CODE
from fxquant.layers.fake_quantize import Clamp
from fxquant.layers.kernels import launch, threads
from fxquant.layers.kernels.sizes import LANES, Job
from fxquant.util import torch_private

_RUN = 1 << 12  # of a tensor that has no factors


class Runs(NamedTuple):
    """How the kernels walk a dense tensor, and what they multiply its channels by."""

    length: int = _RUN
    channels: int = 0  # if a run lies within one; else each run goes across them
    factors: Tensor | None = None

    @classmethod
    def of(cls, x: Tensor, divisors: Tensor | None, axis: int | None) -> "Runs | None":
        """None if the divisors do not fit."""
        if divisors is None or axis is None:
            return cls()
        if x.dim() < -axis or len(divisors) < (channels := x.shape[axis]):
            return None
        factors, stride = (1 / divisors[:channels]).to(x.dtype).float(), x.stride(axis)
        if channels == 1:
            return cls(_RUN, 1, factors)
        return cls(channels, 0, factors) if stride == 1 else cls(stride, channels, factors)

    def job(self, x: Tensor, **fields: Any) -> Job:
        place = 0, 0, x.numel(), self.length, self.channels, x.data_ptr()
        return Job(*place, factors=_address(self.factors), **fields)


def _address(x: Tensor | None) -> int:
    return 0 if x is None else x.data_ptr()


def dense(x: Tensor) -> Tensor:
    """``x``, or a copy without its gaps and repeats."""
    return x if x.is_contiguous() or _is_dense(x) else x.clone()


def _is_dense(x: Tensor) -> bool:
    expected = 1
    for stride, size in sorted(zip(x.stride(), x.shape, strict=True)):
        if size > 1 and stride != expected:
            return False
        expected *= size
    return True


def extremes(x: Tensor, runs: Runs) -> tuple[float, float]:
    """With zero among them. They are not finite unless all values are."""
    parts = threads.parts_of(x.numel())
    results = (ctypes.c_float * (2 * parts))()
    job = runs.job(x, results=ctypes.addressof(results))
    job.parts = parts
    threads.run("extremes", x.dtype, job)
    lows = results[::2]
    return math.nan if math.isnan(sum(lows)) else min(lows), max(results[1::2])


class Rounding(NamedTuple):
    runs: Runs
    qparams: QParams  # as Python numbers
    clamp: Clamp | None
    is_spent: bool  # no later op reads the input


def fake_quantize(x: Tensor, learned_scale: Tensor | None, rounding: Rounding) -> Tensor:
    """Smooth, clamp and round a dense ``x``. Backward keeps one bit for each value."""
    _lone_gradients()  # they cannot be measured during a backward pass
    return _FakeQuantize.apply(x, learned_scale, rounding)


def mask_words(count: int, run_length: int) -> int:
    return (count + run_length - 1) // run_length * ((run_length + LANES - 1) // LANES)


def round_into(y: Tensor, mask: Tensor, slopes: Tensor | None, x: Tensor, how: Rounding) -> None:
    job = how.runs.job(x, y=y.data_ptr(), mask=mask.data_ptr(), slopes=_address(slopes))
    job.scale, job.lowest, job.highest = how.qparams
    job.floor, job.ceiling = (math.nan if end is None else end for end in how.clamp or (None, None))
    threads.run("round_activation", x.dtype, job)


class _FakeQuantize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, learned_scale: Tensor | None, rounding: Rounding) -> Tensor:
        runs, is_free = rounding.runs, rounding.is_spent and torch_private.tensors_sharing(x) == 1
        y = x.detach() if is_free else torch.empty_like(x)
        mask = x.new_empty(mask_words(x.numel(), runs.length), dtype=torch.int16)
        slopes = None if learned_scale is None else torch.empty_like(x, dtype=torch.float32)
        round_into(y, mask, slopes, x, rounding)
        ctx.save_for_backward(mask, slopes)
        ctx.runs, ctx.strides = runs, x.stride()
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        is_lone = launch.takes_gradient(grad) and _holders(grad) in _lone_gradients()
        mask, slopes = ctx.saved_tensors
        scale_grad = None if slopes is None else (grad * slopes).sum()
        if launch.takes_gradient(grad) and not grad.is_neg():
            ordered = launch.laid_out(grad, ctx.strides)
            x_grad = ordered if is_lone or ordered is not grad else torch.empty_like(grad)
            return masked(ordered, x_grad, mask, ctx.runs), scale_grad, None
        ones = torch.empty_strided(grad.shape, ctx.strides, dtype=grad.dtype, device="cpu").fill_(1)
        return grad * masked(ones, ones, mask, ctx.runs), scale_grad, None


def masked(grad: Tensor, result: Tensor, mask: Tensor, runs: Runs) -> Tensor:
    mask = mask.to(torch.int16).contiguous()  # whatever a hook on saved tensors has made of it
    job = runs.job(grad, y=result.data_ptr(), mask=mask.data_ptr())
    threads.run("activation_gradient", grad.dtype, job)
    return result


def _holders(x: Tensor) -> tuple[int, ...]:
    counts = sys.getrefcount(x), torch_private.references_to(x), torch_private.tensors_sharing(x)
    return counts if (base := torch_private.base_of(x)) is None else (*counts, *_holders(base))


@functools.cache
def _lone_gradients() -> list[tuple[int, ...]]:
    """The holders of a gradient that only its own node can see: no hook, and no other branch.

    Torch's own nodes go by such counts, too. They differ between versions, so they are measured.
    """
    counts = []

    class Probe(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor) -> Tensor:
            return x.clone()

        @staticmethod
        def backward(ctx: Any, grad: Tensor) -> Tensor:
            counts.append(_holders(grad))
            return grad

    x = torch.ones(2, device="cpu", requires_grad=True)
    torch.autograd.grad(Probe.apply(x).neg(), x, x.detach())
    torch.autograd.grad(Probe.apply(x).view(1, 2).neg(), x, x.detach()[None])  # a lone view
    return counts


def gated(x: Tensor, kind: str, step: float) -> Tensor:
    """The values of ``x * gate(x)``, with the gate rounded."""
    y = torch.empty_like(x := dense(x))
    threads.run(f"rounded_{kind}", x.dtype, Runs().job(x, y=y.data_ptr(), scale=step))
    return y


def _with_whole_rows(rows: Tensor) -> Tensor:
    is_whole = rows.is_contiguous() or (_is_dense(rows) and rows.stride(0) == rows[0].numel())
    return rows if is_whole else rows.contiguous()


class RoundedOperands(torch.autograd.Function):
    """Symmetric rows, each with its own scale times a gain, and a bias in 32 bits."""

    @staticmethod
    def forward(
        ctx: Any,
        rows: Tensor,
        bias: Tensor | None,
        gains: Tensor | None,
        limits: tuple[float, float],
        input_scale: float | None,
    ) -> tuple[Tensor, Tensor | None]:
        y = torch.empty_like(rows := _with_whole_rows(rows))
        job = Runs(rows.numel() // len(rows), factors=gains).job(rows, y=y.data_ptr())
        job.lowest, job.highest = limits
        if bias is not None and input_scale is not None:
            bias = bias.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
            job.bias, job.scale = bias.data_ptr(), input_scale
            job.bias_reach = input_scale * LARGEST_CODE
        threads.run("round_weight", rows.dtype, job)
        pairs = zip((y, bias), ctx.needs_input_grad, strict=False)
        ctx.mark_non_differentiable(*(t for t, needs in pairs if t is not None and not needs))
        ctx.set_materialize_grads(False)
        return y, bias

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return *grads, None, None, None
