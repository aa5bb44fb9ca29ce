"""Tells which of the objects that a model refers to are its own, and which it shares."""

import functools
import sys
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

CONTAINERS = (dict, OrderedDict, defaultdict, list, deque, set)
MODULE_INTERNALS = frozenset(vars(nn.Module()))
_DEEPEST, _LONGEST = 6, 10_000  # past these lie data sets and trainers, not a model's helpers
_DATA = frozenset({type(None), bool, int, float, str, torch.dtype, torch.Tensor})
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8


class Owned:
    """Marks a helper object that belongs to one model, and so is copied along with it."""


def _references(holder: Any, key: Any) -> int:
    return sys.getrefcount(holder[key])


_SOLE_OWNER = _references({"": []}, "")


def is_shared(holder: Any, key: Any) -> bool:
    """Whether anything else refers to ``holder[key]``. The caller must not."""
    return _references(holder, key) > _SOLE_OWNER


def is_plain_object(value: object) -> bool:
    """Whether its attributes are all that there is to it, so that a copy of them is one of it."""
    if (kind := type(value)) is types.SimpleNamespace:
        return True
    bases = kind.__mro__[:-1]
    in_python = all(b.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE for b in bases)
    is_usual = kind.__dictoffset__ and kind.__new__ is object.__new__
    if not (in_python and is_usual) or issubclass(kind, nn.Module):
        return False
    return not any(vars(b).get("__slots__") or "__del__" in vars(b) for b in bases)


def is_named_tuple(value: object) -> bool:
    return issubclass(kind := type(value), tuple) and hasattr(kind, "_make")


def referent(value: Any) -> object:
    """What a weak reference or proxy refers to. None for any other value."""
    if type(value) in weakref.ProxyTypes:
        try:
            return getattr(value.__init__, "__self__", None)
        except ReferenceError:
            return None
    return value() if type(value) is weakref.ref else None


def holds_structure(value: Any, helpers: set[int], depth: int = 0) -> bool:
    """Whether a layer, or something that is bound to one, lies in it."""
    if id(value) in helpers or issubclass(type(value), nn.Module | Owned) or depth > 16:
        return True
    return any(holds_structure(item, helpers, depth + 1) for item in _contents(value))


def helpers_of(model: nn.Module) -> set[int]:
    """The ids of the objects, named tuples and weak references that lead to its own layers.

    One that holds only the whole model, and that others refer to, is a trainer and no helper.
    """
    modules, helpers, seen = list(model.modules()), set[int](), dict[int, set[int]]()
    layers = set(map(id, modules))

    def reached(value: Any, depth: int, is_own: bool = False) -> set[int]:
        if id(value) in layers:
            return {id(value)}
        if depth > _DEEPEST or issubclass(type(value), Owned):
            return set()
        if (target := referent(value)) is not None:
            found = {id(target)} & layers
            helpers.update([id(value)] if found else [])
            return found
        if not is_plain_object(value):
            items = _contents(value)
            items = [i for i in items if type(i) not in _DATA] if len(items) < _LONGEST else []
            found = set().union(*(reached(item, depth + 1) for item in items))
            helpers.update([id(value)] if found and is_named_tuple(value) else [])
            return found
        if id(value) not in seen:
            seen[id(value)] = set()
            found = reached(vars(value), depth + 1)
            if found - (set() if is_own else {id(model)}):
                helpers.add(id(value))
                seen[id(value)] = found
        return seen[id(value)]

    for attributes in map(vars, modules):
        for name in attributes.keys() - MODULE_INTERNALS:
            if type(attributes[name]) not in _DATA:
                is_own = not is_shared(attributes, name)
                reached(attributes[name], 0, is_own)
    return helpers


def cell_contents(cells: Iterable[types.CellType]) -> list[Any]:
    contents = []
    for cell in cells:
        try:
            contents.append(cell.cell_contents)
        except ValueError:  # its variable has no value yet
            continue
    return contents


def _contents(value: Any) -> Any:
    """What a container or a callable holds."""
    kind = type(value)
    if kind in (dict, OrderedDict, defaultdict):
        return [*value, *value.values()]
    if kind in CONTAINERS or kind is tuple or is_named_tuple(value):
        return value
    if kind is types.MethodType:
        return [value.__self__]
    if kind is functools.partial:
        return [value.func, *value.args, *value.keywords.values()]
    return cell_contents(value.__closure__ or ()) if kind is types.FunctionType else ()
