"""Activation checkpointing runs a function again in backward, where no mode of ours is active."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from fxquant.util.torch_private import checkpoint_entries

_patching = threading.Lock()


@contextlib.contextmanager
def wrapped(decorator: Callable[[Any], Any]) -> Iterator[None]:
    """Decorate each function that this thread checkpoints inside the block."""
    if torch.compiler.is_compiling() or not torch.is_grad_enabled() or not _patching.acquire(False):
        yield
        return
    thread = threading.get_ident()

    def around(original: Callable[..., Any]) -> Callable[..., Any]:
        def start(*args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() == thread and args:
                args = (decorator(args[0]), *args[1:])
            elif threading.get_ident() == thread:
                kwargs["fn"] = decorator(kwargs["fn"])
            return original(*args, **kwargs)

        return start

    with contextlib.ExitStack() as stack:
        stack.callback(_patching.release)
        for owner, name in checkpoint_entries():  # torch has no hook for this
            stack.callback(setattr, owner, name, original := getattr(owner, name))
            setattr(owner, name, around(original))
        yield
