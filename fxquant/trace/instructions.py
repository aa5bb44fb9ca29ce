"""A function's bytecode, spelled the same way on each version of Python that we know."""

import bisect
import dis
import functools
import platform
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

OLDEST_PYTHON, NEWEST_PYTHON = (3, 11), (3, 14)

# Each counts as a part of the instruction after it.
_PREFIXES = {"EXTENDED_ARG", "NOT_TAKEN", "TO_BOOL"}
_SYNONYMS = {
    "LOAD_FAST_BORROW": "LOAD_FAST",
    "LOAD_FAST_CHECK": "LOAD_FAST",
    "LOAD_METHOD": "LOAD_ATTR",
    "LOAD_SMALL_INT": "LOAD_CONST",
    "LOAD_SPECIAL": "BEFORE_WITH",
}
_PAIRS = {
    "LOAD_FAST_LOAD_FAST": ("LOAD_FAST", "LOAD_FAST"),
    "LOAD_FAST_BORROW_LOAD_FAST_BORROW": ("LOAD_FAST", "LOAD_FAST"),
    "STORE_FAST_LOAD_FAST": ("STORE_FAST", "LOAD_FAST"),
    "STORE_FAST_STORE_FAST": ("STORE_FAST", "STORE_FAST"),
}
_NEVER_GO_ON = ("JUMP_FORWARD", "JUMP_BACKWARD", "RAISE_VARARGS", "RERAISE")
_COERCES_TO_BOOL = 16  # a bit in the argument of COMPARE_OP, from 3.13


def unknown_python() -> str | None:
    """The running interpreter's version, if we cannot read its bytecode."""
    name, version = platform.python_implementation(), sys.version_info[:2]
    if name == "CPython" and OLDEST_PYTHON <= version <= NEWEST_PYTHON:
        return None
    return f"{version[0]}.{version[1]}" + ("" if name == "CPython" else f" ({name})")


@dataclass(eq=False)
class Instruction:
    name: str
    value: Any
    offset: int  # odd for the second half of a pair, where no frame ever stands
    line: int
    effect: int  # on the depth of the stack, unless it jumps
    first_copy: int  # the offset of the first instruction that has the same source
    target: int | None = None  # the index that it may jump to
    comprehension: int | None = None  # the index of the loop of the inlined one around it
    jumps_here: list[tuple[int, int]] = field(default_factory=list)  # forward: (index, effect)

    @property
    def goes_on(self) -> bool:
        """Whether the next instruction can follow it."""
        return not self.name.startswith((*_NEVER_GO_ON, "RETURN_VALUE", "RETURN_CONST"))


@functools.lru_cache(maxsize=4096)
def instructions(code: CodeType) -> list[Instruction]:
    """One instruction for each load and store, under one name for all versions."""
    steps: list[Instruction] = []
    jumps: dict[int, dis.Instruction] = {}
    copies: dict[object, int] = {}
    for offset, raw in _without_prefixes(code):
        line = (raw.positions.lineno if raw.positions else None) or 0
        if raw.opname in _PAIRS:
            halves = zip(_PAIRS[raw.opname], raw.argval, (offset, raw.offset + 1), strict=True)
            for name, local, at in halves:
                steps.append(Instruction(name, local, at, line, -1 if "STORE" in name else 1, at))
            continue
        if raw.opcode in dis.hasjrel:
            jumps[len(steps)] = raw
        has_columns = raw.positions is not None and raw.positions.col_offset is not None
        first = copies.setdefault((raw.positions, raw.opname) if has_columns else offset, offset)
        effect = dis.stack_effect(raw.opcode, raw.arg, jump=False)
        steps.append(Instruction(_name(raw), raw.argval, offset, line, effect, first))
    for index, raw in jumps.items():
        steps[index].target = target = index_at(steps, raw.argval)
        if target > index:
            effect = dis.stack_effect(raw.opcode, raw.arg, jump=True)
            steps[target].jumps_here.append((index, effect))
    _mark_closures(steps)
    _mark_comprehensions(steps)
    return steps


def index_at(steps: list[Instruction], offset: int) -> int:
    return bisect.bisect_right(steps, offset, key=lambda step: step.offset) - 1


def operands(steps: list[Instruction], index: int, count: int) -> list[list[int]]:
    """The indexes that compute the top ``count`` stack entries before ``index``, for each path."""
    paths, pending, seen = [], [([index], 0)], set()
    while pending:
        path, pushed = pending.pop()
        start = path[0]
        before = list(steps[start].jumps_here)
        if start > 0 and steps[start - 1].goes_on:
            before.append((start - 1, steps[start - 1].effect))
        is_whole = pushed >= count and _starts_expression(steps[start])
        if is_whole or not before or (start, pushed) in seen:
            paths.append(path[:-1])
        else:
            seen.add((start, pushed))
            pending += [([earlier, *path], pushed + effect) for earlier, effect in before]
    return [path for path in paths if path]


def _starts_expression(step: Instruction) -> bool:
    return step.name in ("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL", "LOAD_CONST", "PUSH_NULL")


def _without_prefixes(code: CodeType) -> Iterator[tuple[int, dis.Instruction]]:
    start = None
    for raw in dis.get_instructions(code):
        start = raw.offset if start is None else start
        if raw.opname not in _PREFIXES:
            yield start, raw
            start = None


def _name(raw: dis.Instruction) -> str:
    has_flag = raw.opname == "COMPARE_OP" and (raw.arg or 0) & _COERCES_TO_BOOL
    if has_flag and "TO_BOOL" in dis.opmap:
        return "COMPARE_TO_BOOL"
    return _SYNONYMS.get(raw.opname, raw.opname)


def _mark_closures(steps: list[Instruction]) -> None:
    """From 3.13, a cell is handed to an inner function by what looks like a read of its value."""
    for index, step in enumerate(steps):
        if isinstance(step.value, CodeType) and steps[index - 1].name == "BUILD_TUPLE":
            for load in steps[index - 1 - len(step.value.co_freevars) : index - 1]:
                load.name = "LOAD_CLOSURE"


def _mark_comprehensions(steps: list[Instruction]) -> None:
    """From 3.12, they have no frame of their own. Each begins by putting its variables aside."""
    has_begun = False
    for index, step in enumerate(steps):
        if step.name == "LOAD_FAST_AND_CLEAR":
            has_begun = True
        elif step.name == "FOR_ITER" and has_begun:
            has_begun = False
            for inner in steps[index : step.target]:
                inner.comprehension = index
