"""What calibration finds for a weight: where to clip it, and how to correct its bias."""

import math

import torch
from torch import Tensor

from fxquant.layers.weight_quantizer import per_row
from fxquant.layers.weighted import Site, compute

_CLIPS = [math.log(0.5 + 0.05 * step) for step in range(21)]
_WIDEST_CLIPPED = 5  # with more bits, clipping a weight costs more than it gains


def tune_clip(site: Site) -> None:
    """Give each row the range with the least squared error."""
    quantizer, rows, factor = site.layer.quantizer, site.rows(), site.factor()
    if quantizer.format.bits > _WIDEST_CLIPPED:
        return
    if factor is not None and not quantizer.format.commutes_with_fold:
        rows = rows * per_row(factor, rows)
    quantizer.is_clipped, errors = True, []
    clips = torch.tensor(_CLIPS, device=rows.device)
    for clip in clips:
        grid = quantizer.grid(rows, site.layer.layout.is_depthwise(rows), clip)
        error = quantizer.fake(rows, grid).sub_(rows).square_()
        errors.append(error.reshape(len(grid.scale), -1).sum(1))
    best = clips[torch.stack(errors).argmin(0)]
    quantizer.log_clip[: len(best)] = best
    quantizer.refresh()


class MeanError:
    """The mean, for each output channel, of what rounding a weight adds to a layer's output."""

    def __init__(self, site: Site) -> None:
        self.quantizer, self.total, self.count = site.layer.quantizer, torch.zeros(()), 0

    def add(self, site: Site, x: Tensor) -> None:
        layout = site.layer.layout
        error = layout.from_rows(site.fake_rows() - site.rows())
        if layout.kind == "linear" or x.dim() < layout.rank:
            x = x.reshape(-1, *x.shape[layout.channel_axis :])
        # The layer is linear, so one mean sample stands for the batch.
        output = compute(layout, x.float().mean(0, keepdim=True), error, None, site.options)
        self.total = self.total + len(x) * output.reshape(output.shape[1], -1).mean(1)
        self.count += len(x)

    def apply(self) -> None:
        if self.count:
            self.quantizer.correction[: len(self.total)] = -self.total / self.count
            self.quantizer.refresh()
