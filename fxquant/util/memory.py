"""Measures how much memory the tensors that a computation has made still take."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch import UntypedStorage

from fxquant.util.interrupts import undone_by
from fxquant.util.torch_private import DispatchMode, has_storage
from fxquant.util.values import tensors_in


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
