"""What the code of a forward that stays Python, and of its hooks, may write to."""

import functools
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType, FunctionType, MethodType
from weakref import WeakKeyDictionary

from torch import nn

from fxquant.trace.instructions import instructions
from fxquant.util.authors import is_library_code
from fxquant.util.torch_private import forward_hooks, forward_pre_hooks

MUTABLE = (list, dict, set, deque)
MUTATORS = frozenset(
    {"append", "appendleft", "extend", "extendleft", "insert", "remove", "reverse", "sort"}
    | {"pop", "popitem", "popleft", "clear", "update", "setdefault", "move_to_end", "rotate"}
    | {"add", "discard", "difference_update", "intersection_update", "symmetric_difference_update"}
    | {"__init__", "__setitem__", "__delitem__", "__iadd__", "__imul__"}
    | {"__ior__", "__iand__", "__isub__", "__ixor__"}
)
_ITEM_WRITES = ("STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE")
_CONSTRUCTORS = {"__init__", "__post_init__", "__new__"}


@dataclass
class Writes:
    """By name, so it may list too much. What it misses, a guard finds after the call."""

    attributes: set[str] = field(default_factory=set)
    variables: set[str] = field(default_factory=set)  # globals, and those of closures
    containers: set[str] = field(default_factory=set)

    def add(self, other: "Writes") -> None:
        for name, names in vars(other).items():
            vars(self)[name] |= names


def assigned_attributes(module: nn.Module) -> set[str]:
    return writes_of(module).attributes


def writes_of(module: nn.Module) -> Writes:
    """Of a call of the module itself, with its hooks."""
    writes = Writes()
    if type(module) not in _by_class:
        _by_class[type(module)] = _reached_from(_methods(type(module), "forward"), type(module))
    writes.add(_by_class[type(module)])
    hooks = (*forward_pre_hooks(module).values(), *forward_hooks(module).values())
    for function in (vars(module).get("forward"), *hooks):
        writes.add(writes_of_callable(function))
    return writes


def writes_of_callable(function: object) -> Writes:
    if isinstance(function, functools.partial):
        return writes_of_callable(function.func)
    if isinstance(function, MethodType):
        return _reached_from([function.__func__], type(function.__self__))
    return _reached_from([function, *_methods(type(function), "__call__")], type(function))


_by_class = WeakKeyDictionary[type, Writes]()  # keeps no class alive


def _methods(cls: type, name: str) -> list[object]:
    return [vars(base)[name] for base in cls.__mro__ if name in vars(base)]


def _reached_from(entries: list[object], cls: type) -> Writes:
    """By these functions, and by the methods of ``cls`` and the other functions that they name."""
    writes, seen, pending = Writes(), set[int](), list(entries)
    while pending:
        function = pending.pop()
        if type(function) is not FunctionType or id(function) in seen:
            continue
        seen.add(id(function))
        pending.append(vars(function).get("__wrapped__"))
        for code in () if is_library_code(function) else _with_inner(function.__code__):
            writes.add(_written_by(code, function.__code__.co_freevars))
            for name in set(code.co_names) - _CONSTRUCTORS:
                pending += [*_methods(cls, name), function.__globals__.get(name)]
    return writes


def _with_inner(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_inner(constant)


def _written_by(code: CodeType, captured: tuple[str, ...]) -> Writes:
    steps, writes = instructions(code), Writes()
    changes = {
        step.start
        for step in steps
        if step.name in _ITEM_WRITES or (step.name == "LOAD_ATTR" and step.value in MUTATORS)
    }
    for step in steps:
        is_outer = "GLOBAL" in step.name or ("DEREF" in step.name and step.value in captured)
        if step.name in ("STORE_ATTR", "DELETE_ATTR"):
            writes.attributes.add(step.value)
        elif is_outer and not step.name.startswith("LOAD"):
            writes.variables.add(step.value)
        elif (is_outer or step.name == "LOAD_ATTR") and step.start in changes:
            writes.containers.add(step.value)
    return writes
