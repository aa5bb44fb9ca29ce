"""What calibration finds for a weight: where to clip it, and how to correct its bias."""

import math
from dataclasses import dataclass, field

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
_MOST_COLUMNS = 600
_MOST_SAMPLES, _MOST_ELEMENTS = 8192, 1 << 24


def tune_clip(call: LayerCall, x: Tensor) -> None:
    """Give each row the range with the least error in the output for ``x``, or in the weight."""
    quantizer, rows, factor = call.layer.quantizer, call.rows(), call.factor()
    covariance = _covariance(call, x, rows)
    is_narrow = quantizer.format.bits <= _WIDEST_CLIPPED
    if not is_narrow and covariance is None:
        return
    if factor is not None:
        rows = rows * per_row(factor, rows)
    errors = []
    clips = torch.tensor(_CLIPS if is_narrow else _NUDGES, device=rows.device)
    for clip in clips:
        qparams = quantizer.qparams(rows, call.layer.layout, fit := Fit(log_clip=clip[None]))
        error = weighted = quantizer.fake_quantize(rows, qparams, fit) - rows
        if covariance is not None:
            error = error.reshape(len(covariance), -1, covariance.shape[1])
            weighted = error @ covariance
        errors.append((error * weighted).reshape(len(qparams.scale), -1).sum(1))
    quantizer.set_log_clip(clips[torch.stack(errors).argmin(0)])


def _covariance(call: LayerCall, x: Tensor, rows: Tensor) -> Tensor | None:
    """Of the inputs that each group of rows reads, if there are enough samples to tell."""
    layout, columns = call.layer.layout, rows[0].numel()
    if layout.kind not in patches.KINDS or columns > _MOST_COLUMNS or not x.numel():
        return None
    x = x.float().reshape(-1, *x.shape[layout.channel_axis :])
    most = min(_MOST_SAMPLES, _MOST_ELEMENTS // (layout.groups * columns))
    samples = patches.patches_of(x, call, rows, most)
    if samples.shape[1] < 2 * columns:
        return None
    samples = samples - samples.mean(1, keepdim=True)  # the bias correction takes up the means
    covariance = samples.mT @ samples / samples.shape[1]
    diagonal = covariance.diagonal(dim1=1, dim2=2)
    diagonal += 0.01 * diagonal.mean(1, keepdim=True) + 1e-12
    return covariance


@dataclass
class MeanError:
    """The mean, for each output channel, of what rounding a weight adds to a layer's output."""

    total: Tensor = field(default_factory=lambda: torch.zeros(()))
    count: int = 0

    def add(self, call: LayerCall, x: Tensor) -> None:
        layout = call.layer.layout
        error = layout.from_rows(call.fake_rows() - call.rows())
        if layout.kind == "linear" or x.dim() < layout.rank:
            x = x.reshape(-1, *x.shape[layout.channel_axis :])
        # The layer is linear, so one mean sample stands for the batch.
        output = compute(layout, x.float().mean(0, keepdim=True), error, None, call.options)
        self.total = self.total + len(x) * output.reshape(output.shape[1], -1).mean(1)
        self.count += len(x)

    def on_cpu(self) -> "MeanError":
        return MeanError(self.total.cpu(), self.count)

    def merge(self, other: "MeanError") -> None:
        self.total, self.count = self.total + other.total, self.count + other.count
