"""What calibration finds for a weight: where to clip it, and how to correct its bias."""

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxquant.calibration import patches
from fxquant.layers.affine import per_row
from fxquant.layers.weight_quantizer import Fit
from fxquant.layers.weighted import LayerCall, compute

_WIDEST_CLIPPED = 5  # with more bits, clipping a weight costs more than it gains
_CLIPS = [math.log(0.5 + 0.05 * step) for step in range(31)]
# A slightly other scale rounds each weight anew. Where a layer's inputs are few and alike, the
# errors of some such draws cancel much better than those of others.
_NUDGES = [0.003 * step for step in range(-6, 26)]
_PROBES = 128  # so many directions of the inputs' covariance are measured
_LARGEST_TOKEN = 3  # in multiples of the median one
_ROUNDING_NOISE = 1e-6
_CACHED_ELEMENTS = 1 << 18
_MOST_SAMPLES, _MOST_ELEMENTS = 2048, 1 << 22  # of one batch


@dataclass
class Inputs:
    """Sums over what one layer's rows read, with no smoothing, as (groups, columns)."""

    total: Tensor  # of each sample's mean
    count: int
    # Of some positions: their number, their sum, that of their squares, and that of their outer
    # products times the probes.
    moments: tuple[int, Tensor, Tensor, Tensor] | None

    @classmethod
    def of(cls, call: LayerCall) -> "Inputs":
        layout, x = call.layer.layout, call.input.float()
        rows, moments = layout.to_rows(call.weight), None
        if layout.kind == "linear" and x.dim() > 2:
            x = _without_massive_tokens(x)
        x, columns = x.reshape(-1, *x.shape[layout.channel_axis :]), rows[0].numel()
        if layout.kind in patches.KINDS:
            most = min(_MOST_SAMPLES, _MOST_ELEMENTS // (layout.groups * columns) + 1)
            samples = patches.patches_of(x, call, rows, most)
            probed = samples @ _probes(columns, min(columns, _PROBES)).to(x.device)
            moments = samples.shape[1], samples.sum(1), samples.square().sum(1), samples.mT @ probed
        return cls(len(x) * _mean_patch(call, x.mean(0, keepdim=True), rows), len(x), moments)

    def __add__(self, other: "Inputs") -> "Inputs":
        moments: Any = None
        if self.moments and other.moments:
            moments = tuple(map(operator.add, self.moments, other.moments))
        return Inputs(self.total + other.total, self.count + other.count, moments)

    def variances(self) -> Tensor:
        """Of a linear layer's channels."""
        assert self.moments is not None
        count, total, squares, _ = self.moments
        variances = squares / count - 0.99 * (total / count).square()
        return variances.nan_to_num().flatten().cpu().double()

    def to(self, device: torch.device | str) -> "Inputs":
        moments = self.moments and (self.moments[0], *(t.to(device) for t in self.moments[1:]))
        return Inputs(self.total.to(device), self.count, moments)  # type: ignore[arg-type]


def _without_massive_tokens(x: Tensor) -> Tensor:
    """Shrinks them: they would outweigh all others, though the next norm evens them out."""
    sizes = x.norm(dim=-1, keepdim=True)
    if not (typical := sizes.median()) > 0:
        return x
    return x * (_LARGEST_TOKEN * typical / sizes).clamp_max(1)


def _mean_patch(call: LayerCall, x: Tensor, rows: Tensor) -> Tensor:
    layout = call.layer.layout
    if layout.kind in patches.KINDS:
        return patches.patches_of(x, call, rows).mean(1)
    # For each tap, a transposed convolution of each channel by itself that has only that tap.
    channels, taps = x.shape[1], rows[0, 0].numel()
    kernels = torch.eye(taps, device=x.device).view(1, taps, *rows.shape[2:])
    y = compute(type(layout)(layout.kind), x.transpose(0, 1), kernels, None, call.options)
    return y.reshape(channels, taps, -1).mean(2).view(layout.groups, -1)


def fit(uses: Sequence[tuple[LayerCall, Inputs | None]]) -> None:
    """For the calls of one weight. They get equal clips, so that its codes are stored once."""
    known = [inputs for _, inputs in uses if inputs is not None]
    call = uses[0][0]
    clips = _clips(call, _Spread.of(call, sum(known[1:], known[0])) if known else None)
    for call, inputs in uses:
        if clips is not None:
            call.layer.quantizer.set_log_clip(clips)
        if inputs is not None:
            mean = inputs.total / inputs.count / _column_factors(call, inputs.total)
            error = (call.fake_rows() - call.rows()).reshape(len(mean), -1, mean.shape[1])
            call.layer.quantizer.set_correction(-(error @ mean[:, :, None]).flatten())


def _column_factors(call: LayerCall, like: Tensor) -> Tensor:
    if (factors := call.input_factors()) is None:
        return torch.ones_like(like)
    channels = len(like) * call.layer.layout.to_rows(call.weight).shape[1]
    return factors[:channels].repeat_interleave(like.numel() // channels).view_as(like)


class _Spread(NamedTuple):
    """The covariance of a layer's inputs: its main directions, and a diagonal for the rest."""

    directions: Tensor  # (groups, columns, some)
    rest: Tensor  # (groups, columns, 1)

    @classmethod
    def of(cls, call: LayerCall, inputs: Inputs) -> "_Spread | None":
        """By Nyström's approximation. None if there are too few samples to tell."""
        if inputs.moments is None or inputs.moments[0] < 2 * inputs.moments[-1].shape[2]:
            return None
        count, *sums = inputs.moments
        mean, power, products = (each.cpu().double() / count for each in sums)
        if not (products.isfinite().all() and power.isfinite().all()):  # the squares overflowed
            return None
        probes = _probes(*products.shape[1:]).double()
        products -= mean[:, :, None] * (mean @ probes)[:, None]  # the bias takes the means up
        sizes, axes = torch.linalg.eigh(probes.T @ products)
        is_clear = sizes > _ROUNDING_NOISE * (power @ probes.square()).amax(1, keepdim=True)
        directions = products @ (axes * sizes.rsqrt().where(is_clear, 0.0)[:, None])
        rest = (power - mean.square() - directions.square().sum(2)).clamp_min(0)
        factors = _column_factors(call, inputs.total).cpu()
        directions, rest = directions / factors[:, :, None], rest / factors.square()
        rest += 0.01 * (rest + directions.square().sum(2)).mean(1, keepdim=True) + 1e-12
        return cls(directions.to(inputs.total), rest[:, :, None].to(inputs.total))

    def output_errors(self, errors: Tensor) -> Tensor:
        """For each row of errors in the weight. This uses them up."""
        errors = errors.reshape(len(self.rest), -1, self.rest.shape[1])
        main = (errors @ self.directions).square_().sum(2, keepdim=True)
        return main.baddbmm_(errors.square_(), self.rest).flatten()


@functools.lru_cache(8)
def _probes(columns: int, count: int) -> Tensor:
    """The same in every batch and on every rank."""
    if count == columns:
        return torch.eye(columns, dtype=torch.float32, device="cpu")
    generator = torch.Generator().manual_seed(0)
    return torch.randn(columns, count, generator=generator, dtype=torch.float32, device="cpu")


def _clips(call: LayerCall, spread: _Spread | None) -> Tensor | None:
    """For each row, the range with the least error in the output, or else in the weight."""
    quantizer, codes = call.layer.quantizer, call.layer.quantizer.format.codes
    is_narrow = codes.dtype.bits <= _WIDEST_CLIPPED
    if not is_narrow and (spread is None or not codes.has_free_scales):
        return None
    rows, factor = call.rows(), call.factor()
    if factor is not None:
        rows = rows * per_row(factor, rows)
    clips = torch.tensor(_CLIPS if is_narrow else _NUDGES, device=rows.device)

    def best(some: Tensor) -> Tensor:
        errors = []
        for clip in clips:
            qparams = quantizer.qparams(some, call.layer.layout, fit := Fit(log_clip=clip[None]))
            error = quantizer.fake_quantize(some, qparams, fit).sub_(some)
            error = error.square_() if spread is None else spread.output_errors(error)
            errors.append(error.reshape(len(qparams.scale), -1).sum(1))
        return clips[torch.stack(errors).argmin(0)]

    is_divisible = codes.block.separates_rows and call.layer.layout.groups == 1 and rows.is_cpu
    length = max(2, _CACHED_ELEMENTS // rows[0].numel()) if is_divisible else len(rows)
    return torch.cat([best(some) for some in rows.split(length)])
