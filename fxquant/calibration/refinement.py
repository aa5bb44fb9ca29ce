"""``refine``: rounds each weight so that the layer's output, not the weight, moves least.

Layers are taken in order. Each is fitted from the inputs that the quantized model gives it to the
outputs of the float model, so it also makes up for the errors before it. Its columns are then
rounded one by one, and each one's error is passed on to the rest, as in GPTQ.
"""

import contextlib
from collections.abc import Generator, Iterable, Iterator
from typing import Any

from torch import nn

from fxquant.analysis import batches
from fxquant.analysis.listening import evaluating
from fxquant.calibration.fitting import fit_layer
from fxquant.calibration.lockstep import Interference, Lockstep
from fxquant.calibration.moments import Moments, without_autocast
from fxquant.calibration.ranks import Ranks
from fxquant.calibration.replay import Replay, grouped
from fxquant.calibration.schedule import Feed, FirstPass, Key, copy_of
from fxquant.calibration.ties import follow_heads
from fxquant.calibration.undoing import undone_on_error
from fxquant.errors import CalibrationError, FallbackWarning, warn
from fxquant.prepared import distributed
from fxquant.prepared.parts import Parts, trainable_parts
from fxquant.util import interrupts, randomness


def refine(
    prepared: nn.Module,
    loader: Iterable[Any],
    forward: batches.Forward | None = None,
    *,
    max_batches: int | None = None,
    max_memory: int = 1 << 32,
) -> None:
    """Adapt the rounding of a calibrated model's weights to unlabelled data, as GPTQ does.

    It goes from layer to layer on cached activations, so its time grows linearly with the depth.
    After an error or Ctrl-C the model is as it was. Under ``torch.distributed`` it uses every
    rank's data, if all ranks call it within a minute.

    Args:
        prepared: A calibrated model.
        loader: Yields batches: tensors, ``(x, y)`` pairs or dicts.
        forward: For any other kind of batch, a function that takes the model and a batch. It may
            be called in another thread.
        max_batches: Use only this many.
        max_memory: The bytes that cached activations may take. If they need more, none are
            cached, and ``loader`` is read about a dozen times.

    Raises:
        NotCalibratedError: A quantizer has seen no data.
        CalibrationError: ``loader`` is an iterator, a batch is unusable, or ``max_memory`` is no
            number of bytes.

    Example:
        >>> import torch, fxquant
        >>> model, x = torch.nn.Sequential(torch.nn.Linear(4, 2)), torch.randn(8, 4)
        >>> prepared = fxquant.auto_prepare(model, config=fxquant.Config(weight_bits=4))
        >>> fxquant.calibrate(prepared, [x])
        >>> fxquant.refine(prepared, [x])
    """
    parts = trainable_parts(prepared, "refine")
    batches.refuse_iterator(loader, "refine")
    if not (isinstance(max_memory, int | float) and max_memory >= 0):
        raise CalibrationError(
            f"max_memory is {max_memory!r}. Give a number of bytes, such as 4 << 30 for 4 GiB."
        )
    ranks, model = Ranks.of_those_that_come("refine"), batches.without_ddp(prepared, forward)

    def feed(index: int, batch: Any) -> None:
        with randomness.private(index):  # the same noise in float and quantized
            batches.feed(model, copy_of(batch), forward, index)

    with interrupts.restoring(), undone_on_error(parts.store), evaluating(parts.root):
        first = FirstPass(max_memory)
        with ranks.failing_together():
            numbered = batches.numbered(loader, "Reading", max_batches, ranks.are_together)
            first.run(parts.store.switches, feed, numbered)
        job = _Job(parts, ranks, first, feed, max_memory, loader, max_batches)
        with contextlib.closing(job.steps()) as steps:
            for _ in batches.with_progress(steps, "Refining", len(job.pending)):
                pass


