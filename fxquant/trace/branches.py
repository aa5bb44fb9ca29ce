"""Tells a check, which only raises, from a branch."""

import inspect
from collections.abc import Collection
from dataclasses import dataclass
from types import FrameType

from fxquant.trace.instructions import Instruction, index_at, instructions, operands

_DISPLAYS = ("BUILD_TUPLE", "BUILD_LIST", "BUILD_MAP", "BUILD_CONST_KEY_MAP", "LIST_EXTEND")


@dataclass(frozen=True)
class Equality:
    """An ``==`` of proxies."""

    made_at: frozenset[int]  # the offsets at which the running function computed its operands


def only_surviving_answer(frame: FrameType, equality: Equality | None) -> bool | None:
    """The truth value to give when the other one leads straight to a ``raise``.

    ``equality`` is given if the value in question is the result of an ``==``.
    """
    steps = instructions(frame.f_code)
    index = index_at(steps, frame.f_lasti)
    if steps[index].name != "COMPARE_TO_BOOL":
        return _answer_at(steps, index)
    answer = _answer_at(steps, index + 1)
    if equality is None:
        return answer
    # From 3.13 one instruction compares and asks. So does a comparison of two tuples, which
    # asks whether their items are equal, and that answer is not the one that the jump gets.
    if steps[index].value != "==":
        return None
    right = operands(steps, index, 1)
    left = operands(steps, min(right)[0], 1)
    sides = [
        _is_container(frame, [steps[i] for i in paths[0]], equality) if len(paths) == 1 else None
        for paths in (left, right)
    ]
    if False in sides:
        return answer
    # To require that all items are equal is right for containers too.
    return True if answer and True not in sides else None


def _is_container(frame: FrameType, span: list[Instruction], equality: Equality) -> bool | None:
    """Whether the operand that ``span`` computes is a Python container; None if that is unknown."""
    first, last, steps = span[0], span[-1], instructions(frame.f_code)
    if (kind := _type_of_name(frame, span)) is not None:
        is_tensor = hasattr(kind, "__torch_function__")
        return issubclass(kind, Collection) and not is_tensor and kind is not str
    is_converted = first.name == "LOAD_GLOBAL" and first.value in ("tuple", "list", "sorted")
    if last.name in _DISPLAYS or (is_converted and last.name == "CALL"):
        return True
    made = {steps[index_at(steps, offset)].first_copy for offset in equality.made_at}
    return False if last.first_copy in made else None


def _type_of_name(frame: FrameType, span: list[Instruction]) -> type | None:
    """The type of a constant, a variable or ``variable.attribute``, found without running code."""
    first, *rest = span
    if first.name == "LOAD_CONST":
        value = first.value
    elif first.name in ("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL"):
        scope = frame.f_globals if first.name == "LOAD_GLOBAL" else frame.f_locals
        value = scope.get(first.value)
    else:
        return None
    for step in rest:
        if step.name != "LOAD_ATTR":
            return None
        value = inspect.getattr_static(value, step.value, None)
    return None if value is None or hasattr(type(value), "__get__") else type(value)


def _answer_at(steps: list[Instruction], index: int) -> bool | None:
    jump = steps[index]
    is_test = jump.name.startswith("POP_JUMP") and jump.name.endswith(("_TRUE", "_FALSE"))
    if not is_test or jump.target is None:
        return None
    jumps_on = jump.name.endswith("_TRUE")
    if _always_raises(steps, index + 1):
        return jumps_on
    return not jumps_on if _always_raises(steps, jump.target) else None


def _always_raises(steps: list[Instruction], start: int) -> bool:
    """Whether each path from ``start`` ends in a ``raise``, without looping."""
    pending, seen = [start], set()
    while pending:
        index = pending.pop()
        if index in seen:
            continue
        seen.add(index)
        step = steps[index]
        if step.target is not None:
            pending.append(step.target)
        if _begins_inlined_call(steps, index):
            continue
        if step.name.startswith(("RETURN", "YIELD", "FOR_ITER")) or "BACKWARD" in step.name:
            return False
        if step.goes_on:
            pending.append(index + 1)
    return True


def _begins_inlined_call(steps: list[Instruction], index: int) -> bool:
    """A comprehension, or from 3.14 ``tuple``, ``any`` or ``all`` of a generator."""
    names = [step.name for step in steps[index - 2 : index]]
    return steps[index].comprehension == index or names == ["LOAD_COMMON_CONSTANT", "IS_OP"]
