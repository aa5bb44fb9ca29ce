"""What calibration gathers from each quantizer and layer, and what it makes of that."""

from collections.abc import Iterable

import torch
from torch import Tensor

from fxquant.calibration import smoothing, weights
from fxquant.calibration.histogram import Histogram
from fxquant.calibration.ranks import Ranks
from fxquant.errors import CalibrationError
from fxquant.layers.quantizer import Quantizer, smoothed
from fxquant.layers.weight_quantizer import WeightQuantizer
from fxquant.layers.weighted import LayerCall
from fxquant.prepared import distributed
from fxquant.prepared.layer_calls import eval_layer_calls
from fxquant.prepared.region import Region
from fxquant.prepared.store import Store


class Statistics:
    """Smoothing and clips are chosen on the first batch, since all else depends on them."""

    def __init__(
        self, store: Store, method: str, tunes_weights: bool, smooths: bool, only_missing: bool
    ) -> None:
        self.store, self.method, self.only_missing = store, method, only_missing
        self.tunes_weights = tunes_weights and not only_missing
        self.smooths = smooths and not only_missing
        self.wanted = {
            quantizer
            for quantizer in store.all_of(Quantizer)
            if not (quantizer.format.fixed_range or (only_missing and quantizer.is_calibrated))
        }
        self.chosen: set[Quantizer | WeightQuantizer] = set()
        self.histograms: dict[str, Histogram] = {}  # by name, like the errors
        self.errors: dict[str, weights.MeanError] = {}
        self.equalized: dict[Quantizer, int] = {}
        self.values_seen = 0

    def start(self, regions: Iterable[Region]) -> None:
        if self.only_missing:
            return
        for weight in self.store.all_of(WeightQuantizer):
            weight.reset()
        for quantizer in self.store.all_of(Quantizer):
            quantizer.set_smoothing(None)
        if self.smooths:
            self.equalized = smoothing.equalize(list(eval_layer_calls(regions)))

    def see_tensor(self, quantizer: Quantizer, x: Tensor, axis: int | None) -> None:
        self.values_seen += 0 if quantizer.format.fixed_range else x.numel()
        if quantizer not in self.wanted:
            return
        if axis is not None and self.smooths and quantizer not in self.chosen:
            smoothing.smooth(quantizer, x)
        self.chosen.add(quantizer)
        axis = self.equalized.get(quantizer, axis)
        if axis is not None:
            x = smoothed(x, quantizer.smoothing_factors(), axis)
        if quantizer.name not in self.histograms:
            self.histograms[quantizer.name] = Histogram()
        if not self.histograms[quantizer.name].add(x, self.method != "minmax"):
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
        if quantizer not in self.chosen:
            weights.tune_clip(call, x)
            self.chosen.add(quantizer)
        if has_values:
            self.errors.setdefault(quantizer.name, weights.MeanError()).add(call, x)

    def agree_on_choices(self, ranks: Ranks) -> None:
        """After one batch on each rank. All take the first rank's choices, and start again."""
        quantizers: list[Quantizer | WeightQuantizer]
        quantizers = [*self.store.all_of(Quantizer), *self.store.all_of(WeightQuantizer)]
        keys = {(type(each).__name__, each.name): each for each in quantizers}
        own = {key: _choices(each) for key, each in keys.items() if each in self.chosen}
        for choices in reversed(ranks.gather(own)):
            for key in choices.keys() & keys.keys():
                keys[key].load_state_dict(choices[key], strict=False)
        # One that no first batch has reached gets no choice, which the ranks could not share.
        self.chosen.update(quantizers)
        self.histograms, self.errors, self.values_seen = {}, {}, 0

    def finish(self, ranks: Ranks) -> None:
        errors = {name: error.on_cpu() for name, error in self.errors.items()}
        (histograms, errors), *others = ranks.gather((self.histograms, errors))
        for more_histograms, more_errors in others:
            for name, histogram in more_histograms.items():
                histograms.setdefault(name, Histogram()).merge(histogram)
            for name, error in more_errors.items():
                errors.setdefault(name, weights.MeanError()).merge(error)
        for quantizer in self.wanted:
            if quantizer.name in histograms:
                ends = histograms[quantizer.name].range(self.method, quantizer.format.codes)
                quantizer.set_range(*ends)
        for name, error in errors.items():
            if weight := self.store.find_weight_quantizer(name):
                weight.set_correction(-(error.total / error.count).to(weight.fitted.device))
        if ranks.are_together:
            distributed.merge_ranges(self.store)  # for the marks of usage


def _choices(quantizer: Quantizer | WeightQuantizer) -> dict[str, Tensor]:
    state = quantizer.state_dict()
    return {key: state[key].cpu() for key in state.keys() & {"smoothing", "fitted", "log_clip"}}
