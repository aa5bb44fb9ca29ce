"""Measures a group of layers by running whole forwards, where suspended ones will not do."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from fxquant.analysis.listening import listening
from fxquant.calibration.moments import Moments
from fxquant.calibration.schedule import Feed, Key, key_of
from fxquant.layers.weighted import LayerCall
from fxquant.prepared.store import Store
from fxquant.util.interrupts import undone_by

_PASSES = 12  # a fixed number keeps the time linear in the depth
_LEAST_MEMORY = 1 << 30


def grouped(layers: list[Key], sizes: dict[Key, int], max_memory: int) -> list[list[Key]]:
    """Runs of neighbours, each for one pass over the data."""
    groups: list[list[Key]] = []
    length, limit, total = math.ceil(len(layers) / _PASSES), max(max_memory, _LEAST_MEMORY), 0
    for layer in layers:
        total += sizes[layer]
        if not groups or len(groups[-1]) == length or total > limit:
            groups.append([])
            total = sizes[layer]
        groups[-1].append(layer)
    return groups


@dataclass
class Replay:
    store: Store
    feed: Feed
    batches: Callable[[], Iterable[Any]]

    def moments(self, layers: Collection[Key], pending: Collection[Key]) -> dict[Key, Moments]:
        """The weights in ``pending`` stay exact: no layer may make up for an error that will go."""
        moments = {layer: Moments() for layer in layers}
        for index, batch in enumerate(self.batches()):
            floats = self._calls(layers, False, index, batch)
            with self._not_rounding(pending):
                quantized = self._calls(layers, True, index, batch)
            for layer, calls in quantized.items():
                wanted = iter(floats[layer])
                for given in calls:
                    moments[layer].add_pair(next(wanted, None), given)
        return moments

    def float_moments(self, layers: Collection[Key]) -> dict[Key, Moments]:
        moments = {layer: Moments() for layer in layers}
        for index, batch in enumerate(self.batches()):
            for layer, calls in self._calls(layers, False, index, batch).items():
                for call in calls:
                    moments[layer].add_float_call(call)
        return moments

    def _calls(
        self, layers: Collection[Key], quantizing: bool, index: int, batch: Any
    ) -> dict[Key, list[LayerCall]]:
        calls: dict[Key, list[LayerCall]] = defaultdict(list)

        def see(call: LayerCall) -> None:
            if key_of(call) in layers:
                calls[key_of(call)].append(replace(call, input=call.input.clone()))

        with listening(self.store.switches, quantizing, see):
            self.feed(index, batch)
        return calls

    @contextlib.contextmanager
    def _not_rounding(self, layers: Collection[Key]) -> Iterator[None]:
        quantizers = [self.store.weight_quantizer(name) for name, _ in layers]

        def restore() -> None:
            for quantizer in quantizers:
                vars(quantizer).pop("is_rounding", None)

        with undone_by(restore):
            for quantizer in quantizers:
                quantizer.is_rounding = False
            yield
