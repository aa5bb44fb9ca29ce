"""Finds the user's line for a stack frame of a model under capture."""

from traceback import FrameSummary, extract_stack
from typing import Any

from torch.overrides import TorchFunctionMode

from fxquant.prepared.program import traced_from
from fxquant.util.authors import Author, author


def users_line(frame: object) -> str | None:
    """A line of a graph stands for the line that it was traced from."""
    if not isinstance(frame, FrameSummary):
        return None
    if author(frame.filename) is Author.USER and not frame.filename.startswith("<"):
        return f"{frame.filename}:{frame.lineno}"
    return traced_from(frame.filename, frame.lineno or 0)


class GuardLines(TorchFunctionMode):
    """Notes the user's line of each op that takes something about a free size for granted.

    Torch notes only the innermost frame outside itself, which inside an op may be one of ours.
    """

    def __init__(self, guards: list[Any]) -> None:
        super().__init__()
        self.guards = guards
        self.of_ops: dict[int, str | None] = {}  # by the guard's index

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        known = len(self.guards)
        result = func(*args, **(kwargs or {}))
        for index in range(known, len(self.guards)):
            if self.guards[index].expr.is_Equality:
                lines = (users_line(frame) for frame in reversed(extract_stack()))
                self.of_ops[index] = next(filter(None, lines), None)
        return result

    def that_fixes(self, size: int) -> str | None:
        for index, guard in enumerate(self.guards):
            if guard.expr.is_Equality and size in guard.expr.args:
                return self.of_ops.get(index) or users_line(guard.sloc.framework_loc)
        return None
