"""Activation checkpointing runs a function again in backward, where no mode of ours is active.

Torch has no hook for that. So its entry points are wrapped for as long as any thread needs it, and
they pass other threads' calls on unchanged.
"""

import contextlib
import inspect
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from fxquant.util.interrupts import undone_by
from fxquant.util.torch_private import checkpoint_entries

Decorator = Callable[[Any], Any]
_INHERITED = object()

_lock = threading.Lock()
_blocks: dict[object, tuple[int, Decorator]] = {}  # the open ones, each with its thread
_originals: dict[tuple[object, str], object] = {}


@contextlib.contextmanager
def wrapped(decorator: Decorator) -> Iterator[None]:
    """Decorate each function that this thread checkpoints inside the block."""
    # Not is_compiling(), which is also true while another thread compiles or exports.
    if torch.compiler.is_dynamo_compiling() or not torch.is_grad_enabled():
        yield
        return
    block = object()
    with undone_by(lambda: _close(block)):
        _open(block, decorator)
        yield


def _open(block: object, decorator: Decorator) -> None:
    with _lock:
        _blocks[block] = threading.get_ident(), decorator
        if _originals:
            return
        for owner, name in checkpoint_entries():
            _originals[owner, name] = vars(owner).get(name, _INHERITED)
            entry = getattr(owner, name)
            is_method = inspect.ismethod(entry)  # of a class, whose subclasses must stay bound
            wrapper = classmethod(_around(entry.__func__, 1)) if is_method else _around(entry, 0)
            setattr(owner, name, wrapper)


def _close(block: object) -> None:
    with _lock:
        _blocks.pop(block, None)
        if _blocks:
            return
        for (owner, name), original in _originals.items():
            if original is not _INHERITED:
                setattr(owner, name, original)
            elif name in vars(owner):
                delattr(owner, name)
        _originals.clear()


def _around(entry: Callable[..., Any], position: int) -> Callable[..., Any]:
    def start(*args: Any, **kwargs: Any) -> Any:
        if len(args) > position:
            args = (*args[:position], _decorated(args[position]), *args[position + 1 :])
        else:
            kwargs["fn"] = _decorated(kwargs["fn"])
        return entry(*args, **kwargs)

    return start


def _decorated(function: Callable[..., Any]) -> Callable[..., Any]:
    for thread, decorator in reversed(list(_blocks.values())):
        if thread == threading.get_ident():
            function = decorator(function)
    return function
