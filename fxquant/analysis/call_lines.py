"""Finds lines in a module's code without running it."""

import dis
import functools
import inspect
import sys
from types import CodeType, FunctionType

from torch import nn

from fxquant.trace.tracer import users_forward
from fxquant.util.authors import Author, author


def forward_line(module: nn.Module) -> str | None:
    """Where its forward is defined, under any decorators. None for a stock layer."""
    code = _users_code(users_forward(module))
    return code and f"{code.co_filename}:{code.co_firstlineno}"


def call_line(module: nn.Module, child: str) -> str | None:
    """The line that calls a child, or else one that names it. The forward's lines come first."""
    classes = (cls for cls in type(module).__mro__ if cls is not nn.Module)
    methods = [f for cls in classes for name, f in vars(cls).items() if name != "__init__"]
    functions = users_forward(module), *(f for f in methods if type(f) is FunctionType)
    mentions = [_mentions(code).get(child) for code in filter(None, map(_users_code, functions))]
    found = [each for each in mentions if each]
    return next((line for line, is_call in found if is_call), found[0][0] if found else None)


def _users_code(function: object) -> CodeType | None:
    code = getattr(inspect.unwrap(function), "__code__", None) if callable(function) else None
    return code if code and author(code.co_filename) is Author.USER else None


@functools.lru_cache(maxsize=256)
def _mentions(code: CodeType) -> dict[str, tuple[str, bool]]:
    """For each attribute: the line of its first call, or of its last read, and which that is."""
    found: dict[str, tuple[str, bool]] = {}
    for step in dis.get_instructions(code):
        if step.opname not in ("LOAD_ATTR", "LOAD_METHOD") or step.positions is None:
            continue
        # From Python 3.12 on, the lowest bit says that a call follows.
        is_call = step.opname == "LOAD_METHOD" or (
            sys.version_info >= (3, 12) and bool((step.arg or 0) & 1)
        )
        if not found.get(step.argval, ("", False))[1]:
            found[step.argval] = f"{code.co_filename}:{step.positions.lineno}", is_call
    inner = (_mentions(each) for each in code.co_consts if isinstance(each, CodeType))
    return {name: line for each in inner for name, line in each.items()} | found
