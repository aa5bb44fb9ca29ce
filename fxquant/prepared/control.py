"""Switches for a prepared model."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from torch import nn

from fxquant.errors import ConfigError, ModelError
from fxquant.prepared import toggles
from fxquant.prepared.root import store_of
from fxquant.prepared.store import Store


def trainable_store(prepared: nn.Module, caller: str) -> Store:
    store = store_of(prepared, caller)
    if store.is_converted:
        raise ModelError(f"{caller}() got a converted model. Pass it the prepared one.")
    return store


def freeze(prepared: nn.Module, *, ranges: bool = True, batch_norm: bool = True) -> None:
    """Stop moving the activation ranges and the BatchNorm statistics. It outlasts ``train()``."""
    store = trainable_store(prepared, "freeze")
    if ranges:
        toggles.disable_observer(store)
    if batch_norm:
        toggles.freeze_batch_norm(store)


@contextlib.contextmanager
def disabled(prepared: nn.Module) -> Iterator[None]:
    """Inside this block the model computes in float, and no range moves."""
    switches = trainable_store(prepared, "disabled").switches
    before = switches.quantizing, switches.observing
    switches.quantizing = switches.observing = False
    try:
        yield
    finally:
        switches.quantizing, switches.observing = before


@dataclass(frozen=True)
class Schedule:
    """When, in steps or epochs, quantizing starts and the statistics and ranges freeze.

    It keeps no count of its own, so a resumed run needs nothing from it.
    """

    start: int = 0  # until then the model trains in float, and its ranges move
    freeze_batch_norm: int | None = None
    freeze_ranges: int | None = None

    def __post_init__(self) -> None:
        if self.freeze_ranges is not None and self.freeze_ranges < 1:
            raise ConfigError(
                "freeze_ranges must be 1 or more. To keep calibrated ranges, call fxquant.freeze."
            )

    def apply(self, prepared: nn.Module, now: int) -> None:
        """Call it at the start of each step or epoch."""
        store = trainable_store(prepared, "Schedule.apply")
        store.switches.quantizing = now >= self.start
        norms, ranges = (
            at is not None and now >= at for at in (self.freeze_batch_norm, self.freeze_ranges)
        )
        if (norms and not store.switches.norms_frozen) or ranges:
            freeze(prepared, ranges=ranges, batch_norm=norms)


def range_parameters(prepared: nn.Module) -> list[nn.Parameter]:
    """The parameters that ``Config(learn_ranges=True)`` adds, for an optimizer made earlier."""
    return list(trainable_store(prepared, "range_parameters").parameters())
