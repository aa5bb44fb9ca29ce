"""``calibrate``: ranges and corrections from data, without training."""

import contextlib
from collections.abc import Iterable
from typing import Any, Literal

import torch
from torch import Tensor, nn

from fxquant.analysis import batches
from fxquant.analysis.listening import evaluating, listening
from fxquant.analysis.passthrough import has_passthrough_rules
from fxquant.calibration import smoothing, weights
from fxquant.calibration.histogram import Histogram
from fxquant.calibration.sampling import Sample
from fxquant.calibration.undoing import undone_on_error
from fxquant.errors import CalibrationError, suggest
from fxquant.layers.quantizer import Quantizer, smoothed
from fxquant.layers.weight_quantizer import WeightQuantizer
from fxquant.layers.weighted import LayerCall
from fxquant.prepared import distributed
from fxquant.prepared.layer_calls import eval_layer_calls
from fxquant.prepared.parts import trainable_parts
from fxquant.prepared.region import Region
from fxquant.prepared.store import Store
from fxquant.util import interrupts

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
    check_accuracy: bool = True,
) -> None:
    """Set the ranges from one pass over ``loader``, in eval mode. Earlier results are replaced.

    A copy of the model then runs a few of the inputs with and without quantization. If the
    outputs are ruined, an ``AccuracyWarning`` names the layers to blame.

    Args:
        prepared: What ``auto_prepare`` returned.
        loader: Yields batches: tensors, ``(x, y)`` pairs or dicts.
        forward: For any other kind of batch, a function that takes the model and a batch.
        method: How a range is chosen from the values: for the least squared error, without the
            outer 0.01%, or to span them all.
        tune_weights: Also clip narrow weights and correct biases.
        balance: Also apply SmoothQuant before linear layers, and cross-layer equalization to
            layers with per-tensor weights.
        max_batches: Stop after this many.
        check_accuracy: Make that comparison.

    Raises:
        CalibrationError: There is no batch, the model rejects one, or one leads to NaN. The model
            is then as it was.
        ModelError: The model is not a prepared one.
        PatternError: The data shows a "passthrough" rule to be false. The model is then as it was.

    Example:
        >>> import torch, fxquant
        >>> model, x = torch.nn.Sequential(torch.nn.Linear(4, 2)), torch.randn(8, 4)
        >>> prepared = fxquant.auto_prepare(model)
        >>> fxquant.calibrate(prepared, [x])
        >>> torch.allclose(prepared.eval()(x), model(x), atol=0.1)
        True
    """
    parts = trainable_parts(prepared, "calibrate")
    store = parts.store
    if method not in _METHODS:
        raise CalibrationError(f"Unknown method {method!r}. {suggest(str(method), _METHODS)}")
    sample = Sample(parts.root, forward)
    keeps_sample = check_accuracy or has_passthrough_rules(parts)
    with interrupts.restoring(), evaluating(parts.root):
        with undone_on_error(store):
            run = _Calibration(store, parts.regions.values(), method, tune_weights, balance)
            with listening(store.switches, False, run.see_layer, run.see_tensor):
                for index, batch in batches.numbered(loader, "Calibrating", max_batches):
                    with sample.watching(batch) if keeps_sample else contextlib.nullcontext():
                        batches.feed(prepared, batch, forward, index)
            run.finish()
            sample.check_rules()
        if check_accuracy:
            sample.check(run.values_seen)


class _Calibration:
    def __init__(
        self,
        store: Store,
        regions: Iterable[Region],
        method: str,
        tunes_weights: bool,
        smooths: bool,
    ) -> None:
        self.store, self.method, self.tunes_weights = store, method, tunes_weights
        # Each rank would take other factors and scales from its own first batch.
        self.is_alone = not distributed.is_running()
        self.smooths = smooths and self.is_alone
        self.histograms: dict[Quantizer, Histogram] = {}
        self.errors: dict[WeightQuantizer, weights.MeanError] = {}
        self.values_seen = 0
        for weight in store.all_of(WeightQuantizer):
            weight.reset()
        for quantizer in store.all_of(Quantizer):
            quantizer.set_smoothing(None)
        self.equalized = smoothing.equalize(list(eval_layer_calls(regions))) if smooths else {}

    def see_tensor(self, quantizer: Quantizer, x: Tensor, axis: int | None) -> None:
        if quantizer.format.fixed_range:
            return
        self.values_seen += x.numel()
        if quantizer not in self.histograms:
            self.histograms[quantizer] = Histogram()
            if axis is not None and self.smooths:
                smoothing.smooth(quantizer, x)
        axis = self.equalized.get(quantizer, axis)
        if axis is not None:
            x = smoothed(x, quantizer.smoothing_factors(), axis)
        if not self.histograms[quantizer].add(x, self.method != "minmax"):
            raise CalibrationError(
                f"{quantizer.name} saw NaN or infinity, so no range was changed. Check the "
                "calibration data, or keep that layer in float with Config(keep_float=[...])."
            )

    def see_layer(self, call: LayerCall) -> None:
        if not self.tunes_weights:
            return
        x, layout, quantizer = call.input, call.layer.layout, call.layer.quantizer
        has_values = layout.kind != "embedding" and x.numel() > 0
        if has_values and not x.sum(dtype=torch.float32).isfinite():
            raise CalibrationError(
                f"{call.layer.name} saw NaN or infinity, so nothing was changed. Check the "
                "calibration data."
            )
        x = call.smoothed_input(x)
        if quantizer not in self.errors:
            weights.tune_clip(call, x if self.is_alone else None)
            self.errors[quantizer] = weights.MeanError(call)
        if has_values:
            self.errors[quantizer].add(call, x)

    def finish(self) -> None:
        for quantizer, histogram in self.histograms.items():
            quantizer.set_range(*histogram.range(self.method, quantizer.format.codes))
        for error in self.errors.values():
            error.apply()
        distributed.merge_calibration(self.store)
