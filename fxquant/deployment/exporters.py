"""Runs torch's exporters in a process that other threads share."""

import contextlib
import gc
import logging
import threading
from collections.abc import Iterator

from fxquant.util import warning_filters

# torch.export patches globals and is not re-entrant. Nor is a model's check safe beside it.
ONE_AT_A_TIME = threading.RLock()


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """The exporters warn of their own internals, which a user can do nothing about."""
    thread = threading.get_ident()

    def is_shown(record: logging.LogRecord) -> bool:
        return record.levelno > logging.WARNING or threading.get_ident() != thread

    def unmute(handler: logging.Handler) -> None:
        handler.filters = [each for each in handler.filters if each is not is_shown]

    with contextlib.ExitStack() as undo, warning_filters.ignored():
        for handler in _log_handlers():
            undo.callback(unmute, handler)
            handler.filters = [*handler.filters, is_shown]  # another thread may be reading it
        if gc.isenabled():  # they make so many objects that collecting would take most of the time
            undo.callback(gc.enable)
            gc.disable()
        yield


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """Takes the lock, and hides the objects that exist by now from the garbage collector.

    Each copy of a model would have it walk all that the process has imported.
    """
    with ONE_AT_A_TIME, contextlib.ExitStack() as undo:
        if not gc.get_freeze_count():  # or the program has frozen its own, which must stay so
            undo.callback(gc.unfreeze)
            gc.freeze()
        yield


def _log_handlers() -> set[logging.Handler]:
    loggers = [logging.root, *logging.root.manager.loggerDict.values()]
    handlers = {handler for logger in loggers for handler in getattr(logger, "handlers", ())}
    return handlers | ({logging.lastResort} if logging.lastResort else set())
