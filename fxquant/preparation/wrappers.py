"""A model inside DataParallel or ``torch.compile``: its keys stay, and the wrapper stops acting."""

import inspect
from typing import Any

import torch
from torch import nn

from fxquant.errors import ModelError
from fxquant.util.copying import Owned, structural_copy

_COMPILED = "_orig_mod"


class _PassOn(Owned):
    """A forward that calls the wrapped model, and has its parameters."""

    def __init__(self, inner: nn.Module) -> None:
        self.inner = inner

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.inner.forward, follow_wrapped=False)

    @property
    def __code__(self) -> Any:
        return _PassOn.__call__.__code__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.inner(*args, **kwargs)


class _Uncompiled(nn.Module):
    def __getattr__(self, name: str) -> Any:
        if name in self._modules or name.startswith("_"):
            return super().__getattr__(name)
        return getattr(self._modules[_COMPILED], name)


def innermost(model: nn.Module) -> nn.Module:
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return innermost(model.module)
    return innermost(model.get_submodule(_COMPILED)) if _COMPILED in model._modules else model


def disarmed(model: nn.Module) -> nn.Module:
    """``model``, or a stand-in for its wrapper that only passes calls on."""
    if isinstance(model, torch.jit.ScriptModule):
        return model
    if isinstance(model, nn.parallel.DistributedDataParallel):
        raise ModelError(
            "auto_prepare() got a DistributedDataParallel model, whose copy would not share "
            "gradients. Prepare before wrapping, or pass inplace=True."
        )
    if isinstance(model, nn.DataParallel):
        wrapper, name = structural_copy(model), "module"
    elif _COMPILED in model._modules:
        wrapper, name = _Uncompiled(), _COMPILED  # type: ignore[assignment]
        vars(wrapper).update({k: v for k, v in vars(model).items() if not k.startswith("_")})
        wrapper.training = model.training
    else:
        return model
    inner = wrapper._modules[name] = disarmed(model.get_submodule(name))
    vars(wrapper)["forward"] = _PassOn(inner)
    return wrapper
