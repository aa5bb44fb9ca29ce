"""``calibrate``: ranges and corrections from data, without training."""

from collections.abc import Iterable
from typing import Any, Literal

import torch
from torch import Tensor, nn

from fxquant.analysis import batches
from fxquant.analysis.listening import evaluating, listening, undone_on_error
from fxquant.calibration import smoothing, weights
from fxquant.calibration.histogram import Histogram
from fxquant.errors import CalibrationError, suggest
from fxquant.layers.quantizer import Quantizer, balanced
from fxquant.layers.weight_quantizer import WeightQuantizer
from fxquant.layers.weighted import LayerCall
from fxquant.prepared import distributed
from fxquant.prepared.control import trainable_store
from fxquant.prepared.store import Store

_METHODS = ("mse", "percentile", "minmax")


def calibrate(
    prepared: nn.Module,
    loader: Iterable[Any],
    forward: batches.Forward | None = None,
    *,
    method: Literal["mse", "percentile", "minmax"] = "mse",
    tune_weights: bool = True,
    balance: bool = True,
    max_batches: int | None = None,
) -> None:
    """Set the ranges from one pass over ``loader``, in eval mode. Earlier results are replaced.

    A batch is a tensor, an ``(x, y)`` pair or a dict. For any other, give ``forward``.
    ``tune_weights`` clips narrow weights and corrects biases. ``balance`` smooths outlier
    channels before linear layers, and equalizes layers that have per-tensor weights.
    """
    store = trainable_store(prepared, "calibrate")
    if method not in _METHODS:
        raise CalibrationError(f"Unknown method {method!r}. {suggest(str(method), _METHODS)}")
    with undone_on_error(store), evaluating(store):
        run = _Calibration(store, method, tune_weights, balance)
        with listening(store, False, run.see_layer, run.see_tensor):
            batches.feed_all(prepared, loader, forward, "Calibrating", max_batches)
        run.finish()


class _Calibration:
    def __init__(self, store: Store, method: str, tunes_weights: bool, balances: bool) -> None:
        self.store, self.method, self.tunes_weights = store, method, tunes_weights
        # Each rank would take other factors and scales from its own first batch.
        self.is_alone = not distributed.is_running()
        self.smooths = balances and self.is_alone
        self.histograms: dict[Quantizer, Histogram] = {}
        self.errors: dict[WeightQuantizer, weights.MeanError] = {}
        for weight in store.all_of(WeightQuantizer):
            weight.offsets = weight.offsets.new_zeros(0)
            weight.log_clip.zero_()
            weight.correction.zero_()
            weight.refresh()
        for quantizer in store.all_of(Quantizer):
            if quantizer.balance is not None:
                quantizer.balance.fill_(1)
                quantizer.refresh()
        self.equalized = smoothing.equalize(store) if balances else {}

    def see_tensor(self, quantizer: Quantizer, x: Tensor, axis: int | None) -> None:
        if quantizer.format.fixed_range:
            return
        if quantizer not in self.histograms:
            self.histograms[quantizer] = Histogram()
            if axis is not None and self.smooths:
                smoothing.smooth(quantizer, x)
        axis = self.equalized.get(quantizer, axis)
        if axis is not None and quantizer.is_balanced:
            x = balanced(x, quantizer.balance, axis)
        if not self.histograms[quantizer].add(x, self.method != "minmax"):
            raise CalibrationError(
                f"{quantizer.name} saw NaN or infinity, so no range was changed. Check the "
                "calibration data, or keep that layer in float with Config(keep_float=[...])."
            )

    def see_layer(self, site: LayerCall) -> None:
        if not self.tunes_weights:
            return
        x, layout, quantizer = site.input, site.layer.layout, site.layer.quantizer
        has_values = layout.kind != "embedding" and x.numel() > 0
        if has_values and not x.sum(dtype=torch.float32).isfinite():
            raise CalibrationError(
                f"{site.layer.name} saw NaN or infinity, so nothing was changed. Check the "
                "calibration data."
            )
        if site.is_balanced and site.grid is not None and site.grid.is_balanced:
            x = balanced(x, site.grid.balance, layout.channel_axis)
        if quantizer not in self.errors:
            weights.tune_clip(site, x if self.is_alone else None)
            self.errors[quantizer] = weights.MeanError(site)
        if has_values:
            self.errors[quantizer].add(site, x)

    def finish(self) -> None:
        for quantizer, histogram in self.histograms.items():
            quantizer.set_range(*histogram.range(self.method, quantizer.format))
        for error in self.errors.values():
            error.apply()
        distributed.merge_calibration(self.store)
