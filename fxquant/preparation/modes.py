"""Copies of a module in eval and train mode, and whether its graphs can differ between them."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from fxquant.trace.tracer import Trace
from fxquant.util.copying import stand_in, structural_copy
from fxquant.util.memory import LARGE, untouched_zeros
from fxquant.util.modes import set_mode


def in_each_mode(module: nn.Module) -> Iterator[nn.Module]:
    """Copies in eval mode, then in train mode. A train() of the user's own may write to tensors."""
    for mode in (False, True):
        clones = overrides_train(module)
        pairs = [(each, _blank(each)) for each in module.parameters() if clones and _is_large(each)]
        twin = set_mode(structural_copy(module, clone=clones, bare=True, stand_ins=pairs), mode)
        for original, blank in pairs:  # from here on they are only read
            if (blank.shape, blank.dtype, blank.is_cpu) == (original.shape, original.dtype, True):
                blank.data = original.detach()
        yield twin


def _is_large(parameter: Tensor) -> bool:
    is_plain = type(parameter) is nn.Parameter and parameter.layout is torch.strided
    return is_plain and parameter.is_cpu and parameter.numel() > LARGE


def _blank(parameter: Tensor) -> Tensor:
    zeros = untouched_zeros(parameter.numel(), parameter.dtype)
    return stand_in(parameter, zeros.view(parameter.shape))


def overrides_train(module: nn.Module) -> bool:
    return any(
        "train" in vars(cls) and not cls.__module__.startswith(("torch.", "fxquant."))
        for kind in {type(inner) for inner in module.modules()}
        for cls in kind.__mro__
    )


def reads_mode(traced: Trace) -> bool:
    return bool(traced.guards.modes())
