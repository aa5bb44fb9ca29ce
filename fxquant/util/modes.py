"""Switches a model's mode, without calling a ``train()`` that starts a training run."""

import inspect
from typing import TypeVar

from torch import nn

from fxquant.util.subclassing import users_class
from fxquant.util.torch_private import child_table

M = TypeVar("M", bound=nn.Module)
_MODE_NAMES = ("mode", "training", "train", "is_train", "is_training", "train_mode", "flag")


def is_facade(module: nn.Module) -> bool:
    """Whether its ``train()`` is no mode switch, as with Ultralytics' ``YOLO``."""
    train = users_class(module).train
    if train is nn.Module.train:
        return False
    _, *parameters = inspect.signature(train).parameters.values()
    if not parameters:
        return True
    first, *others = parameters
    if first.kind is first.VAR_POSITIONAL:
        return False
    is_flag = first.default is first.empty or isinstance(first.default, bool)
    is_named = first.name in _MODE_NAMES or (first.default is True and not others)
    return not (is_flag and is_named)


def set_mode(module: M, training: bool) -> M:
    if not any(map(is_facade, module.modules())):
        module.train(True) if training else module.eval()
        return module
    module.training = training
    for child in filter(lambda child: child is not None, child_table(module).values()):
        set_mode(child, training)
    return module