class _Job:
    """All ranks take the same steps."""

    def __init__(
        self,
        parts: Parts,
        ranks: Ranks,
        first: FirstPass,
        feed: Feed,
        max_memory: int,
        loader: Iterable[Any],
        max_batches: int | None,
    ) -> None:
        self.parts, self.ranks, self.feed, self.max_memory = parts, ranks, feed, max_memory
        self.schedule, self.calls = first.schedule(ranks), first.calls
        self.pending = set(self.schedule.order)
        self.records = first.records
        if self.schedule.can_cache:
            self.replay = Replay(parts.store, feed, lambda: [each.batch for each in self.records])
        else:
            self.records.clear()
            self.replay = Replay(parts.store, feed, lambda: batches.limited(loader, max_batches))

    def steps(self) -> Generator[None, None, None]:
        """Yields after each layer."""
        # A tied head goes first, since its rounding is also that of the model's input.
        if heads := self.schedule.tables:
            with self.ranks.failing_together():
                moments = self.replay.float_moments(heads)
            for head in heads:
                self._fit(head, moments.pop(head))
                yield
        if self.schedule.can_cache:
            yield from self._in_lockstep()
        for group in self._groups(self.pending):
            yield from self._replayed(group)

    def _in_lockstep(self) -> Iterator[None]:
        """If the forwards disturb each other, the layers from there on stay pending."""
        # A suspended forward shows only a layer's first call.
        repeated = self._groups(self.pending & self.schedule.repeated)
        groups = {layer: group for group in repeated for layer in group}
        lockstep = Lockstep(self.parts.store.switches, self.feed, self.records, self.pending)
        with lockstep.running(self.parts.root.modules()):
            for layer in filter(self.pending.__contains__, self.schedule.order):
                if not self._advance(lockstep):
                    return
                if layer in groups:
                    yield from self._replayed(groups[layer])
                else:
                    with self.ranks.failing_together():
                        moments = lockstep.moments(layer)
                    self._fit(layer, moments)
                    yield

    def _advance(self, lockstep: Lockstep) -> bool:
        try:
            lockstep.advance()
            reason = ""
        except Interference as interference:
            reason = str(interference)
        if reason := next(filter(None, self.ranks.gather(reason)), ""):
            warn(
                FallbackWarning(
                    f"refine() cannot run the batches side by side: {reason}. Does the forward "
                    "keep state outside its own variables? It now runs whole forwards, which is "
                    "slower. Pass max_memory=0 to do so from the start."
                )
            )
        return not reason

    def _groups(self, layers: set[Key]) -> list[list[Key]]:
        ordered = [layer for layer in self.schedule.order if layer in layers]
        return grouped(ordered, self.schedule.sizes, self.max_memory)

    def _replayed(self, group: list[Key]) -> Iterator[None]:
        with self.ranks.failing_together():
            moments = self.replay.moments(set(group), self.pending)
        for layer in group:
            self._fit(layer, moments.pop(layer))
            yield

    def _fit(self, layer: Key, moments: Moments) -> None:
        """One rank fits the layer to the sums of all, so that all get the very same roundings."""
        self.pending.remove(layer)
        ranks, tables = self.ranks, self.schedule.tables.get(layer, [])
        quantizers = [self.parts.store.weight_quantizer(name) for name, _ in (layer, *tables)]
        own = moments.count, {name: each.shape for name, each in moments.sums.items()}
        counts, shapes = zip(*ranks.gather(own), strict=True)
        if (fitter := next((rank for rank, count in enumerate(counts) if count), None)) is None:
            return
        moments.count = sum(counts)
        for name, shape in shapes[fitter].items() if ranks.are_together else ():
            zeros = quantizers[0].fitted.new_zeros(shape)
            distributed.all_reduce(moments.sums.setdefault(name, zeros), "SUM")
        with ranks.failing_together():
            if ranks.own == fitter and (call := moments.call) is not None:
                with without_autocast(call.weight):
                    fit_layer(call, moments, is_tied=bool(tables))
                follow_heads([call, *(self.calls[key] for key in tables if key in self.calls)])
        for quantizer in quantizers if ranks.are_together else ():
            distributed.broadcast([*quantizer.buffers(), *quantizer.parameters()], fitter)
