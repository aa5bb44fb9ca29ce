"""Turns pruned and parametrized weights into plain ones, on the copy that is being converted."""

from torch import nn
from torch.nn.utils import parametrize

from fxquant.trace import primitives
from fxquant.util import torch_private
from fxquant.util.torch_private import (
    buffer_table,
    child_table,
    forward_pre_hooks,
    parameter_table,
)


def bake_computed_weights(root: nn.Module) -> bool:
    """Returns whether there were any."""
    inner = [module for module in root.modules() if module is not root]
    return sum(_bake_hooks(module) | _bake_parametrizations(module) for module in inner) > 0


def _bake_hooks(module: nn.Module) -> bool:
    hooks = forward_pre_hooks(module)
    names = {key: name for key, hook in hooks.items() if (name := torch_private.rebuilt_by(hook))}
    for key, name in names.items():
        value = primitives.hooked_weight(module, name)
        del hooks[key], vars(module)[name]
        for suffix in ("_orig", "_mask", "_g", "_v", "_u"):
            parameter_table(module).pop(name + suffix, None)
            buffer_table(module).pop(name + suffix, None)
        parameter_table(module)[name] = nn.Parameter(value)
    if names:
        torch_private.remove_spectral_norm_state_hooks(module)
    return bool(names)


def _bake_parametrizations(module: nn.Module) -> bool:
    # Torch's own remove_parametrizations changes the class, which the user's model shares.
    if not parametrize.is_parametrized(module):
        return False
    values = {
        name: getattr(module, name)
        for name in child_table(module.get_submodule("parametrizations"))
    }
    module.__class__ = parametrize.type_before_parametrizations(module)
    del child_table(module)["parametrizations"]
    torch_private.remove_load_hooks(module)
    parameter_table(module).update({name: nn.Parameter(value) for name, value in values.items()})
    return True
