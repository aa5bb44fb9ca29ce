"""Keeps each batch's forward suspended at the next layer to fit, in float and quantized.

What a suspended forward holds are the cached activations. So each layer runs twice for each batch
however deep the model is, and it does not matter whether a graph or Python code calls it.
"""

import contextlib
import functools
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from fxquant.analysis.listening import listening
from fxquant.calibration.moments import Moments
from fxquant.calibration.schedule import Feed, Key, Record, key_of, sample_of
from fxquant.errors import first_line
from fxquant.layers.switches import Switches
from fxquant.layers.weighted import LayerCall
from fxquant.util.interrupts import undone_by
from fxquant.util.suspension import Suspendable

_TOLERANCE = 1e-3  # for kernels that do not repeat exactly
_LEAST_PATIENCE, _PATIENCE_IN_FORWARDS = 30.0, 20  # in seconds, for a step from layer to layer
_cuda = torch.backends.cuda
# Settings of the whole process that forwards change for a block, as getters and setters.
_SETTINGS: tuple[tuple[Any, Any], ...] = (
    (_cuda.flash_sdp_enabled, _cuda.enable_flash_sdp),
    (_cuda.mem_efficient_sdp_enabled, _cuda.enable_mem_efficient_sdp),
    (_cuda.math_sdp_enabled, _cuda.enable_math_sdp),
    (_cuda.cudnn_sdp_enabled, _cuda.enable_cudnn_sdp),
    (torch.get_default_dtype, torch.set_default_dtype),
    *(
        (functools.partial(getattr, backend, name), functools.partial(setattr, backend, name))
        for backend, name in (
            (torch.backends.cudnn, "enabled"),
            (torch.backends.cudnn, "benchmark"),
            (torch.backends.cudnn, "deterministic"),
            (torch.backends.mkldnn, "enabled"),
        )
    ),
)


class Interference(Exception):
    """The forwards disturb each other, as they do if they keep activations in the model."""


class _Forward:
    def __init__(self, feed: Feed, index: int, record: Record, quantizing: bool) -> None:
        self.index, self.record, self.quantizing = index, record, quantizing
        self.task = Suspendable(functools.partial(feed, index, record.batch))
        self.call: LayerCall | None = None  # at which it is suspended
        self.patience = _LEAST_PATIENCE + _PATIENCE_IN_FORWARDS * record.seconds


class Lockstep:
    """A forward stops at each layer in ``pending``, from which the caller removes those it fits."""

    def __init__(
        self, switches: Switches, feed: Feed, records: list[Record], pending: set[Key]
    ) -> None:
        self.switches, self.pending, self.is_finishing = switches, pending, False
        self.pairs = [
            (_Forward(feed, index, record, False), _Forward(feed, index, record, True))
            for index, record in enumerate(records)
        ]
        self.forwards = {each.task.thread: each for pair in self.pairs for each in pair}

    @contextlib.contextmanager
    def running(self, modules: Iterable[nn.Module]) -> Iterator[None]:
        """No thread outlives this block."""
        with (
            _settings_kept(modules),
            listening(self.switches, False, self._see),
            undone_by(self._cancel),
        ):
            yield
            self._finish()

    def advance(self) -> None:
        """Take each forward to its next pending layer, or to its end."""
        for forward in self.forwards.values():
            is_waiting = forward.call is not None and key_of(forward.call) in self.pending
            if not (is_waiting or forward.task.is_done):
                has_stopped = self._resume(forward)
                _check(forward, has_stopped)

    def moments(self, layer: Key) -> Moments:
        """Over the forwards that wait at this layer."""
        moments = Moments()
        for pair in self.pairs:
            wanted, given = (
                each.call if each.call and key_of(each.call) == layer else None for each in pair
            )
            if given is not None:
                moments.add_pair(wanted, given)
        return moments

    def _see(self, call: LayerCall) -> None:
        if (forward := self.forwards.get(threading.current_thread())) is None:
            return
        forward.task.end_if_cancelled()
        if key_of(call) in self.pending and not self.is_finishing:
            forward.call = call
            forward.task.suspend()
            forward.call = None

    def _resume(self, forward: _Forward) -> bool:
        self.switches.hold(forward.quantizing, False)
        has_stopped = forward.task.resume(forward.patience)
        if not isinstance(forward.task.error, Exception | None):
            raise forward.task.error
        return has_stopped

    def _finish(self) -> None:
        """A forward that is cut short may leave the model's own state half done."""
        self.is_finishing = True
        for forward in reversed(self.forwards.values()):
            if forward.call is not None and not forward.task.is_running:
                self._resume(forward)

    def _cancel(self) -> None:
        # One that still runs may be waiting for a lock that a suspended one holds.
        for forward in sorted(self.forwards.values(), key=lambda each: each.task.is_running):
            forward.task.cancel(forward.patience)


def _check(forward: _Forward, has_stopped: bool) -> None:
    """In float it must do just what it did alone."""
    batch = f"batch {forward.index}"
    if not has_stopped:
        raise Interference(f"{batch} has stood still for {forward.patience:.0f} s, as at a lock")
    if (error := forward.task.error) is not None:
        raise Interference(f"{batch} fails ({first_line(error.__cause__ or error)})")
    if forward.quantizing or (call := forward.call) is None:
        return
    found, expected = sample_of(call.input), forward.record.samples.get(key_of(call))
    if (
        expected is None
        or expected.shape != found.shape
        or (found - expected).norm() > _TOLERANCE * expected.norm()
    ):
        raise Interference(f"{call.layer.name} gets another input than when {batch} runs alone")


def _settings_kept(modules: Iterable[nn.Module]) -> undone_by:
    """Forwards that each save a value, change it and put it back do so out of turn."""
    settings = [get() for get, _ in _SETTINGS]
    attributes = [(vars(module), dict(vars(module))) for module in modules]

    def restore() -> None:
        for (get, put), value in zip(_SETTINGS, settings, strict=True):
            if get() != value:
                put(value)
        for table, earlier in attributes:
            table.update({name: value for name, value in earlier.items() if name in table})

    return undone_by(restore)
