"""Structural copies: new module objects around the same, or cloned, tensors.

``copy.deepcopy`` will not do. It raises on pruned weights, locks and open files, duplicates
whatever a model merely refers to (a trainer, a data set), and leaves closures on the original.
"""

import copy
import dataclasses
import functools
import random
import sys
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from typing import Any, TypeVar

import numpy
import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from fxquant.stored import Stored
from fxquant.util.torch_private import (
    COMPILED_CALL,
    COMPILED_CHILD,
    child_table,
    is_compiled_wrapper,
)

T = TypeVar("T")
_ATOMS = frozenset({type(None), bool, int, float, str, torch.dtype, torch.device})
_CONTAINERS = (dict, OrderedDict, defaultdict, list, deque, set)
_GENERATORS = (random.Random, numpy.random.Generator, numpy.random.RandomState, torch.Generator)
_FORWARD_UNDER_AUTOCAST = "_original_forward"
_MODULE_INTERNALS = frozenset(vars(nn.Module()))


class Owned:
    """Marks a helper object that belongs to one model, and so is copied along with it."""


class Attachment(Owned):
    """Something of ours that hangs on a user's module."""

    def detached(self) -> Any:
        """What stands in its place in a bare copy."""
        return None


def structural_copy(value: T, *, clone: bool = False, bare: bool = False) -> T:
    """Copy modules and the containers around them.

    ``clone`` copies the state inside them too. ``bare`` leaves our attachments out.
    """
    copier = _Copier(clone, bare)
    new = copier.copy(value)
    for handle in copier.handles:  # now that it is known which tables of hooks were copied
        handle.hooks_dict_ref = copier.followed(handle.hooks_dict_ref)
        handle.extra_dict_ref = tuple(map(copier.followed, handle.extra_dict_ref))
    return new


class _Copier:
    def __init__(self, clone: bool, bare: bool) -> None:
        self.clone, self.bare = clone, bare
        self.copies: dict[int, Any] = {}
        self.temporaries: list[object] = []  # kept alive, or their ids would be used again
        self.handles: list[RemovableHandle] = []

    def followed(self, reference: weakref.ref[Any]) -> weakref.ref[Any]:
        return (
            weakref.ref(self.copies[id(reference())])
            if id(reference()) in self.copies
            else reference
        )

    def copy(self, value: Any) -> Any:
        kind = type(value)
        if kind in _ATOMS:
            return value
        if id(value) in self.copies:
            return self.copies[id(value)]
        if self.bare and isinstance(value, Attachment):
            self.temporaries.append(value.detached())
            return self.copy(self.temporaries[-1])
        if kind in (dict, OrderedDict, defaultdict):
            new = self.copies[id(value)] = value.copy()
            self._fill(new, value)
        elif kind in (list, deque):
            new = self.copies[id(value)] = value.copy()
            for index, item in enumerate(value):
                new[index] = self.copy(item)
        elif self._copied_by_attributes(value):
            new = self.copies[id(value)] = object.__new__(kind)
            if not self.clone and not isinstance(value, Owned | Stored):
                self._keep_shared_containers(vars(value))
            self._fill(vars(new), vars(value))
            # A compiled call is bound to the original module.
            vars(new).pop(COMPILED_CALL, None)
            if _FORWARD_UNDER_AUTOCAST in vars(new):  # and so is Accelerate's wrapper
                vars(new)["forward"] = vars(new).pop(_FORWARD_UNDER_AUTOCAST)
            if is_compiled_wrapper(value):
                vars(new)["forward"] = child_table(new)[COMPILED_CHILD].__call__
        else:
            new = self.copies[id(value)] = self._copy_other(value)
        return new

    def _keep_shared_containers(self, attributes: dict[str, Any]) -> None:
        """A model that was given a config dict follows changes to it, and so must the copy."""
        for name in attributes.keys() - _MODULE_INTERNALS:
            is_container = type(attributes[name]) in _CONTAINERS
            is_shared = is_container and _references(attributes, name) > _SOLE_OWNER
            if is_shared and _is_data(attributes[name]):
                self.copies.setdefault(id(attributes[name]), attributes[name])

    def _fill(self, new: dict[Any, Any], old: dict[Any, Any]) -> None:
        for key, item in old.items():
            new[key] = self.copy(item)
            if new[key] is None and item is not None:  # an attachment
                del new[key]

    def _copied_by_attributes(self, value: object) -> bool:
        if isinstance(value, nn.Module | Owned):
            return not isinstance(value, torch.jit.ScriptModule)
        is_record = dataclasses.is_dataclass(value) and not isinstance(value, type | dict)
        return self.clone and is_record and hasattr(value, "__dict__")

    def _copy_other(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return _clone(value) if self.clone else value
        if type(value) is tuple:
            return tuple(map(self.copy, value))
        if type(value) is RemovableHandle:
            self.handles.append(handle := object.__new__(RemovableHandle))
            vars(handle).update(vars(value))
            return handle
        if type(value) is set:
            return set(value)
        if isinstance(value, types.MethodType):
            return types.MethodType(value.__func__, self.copy(value.__self__))
        if type(value) is functools.partial:
            function, args = self.copy(value.func), map(self.copy, value.args)
            partial = functools.partial(function, *args, **self.copy(value.keywords))
            vars(partial).update(vars(value))
            return partial
        if isinstance(value, types.FunctionType):
            return self._rebind_closure(value)
        if self.clone and isinstance(value, torch.jit.ScriptModule | types.SimpleNamespace):
            return copy.deepcopy(value)
        if self.clone and type(value) in _GENERATORS:
            return copy.deepcopy(value)
        return value

    def _rebind_closure(self, function: types.FunctionType) -> types.FunctionType:
        """A lambda that captured a layer must call the copy of that layer."""
        cells = function.__closure__ or ()
        if not any(map(_holds_module, cells)):
            return function
        closure = tuple(types.CellType() if _holds_module(cell) else cell for cell in cells)
        new = self.copies[id(function)] = types.FunctionType(
            function.__code__, function.__globals__, None, function.__defaults__, closure
        )
        new.__kwdefaults__ = function.__kwdefaults__
        vars(new).update(vars(function))
        for old_cell, new_cell in zip(cells, closure, strict=True):
            if new_cell is not old_cell:
                new_cell.cell_contents = self.copy(old_cell.cell_contents)
        return new


def _references(table: dict[str, Any], name: str) -> int:
    return sys.getrefcount(table[name])


_SOLE_OWNER = _references({"": []}, "")


def _is_data(value: object, depth: int = 0) -> bool:
    """Whether nothing in it belongs to a model's structure."""
    if type(value) not in (*_CONTAINERS, tuple):
        return not (callable(value) or isinstance(value, Owned))
    items: Any = value.values() if isinstance(value, dict) else value
    return depth < 16 and all(_is_data(item, depth + 1) for item in items)


def _holds_module(cell: types.CellType) -> bool:
    try:
        content = cell.cell_contents
    except ValueError:  # an empty cell
        return False
    return isinstance(content.__self__ if type(content) is types.MethodType else content, nn.Module)


def _clone(tensor: Tensor) -> Tensor:
    data = tensor.detach().clone()
    if isinstance(tensor, nn.Parameter):
        data = nn.Parameter(data, tensor.requires_grad)
    vars(data).update(vars(tensor))
    return data
