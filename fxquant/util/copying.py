"""Structural copies: new module objects around the same, or cloned, tensors.

``copy.deepcopy`` will not do. It raises on pruned weights, locks and open files, duplicates
whatever a model merely refers to (a trainer, a data set), and leaves closures on the original.
"""

import copy
import dataclasses
import functools
import random
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable
from typing import Any, TypeVar

import numpy
import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from fxquant.stored import Stored
from fxquant.util import ownership
from fxquant.util.ownership import Owned
from fxquant.util.torch_private import (
    COMPILED_CALL,
    COMPILED_CHILD,
    FORWARD_UNDER_AUTOCAST,
    child_table,
    is_compiled_wrapper,
)

T = TypeVar("T")
_ATOMS = frozenset({type(None), bool, int, float, str, torch.dtype, torch.device})
_GENERATORS = (random.Random, numpy.random.Generator, numpy.random.RandomState, torch.Generator)
_LARGEST_ARRAY = 1 << 20  # bytes; a larger one is data, and no state


class Attachment(Owned):
    """Something of ours that hangs on a user's module."""

    def detached(self) -> Any:
        """What stands in its place in a bare copy."""
        return None


def structural_copy(
    value: T,
    *,
    clone: bool = False,
    bare: bool = False,
    kept: Iterable[object] = (),
    stand_ins: Iterable[tuple[Tensor, Tensor]] = (),
) -> T:
    """Copy modules, and the containers and helpers around them.

    ``clone`` copies the state inside them too, apart from ``kept`` and from the tensors that
    ``stand_ins`` pairs with another. ``bare`` leaves our attachments out.
    """
    copier = _Copier(clone, bare)
    copier.copies.update({id(each): each for each in kept})
    copier.copies.update({id(original): other for original, other in stand_ins})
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
        self.helpers: set[int] = set()  # the user's plain objects that are copied
        self.searched: set[int] = set()  # the modules whose helpers are known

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
        if kind is weakref.ref and isinstance(value(), Tensor):  # as an LSTM has to its weights
            return self.followed(value)
        if kind is weakref.ref or kind in weakref.ProxyTypes:
            refer: Any = weakref.ref if kind is weakref.ref else weakref.proxy
            is_ours = id(value) in self.helpers
            return refer(self.copy(ownership.referent(value))) if is_ours else value
        if self.bare and isinstance(value, Attachment):
            self.temporaries.append(value.detached())
            return self.copy(self.temporaries[-1])
        if kind in (dict, OrderedDict, defaultdict):
            new = self.copies[id(value)] = value.copy()
            if value:  # most are a module's empty tables of hooks
                new.clear()
                self._fill(new, value)
        elif kind in (list, deque):
            new = self.copies[id(value)] = value.copy()
            for index, item in enumerate(value):
                new[index] = self.copy(item)
        elif self._copied_by_attributes(value):
            new = self._copy_by_attributes(value)
        else:
            new = self.copies[id(value)] = self._copy_other(value)
        return new

    def _copy_by_attributes(self, value: Any) -> Any:
        kind = type(value)
        new = self.copies[id(value)] = (
            kind() if kind is types.SimpleNamespace else object.__new__(kind)
        )
        if isinstance(value, nn.Module) and id(value) not in self.searched:
            self.searched.update(map(id, value.modules()))
            self.helpers |= ownership.helpers_of(value)
        if not isinstance(value, Owned | Stored):
            self._sort_out(vars(value), vars(value).keys() - ownership.MODULE_INTERNALS)
        self._fill(vars(new), vars(value))
        # A compiled call is bound to the original module.
        vars(new).pop(COMPILED_CALL, None)
        if FORWARD_UNDER_AUTOCAST in vars(new):  # and so is Accelerate's wrapper
            vars(new)["forward"] = vars(new).pop(FORWARD_UNDER_AUTOCAST)
        if is_compiled_wrapper(value):
            vars(new)["forward"] = child_table(new)[COMPILED_CHILD].__call__
        return new

    def _sort_out(self, holder: Any, keys: Iterable[Any], depth: int = 0) -> None:
        """A model that was given a config dict follows changes to it, and so must its copy.

        A clone must instead leave the state in the model's own objects alone.
        """
        for key in keys:
            if (kind := type(holder[key])) in _ATOMS or id(holder[key]) in self.copies:
                continue
            is_shared, item = ownership.is_shared(holder, key), holder[key]
            if kind in ownership.CONTAINERS and is_shared and not self.clone:
                if not ownership.holds_structure(item, self.helpers):
                    self.copies[id(item)] = item
            elif self.clone and not is_shared and ownership.is_plain_object(item):
                self.helpers.add(id(item))
            is_ordered = kind in (dict, OrderedDict, defaultdict, list, tuple)
            if is_ordered and id(item) not in self.copies and depth < 16:
                inner = list(item) if isinstance(item, dict) else range(len(item))
                self._sort_out(item, inner, depth + 1)

    def _fill(self, new: dict[Any, Any], old: dict[Any, Any]) -> None:
        for key, item in old.items():
            if type(key) is str and type(item) in _ATOMS:
                new[key] = item
            elif (copied := self.copy(item)) is not None or item is None:  # or an attachment
                new[self._copy_key(key)] = copied

    def _copy_key(self, key: Any) -> Any:
        return self.copy(key) if issubclass(type(key), nn.Module) else key

    def _copied_by_attributes(self, value: object) -> bool:
        if id(value) in self.helpers:
            return not isinstance(value, tuple | RemovableHandle)
        if isinstance(value, nn.Module | Owned):
            return not isinstance(value, torch.jit.ScriptModule)
        is_record = dataclasses.is_dataclass(value) and not isinstance(value, type | dict)
        is_record = is_record or type(value) is types.SimpleNamespace
        return self.clone and is_record and hasattr(value, "__dict__")

    def _copy_other(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return _clone(value) if self.clone else value
        if type(value) is tuple:
            return tuple(map(self.copy, value))
        if ownership.is_named_tuple(value) and id(value) in self.helpers:
            return value._make(map(self.copy, value))
        if type(value) is RemovableHandle:
            self.handles.append(handle := object.__new__(RemovableHandle))
            vars(handle).update(vars(value))
            return handle
        if type(value) is set:
            return set(map(self._copy_key, value))
        if isinstance(value, types.MethodType):
            return types.MethodType(value.__func__, self.copy(value.__self__))
        if type(value) is functools.partial:
            self._sort_out(value.args, range(len(value.args)))
            self._sort_out(value.keywords, list(value.keywords))
            function, args = self.copy(value.func), map(self.copy, value.args)
            partial = functools.partial(function, *args, **self.copy(value.keywords))
            vars(partial).update(vars(value))
            return partial
        if isinstance(value, types.FunctionType):
            return self._rebind_closure(value)
        if self.clone and type(value) is numpy.ndarray and value.nbytes <= _LARGEST_ARRAY:
            return value.copy()
        if self.clone and (type(value) in _GENERATORS or isinstance(value, torch.jit.ScriptModule)):
            return copy.deepcopy(value)
        return value

    def _holds_layer(self, *values: Any) -> bool:
        owners = (v.__self__ if type(v) is types.MethodType else v for v in values)
        return any(issubclass(type(o), nn.Module) or id(o) in self.helpers for o in owners)

    def _rebind_closure(self, function: types.FunctionType) -> types.FunctionType:
        """A lambda that captured a layer must call the copy of that layer."""
        cells = function.__closure__ or ()
        rebound = [self._holds_layer(*ownership.cell_contents([cell])) for cell in cells]
        if not any(rebound):
            return function
        closure = tuple(types.CellType() if r else c for c, r in zip(cells, rebound, strict=True))
        new = self.copies[id(function)] = types.FunctionType(
            function.__code__, function.__globals__, None, function.__defaults__, closure
        )
        new.__kwdefaults__ = function.__kwdefaults__
        vars(new).update(vars(function))
        for old_cell, new_cell in zip(cells, closure, strict=True):
            if new_cell is not old_cell:
                new_cell.cell_contents = self.copy(old_cell.cell_contents)
        return new


def _clone(tensor: Tensor) -> Tensor:
    return stand_in(tensor, tensor.detach().clone())


def stand_in(tensor: Tensor, data: Tensor) -> Tensor:
    """``data``, with the class and the attributes of ``tensor``."""
    if isinstance(tensor, nn.Parameter):
        data = nn.Parameter(data, tensor.requires_grad)
    vars(data).update(vars(tensor))
    return data
