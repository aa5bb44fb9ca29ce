"""Follows the values of some tensors through a call, to tell whether they can reach its result."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from fxquant.util.torch_private import DispatchMode
from fxquant.util.values import tensors_in

_OVERWRITING = ("copy_", "fill_", "zero_")


class Influence(DispatchMode):
    """It goes by memory, so that a write through a view counts."""

    def __init__(self, sources: Iterable[Tensor]) -> None:
        super().__init__()
        self.reached = set(map(_memory, sources))
        self.is_read_by_python = False  # which may do anything with the value

    def reaches(self, value: object) -> bool:
        return any(_memory(tensor) in self.reached for tensor in tensors_in(value))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, read = func.overloadpacket.__name__, args
        is_replaced = name in _OVERWRITING and _fills_its_memory(args[0])
        if is_replaced or name.startswith("new_") or name.endswith("_like"):
            read = args[1:]  # of the first, it takes only the shape
        elif name == "native_batch_norm" and args[5]:  # in training it only updates its statistics
            read = args[:3]
        is_reached = self.reaches((read, kwargs))
        results = tensors_in(result := func(*args, **(kwargs or {})))
        self.is_read_by_python |= is_reached and isinstance(result, int | float | complex)
        (self.reached.update if is_reached else self.reached.difference_update)(
            map(_memory, results)
        )
        return result


def _memory(tensor: Tensor) -> int:
    is_plain = tensor.layout is torch.strided and tensor.numel()
    return tensor.untyped_storage().data_ptr() if is_plain else id(tensor)


def _fills_its_memory(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and tensor.nbytes == tensor.untyped_storage().nbytes()
