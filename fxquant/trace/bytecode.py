"""What a function's bytecode does that no proxy can intercept."""

import functools
import inspect
from collections import defaultdict
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn

from fxquant.ir.reasons import Refusal, RefusalCode
from fxquant.trace.instructions import Instruction, index_at, instructions, operands
from fxquant.util.torch_private import (
    forward_hooks,
    forward_pre_hooks,
)

_LOCAL_LOADS = ("LOAD_FAST", "LOAD_DEREF")
_LOCAL_STORES = ("STORE_FAST", "STORE_DEREF")
_ITEM_WRITES = {"STORE_SUBSCR": 2, "DELETE_SUBSCR": 2, "STORE_SLICE": 3}  # container and key
_COMPREHENSIONS = ("<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>")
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
    start: int  # the index of the first instruction at which those locals have their values
    comprehension: int | None  # the inlined one that it is in


@dataclass
class Line:
    refusal: Refusal | None = None
    tests_own_result: bool = False  # it tests a local that it has just assigned
    identity_tests: list[IdentityTest] = field(default_factory=list)
    assigned: list[tuple[str | None, str]] = field(default_factory=list)  # (local, attribute)
    mutated_outer: list[str] = field(default_factory=list)  # globals and closure variables


@functools.lru_cache(maxsize=4096)
def notable_lines(code: CodeType) -> dict[int, Line]:
    """The lines of a function that need a look before they run on proxies."""
    steps, lines = instructions(code), defaultdict[int, Line](Line)
    for index, step in enumerate(steps):
        name, line = step.name, step.line
        if name == "IS_OP" or ("JUMP" in name and name.endswith("_NONE")):
            for span in operands(steps, index, 2 if name == "IS_OP" else 1):
                lines[steps[span[0]].line].identity_tests.append(_identity_test(steps, span, step))
        elif name == "LOAD_GLOBAL" and step.value == "type":
            lines[line].identity_tests.append(_identity_test(steps, [index, index + 1], step))
        elif name in ("STORE_ATTR", "DELETE_ATTR") and code.co_name not in _CONSTRUCTORS:
            lines[line].assigned.append((_receiver(steps, index), step.value))
        elif outer := _mutated_outer(code, steps, index):
            lines[line].mutated_outer += outer
        elif refusal := _refusal(code, step):
            lines[line].refusal = refusal
    for step in steps:
        if step.name in _LOCAL_STORES and step.line in lines:
            lines[step.line].tests_own_result |= bool(lines[step.line].identity_tests)
    return dict(lines)


def _refusal(code: CodeType, step: Instruction) -> Refusal | None:
    if step.name == "BEFORE_WITH":
        return Refusal.of(RefusalCode.WITH_BLOCK)
    if step.name.startswith("MATCH_"):
        return Refusal.of(RefusalCode.MATCHES)
    if _assigns_outer(code, step):
        return Refusal.of(RefusalCode.ASSIGNS_OUTER, name=step.value)
    if step.name.startswith("LOAD_") and step.name != "LOAD_CONST" and step.value in _AMBIENT_STATE:
        return Refusal.of(RefusalCode.AMBIENT_STATE, name=step.value)
    return None


def _assigns_outer(code: CodeType, step: Instruction) -> bool:
    if step.name in _LOCAL_STORES and step.comprehension is not None:
        # A := in a comprehension assigns outside it, whether or not that has its own frame.
        own = (s.value for s in instructions(code) if s.name == "LOAD_FAST_AND_CLEAR")
        return step.value not in own
    is_nonlocal = step.name == "STORE_DEREF" and step.value in code.co_freevars
    return is_nonlocal or step.name == "STORE_GLOBAL"


