"""What a function's bytecode does that no proxy can intercept."""

import dis
import functools
import inspect
from collections import defaultdict
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn

from fxquant.ir.reasons import Refusal, RefusalCode
from fxquant.util.torch_private import (
    forward_hooks,
    forward_pre_hooks,
)

_LOCAL_LOADS = ("LOAD_FAST", "LOAD_DEREF", "STORE_FAST_LOAD_FAST")
_CONSTRUCTORS = {"__init__", "__post_init__", "__new__", "__setattr__", "__setitem__"}
_MUTATORS = {"append", "extend", "insert", "pop", "clear", "update", "add", "setdefault", "remove"}
_AMBIENT_STATE = {
    "is_grad_enabled",
    "is_autocast_enabled",
    "is_autocast_cpu_enabled",
    "is_inference_mode_enabled",
    "set_grad_enabled",
    "manual_seed",
}


@dataclass(frozen=True)
class IdentityTest:
    """An ``is`` test, or a call of ``type``: neither asks its operand anything."""

    names: frozenset[str]  # the locals that its operands read
    offsets: range
    is_plain_none_test: bool  # exactly ``name is None`` or ``name is not None``


@dataclass
class Line:
    refusal: Refusal | None = None
    tests_own_result: bool = False  # it tests a local that it has just assigned
    identity_tests: list[IdentityTest] = field(default_factory=list)
    assigned: list[tuple[str | None, str]] = field(default_factory=list)  # (local, attribute)
    mutated_outer: list[str] = field(default_factory=list)  # globals and closure variables


@functools.lru_cache(maxsize=4096)
def instructions(code: CodeType) -> list[dis.Instruction]:
    return [i for i in dis.get_instructions(code) if i.opname != "EXTENDED_ARG"]


@functools.lru_cache(maxsize=4096)
def notable_lines(code: CodeType) -> dict[int, Line]:
    """The lines of a function that need a look before they run on proxies."""
    steps, lines = instructions(code), defaultdict[int, Line](Line)
    for index, step in enumerate(steps):
        name, line = step.opname, _line(step)
        if name == "IS_OP" or ("JUMP" in name and name.endswith("_NONE")):
            span = _operands(steps, index, 2 if name == "IS_OP" else 1)
            lines[_line(span[0])].identity_tests.append(_identity_test(span, step))
        elif name == "LOAD_GLOBAL" and step.argval == "type":
            lines[line].identity_tests.append(_identity_test(steps[index : index + 2], step))
        elif name in ("STORE_ATTR", "DELETE_ATTR") and code.co_name not in _CONSTRUCTORS:
            lines[line].assigned.append((_receiver(steps, index), step.argval))
        elif outer := _mutated_outer(code, steps, index):
            lines[line].mutated_outer.append(outer)
        elif refusal := _refusal(code, step):
            lines[line].refusal = refusal
    for step in steps:
        if step.opname.startswith(("STORE_FAST", "STORE_DEREF")) and _line(step) in lines:
            lines[_line(step)].tests_own_result |= bool(lines[_line(step)].identity_tests)
    return dict(lines)


def _line(step: dis.Instruction) -> int:
    return (step.positions.lineno if step.positions else None) or 0


def _refusal(code: CodeType, step: dis.Instruction) -> Refusal | None:
    if step.opname in ("BEFORE_WITH", "LOAD_SPECIAL"):
        return Refusal.of(RefusalCode.WITH_BLOCK)
    if step.opname.startswith("MATCH_"):
        return Refusal.of(RefusalCode.MATCHES)
    if step.opname == "STORE_GLOBAL" or (
        step.opname == "STORE_DEREF" and step.argval in code.co_freevars
    ):
        return Refusal.of(RefusalCode.ASSIGNS_OUTER, name=step.argval)
    if (
        step.opname.startswith("LOAD_")
        and step.opname != "LOAD_CONST"
        and step.argval in _AMBIENT_STATE
    ):
        return Refusal.of(RefusalCode.AMBIENT_STATE, name=step.argval)
    return None


def _operands(steps: list[dis.Instruction], index: int, count: int) -> list[dis.Instruction]:
    """The instructions that compute the top ``count`` stack entries before ``steps[index]``."""
    start, pushed = index, 0
    while start > 0 and (pushed < count or not _starts_expression(steps[start])):
        start -= 1
        pushed += dis.stack_effect(steps[start].opcode, steps[start].arg, jump=False)
    return steps[start:index]


def _starts_expression(step: dis.Instruction) -> bool:
    return step.opname.startswith((*_LOCAL_LOADS, "LOAD_GLOBAL", "LOAD_CONST", "PUSH_NULL"))


def _locals_read(step: dis.Instruction) -> tuple[str, ...]:
    if not step.opname.startswith(_LOCAL_LOADS):
        return ()
    return step.argval if isinstance(step.argval, tuple) else (step.argval,)


def _identity_test(span: list[dis.Instruction], test: dis.Instruction) -> IdentityTest:
    names = frozenset(name for step in span for name in _locals_read(step))
    rest = [s for s in span if not (s.opname == "LOAD_CONST" and s.argval is None)]
    plain = len(rest) == len(names) == 1 and len(span) == (2 if test.opname == "IS_OP" else 1)
    return IdentityTest(names, range(span[0].offset, test.offset), plain)


