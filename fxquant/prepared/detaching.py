"""Takes all that preparation has added off a model."""

from types import MethodType

from torch import nn

from fxquant.prepared.parts import PARTS
from fxquant.prepared.region import Region
from fxquant.prepared.store import STORE
from fxquant.util.copying import structural_copy
from fxquant.util.subclassing import users_class
from fxquant.util.torch_private import child_table, load_pre_hooks


def float_copy(model: nn.Module) -> nn.Module:
    """The float model that a prepared one, or a part of it, is now. They share their tensors."""
    copy = structural_copy(model, bare=True)
    for module in list(copy.modules()):
        detach(module)
    return copy


def detach(module: nn.Module) -> None:
    """Of this module alone, and in place."""
    attributes = vars(module)
    if isinstance(region := attributes.get("forward"), Region):
        attributes["forward"] = region.detached()
    if attributes.get("forward") == MethodType(type(module).forward, module):
        del attributes["forward"]
    attributes.pop(STORE, None)
    attributes.pop(PARTS, None)
    child_table(module).pop(STORE, None)
    load_pre_hooks(module).pop(STORE, None)
    module.__class__ = users_class(module)
