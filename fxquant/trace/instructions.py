"""A function's bytecode, spelled the same way on each version of Python that we know."""

import bisect
import dis
import functools
import platform
import sys
from dataclasses import dataclass
from types import CodeType
from typing import Any, NamedTuple

OLDEST_PYTHON, NEWEST_PYTHON = (3, 11), (3, 14)

_IDLE = {"EXTENDED_ARG", "NOT_TAKEN", "NOP", "RESUME", "PRECALL", "COPY_FREE_VARS"}
_SYNONYMS = {
    "LOAD_CLOSURE": "LOAD_FAST",
    "LOAD_FAST_BORROW": "LOAD_FAST",
    "LOAD_FAST_CHECK": "LOAD_FAST",
    "LOAD_SMALL_INT": "LOAD_CONST",
    "JUMP_FORWARD": "JUMP",
    "JUMP_BACKWARD": "JUMP",
    "JUMP_BACKWARD_NO_INTERRUPT": "JUMP",
    "POP_ITER": "POP_TOP",
    "GET_YIELD_FROM_ITER": "GET_ITER",
    "INTRINSIC_LIST_TO_TUPLE": "LIST_TO_TUPLE",
    "INTRINSIC_UNARY_POSITIVE": "UNARY_POSITIVE",
}
_PAIRS = {
    "LOAD_FAST_LOAD_FAST": ("LOAD_FAST", "LOAD_FAST"),
    "LOAD_FAST_BORROW_LOAD_FAST_BORROW": ("LOAD_FAST", "LOAD_FAST"),
    "STORE_FAST_LOAD_FAST": ("STORE_FAST", "LOAD_FAST"),
    "STORE_FAST_STORE_FAST": ("STORE_FAST", "STORE_FAST"),
}
# Then come `tuple`, `all` and `any`: 3.14 compares with them to inline a call. We keep the call.
_COMMON_CONSTANTS = (AssertionError, NotImplementedError, None, None, None)
_NEVER_GO_ON = ("JUMP", "RAISE_VARARGS", "RERAISE", "RETURN_VALUE")
_JUMPS = ("JUMP", "POP_JUMP", "FOR_ITER", "SEND", "END_ASYNC_FOR")
_COERCES_TO_BOOL = 16  # a bit in the argument of COMPARE_OP, from 3.13
_VERSION = sys.version_info[:2]


def unknown_python() -> str | None:
    """The running interpreter's version, if we cannot read its bytecode."""
    name, version = platform.python_implementation(), sys.version_info[:2]
    if name == "CPython" and OLDEST_PYTHON <= version <= NEWEST_PYTHON:
        return None
    return f"{version[0]}.{version[1]}" + ("" if name == "CPython" else f" ({name})")


class Handler(NamedTuple):
    """Where an exception goes."""

    index: int  # type: ignore[assignment]
    depth: int  # of the stack there
    keeps_position: bool  # a slot for it goes under the exception


@dataclass(eq=False)
class Instruction:
    name: str
    arg: int
    value: Any
    offset: int
    line: int
    start: tuple[int, int | None]  # the line and column at which its expression begins
    first_copy: int  # the offset of the first instruction that has the same source
    target: int | None = None  # the index that it may jump to
    handler: Handler | None = None
    catchers: tuple[int, ...] = ()  # the handlers of each `try` and `with`, outermost first

    @property
    def goes_on(self) -> bool:
        """Whether the next instruction can follow it."""
        return self.name not in _NEVER_GO_ON


@functools.lru_cache(maxsize=4096)
def _decoded(code: CodeType, identity: int) -> list[Instruction]:
    steps: list[Instruction] = []
    jumps: dict[int, int] = {}
    copies: dict[object, int] = {}
    bytecode = dis.Bytecode(code)
    raws = [raw for raw in bytecode if raw.opname not in _IDLE]
    for raw, after in zip(raws, [*raws[1:], raws[-1]], strict=True):
        line = (raw.positions.lineno if raw.positions else None) or code.co_firstlineno
        has_columns = raw.positions is not None and raw.positions.col_offset is not None
        source = (raw.positions, raw.opname) if has_columns else raw.offset
        start = line, raw.positions.col_offset if raw.positions else None
        first = copies.setdefault(source, raw.offset)
        for name, arg, value in _spelled(raw, after, code):
            if raw.opcode in dis.hasjrel and name.startswith(_JUMPS):
                jumps[len(steps)] = raw.argval
            steps.append(Instruction(name, arg, value, raw.offset, line, start, first))
    offsets = [step.offset for step in steps]
    for index, offset in jumps.items():
        target = bisect.bisect_left(offsets, offset)
        if steps[index].name == "FOR_ITER" and steps[target].name == "END_FOR":
            target += 1 if _VERSION == (3, 12) else 2  # these only pop the iterator
        steps[index].target = target
    for entry in bytecode.exception_entries:  # type: ignore[attr-defined]
        low, high, index = (bisect.bisect_left(offsets, o) for o in entry[:3])
        for step in steps[low:high]:
            step.handler = Handler(index, entry.depth, entry.lasti)
    for step in steps:
        step.catchers = _catchers(steps, step)
    return steps


