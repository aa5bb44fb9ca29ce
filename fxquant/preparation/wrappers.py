"""A model inside DataParallel or ``torch.compile``: its keys stay, and the wrapper stops acting."""

import inspect
from types import CodeType
from typing import Any

import torch
from torch import nn

from fxquant.errors import ModelError
from fxquant.stored import Stored
from fxquant.util.copying import structural_copy
from fxquant.util.ownership import Owned
from fxquant.util.torch_private import (
    COMPILED_CHILD,
    child_table,
)


class _PassOn(Owned, Stored):
    """A forward that calls the wrapped model, and has its parameters."""

    def __init__(self, inner: nn.Module) -> None:
        self.inner = inner

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.inner.forward, follow_wrapped=False)

    @property
    def __code__(self) -> CodeType:
        return _PassOn.__call__.__code__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.inner(*args, **kwargs)


class _Uncompiled(Stored, nn.Module):
    def __getattr__(self, name: str) -> Any:
        if name in child_table(self) or name.startswith("_"):
            return super().__getattr__(name)
        return getattr(child_table(self)[COMPILED_CHILD], name)


def innermost(model: nn.Module) -> nn.Module:
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return innermost(model.module)
    return (
        innermost(model.get_submodule(COMPILED_CHILD))
        if COMPILED_CHILD in child_table(model)
        else model
    )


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
    elif COMPILED_CHILD in child_table(model):
        wrapper, name = _Uncompiled(), COMPILED_CHILD  # type: ignore[assignment]
        vars(wrapper).update({k: v for k, v in vars(model).items() if not k.startswith("_")})
        wrapper.training = model.training
    else:
        return model
    inner = child_table(wrapper)[name] = disarmed(model.get_submodule(name))
    vars(wrapper)["forward"] = _PassOn(inner)
    return wrapper
