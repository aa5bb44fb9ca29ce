"""Undoes temporary changes even if Ctrl-C cuts their ``with`` block short.

Python may raise KeyboardInterrupt on entering ``__exit__``, or halfway through a ``finally``, and
the rest of that clean-up is then skipped. So each change is logged, and an outer block undoes it.
"""

import threading
from collections.abc import Callable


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


def _unwind(depth: int) -> None:
    log = _thread.log
    while len(log) > depth:
        try:
            log[-1].undo()
        except Exception:
            log.pop()  # it would fail again. An interrupted one stays, for another try.
            raise
        log.pop()
