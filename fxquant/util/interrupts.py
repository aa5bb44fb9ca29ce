"""Undoes temporary changes even if Ctrl-C cuts their ``with`` block short.

Python may raise KeyboardInterrupt on entering ``__exit__``, or halfway through a ``finally``, and
the rest of that clean-up is then skipped. So each change is logged, and an outer block undoes it.
"""

import contextlib
import sys
import threading
import traceback
from collections.abc import Callable

import torch

from fxquant.util import torch_private


class _Thread(threading.local):
    def __init__(self) -> None:
        self.log: list[undone_by] = []


_thread = _Thread()


class undone_by:
    """A block that ends with ``undo()``. Make the change inside it.

    ``undo`` must be right also if the change was not made, or has been undone in part.
    """

    def __init__(self, undo: Callable[[], object]) -> None:
        self.undo = undo

    def __enter__(self) -> None:
        _thread.log.append(self)

    def __exit__(self, *error: object) -> None:
        if self in _thread.log:  # or an outer block has undone it
            _unwind(_thread.log.index(self))


class restoring:
    """If Ctrl-C ends this block, the thread is left as the block found it.

    That covers torch's own ``with`` blocks, which have the same gaps. This one has none: when it
    ends without an interrupt, it has nothing to do.
    """

    depth = -1  # until it is entered outside torch's compiler, which may give up halfway

    def __enter__(self) -> None:
        if not torch.compiler.is_dynamo_compiling():
            self.depth, self.handled = len(_thread.log), sys.exception()
            self.has_grad, self.modes = torch.is_grad_enabled(), torch_private.function_modes()

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error is None or self.depth < 0 or torch.compiler.is_dynamo_compiling():
            return
        errors = []  # a block that was cut short may make the next one fail
        while error is not None and error is not self.handled:
            errors.append(error)
            error = error.__context__
        interrupt = next((each for each in errors if isinstance(each, KeyboardInterrupt)), None)
        if interrupt is None:
            return
        for each in reversed(errors):
            _release_blocks(each)
        _unwind(self.depth)
        torch_private.set_function_modes(self.modes)
        torch.set_grad_enabled(self.has_grad)
        if interrupt is not errors[0]:
            raise interrupt from None


def _release_blocks(error: BaseException) -> None:
    """A context manager that the traceback keeps alive would clean up at some later moment."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_code.co_name in ("__enter__", "__exit__"):
            with contextlib.suppress(RuntimeError):  # it is still running
                frame.clear()
                frame.f_locals  # noqa: B018 - this updates the copy that a debugger has made


def _unwind(depth: int) -> None:
    log = _thread.log
    while len(log) > depth:
        try:
            log[-1].undo()
        except Exception:
            log.pop()  # it would fail again. An interrupted one stays, for another try.
            raise
        log.pop()
