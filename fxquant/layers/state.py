"""Our state is tensors of a fixed shape, written in place, and any mean of valid states is valid.

For that, a value that starts unset is *weighted*: it is stored multiplied by a weight, which is 0
while it is unset and 1 once it is set. Averaging with "unset" shrinks both alike, so their
quotient stays.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from fxquant.stored import Stored
from fxquant.util.torch_private import ModuleEvents, buffer_table

# A bool on the host. Elsewhere a 0-d tensor, so that nothing waits for a device.
Flag = bool | Tensor
LEAST_WEIGHT = 1e-30


class State(ModuleEvents, Stored, nn.Module):
    """Its tensors follow the model from device to device, but not to a lower precision."""

    def on_move(self, convert: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
        def move(tensor: Tensor) -> Tensor:
            moved = convert(tensor)
            return moved if moved.dtype == tensor.dtype else tensor.to(moved.device)

        return move

    def own(self, name: str) -> Tensor:
        """A buffer, for the hot path: as an attribute it takes several times as long to find."""
        return buffer_table(self)[name]


def zeros(length: int) -> Tensor:
    return torch.zeros(length, dtype=torch.float32)


def is_on_host(x: Tensor) -> bool:
    """Whether reading a tensor as Python numbers is free: no device to wait for, no compiler."""
    return x.is_cpu and not torch.compiler.is_compiling()


def write(state: Tensor, start: int, values: Sequence[float]) -> None:
    """Set some entries from Python numbers, in any autograd mode, and without a transfer."""
    if is_on_host(state):
        state.numpy()[start : start + len(values)] = values
    else:
        for index, value in enumerate(values, start):
            state[index].fill_(value)


def select(flag: Flag, if_true: Tensor, if_false: Tensor) -> Tensor:
    if isinstance(flag, Tensor):
        return torch.where(flag, if_true, if_false)
    return if_true if flag else if_false


def factors_in(weighted: Tensor | None) -> Tensor | None:
    """Of smoothing factors that are stored with their weight last. None if known to be unset."""
    if weighted is None:
        return None
    weight = weighted[-1]
    if is_on_host(weighted):
        return weighted[:-1] / weight if weight.item() > 0 else None
    return torch.where(weight > 0, weighted[:-1] / weight, 1.0)


def store_factors(weighted: Tensor | None, factors: Tensor | None) -> None:
    if weighted is not None:
        weighted.fill_(factors is not None)
        if factors is not None:
            weighted[: len(factors)] = factors
