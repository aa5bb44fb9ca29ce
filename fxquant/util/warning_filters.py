"""Warning filters for the current thread alone.

``warnings.catch_warnings`` swaps the process's filters: other threads lose their warnings, and two
blocks that overlap leave the wrong filters behind for good.
"""

import contextlib
import functools
import operator
import threading
import warnings
from collections.abc import Iterator
from typing import Any, Literal

from fxquant.util.interrupts import undone_by


def ignored(category: type[Warning] = Warning) -> contextlib.AbstractContextManager[None]:
    """Inside the block, this thread's warnings of ``category`` are dropped."""
    return _filtered("ignore", category)


def raised(category: type[Warning]) -> contextlib.AbstractContextManager[None]:
    """Inside the block, this thread's warnings of ``category`` are raised as errors."""
    return _filtered("error", category)


class _Matcher(threading.local):
    matches: Any = frozenset[type]().__contains__


class _ThreadCategory(type):
    """A category whose subclasses depend on the thread that asks.

    It answers without running Python code. Otherwise a thread could be paused halfway through the
    list of filters, and skip one when ours is taken out.
    """

    __subclasscheck__: Any = property(operator.attrgetter("matcher.matches"))


@contextlib.contextmanager
def _filtered(action: Literal["ignore", "error"], category: type[Warning]) -> Iterator[None]:
    matcher, filters = _Matcher(), warnings.filters
    ours: Any = _ThreadCategory(category.__name__, (Warning,), {"matcher": matcher})

    def remove() -> None:
        vars(matcher).clear()  # another thread's catch_warnings may hold a copy of the list
        for each in (filters, warnings.filters):
            with contextlib.suppress(ValueError):
                each.remove((action, None, ours, None, 0))  # type: ignore[attr-defined]

    with undone_by(remove):
        matcher.matches = functools.partial(type.__subclasscheck__, category)
        warnings.simplefilter(action, ours)
        yield