def instructions(code: CodeType) -> list[Instruction]:
    return _decoded(code, id(code))  # equal code objects may hold constants that are not the same


def _spelled(
    raw: dis.Instruction, after: dis.Instruction, code: CodeType
) -> list[tuple[str, int, Any]]:
    name, arg, value = raw.opname, raw.arg or 0, raw.argval
    # A jump or a `not` asks for the truth itself, as before 3.13.
    to_bool = [] if after.opname.startswith(("POP_JUMP", "UNARY_NOT")) else [("TO_BOOL", 0, None)]
    match name:
        case "TO_BOOL":
            return list(to_bool)
        case "COMPARE_OP" if _VERSION >= (3, 13) and arg & _COERCES_TO_BOOL:
            return [(name, arg, value), *to_bool]
        case "BINARY_OP":
            name, value = "BINARY_SUBSCR" if raw.argrepr == "[]" else name, raw.argrepr
        case "CALL_INTRINSIC_1":
            name = raw.argrepr
        case "KW_NAMES":
            value = code.co_consts[arg]
        case "RETURN_CONST":
            return [("LOAD_CONST", 0, value), ("RETURN_VALUE", 0, None)]
        case "LOAD_ASSERTION_ERROR" | "LOAD_COMMON_CONSTANT":
            name, value = "LOAD_CONST", _COMMON_CONSTANTS[arg]
        case "LOAD_GLOBAL" if arg & 1:
            both = [("PUSH_NULL", 0, None), (name, 0, value)]
            return both if _VERSION < (3, 13) else both[::-1]
        case "LOAD_METHOD" | "LOAD_ATTR" | "LOAD_SUPER_ATTR":
            is_method = name == "LOAD_METHOD" or (_VERSION >= (3, 12) and arg & 1)
            load = name.replace("METHOD", "ATTR"), arg, value
            return [load, ("PUSH_NULL", 0, None)] if is_method else [load]
        case "LOAD_SPECIAL":
            return [(name, 0, ("__enter__", "__exit__", "", "")[arg]), ("PUSH_NULL", 0, None)]
        case "WITH_EXCEPT_START":
            arg = 5 if _VERSION >= (3, 14) else 4  # how deep `__exit__` lies
        case "CALL_FUNCTION_EX" if _VERSION >= (3, 14):
            arg = 1  # there is always a slot for the keywords
        case _ if name in _PAIRS:
            return list(zip(_PAIRS[name], divmod(arg, 16), value, strict=True))
    name = name.replace("_FORWARD_IF", "_IF").replace("_BACKWARD_IF", "_IF")
    if name.endswith("_NONE") and name.startswith("POP_JUMP"):
        test = [("LOAD_CONST", 0, None), ("IS_OP", 0, None)]
        return [*test, ("POP_JUMP_IF_FALSE" if "NOT" in name else "POP_JUMP_IF_TRUE", 0, None)]
    if name.endswith("_OR_POP"):
        jump = f"POP_{name.removesuffix('_OR_POP')}", 0, None
        return [("COPY", 1, None), jump, ("POP_TOP", 0, None)]
    return [(_SYNONYMS.get(name, name), arg, value)]


def _catchers(steps: list[Instruction], step: Instruction) -> tuple[int, ...]:
    seen: list[int] = []
    while step.handler is not None and step.handler.index not in seen:
        seen.append(step.handler.index)
        step = steps[step.handler.index]
    return tuple(index for index in reversed(seen) if steps[index].name == "PUSH_EXC_INFO")
