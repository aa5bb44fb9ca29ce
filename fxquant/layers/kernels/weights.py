"""A layer's rounded weight and bias in one launch. Backward takes one more, or none."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxquant.layers.kernels import launch, sizes
from fxquant.layers.kernels.launch import Kernel
from fxquant.layers.weight_quantizer import REACH, REFINED, WeightQuantizer
from fxquant.spec.layout import Layout
from fxquant.spec.number_format import NumberFormat

_QUANTIZE = Kernel("weights", "quantize_weight")
_GRADIENTS = Kernel("weights", "weight_gradients")
_MOST_VALUES = 2**31 - 1024  # the kernels count in 32 bits
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
Operands = tuple[Tensor, Tensor | None]


class Trained(NamedTuple):
    """What may need a gradient."""

    weight: Tensor
    bias: Tensor | None
    gamma: Tensor | None
    beta: Tensor | None
    log_clip: Tensor | None


@dataclass(slots=True)
class Job:
    """All else that goes into one call's operands."""

    quantizer: WeightQuantizer
    layout: Layout
    switches: Tensor
    dtype: torch.dtype
    in_torch: Callable[[Trained], Operands]  # the same, to be differentiated more than once
    smoothing: Tensor | None = None
    # The factors of the output, and room for what it must then be multiplied by. With a scale
    # for each row, that rounds as dividing the rows would.
    divisors: Tensor | None = None
    multipliers: Tensor | None = None
    input_range: Tensor | None = None
    input_gain: Tensor | None = None
    input_codes: NumberFormat | None = None
    # With both, a BatchNorm is folded in. With the variance alone, its factor is for rounding only.
    mean: Tensor | None = None
    variance: Tensor | None = None
    eps: float = 0.0
    # A BatchNorm's running mean, which takes this share of the correction in place of a bias.
    moving_mean: Tensor | None = None
    mean_share: float = 0.0


def fake_quantize(trained: Trained, job: Job) -> Operands | None:
    """The weight and bias to compute with, as the switch says. None if no kernel fits."""
    if (indexing := _indexing(trained, job)) is None:
        return None
    if torch.is_grad_enabled():
        return _FakeQuantize.apply(*trained, job, indexing)
    return _run(trained, job, indexing, None)


def _indexing(trained: Trained, job: Job) -> tuple[Any, ...] | None:
    """The numbers that both kernels start with."""
    weight, quantizer, layout, smoothing = trained.weight, job.quantizer, job.layout, job.smoothing
    codes, count = quantizer.format.codes, weight.numel()
    if not (sizes.has_kernel(codes) and codes.block.separates_rows and codes.block.spans_rows):
        return None
    if layout.kind.startswith("conv_transpose") or quantizer.format.bias_bits not in (32, None):
        return None
    if job.input_codes is not None and job.input_codes.power_of_two:
        return None
    if weight.dim() < 2 or not 0 < count < _MOST_VALUES:
        return None
    rows, channels = weight.shape[layout.transposed], 1
    columns = count // rows
    if weight.is_contiguous():
        strides = (1, rows) if layout.transposed else (columns, 1)
    elif weight.is_contiguous(
        memory_format=_CHANNELS_LAST.get(weight.dim(), torch.contiguous_format)
    ):
        strides, channels = (columns, 1), weight.shape[1]
    else:
        return None
    for each in (*trained[1:4], job.mean, job.variance, job.moving_mean):
        if each is not None and not launch.is_vector(each, rows):
            return None
    if not (trained.log_clip is None or launch.is_vector(trained.log_clip, quantizer.rows)):
        return None
    if rows > quantizer.rows or weight.get_device() != job.switches.get_device():
        return None
    inputs = weight.shape[1 - layout.transposed]  # of one group
    if smoothing is not None and smoothing.numel() <= inputs * layout.groups:
        return None
    if job.divisors is not None and job.divisors.numel() != rows + 1:
        return None
    if layout.groups > 1 and layout.is_depthwise(weight):
        codes = quantizer.format.depthwise_codes
    refined_at = REFINED + layout.transposed if quantizer.fits(weight) else 0
    factors = 0 if smoothing is None else smoothing.numel() - 1
    places = factors, columns // inputs if channels == 1 else 1, inputs, rows // layout.groups
    return rows, columns, *strides, channels, refined_at, *places, *sizes.step_limits(codes)


