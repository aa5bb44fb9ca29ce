"""What calibration finds for a weight: where to clip it, and how to correct its bias."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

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
_MOST_COLUMNS, _MOST_PRODUCTS = 600, 1 << 29
_MOST_SAMPLES, _MOST_ELEMENTS = 2048, 1 << 22  # of one batch


@dataclass
class Inputs:
    """Sums over what one layer's rows read, with no smoothing, as (groups, columns)."""

    total: Tensor  # of each sample's mean
    count: int
    # Of some positions: their number, their sum, and that of their outer products.
    moments: tuple[int, Tensor, Tensor] | None

    @classmethod
    def of(cls, call: LayerCall) -> "Inputs":
        layout, x = call.layer.layout, call.input.float()
        rows, moments = layout.to_rows(call.weight), None
        x, columns = x.reshape(-1, *x.shape[layout.channel_axis :]), rows[0].numel()
        is_small = columns <= _MOST_COLUMNS and rows.numel() * columns <= _MOST_PRODUCTS
        if layout.kind in patches.KINDS and is_small:
            most = min(_MOST_SAMPLES, _MOST_ELEMENTS // (layout.groups * columns))
            samples = patches.patches_of(x, call, rows, most)
            moments = samples.shape[1], samples.sum(1), samples.mT @ samples
        return cls(len(x) * _mean_patch(call, x.mean(0, keepdim=True), rows), len(x), moments)

    def __add__(self, other: "Inputs") -> "Inputs":
        moments = None
        if self.moments and other.moments:
            moments = tuple(a + b for a, b in zip(self.moments, other.moments, strict=True))
        return Inputs(self.total + other.total, self.count + other.count, moments)  # type: ignore[arg-type]

    def to(self, device: torch.device | str) -> "Inputs":
        moments = self.moments and (self.moments[0], *(t.to(device) for t in self.moments[1:]))
        return Inputs(self.total.to(device), self.count, moments)  # type: ignore[arg-type]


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
    clips = _clips(call, _covariance(call, sum(known[1:], known[0])) if known else None)
    for call, _ in uses if clips is not None else ():
        call.layer.quantizer.set_log_clip(clips)
    for call, inputs in uses:
        if inputs is not None:
            mean = inputs.total / inputs.count / _column_factors(call, inputs.total)
            error = (call.fake_rows() - call.rows()).reshape(len(mean), -1, mean.shape[1])
            call.layer.quantizer.set_correction(-(error @ mean[:, :, None]).flatten())


def _column_factors(call: LayerCall, like: Tensor) -> Tensor:
    if (factors := call.input_factors()) is None:
        return torch.ones_like(like)
    channels = len(like) * call.layer.layout.to_rows(call.weight).shape[1]
    return factors[:channels].repeat_interleave(like.numel() // channels).view_as(like)


def _covariance(call: LayerCall, inputs: Inputs) -> Tensor | None:
    """Of the inputs that each group of rows reads, if there are enough samples to tell."""
    if inputs.moments is None or inputs.moments[0] < 2 * inputs.total.shape[1]:
        return None
    count, total, products = inputs.moments
    mean, factors = total / count, _column_factors(call, total)
    covariance = products / count - mean[:, :, None] * mean[:, None]  # the bias takes the means up
    covariance /= factors[:, :, None] * factors[:, None]
    diagonal = covariance.diagonal(dim1=1, dim2=2).clamp_min_(0)
    diagonal += 0.01 * diagonal.mean(1, keepdim=True) + 1e-12
    return covariance


def _clips(call: LayerCall, covariance: Tensor | None) -> Tensor | None:
    """For each row, the range with the least error in the output, or else in the weight."""
    quantizer, is_narrow = call.layer.quantizer, call.layer.quantizer.format.bits <= _WIDEST_CLIPPED
    if not is_narrow and covariance is None:
        return None
    rows, factor, errors = call.rows(), call.factor(), []
    if factor is not None:
        rows = rows * per_row(factor, rows)
    clips = torch.tensor(_CLIPS if is_narrow else _NUDGES, device=rows.device)
    for clip in clips:
        qparams = quantizer.qparams(rows, call.layer.layout, fit := Fit(log_clip=clip[None]))
        error = weighted = quantizer.fake_quantize(rows, qparams, fit) - rows
        if covariance is not None:
            error = error.reshape(len(covariance), -1, covariance.shape[1])
            weighted = error @ covariance
        errors.append((error * weighted).reshape(len(qparams.scale), -1).sum(1))
    return clips[torch.stack(errors).argmin(0)]
