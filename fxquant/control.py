"""Switches for a prepared model."""

import contextlib
from collections.abc import Iterator

from torch import nn

from fxquant.errors import ModelError
from fxquant.runtime.prepared import freeze_norms, root_of, store_of
from fxquant.runtime.store import Store


def trainable_store(prepared: nn.Module, caller: str) -> Store:
    store = store_of(prepared, caller)
    if store.is_converted:
        raise ModelError(f"{caller}() got a converted model. Pass it the prepared one.")
    return store


def freeze(prepared: nn.Module, *, ranges: bool = True, batch_norm: bool = True) -> None:
    """Stop moving the activation ranges and the BatchNorm statistics. It outlasts ``train()``."""
    store = trainable_store(prepared, "freeze")
    if ranges:
        store.switches.observing = False
    if batch_norm:
        store.switches.norms_frozen = True
        freeze_norms(root_of(store))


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
