"""What calibration gathers from each quantizer and layer, and what it makes of that."""

import dataclasses
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import Tensor

from fxquant.calibration import noise, smoothing, ties, tokens, weights
from fxquant.calibration.histogram import Histogram
from fxquant.calibration.moments import without_autocast
from fxquant.calibration.ranges import Ranges, drop_outliers
from fxquant.calibration.ranks import Ranks
from fxquant.calibration.schedule import Key, key_of
from fxquant.errors import CalibrationError
from fxquant.layers import norm
from fxquant.layers.quantizer import Quantizer
from fxquant.layers.state import State
from fxquant.layers.weight_quantizer import WeightQuantizer
from fxquant.layers.weighted import LayerCall
from fxquant.prepared import distributed
from fxquant.prepared.layer_calls import costly_to_smooth
from fxquant.prepared.region import Region
from fxquant.prepared.store import Store


class Statistics:
    """It gathers only sums, and chooses at the end, so the order of the batches does not matter."""

    def __init__(
        self, store: Store, method: str, tunes_weights: bool, smooths: bool, only_missing: bool
    ) -> None:
        self.store, self.method, self.only_missing = store, method, only_missing
        self.tunes_weights = tunes_weights and not only_missing
        self.smooths = smooths and not only_missing
        self.wanted = {
            quantizer.name: quantizer
            for quantizer in store.all_of(Quantizer)
            if not (quantizer.format.fixed_range or (only_missing and quantizer.is_calibrated))
        }
        self.histograms: dict[str, Histogram] = {}  # by name, in the order of a forward
        self.inputs: dict[Key, weights.Inputs] = {}
        self.tokens: dict[Key, tokens.Tokens] = {}
        self.calls: dict[Key, LayerCall] = {}
        self.copies: dict[int, tuple[Tensor, Tensor]] = {}  # by the id of the first
        self.axes: dict[Quantizer, int] = {}  # for pickles of version 1, whose quantizers lack it
        self.values_seen = 0

    def see_tensor(self, quantizer: Quantizer, x: Tensor, axis: int | None) -> None:
        self.values_seen += 0 if quantizer.format.fixed_range else x.numel()
        if quantizer.name not in self.wanted:
            return
        if quantizer.name not in self.histograms:
            axis = quantizer.channel_axis or axis or self.axes.get(quantizer)
            channels = noise.channel_count(quantizer)
            is_split = axis and channels and x.dim() >= -axis and x.shape[axis] == channels
            self.histograms[quantizer.name] = Histogram(channels, axis) if is_split else Histogram()
        histogram = self.histograms[quantizer.name]
        if not histogram.fits(x):
            return  # the layer after it raises
        if not histogram.add(x):
            raise CalibrationError(
                f"{quantizer.name} saw NaN or infinity, so no range was changed. Check the "
                "calibration data, or keep that layer in float with Config(keep_float=[...])."
            )

    def see_layer(self, call: LayerCall) -> None:
        x, key = call.input, key_of(call)
        if call.equalizer is not None:
            self.axes[call.equalizer] = call.layer.layout.channel_axis
        if self.only_missing:
            return
        if key not in self.calls:
            self.calls[key] = self._lasting(call)
        is_used = self.tunes_weights or self.smooths
        if not is_used or call.layer.layout.kind == "embedding" or not x.numel():
            return
        if not x.sum(dtype=torch.float32).isfinite():
            raise CalibrationError(
                f"{call.layer.name} saw NaN or infinity, so nothing was changed. Check the "
                "calibration data."
            )
        with without_autocast(x):
            if self.tunes_weights or call.layer.layout.kind == "linear":
                _add(self.inputs, key, weights.Inputs.of(call))
            if self.smooths and (sums := tokens.Tokens.of(call)):
                _add(self.tokens, key, sums)

    def _lasting(self, call: LayerCall) -> LayerCall:
        """Without its input. A sharded model frees its whole weights after each forward."""

        def kept(tensor: Tensor | None) -> Tensor | None:
            if tensor is None or not distributed.is_running():
                return tensor
            if id(tensor) not in self.copies:
                self.copies[id(tensor)] = tensor, tensor.detach().clone()
            return self.copies[id(tensor)][1]

        changes = {"input": None, "weight": kept(call.weight), "bias": kept(call.bias)}
        if (own := call.norm) is not None:
            affine = map(kept, (own.running_mean, own.running_var, own.weight, own.bias))
            changes["norm"] = norm.FunctionalNorm(*affine, False, 0.0, norm.eps_of(own))  # type: ignore[arg-type, call-arg, assignment]
        return dataclasses.replace(call, **changes)  # type: ignore[arg-type]

    def finish(self, ranks: Ranks, regions: Iterable[Region]) -> None:
        if ranks.are_together:
            self._merge(ranks)
        quantizers, fits = list(self.wanted.values()), list(self.store.all_of(WeightQuantizer))
        if not self.only_missing:
            for weight in fits:
                weight.reset()
            for quantizer in self.store.all_of(Quantizer):
                quantizer.set_smoothing(None)
        with ranks.failing_together(), without_autocast(self.store.header):
            self._set_ranges(costly_to_smooth(regions))
        _agree(quantizers, quantizers, ranks, len(self.calls))
        with ranks.failing_together(), without_autocast(self.store.header):
            self._smooth_tokens()
            self._fit_weights()
        _agree(fits, {call.layer.quantizer for call in self.calls.values()}, ranks, 0)
        if ranks.are_together:
            distributed.merge_ranges(self.store)  # for the marks of usage

    def _merge(self, ranks: Ranks) -> None:
        inputs = {key: each.to("cpu") for key, each in self.inputs.items()}
        everyone = ranks.gather((self.histograms, inputs, self.tokens))
        self.histograms, self.inputs, self.tokens = {}, {}, {}
        for histograms, inputs, token_sums in everyone:
            for name, histogram in histograms.items():
                if self.histograms.setdefault(name, histogram) is not histogram:
                    self.histograms[name].merge(histogram)
            for key, each in inputs.items():
                _add(self.inputs, key, each.to(self.store.header.device))
            for key, sums in token_sums.items():
                _add(self.tokens, key, sums)

    def _set_ranges(self, barred: Collection[Quantizer]) -> None:
        histograms = {self.wanted[name]: each for name, each in self.histograms.items()}
        for histogram in histograms.values() if self.method == "percentile" else ():
            drop_outliers(histogram)
        calls = [call for call in self.calls.values() if call.layer.layout.kind != "embedding"]
        linear = (k for k in self.inputs.keys() & self.calls.keys() if k[1].kind == "linear")
        variances = {self.calls[key].layer: self.inputs[key].variances() for key in linear}
        readers, importances = noise.readers_of(calls, histograms, variances)
        ranges = {q: Ranges(h, q.format.codes, importances.get(q)) for q, h in histograms.items()}
        if self.smooths:
            judged = {q: each for q, each in ranges.items() if q in importances}
            smoothing.balance(calls, readers, histograms, judged, self.method, barred)
        for quantizer, each in ranges.items():
            factors = quantizer.smoothing_factors() if histograms[quantizer].axis else None
            is_set = factors is not None and bool(factors.ne(1).any())  # a device gives ones
            low, high, _ = each.best(self.method, factors.cpu() if is_set else None)  # type: ignore[union-attr]
            quantizer.set_range(low, high)

    def _smooth_tokens(self) -> None:
        """All calls of a weight get the same factors, so that its codes are stored once."""
        totals: dict[object, tokens.Tokens] = {}
        known = [(call, key) for key, call in self.calls.items() if key in self.tokens]
        for call, key in known:
            _add(totals, (id(call.weight), call.layer.layout), self.tokens[key])
        for call, _ in known:
            total = totals[id(call.weight), call.layer.layout]
            call.layer.quantizer.set_smoothing(tokens.best_factors(call, total))

    def _fit_weights(self) -> None:
        uses = defaultdict[object, list[tuple[LayerCall, weights.Inputs | None]]](list)
        for key, call in self.calls.items() if self.tunes_weights else ():
            alike = id(call.weight), call.layer.layout, call.layer.quantizer.format.codes
            uses[alike].append((call, self.inputs.get(key)))
        for each in uses.values():
            weights.fit(each)
        ties.follow_heads(self.calls.values())


def _add(sums: dict[Any, Any], key: object, term: Any) -> None:
    sums[key] = sums[key] + term if key in sums else term


def _agree(modules: Iterable[State], known: Collection[State], ranks: Ranks, merit: int) -> None:
    """Each takes its state from the first rank that knows it, among those of the most merit."""
    if not ranks.are_together:
        return
    by_name = {str(each.name): each for each in modules}
    own = {name: _choices(each) for name, each in by_name.items() if each in known}
    everyone = ranks.gather((merit, -ranks.own, own))
    for *_, choices in sorted(everyone, key=lambda each: each[:2]):
        for name in choices.keys() & by_name.keys():
            by_name[name].load_state_dict(choices[name], strict=False)


def _choices(module: State) -> dict[str, Tensor]:
    return {key: value.cpu() for key, value in module.state_dict().items() if key != "offsets"}
