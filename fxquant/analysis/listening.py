"""Runs a prepared model in eval mode while callbacks watch its quantizers and layers."""

import contextlib
from collections.abc import Callable, Iterator

import torch

from fxquant.layers.weighted import LayerCall
from fxquant.prepared.root import root_of
from fxquant.prepared.store import Store


@contextlib.contextmanager
def evaluating(store: Store) -> Iterator[None]:
    root = root_of(store)
    was_training, modes = root.training, {module: module.training for module in root.modules()}
    try:
        root.eval()
        with torch.no_grad():
            yield
    finally:
        root.train(was_training)
        for module, mode in modes.items():
            module.training = mode


@contextlib.contextmanager
def listening(
    store: Store,
    quantizing: bool,
    on_layer: Callable[[LayerCall], None],
    on_tensor: Callable[..., None] = lambda *_: None,
) -> Iterator[None]:
    switches = store.switches
    before = switches.quantizing, switches.on_layer, switches.on_tensor
    switches.quantizing, switches.on_layer, switches.on_tensor = quantizing, on_layer, on_tensor
    try:
        yield
    finally:
        switches.quantizing, switches.on_layer, switches.on_tensor = before


@contextlib.contextmanager
def undone_on_error(store: Store) -> Iterator[None]:
    saved = {key: tensor.clone() for key, tensor in store.state_dict().items()}
    try:
        yield
    except BaseException:
        store.load_state_dict(saved)
        raise
