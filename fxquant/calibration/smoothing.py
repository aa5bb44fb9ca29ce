"""Chooses the factors that move each channel's scale between activations and weights.

SmoothQuant and cross-layer equalization are both that. Some candidates are scored by the noise
that they leave in the next layers' outputs, and the best is kept if it is clearly better than none.
"""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence

import torch
from networkx.utils import UnionFind
from torch import Tensor

from fxquant.calibration import noise
from fxquant.calibration.histogram import Histogram
from fxquant.calibration.noise import Reader, channel_count, holders_of
from fxquant.calibration.ranges import Ranges
from fxquant.layers.quantizer import Quantizer
from fxquant.layers.weighted import LayerCall

# At 0 the columns of the weights become alike, and at 1 the channels of the activations.
_STRENGTHS = (0.3, 0.5, 0.65, 0.8, 1.0)
# A channel with less effect than this share of the others is treated as if it had that much.
_FLOORS = (0.1, 0.5, 0.9)
_HEADROOM = 4  # of such a channel: it may be livelier on other data, or after training
_WIDEST_SPAN = 2.0**12  # each way, which half precision still holds
# The gain in dB that is worth it; and that if it costs an op outside a transformer.
_LEAST_GAIN, _LEAST_COSTLY_GAIN = 0.5, 3.0
_POINTS = 40


def balance(
    calls: Sequence[LayerCall],
    readers: Sequence[Reader],
    histograms: Mapping[Quantizer, Histogram],
    ranges: Mapping[Quantizer, Ranges],
    method: str,
    barred: Collection[Quantizer],
) -> None:
    """``ranges`` has the quantizers that some reader comes after. The ``barred`` get no factors."""
    twins, fixed = _twins(calls)
    fixed |= {holder for quantizer in barred for holder in holders_of(quantizer)}
    # A branch that starts at zero, such as an adapter, says nothing of what it will add.
    fixed |= {h for q, each in ranges.items() if not each.ends.any() for h in holders_of(q)}
    linked, members = UnionFind(), defaultdict[Quantizer, list[Quantizer]](list)
    for quantizer in ranges:
        linked.union(*(twins[holder] for holder in holders_of(quantizer)))
    for quantizer in ranges:
        members[linked[twins[holders_of(quantizer)[0]]]].append(quantizer)
    # With one scale for all its rows, a layer's best inputs depend on its outputs' factors.
    rounds = 1 if all(_has_row_scales(call) for call in calls) else 3
    for quantizers in [*members.values()] * rounds:
        holders = {holder for quantizer in quantizers for holder in holders_of(quantizer)}
        if holders.isdisjoint(fixed) and holders <= set(quantizers):
            own = [reader for reader in readers if reader.call.input_quantizer in quantizers]
            writers = [call for call in calls if call.equalizer in holders]
            stream = _Stream({q: ranges[q] for q in quantizers}, own, twins)
            stream.choose(writers, histograms, method)


def _has_row_scales(call: LayerCall) -> bool:
    return call.layer.quantizer.format.codes.block.separates_rows


def _twins(calls: Sequence[LayerCall]) -> tuple[UnionFind, set[Quantizer]]:
    """A weight is stored once only if all its calls have equal factors, or else none."""
    uses = defaultdict[tuple[int, object], list[tuple[Quantizer, ...]]](list)
    for call in calls:
        before, layout = call.input_quantizer if call.is_smoothed else None, call.layer.layout
        uses[id(call.weight), layout].append(holders_of(before) if before else ())
        if not _has_row_scales(call):
            uses[id(call.weight), None].append((call.equalizer,) if call.equalizer else ())
    twins, fixed = UnionFind(), set[Quantizer]()
    for each in uses.values():
        if len({tuple(map(channel_count, holders)) for holders in each}) > 1:
            fixed.update(*each)
        else:
            for alike in zip(*each, strict=True):
                twins.union(*alike)
    return twins, fixed