def _receiver(steps: list[dis.Instruction], index: int) -> str | None:
    """The local whose attribute ``steps[index]`` assigns, if it is a plain local."""
    if steps[index - 1].opname == "SWAP":  # an augmented assignment: find where it read
        attribute = steps[index].argval
        while index > 1 and (steps[index - 1].opname, steps[index].argval) != ("COPY", attribute):
            index -= 1
        index -= 1
    names = _locals_read(steps[index - 1])
    return names[-1] if names else None


def _mutated_outer(code: CodeType, steps: list[dis.Instruction], index: int) -> str | None:
    step = steps[index]
    if step.opname in ("LOAD_METHOD", "LOAD_ATTR") and step.argval in _MUTATORS:
        subject = steps[index - 1]
    elif step.opname == "STORE_SUBSCR":
        subject = _operands(steps, index, 2)[0]
    else:
        return None
    # The closure of a comprehension or an inner function is its forward's own locals.
    captured = subject.opname == "LOAD_DEREF" and code.co_name == "forward"
    is_outer = subject.opname == "LOAD_GLOBAL" or (captured and subject.argval in code.co_freevars)
    return subject.argval if is_outer else None


@functools.lru_cache(maxsize=4096)
def catches_exceptions(code: CodeType) -> bool:
    return any(step.opname == "POP_EXCEPT" for step in instructions(code)) and not any(
        step.opname == "WITH_EXCEPT_START" for step in instructions(code)
    )


def assigned_attributes(module: nn.Module) -> set[str]:
    """The attribute names that a call of the module, with its hooks, may assign."""
    hooks = (*forward_pre_hooks(module).values(), *forward_hooks(module).values())
    names = set(_assigned_from(module.__class__, "forward"))
    for hook in hooks:
        function = getattr(hook, "func", hook)  # of a partial
        if hasattr(function, "__self__"):
            names |= _assigned_from(function.__self__.__class__, function.__name__)
        elif code := getattr(function, "__code__", None):
            names.update(step.argval for step in instructions(code) if step.opname == "STORE_ATTR")
        else:
            names |= _assigned_from(function.__class__, "__call__")
    return names


_assigned_by_class = WeakKeyDictionary[type, dict[str, frozenset[str]]]()  # keeps no class alive


def _assigned_from(cls: type, entry: str) -> frozenset[str]:
    """By one method of a user's class, and by the methods that it calls."""
    known = _assigned_by_class.setdefault(cls, {})
    if entry not in known:
        known[entry] = _find_assigned(cls, entry)
    return known[entry]


def _find_assigned(cls: type, entry: str) -> frozenset[str]:
    bases = [vars(base) for base in cls.__mro__ if not base.__module__.startswith("torch.")]
    names, reached, pending = set[str](), {entry}, list[Any]([entry])
    while pending:
        item = pending.pop()
        if isinstance(item, str):
            methods = (
                inspect.unwrap(base[item]) for base in bases if inspect.isfunction(base.get(item))
            )
            pending += [method.__code__ for method in methods if hasattr(method, "__code__")]
        else:
            names.update(step.argval for step in instructions(item) if step.opname == "STORE_ATTR")
            pending += [
                *(c for c in item.co_consts if isinstance(c, CodeType)),
                *set(item.co_names) - reached,
            ]
            reached.update(item.co_names)
    return frozenset(names)


def _index_at(steps: list[dis.Instruction], offset: int) -> int:
    return max(index for index, step in enumerate(steps) if step.offset <= offset)


def unpacked_length(frame: FrameType) -> int | None:
    """How many targets the running ``a, b = value`` has."""
    steps = instructions(frame.f_code)
    step = steps[_index_at(steps, frame.f_lasti)]
    return step.argval if step.opname == "UNPACK_SEQUENCE" else None


def only_surviving_answer(frame: FrameType) -> bool | None:
    """The truth value to give when the other one leads straight to a ``raise``."""
    steps = instructions(frame.f_code)
    index = _index_at(steps, frame.f_lasti)
    index += steps[index].opname == "TO_BOOL"
    jump = steps[index]
    if not (jump.opname.startswith("POP_JUMP") and jump.opname.endswith(("_TRUE", "_FALSE"))):
        return None
    jumps_on = jump.opname.endswith("_TRUE")
    if _always_raises(steps, index + 1):
        return jumps_on
    return not jumps_on if _always_raises(steps, _landing(steps, jump)) else None


def _landing(steps: list[dis.Instruction], jump: dis.Instruction) -> int:
    return next(index for index, step in enumerate(steps) if step.offset >= jump.argval)


def _always_raises(steps: list[dis.Instruction], start: int) -> bool:
    """Whether each path from ``start`` ends in a ``raise``, without looping."""
    pending, seen = [start], set()
    while pending:
        index = pending.pop()
        if index in seen:
            continue
        seen.add(index)
        name = steps[index].opname
        if name.startswith(("RETURN", "YIELD", "FOR_ITER")) or "BACKWARD" in name:
            return False
        if "JUMP" in name:
            pending.append(_landing(steps, steps[index]))
        if name not in ("JUMP_FORWARD", "RAISE_VARARGS"):
            pending.append(index + 1)
    return True
