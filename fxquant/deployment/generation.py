"""Lets Hugging Face's ``generate`` drive a lowered model."""

import copy
import functools
from collections.abc import Callable
from typing import Any

from torch import nn

from fxquant.trace.signature import signature_of
from fxquant.util.torch_private import hook_tables

Function = Callable[..., Any]


def generate_with(model: nn.Module, forward: Function, encode: Function) -> Function:
    """The model's own ``generate``, on a stand-in whose forward and encoder are these."""
    stand_in: Any = _calling(model, forward)
    if getattr(model.config, "is_encoder_decoder", False):
        encoder = _calling(stand_in.get_encoder(), encode)
        vars(stand_in)["get_encoder"] = lambda *_, **__: encoder
    return stand_in.generate


def _calling(module: nn.Module, function: Function) -> nn.Module:
    """Like ``module`` to code that inspects it. Its hooks are in ``function`` already."""
    stand_in, forward = copy.copy(module), functools.partial(function)
    vars(forward)["__signature__"] = signature_of(module.forward)
    vars(stand_in)["forward"] = forward
    for table, name in hook_tables(stand_in):
        table[name] = type(table[name])()
    return stand_in
