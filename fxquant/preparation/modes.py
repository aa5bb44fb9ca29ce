"""Copies of a module in eval and train mode, and whether its graphs can differ between them."""

from collections.abc import Iterator

from torch import nn

from fxquant.trace.tracer import Trace
from fxquant.util.copying import structural_copy
from fxquant.util.modes import set_mode


def in_each_mode(module: nn.Module) -> Iterator[nn.Module]:
    """Copies in eval mode, then in train mode. A train() of the user's own may write to tensors."""
    for mode in (False, True):
        twin = structural_copy(module, clone=overrides_train(module), bare=True)
        set_mode(twin, mode)
        yield twin


def overrides_train(module: nn.Module) -> bool:
    return any(
        "train" in vars(cls) and not cls.__module__.startswith(("torch.", "fxquant."))
        for kind in {type(inner) for inner in module.modules()}
        for cls in kind.__mro__
    )


def reads_mode(traced: Trace) -> bool:
    return bool(traced.guards.modes())
