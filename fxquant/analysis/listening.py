"""Runs a prepared model in eval mode while callbacks watch its quantizers and layers."""

import contextlib
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from fxquant.layers.quantizer import Quantizer
from fxquant.layers.switches import Switches
from fxquant.layers.weighted import LayerCall
from fxquant.util.interrupts import undone_by
from fxquant.util.modes import set_mode


@contextlib.contextmanager
def evaluating(root: nn.Module) -> Iterator[None]:
    was_training, modes = root.training, {module: module.training for module in root.modules()}

    def restore() -> None:
        set_mode(root, was_training)
        for module, mode in modes.items():
            module.training = mode

    with undone_by(restore), torch.no_grad():
        set_mode(root, False)
        yield


@contextlib.contextmanager
def listening(
    switches: Switches,
    quantizing: bool,
    on_layer: Callable[[LayerCall], None],
    on_tensor: Callable[[Quantizer, Tensor, int | None], None] = lambda *_: None,
) -> Iterator[None]:
    before = switches.on_layer, switches.on_tensor

    def restore() -> None:
        switches.on_layer, switches.on_tensor = before

    with undone_by(restore), switches.held_at(quantizing, observing=False):
        switches.on_layer, switches.on_tensor = on_layer, on_tensor
        yield
