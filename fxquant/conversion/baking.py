"""Turns pruned and parametrized weights into plain ones, on the copy that is being converted."""

from torch import nn
from torch.nn.utils import parametrize

from fxquant.prepared.root import root_of
from fxquant.prepared.store import Store
from fxquant.trace import primitives


def bake_computed_weights(store: Store) -> None:
    root = root_of(store)
    changed = [
        _bake_hooks(module) | _bake_parametrizations(module)
        for module in list(root.modules())
        if module is not root
    ]
    if any(changed):  # the graphs still compute those weights
        for region in store.regions.values():
            region.was_built = bool(region.variants)
            region.variants = []


def _bake_hooks(module: nn.Module) -> bool:
    hooks = module._forward_pre_hooks
    names = {key: name for key, hook in hooks.items() if (name := primitives.rebuilt_by(hook))}
    for key, name in names.items():
        value = primitives.hooked_weight(module, name)
        del hooks[key], vars(module)[name]
        for suffix in ("_orig", "_mask", "_g", "_v", "_u"):
            module._parameters.pop(name + suffix, None)
            module._buffers.pop(name + suffix, None)
        module._parameters[name] = nn.Parameter(value)
    for hook_table in (
        (module._state_dict_hooks, module._load_state_dict_pre_hooks) if names else ()
    ):
        for key, hook in list(hook_table.items()):
            if "SpectralNorm" in type(getattr(hook, "hook", hook)).__name__:
                del hook_table[key]
    return bool(names)


def _bake_parametrizations(module: nn.Module) -> bool:
    # Torch's own remove_parametrizations changes the class, which the user's model shares.
    if not parametrize.is_parametrized(module):
        return False
    values = {
        name: getattr(module, name) for name in module.get_submodule("parametrizations")._modules
    }
    module.__class__ = parametrize.type_before_parametrizations(module)
    del module._modules["parametrizations"]
    module._load_state_dict_pre_hooks.clear()
    module._parameters.update({name: nn.Parameter(value) for name, value in values.items()})
    return True
