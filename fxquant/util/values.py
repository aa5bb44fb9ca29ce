"""Helpers for the nested values that models take and return."""

import contextlib
import copy
import dataclasses
import enum
import types
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Iterator, Mapping, MutableMapping
from typing import Any

import numpy
from torch import Tensor

from fxquant.errors import ModelError
from fxquant.stored import Stored

_PLAIN = frozenset({type(None), bool, int, float, str})
_DEEPEST_OBJECT = 10  # beyond it, a logger would lead to every other


@dataclasses.dataclass(frozen=True)
class Arguments(Stored):
    """The arguments of one call of a model."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @classmethod
    def of(cls, example_inputs: object) -> "Arguments":
        if isinstance(example_inputs, Tensor):
            return cls((example_inputs,), {})
        if isinstance(example_inputs, tuple):
            return cls(example_inputs, {})
        if isinstance(example_inputs, Mapping):
            return cls((), dict(example_inputs))
        raise ModelError(
            f"example_inputs is a {type(example_inputs).__name__}. Give a tensor, a tuple of "
            "arguments or a dict of keyword arguments; a list that is one argument is (list,)."
        )

    def map(self, function: Callable[[Tensor], Any]) -> "Arguments":
        return Arguments(map_tensors(self.args, function), map_tensors(self.kwargs, function))

    def feed(self, model: Callable[..., Any]) -> Any:
        """Call the model on clones, since a model may write to its inputs."""
        own = self.map(lambda tensor: tensor.detach().clone())
        return model(*own.args, **own.kwargs)


def _is_record(value: object) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def tensors_in(value: Any) -> list[Tensor]:
    """The tensors in nested sequences, mappings and dataclasses, in order."""
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, Mapping):
        value = list(value.values())
    elif _is_record(value):
        value = [getattr(value, field.name) for field in dataclasses.fields(value)]
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return []


def paths_to(
    value: Any, kinds: tuple[type, ...], path: tuple[object, ...] = ()
) -> Iterator[tuple[tuple[object, ...], Any]]:
    """Each value of these classes, with its keys, fields and indices, in ``tensors_in``'s order."""
    if isinstance(value, kinds):
        yield path, value
        return
    if isinstance(value, list | tuple):
        value = dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    elif _is_record(value) and not isinstance(value, Mapping):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    for key, item in value.items() if isinstance(value, Mapping) else ():
        yield from paths_to(item, kinds, (*path, key))


def map_tensors(value: Any, function: Callable[[Tensor], Any]) -> Any:
    """The same structure with each tensor replaced, in the order of ``tensors_in``."""
    if isinstance(value, Tensor):
        return function(value)
    if not tensors_in(value):
        return value
    if isinstance(value, list | tuple):
        items = [map_tensors(item, function) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if _is_record(value):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return dataclasses.replace(value, **map_tensors(fields, function))
    mapped = {key: map_tensors(item, function) for key, item in value.items()}
    return OrderedDict(mapped) if isinstance(value, OrderedDict) else mapped


def map_leaves(
    value: Any, function: Callable[[Any], Any], objects: bool = True, outer: tuple[int, ...] = ()
) -> Any:
    """A copy of nested containers, of the same classes, with each leaf replaced.

    With ``objects``, a plain object that holds tensors, such as a cache, is a container too.
    """
    if isinstance(value, Tensor) or type(value) in _PLAIN or id(value) in outer:
        return function(value)
    outer = (*outer, id(value))

    def inner(item: Any) -> Any:
        return map_leaves(item, function, objects, outer)

    if isinstance(value, list | tuple):
        items = [inner(item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, deque) and objects:
        return deque(map(inner, value), value.maxlen)
    if isinstance(value, Mapping):
        mapped = {key: inner(item) for key, item in value.items()}
        if type(value) is dict or not isinstance(value, MutableMapping):
            return mapped
        new = copy.copy(value)
        for key, item in mapped.items():
            new[key] = item
        return new
    if _is_record(value) or (objects and _holds_tensor(value, outer[:-1])):
        new = copy.copy(value)
        for name, item in _attributes(value).items():
            object.__setattr__(new, name, inner(item))
        return new
    return function(value)


def leaves_in(value: Any, objects: bool = True) -> list[Any]:
    """What ``map_leaves`` visits, in its order."""
    leaves: list[Any] = []
    map_leaves(value, lambda leaf: leaves.append(leaf) or leaf, objects)  # type: ignore[func-returns-value]
    return leaves


def objects_with_tensors(value: Any) -> list[Any]:
    """The objects in nested containers that hold tensors which ``tensors_in`` does not find."""
    return [leaf for leaf in leaves_in(value, objects=False) if _holds_tensor(leaf, ())]


def copied_object(leaf: Any) -> Any:
    """A copy of a plain object, to which a model may write. Anything else is returned as it is."""
    if type(leaf) in _PLAIN or not _attributes(leaf):
        return leaf
    try:
        return copy.deepcopy(leaf)
    except (TypeError, copy.Error):  # it holds a lock or an open file
        return leaf


def _attributes(value: object) -> dict[str, Any]:
    """Of an object that is data. A layer, a function or a class has none."""
    if isinstance(value, Tensor | types.ModuleType | enum.Enum) or (
        callable(value) and not _is_record(value)
    ):
        return {}
    found = dict(getattr(value, "__dict__", {}))
    for cls in type(value).__mro__:
        for name, slot in vars(cls).items() if "__slots__" in vars(cls) else ():
            if isinstance(slot, types.MemberDescriptorType):
                with contextlib.suppress(AttributeError):  # not set
                    found[name] = slot.__get__(value)
    return found


def _holds_tensor(value: object, outer: tuple[int, ...]) -> bool:
    seen, pending = set(outer), [value]
    while pending:
        if isinstance(item := pending.pop(), Tensor) and item is not value:
            return True
        if type(item) not in _PLAIN and id(item) not in seen:
            seen.add(id(item))
            if isinstance(item, dict | list | tuple | deque):
                pending += item.values() if isinstance(item, dict) else item
            else:
                pending += _attributes(item).values()
    return False


def structure_of(value: object, outer: tuple[int, ...] = ()) -> Hashable:
    """Equal for values that differ at most in their tensors' elements."""
    if isinstance(value, Tensor):
        return value.shape, value.dtype
    if type(value) in _PLAIN:
        return type(value), repr(value) if value != value else value  # NaN equals nothing
    if id(value) in outer:
        return outer.index(id(value))
    outer = (*outer, id(value))
    if isinstance(value, list | tuple | set | deque):
        return type(value), *[structure_of(item, outer) for item in value]
    if isinstance(value, Mapping):
        return type(value), *[(key, structure_of(item, outer)) for key, item in value.items()]
    if isinstance(value, numpy.ndarray):
        return value.shape, value.dtype, value.tobytes()
    # An object counts by what it holds, since that may change.
    if len(outer) <= _DEEPEST_OBJECT and (attributes := _attributes(value)):
        return type(value), *[(key, structure_of(item, outer)) for key, item in attributes.items()]
    return type(value), value if isinstance(value, Hashable) else object()
