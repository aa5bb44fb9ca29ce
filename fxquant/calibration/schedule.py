"""Finds the layers that ``refine`` fits, their order, and whether the activations fit in memory."""

import graphlib
import itertools
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxquant.analysis.listening import listening
from fxquant.calibration import patches
from fxquant.calibration.ranks import Ranks
from fxquant.calibration.ties import tied_pairs
from fxquant.errors import NotCalibratedError
from fxquant.layers.switches import Switches
from fxquant.layers.weighted import LayerCall
from fxquant.spec.layout import Layout
from fxquant.util.memory import live_bytes
from fxquant.util.values import map_leaves

_MOST_COLUMNS = 16384  # the covariance of a wider layer would not fit in memory
# Each batch takes two threads, and OpenMP gives each of those a pool of its own.
_MOST_BATCHES, _MOST_THREADS = 128, 4096
_SAMPLE_SIZE = 251

Key = tuple[str, Layout]  # of a layer, on any rank
Feed = Callable[[int, Any], object]  # runs the model on a batch, given with its index


def key_of(call: LayerCall) -> Key:
    return call.layer.name, call.layer.layout


def copy_of(batch: Any) -> Any:
    """A forward may write to its batch, and a loader may fill the same tensors again."""
    return map_leaves(batch, lambda leaf: leaf.clone() if isinstance(leaf, Tensor) else leaf)


def sample_of(x: Tensor) -> Tensor:
    """Enough values to tell one input from another."""
    return x.flatten()[:: x.numel() // _SAMPLE_SIZE | 1].to("cpu", torch.float32, copy=True)


@dataclass
class Record:
    """What the float model did with one batch, when nothing else ran."""

    batch: Any
    samples: dict[Key, Tensor] = field(default_factory=dict)  # of first inputs, in their order
    seconds: float = 0.0


class Schedule(NamedTuple):
    """It is the same on all ranks."""

    order: list[Key]
    repeated: set[Key]  # one forward calls these more than once
    tables: dict[Key, list[Key]]  # the embeddings that share each tied head's weight
    sizes: dict[Key, int]  # the bytes of a layer's statistics, with its inputs for one batch
    can_cache: bool


class FirstPass:
    """Runs each batch once in float, and keeps them all or none."""

    def __init__(self, max_memory: int) -> None:
        self.spare_memory, self.can_cache = max_memory, True
        self.records: list[Record] = []
        self.orders: dict[tuple[Key, ...], None] = {}  # each distinct one
        self.calls: dict[Key, LayerCall] = {}  # one of each layer, without its input
        self.repeated: set[Key] = set()
        self.input_bytes = Counter[Key]()

    def run(self, switches: Switches, feed: Feed, batches: Iterable[tuple[int, Any]]) -> None:
        most = min(_MOST_BATCHES, _MOST_THREADS // (2 * torch.get_num_threads()))
        for index, batch in batches:
            self._record(switches, feed, index, batch)
            self.can_cache &= self.spare_memory >= 0 and len(self.records) <= most
            if not self.can_cache:
                self.records.clear()

    def _record(self, switches: Switches, feed: Feed, index: int, batch: Any) -> None:
        thread, input_bytes, peak = threading.get_ident(), Counter[Key](), 0

        def see(call: LayerCall) -> None:
            nonlocal peak
            _require_calibration(call)
            key, peak = key_of(call), max(peak, count())
            self.calls.setdefault(key, replace(call, input=None))  # type: ignore[arg-type]
            self.can_cache &= threading.get_ident() == thread  # another cannot be suspended
            input_bytes[key] += call.input.nbytes
            if key in record.samples:
                self.repeated.add(key)
            elif _can_be_fitted(call):
                record.samples[key] = sample_of(call.input)

        with listening(switches, False, see), live_bytes() as count:
            record, kept, start = Record(copy_of(batch)), count(), time.monotonic()
            feed(index, record.batch)
        record.seconds = time.monotonic() - start
        self.records.append(record)
        self.orders[tuple(record.samples)] = None
        self.input_bytes |= input_bytes
        self.spare_memory -= kept + 2 * max(peak - kept, 0)  # in float, and quantized

    def schedule(self, ranks: Ranks) -> Schedule:
        sizes = {
            key: 2 * size + _moment_bytes(self.calls[key]) for key, size in self.input_bytes.items()
        }
        ties = [(key_of(head), key_of(table)) for table, head in tied_pairs(self.calls.values())]
        own = list(self.orders), self.repeated, ties, sizes, self.can_cache
        orders, repeated, all_ties, all_sizes, can_cache = zip(*ranks.gather(own), strict=True)
        order = _merged([each for some in orders for each in some])
        tables: dict[Key, list[Key]] = {}
        for head, table in dict.fromkeys(itertools.chain(*all_ties)):
            if head in order:
                tables.setdefault(head, []).append(table)
        sizes = {key: max(some.get(key, 0) for some in all_sizes) for key in order}
        return Schedule(order, set().union(*repeated), tables, sizes, all(can_cache))


def _require_calibration(call: LayerCall) -> None:
    if (before := call.input_quantizer) is not None and not before.is_calibrated:
        raise NotCalibratedError(
            f"{before.name} has seen no data. Run fxquant.calibrate(prepared, loader) "
            "before refine()."
        )


def _can_be_fitted(call: LayerCall) -> bool:
    if call.layer.layout.kind not in patches.KINDS or not call.weight.numel():
        return False
    rows = call.layer.layout.to_rows(call.weight)
    return rows[0].numel() <= _MOST_COLUMNS and call.layer.quantizer.fits(rows)


def _moment_bytes(call: LayerCall) -> int:
    layout = call.layer.layout
    columns = layout.to_rows(call.weight).shape[1:].numel()
    return 4 * (layout.groups * columns**2 + call.weight.numel())


def _merged(orders: list[tuple[Key, ...]]) -> list[Key]:
    """An order that keeps each of these, since batches may skip layers, as with experts."""
    seen = list(dict.fromkeys(itertools.chain(*orders)))
    sorter = graphlib.TopologicalSorter[Key](dict.fromkeys(seen, ()))
    for order in orders:
        for earlier, later in itertools.pairwise(order):
            sorter.add(later, earlier)
    try:
        return list(sorter.static_order())
    except graphlib.CycleError:  # then some layers miss the batches that reach them late
        return seen