def _run(trained: Trained, job: Job, indexing: tuple[Any, ...], saved: Tensor | None) -> Operands:
    quantizer, weight, bias = job.quantizer, torch.empty_like(trained.weight, dtype=job.dtype), None
    if job.moving_mean is None and job.layout.kind != "embedding":
        bias = weight.new_empty(indexing[0])
    codes = quantizer.format.codes
    state = job.switches, quantizer.own("fitted"), quantizer.own("offsets"), job.smoothing
    _QUANTIZE(
        indexing[0],
        (*trained, job.mean, job.variance, *state, job.input_range, job.input_gain, job.divisors),
        (weight, bias, job.moving_mean, job.multipliers, saved),
        (
            *indexing,
            quantizer.rows,
            REACH.get(codes.dtype.bits, 0.0) if codes.symmetric else 0.0,
            job.eps,
            *sizes.step_limits(job.input_codes or codes),
            int(quantizer.format.bias_bits == 32),
            job.mean_share,
        ),
    )
    return weight, bias


class _FakeQuantize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Operands:
        trained, (job, indexing), saved = Trained(*arguments[:5]), arguments[5:], None
        is_folded = job.mean is not None
        ctx.job = None  # the gradients go straight through
        if is_folded or job.smoothing is not None or trained.log_clip is not None:
            saved = trained.weight.new_empty(indexing[0] * sizes.PER_ROW, dtype=torch.float32)
            ctx.save_for_backward(saved, *trained)
            ctx.job, ctx.indexing, ctx.strides = job, indexing, trained.weight.stride()
        weight, bias = _run(trained, job, indexing, saved)
        of_weight, of_bias, of_gamma, of_beta, of_clip, *_ = ctx.needs_input_grad
        fixed = [] if of_weight or of_gamma or of_clip else [weight]
        if bias is not None and not (of_bias or of_gamma or of_beta):
            fixed.append(bias)
        ctx.mark_non_differentiable(*fixed)
        ctx.set_materialize_grads(False)
        return weight, bias

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, bias_grad: Tensor | None) -> tuple[Any, ...]:
        if (job := ctx.job) is None:
            return grad, bias_grad, None, None, None, None, None
        saved, *tensors = ctx.saved_tensors
        trained, needs = Trained(*tensors), ctx.needs_input_grad
        if not all(launch.takes_gradient(each) for each in (grad, bias_grad) if each is not None):
            return *_gradients_in_torch(trained, job, needs, (grad, bias_grad)), None, None
        weight, rows = launch.laid_out(trained.weight, ctx.strides), ctx.indexing[0]
        tensors[0] = weight  # a hook may have handed it back in another layout
        grad = torch.zeros_like(weight) if grad is None else launch.laid_out(grad, ctx.strides)
        if bias_grad is None and (needs[1] or needs[2]):
            bias_grad = weight.new_zeros(rows)
        of_weight, of_bias, of_gamma, of_clip = writes = tuple(
            torch.empty_like(tensors[index]) if needs[index] else None for index in (0, 1, 2, 4)
        )
        state = job.quantizer.own("fitted"), job.quantizer.own("offsets"), job.smoothing
        _GRADIENTS(
            rows if of_clip is None else of_clip.numel(),
            (grad, None if bias_grad is None else bias_grad.contiguous(), weight, saved, *state),
            writes,
            (*ctx.indexing, int(job.mean is not None), int(trained.log_clip is not None)),
        )
        return of_weight, of_bias, of_gamma, bias_grad if needs[3] else None, of_clip, None, None


def _gradients_in_torch(
    trained: Trained, job: Job, needs: tuple[bool, ...], grads: tuple[Tensor | None, ...]
) -> list[Tensor | None]:
    is_recorded = torch.is_grad_enabled()
    with torch.enable_grad():
        operands = job.in_torch(trained)
    pairs = [
        (y, g) for y, g in zip(operands, grads, strict=True) if y is not None and g is not None
    ]
    inputs: list[Any] = [x for x, is_needed in zip(trained, needs, strict=False) if is_needed]
    found = iter(
        torch.autograd.grad(
            [y for y, _ in pairs],
            inputs,
            [g.to(y.dtype) for y, g in pairs],
            create_graph=is_recorded,
            allow_unused=True,
        )
    )
    return [next(found) if is_needed else None for is_needed in needs[: len(trained)]]
