"""Measures the memory that tensors take, and keeps it down for large models."""

import contextlib
import ctypes
import gc
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy
import torch
from torch import Tensor, UntypedStorage, nn

from fxquant.util.interrupts import undone_by
from fxquant.util.torch_private import DispatchMode, has_storage
from fxquant.util.values import tensors_in

LARGE, HUGE = 1 << 16, 1 << 24  # counts of values


def untouched_zeros(count: int, dtype: torch.dtype) -> Tensor:
    """The system gives them no memory until they are written to."""
    if count < LARGE or torch.get_default_device().type != "cpu":
        return torch.zeros(count, dtype=dtype)
    return torch.from_numpy(numpy.zeros(count * dtype.itemsize, numpy.uint8)).view(dtype)


def free_copies_of(model: nn.Module) -> None:
    """A prepared copy refers to itself, so its tensors would stay until Python next collects."""
    if sum(parameter.numel() for parameter in model.parameters()) > HUGE:
        gc.collect()
        trim_heap()


def trim_heap() -> None:
    """Glibc keeps what is freed, and places the next large tensor beside the holes."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)


@contextlib.contextmanager
def live_bytes() -> Iterator[Callable[[], int]]:
    """Gives a function that counts what this thread's ops have allocated in the block, and kept."""
    mode = _Allocations()
    with undone_by(mode.stop):
        mode.start()
        yield lambda: sum(storage.nbytes() for storage in mode.storages.values())


class _Allocations(DispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.storages = weakref.WeakValueDictionary[int, UntypedStorage]()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        earlier = _storages((args, kwargs))  # which a view or a write in place returns
        self.storages.update({key: s for key, s in _storages(result).items() if key not in earlier})
        return result


def _storages(value: Any) -> dict[int, UntypedStorage]:
    storages = [each.untyped_storage() for each in tensors_in(value) if has_storage(each)]
    return {id(storage): storage for storage in storages}
