"""Finds the user's line for a stack frame of a model under capture."""

from traceback import FrameSummary, extract_stack
from typing import Any

from torch import nn
from torch.overrides import TorchFunctionMode

from fxquant.ir.facts import call_facts
from fxquant.prepared.parts import parts_of
from fxquant.util.authors import Author, author


def is_users(frame: FrameSummary) -> bool:
    return author(frame.filename) is Author.USER and not frame.filename.startswith("<")


def users_line(frame: object, model: nn.Module | None = None) -> str | None:
    """With ``model``, a line of one of its graphs stands for the line that it was traced from."""
    if not isinstance(frame, FrameSummary):
        return None
    if is_users(frame):
        return f"{frame.filename}:{frame.lineno}"
    regions = () if model is None else parts_of(model, "export").regions.values()
    for variant in (variant for region in regions for variant in region.variants):
        if variant.program and variant.program.run.__code__.co_filename == frame.filename:
            assigned = (frame.line or "").partition(" ")[0]
            names = [call_facts(n).name for n in variant.program.graph.nodes if n.name == assigned]
            return next((row.source for row in variant.rows if row.name in names), None)
    return None


class GuardLines(TorchFunctionMode):
    """Notes the user's line of each op that takes something about a free size for granted.

    Torch notes only the innermost frame outside itself, which inside an op may be one of ours.
    """

    def __init__(self, model: nn.Module, guards: list[Any]) -> None:
        super().__init__()
        self.model, self.guards = model, guards
        self.of_ops: dict[int, str | None] = {}  # by the guard's index

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        known = len(self.guards)
        result = func(*args, **(kwargs or {}))
        for index in range(known, len(self.guards)):
            if self.guards[index].expr.is_Equality:
                lines = (users_line(frame, self.model) for frame in reversed(extract_stack()))
                self.of_ops[index] = next(filter(None, lines), None)
        return result

    def that_fixes(self, size: int) -> str | None:
        for index, guard in enumerate(self.guards):
            if guard.expr.is_Equality and size in guard.expr.args:
                return self.of_ops.get(index) or users_line(guard.sloc.framework_loc, self.model)
        return None