class _Stream:
    """The quantizers and layers whose factors are parts of one vector."""

    def __init__(
        self, ranges: Mapping[Quantizer, Ranges], readers: Sequence[Reader], twins: UnionFind
    ) -> None:
        self.ranges, self.readers = ranges, readers
        holders = dict.fromkeys(twins[h] for quantizer in ranges for h in holders_of(quantizer))
        sizes = list(map(channel_count, holders))
        parts = dict(zip(holders, torch.arange(sum(sizes)).split(sizes), strict=True))
        self.size = sum(sizes)
        self.places = {q: torch.cat([parts[twins[h]] for h in holders_of(q)]) for q in ranges}
        self.importance = torch.zeros(self.size, dtype=torch.float64)
        for reader in readers:
            self.importance.index_add_(0, self._inputs_of(reader), reader.importance)

    def _inputs_of(self, reader: Reader) -> Tensor:
        assert reader.call.input_quantizer is not None
        return self.places[reader.call.input_quantizer]

    def choose(
        self, writers: Sequence[LayerCall], histograms: Mapping[Quantizer, Histogram], method: str
    ) -> None:
        candidates = torch.stack([torch.ones(self.size), *self._candidates()])
        if len(candidates) == 1:
            return
        errors = sum(r.weight_noises(candidates[:, self._inputs_of(r)]) for r in self.readers)
        for call in writers:
            if not _has_row_scales(call) and call.input_quantizer in histograms:
                errors = errors + self._writer_noises(call, histograms, candidates)
        assert isinstance(errors, Tensor)
        is_cheap = writers or any(each.is_sequence for each in self.ranges.values())
        errors[0] += self._rounding_noise(method, None)
        best, least = (
            None,
            errors[0] / 10 ** ((_LEAST_GAIN if is_cheap else _LEAST_COSTLY_GAIN) / 10),
        )
        for factors, error in zip(candidates[1:], errors[1:], strict=True):
            if error < least and (error := error + self._rounding_noise(method, factors)) < least:
                best, least = factors, error
        for quantizer, places in self.places.items():
            quantizer.set_smoothing(None if best is None else best[places])

    def _rounding_noise(self, method: str, factors: Tensor | None) -> float:
        return sum(
            ranges.best(method, None if factors is None else factors[self.places[q]], _POINTS).error
            for q, ranges in self.ranges.items()
        )

    def _writer_noises(
        self, call: LayerCall, histograms: Mapping[Quantizer, Histogram], candidates: Tensor
    ) -> Tensor:
        assert call.input_quantizer is not None and call.equalizer is not None
        groups, _, columns, _ = noise.weight_blocks(call).shape
        variances = histograms[call.input_quantizer].variances().expand(groups * columns)
        inputs, places = call.input_factors(), self.places[call.equalizer]
        inputs = torch.ones(len(variances)) if inputs is None else inputs.cpu()
        costs = self.importance[places]
        return noise.weight_noises(call, variances, costs, inputs, candidates[:, places])

    def _candidates(self) -> Iterator[Tensor]:
        """All go by a channel's effect, its peak times its weights, which no factor changes."""
        gains = self.importance.sqrt()
        peaks = torch.zeros(self.size, dtype=torch.float64)
        for quantizer, places in self.places.items():
            own = self.ranges[quantizer].usual_peaks.double()
            if (effects := own * gains[places]).any():
                peaks.scatter_reduce_(0, places, own / effects[effects > 0].quantile(0.9), "amax")
        effects = peaks * gains
        if not (is_live := effects > 0).any():
            return
        gains = gains.clamp_min(gains[is_live].median() / _WIDEST_SPAN)
        floors = effects[is_live].quantile(torch.tensor(_FLOORS).double())
        for strength, floor in [(0.0, floors[0]), *itertools.product(_STRENGTHS, floors)]:
            factors = effects.clamp_min(floor) ** strength / gains
            typical, reach = factors[is_live].median(), (peaks / factors).max()
            enough = (_HEADROOM * peaks / reach).clamp_min(typical)
            factors = factors.where(effects > floor, factors.minimum(enough))
            factors = factors.clamp(typical / _WIDEST_SPAN, typical * _WIDEST_SPAN)
            # The largest value stays as it is, so a range roughly holds with or without them.
            yield (factors * (peaks / factors).max() / peaks.max()).float()
