"""Runs a prepared model in eval mode while callbacks watch its quantizers and layers."""

import contextlib
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from fxquant.layers.quantizer import Quantizer
from fxquant.layers.switches import Switches
from fxquant.layers.weighted import LayerCall


@contextlib.contextmanager
def evaluating(root: nn.Module) -> Iterator[None]:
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
    switches: Switches,
    quantizing: bool,
    on_layer: Callable[[LayerCall], None],
    on_tensor: Callable[[Quantizer, Tensor, int | None], None] = lambda *_: None,
) -> Iterator[None]:
    before = switches.on_layer, switches.on_tensor
    switches.on_layer, switches.on_tensor = on_layer, on_tensor
    try:
        with switches.held_at(quantizing, observing=False):
            yield
    finally:
        switches.on_layer, switches.on_tensor = before
