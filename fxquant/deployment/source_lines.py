"""Finds the user's line for an op, a frame or an error of a model under capture."""

import re
import sys
import traceback
from collections.abc import Iterable
from typing import Any

from torch import fx
from torch.overrides import TorchFunctionMode

from fxquant.prepared.program import traced_from
from fxquant.util.authors import Author, author

Frame = tuple[str, int]  # a file, and a line in it
_TRACE = re.compile(r'File "(.*)", line (\d+), in op$', re.MULTILINE)


def users_line(filename: str, line: int) -> str | None:
    """A line of a graph stands for the line that it was traced from."""
    is_users = author(filename) is Author.USER and not filename.startswith("<")
    return f"{filename}:{line}" if is_users else traced_from(filename, line)


def place_in(stack_trace: str | None) -> str:
    """Such as " at model.py:12", from a captured node's stack trace. Empty if that is unknown."""
    found = _TRACE.search(stack_trace or "")
    return f" at {found[1]}:{found[2]}" if found else ""


def node_at_fault(error: BaseException) -> fx.Node | None:
    """The node that an exporter was working on. Its errors hold that only as text."""
    found, cause = None, error
    while True:
        for frame, _ in traceback.walk_tb(cause.__traceback__):
            nodes = (value for value in frame.f_locals.values() if isinstance(value, fx.Node))
            found = next(nodes, found)
        if cause.__cause__ is None:
            return found
        cause = cause.__cause__


class Lines(TorchFunctionMode):
    """Gives each captured node the user's line as its stack trace, and notes it for each guard.

    Torch would name the code of our graphs, and for a guard only the innermost frame.
    """

    def __init__(self, entry: str) -> None:
        """Frames in the file ``entry``, and those outside them, are not the model's."""
        super().__init__()
        self.entry = entry
        self.guards: list[Any] = []  # torch's list, if a size is free
        self.of_guards: dict[int, str | None] = {}  # by the guard's index

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        frames = ((f.f_code.co_filename, n) for f, n in traceback.walk_stack(sys._getframe()))
        line, known = self.among(frames), len(self.guards)
        file, _, number = (line or "").rpartition(":")
        meta = fx.traceback.get_current_meta()
        meta["stack_trace"] = f'File "{file}", line {number}, in op\n' if line else "unknown"
        try:
            return func(*args, **(kwargs or {}))
        finally:
            meta.pop("stack_trace", None)
            self.of_guards.update(dict.fromkeys(range(known, len(self.guards)), line))

    def among(self, frames: Iterable[Frame]) -> str | None:
        """``frames`` come innermost first."""
        for file, number in frames:
            if file == self.entry:
                break
            if line := users_line(file, number):
                return line
        return None

    def place_of(self, error: BaseException) -> str:
        """Such as " at model.py:12, in forward". Empty if none of the model's code has raised."""
        for frame, number in reversed(list(traceback.walk_tb(error.__traceback__))):
            if frame.f_code.co_filename == self.entry:
                break
            if line := users_line(frame.f_code.co_filename, number):
                return f" at {line}, in {frame.f_code.co_name}"
        return ""

    def of_guard(self, index: int) -> str | None:
        frame = frame_of(self.guards[index])
        return self.of_guards.get(index) or self.among([frame])

    def that_fixes(self, size: int) -> str | None:
        for index, guard in enumerate(self.guards):
            if guard.expr.is_Equality and size in guard.expr.args:
                return self.of_guard(index)
        return None


def frame_of(guard: Any) -> Frame:
    """The innermost one outside torch."""
    frame = guard.sloc.framework_loc
    is_known = isinstance(frame, traceback.FrameSummary)
    return (frame.filename, frame.lineno or 0) if is_known else ("<unknown>", 0)
