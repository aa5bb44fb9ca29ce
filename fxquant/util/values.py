"""Helpers for the nested values that models take and return."""

import dataclasses
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy
from torch import Tensor

from fxquant.errors import ModelError
from fxquant.stored import Stored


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


def structure_of(value: object) -> Hashable:
    """Equal for values that differ at most in their tensors' elements."""
    if isinstance(value, Tensor):
        return value.shape, value.dtype
    if isinstance(value, Mapping):
        return type(value), *((key, structure_of(item)) for key, item in value.items())
    if isinstance(value, list | tuple | set):
        return type(value), *map(structure_of, value)
    if isinstance(value, numpy.ndarray):
        return value.shape, value.dtype, value.tobytes()
    if _is_record(value):
        fields = dataclasses.fields(value)  # type: ignore[arg-type]
        return type(value), *(structure_of(getattr(value, field.name)) for field in fields)
    if isinstance(value, Hashable):
        return type(value), value
    return type(value), structure_of(vars(value)) if hasattr(value, "__dict__") else object()