def _identity_test(steps: list[Instruction], span: list[int], test: Instruction) -> IdentityTest:
    parts = [steps[index] for index in span if steps[index].name != "JUMP_FORWARD"]
    names = frozenset(step.value for step in parts if step.name in _LOCAL_LOADS)
    rest = [step for step in parts if not (step.name == "LOAD_CONST" and step.value is None)]
    plain = len(rest) == len(names) == 1 and len(parts) == (2 if test.name == "IS_OP" else 1)
    first = steps[span[0]]
    start = span[0] + first.offset % 2  # the first half of a pair may store what the second loads
    return IdentityTest(names, range(first.offset, test.offset), plain, start, first.comprehension)


def _receiver(steps: list[Instruction], index: int) -> str | None:
    """The local whose attribute ``steps[index]`` assigns, if it is a plain local."""
    if steps[index - 1].name == "SWAP":  # an augmented assignment: find where it read
        attribute = steps[index].value
        while index > 1 and (steps[index - 1].name, steps[index].value) != ("COPY", attribute):
            index -= 1
        index -= 1
    return steps[index - 1].value if steps[index - 1].name in _LOCAL_LOADS else None


def _mutated_outer(code: CodeType, steps: list[Instruction], index: int) -> list[str]:
    step = steps[index]
    if step.name == "LOAD_ATTR" and step.value in _MUTATORS:
        subjects = [steps[index - 1]]
    elif step.name in _ITEM_WRITES:
        # An augmented assignment computes its value last, and swaps it under the others.
        count = _ITEM_WRITES[step.name] + (steps[index - 1].name == "SWAP")
        subjects = [steps[span[0]] for span in operands(steps, index, count)]
    else:
        return []
    return [
        subject.value
        for subject in subjects
        if subject.name == "LOAD_GLOBAL"
        or (subject.name == "LOAD_DEREF" and subject.value in code.co_freevars)
    ]


def outer_value(frame: FrameType, name: str) -> object:
    """The value of a global, or of a variable that a forward has captured. Otherwise None."""
    if name not in frame.f_code.co_freevars:
        return frame.f_globals.get(name)
    owner = frame
    while owner.f_code.co_name in _COMPREHENSIONS and owner.f_back is not None:
        owner = owner.f_back
    # The closure of a comprehension or an inner function may be its forward's own locals.
    is_captured = owner.f_code.co_name == "forward" and name in owner.f_code.co_freevars
    return frame.f_locals.get(name) if is_captured else None


@functools.lru_cache(maxsize=4096)
def catches_exceptions(code: CodeType) -> bool:
    names = {step.name for step in instructions(code)}
    return "POP_EXCEPT" in names and "WITH_EXCEPT_START" not in names


def assigned_attributes(module: nn.Module) -> set[str]:
    """The attribute names that a call of the module, with its hooks, may assign."""
    hooks = (*forward_pre_hooks(module).values(), *forward_hooks(module).values())
    names = set(_assigned_from(module.__class__, "forward"))
    for hook in hooks:
        function = getattr(hook, "func", hook)  # of a partial
        if hasattr(function, "__self__"):
            names |= _assigned_from(function.__self__.__class__, function.__name__)
        elif code := getattr(function, "__code__", None):
            names.update(step.value for step in instructions(code) if step.name == "STORE_ATTR")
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
            names.update(step.value for step in instructions(item) if step.name == "STORE_ATTR")
            pending += [
                *(c for c in item.co_consts if isinstance(c, CodeType)),
                *set(item.co_names) - reached,
            ]
            reached.update(item.co_names)
    return frozenset(names)


def unpacked_length(frame: FrameType) -> int | None:
    """How many targets the running ``a, b = value`` has."""
    steps = instructions(frame.f_code)
    step = steps[index_at(steps, frame.f_lasti)]
    return step.value if step.name == "UNPACK_SEQUENCE" else None


def position(frame: FrameType) -> tuple[str, int]:
    """The running function and offset. From 3.12, each branch may have a copy of a short return."""
    steps = instructions(frame.f_code)
    step = steps[index_at(steps, frame.f_lasti)]
    return frame.f_code.co_qualname, step.first_copy + frame.f_lasti - step.offset
