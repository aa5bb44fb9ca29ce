"""The machine's layer for functions that are written in C, into which it cannot see.

It runs only those that are known to be pure, and shows them only what is guarded.
"""

import builtins
import functools
import inspect
import itertools
import operator
import types
from collections import OrderedDict, defaultdict, deque
from typing import Any

import numpy
import torch

from fxquant.ir.fingerprints import PLAIN_TYPES
from fxquant.ir.reads import CONTAINERS
from fxquant.ir.reasons import RefusalCode
from fxquant.ir.value_type import ValueType
from fxquant.trace.containers import Containers, home_of
from fxquant.trace.iterators import Count
from fxquant.trace.proxy import COMPARISONS, OPERATORS, Intrinsic, RunTimeText, Traced

# The roles of each function's arguments: see `Containers.prepared`.
_FUNCTIONS: dict[object, str] = {
    **dict.fromkeys((list, tuple, zip, itertools.chain, itertools.product), "i"),
    **dict.fromkeys((itertools.zip_longest, itertools.cycle, itertools.pairwise), "i"),
    **dict.fromkeys((enumerate, deque, itertools.islice, itertools.tee), "il"),
    **dict.fromkeys((itertools.combinations, itertools.permutations), "il"),
    **dict.fromkeys((dict, OrderedDict), "m"),
    **dict.fromkeys((slice, types.SimpleNamespace, types.MethodType, object), "v"),
    **{itertools.repeat: "vl", functools.reduce: "fiv", map: "fi", defaultdict: "fm"},
}
_PURE_BUILTINS = "abs bin bool bytes chr complex divmod float hex int oct ord pow range round"
_PURE = {
    *(getattr(builtins, name) for name in _PURE_BUILTINS.split()),
    *(operator.index, itertools.count, torch.Size, torch.device, torch.finfo, torch.iinfo),
    *PLAIN_TYPES,
}
_NUMPY_WITH_EFFECTS = ("load", "save", "from", "genfrom", "set", "get", "memmap", "empty", "tofile")
_OPERANDS = (*PLAIN_TYPES, *CONTAINERS, numpy.ndarray, slice, Traced)
_BINARY_METHODS = {f"__{r}{n}__" for n in (OPERATORS | COMPARISONS).values() for r in ("", "r")}
_ITERATOR_HOMES = ("builtins", "itertools", "collections", "_collections", "re")


class Natives(Containers):
    def call_native(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Of a function, a class, or an unbound method."""
        name, home = getattr(function, "__name__", ""), home_of(function)
        if hasattr(function, "__objclass__") and args:
            return self._call_native_method(function, args[0], args[1:], kwargs)
        if function is torch.finfo and not (args or kwargs):
            args = (self.call(self.get_attribute(self.imported("torch"), "get_default_dtype")),)
        if function in _FUNCTIONS and any(map(self.is_open, args)):
            if function in (list, tuple):
                self.extend(items := list[Any](), *args)
                return function(items)
            if function is zip:
                return self.zipped(*args)
            if (
                function is enumerate
                and type(start := (*args[1:], kwargs.get("start", 0))[0]) is int
            ):
                return self.zipped(Count(self, start, 1), args[0])
        if function in _FUNCTIONS:
            return self.run_native(function, *self.prepared(_FUNCTIONS[function], args, kwargs))
        if home == "math" or function in (round, abs):
            if any(type(arg) is Traced for arg in args):
                return self._on_numbers(function, args, kwargs)
        elif not (
            function in _PURE or isinstance(function, numpy.ufunc) or is_pure_library(home, name)
        ):
            self.refuse_call(function, args)
        return self.run_native(function, *self.prepared("l", args, kwargs))

    def _on_numbers(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Traced:
        return (
            abs(*args)
            if function is abs
            else self.function(function, args, ValueType.NUMBER, kwargs)
        )

    def _call_native_method(
        self, method: Any, owner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        cls, name = method.__objclass__, method.__name__
        if name == "__getattribute__":
            return self.stored_attribute(owner, *args)
        if name == "__setattr__":
            return self.store_attribute(owner, *args)
        if cls is object and name in ("__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__"):
            return self._compare_objects(name, owner, *args)
        if name == "__init__" and (cls is object or issubclass(cls, BaseException)):
            return self.check_changeable(owner)
        if issubclass(cls, CONTAINERS) and cls is not torch.Size:
            return self.call_container_method(method, owner, args, kwargs)
        if cls is str and name in ("format", "join", "__mod__"):
            if name == "join":
                self.extend(parts := list[Any](), *args)
                args = (parts,)
            if self.holds_proxy((args, kwargs)):
                return RunTimeText(method, owner, *args, **kwargs)
        if cls is torch.Size and name in ("__add__", "__radd__"):  # a tuple of traced sizes
            first, second = (tuple(owner), *args) if name == "__add__" else (*args, tuple(owner))
            return self.call_container_method(tuple.__add__, first, (second,), {})
        is_operator = name in _BINARY_METHODS and (cls, name) != (str, "__mod__")
        if cls in PLAIN_TYPES and is_operator and not isinstance(args[0], _OPERANDS):
            return NotImplemented
        if cls in PLAIN_TYPES or issubclass(cls, numpy.generic | numpy.ndarray | numpy.dtype):
            if name in _NUMPY_WITH_EFFECTS:
                self.refuse_call(method)
            owner = self.view(owner) if cls is numpy.ndarray else self.looked_at(owner)
        elif self.is_outer(owner) or cls.__module__ not in _ITERATOR_HOMES or cls is object:
            self.refuse_call(method, (owner,))
        if name == "__next__":
            self.note_advance(owner)
        values, keywords = self.prepared("l", args, kwargs)
        return self.run_native(method, [owner, *values], keywords)

    def _compare_objects(self, name: str, owner: Any, other: Any) -> Any:
        if name != "__ne__":
            return True if name == "__eq__" and owner is other else NotImplemented
        is_equal = self.call_special(owner, "__eq__", other)
        return is_equal if is_equal is NotImplemented else not self.truth(is_equal)

    def signature(self, function: Any, **options: Any) -> Any:
        if type(function) in (Traced, Intrinsic):
            self.refuse(RefusalCode.TESTS_TYPE)
        return self.adopted(inspect.signature(function, **options))


def is_pure_library(home: str, name: str) -> bool:
    """Whether a function of this module depends on its arguments alone."""
    is_numpy = home.partition(".")[0] == "numpy" and "random" not in home
    return home in ("re", "cmath") or (is_numpy and not name.startswith(_NUMPY_WITH_EFFECTS))
