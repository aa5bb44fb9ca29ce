"""Infers a traced value's type from the op that makes it."""

import functools
from typing import Any

from torch import Size, Tensor

from fxquant.ir.value_type import ValueType
from fxquant.trace.proxy import Splice, Traced
from fxquant.util import torch_private

ATTRIBUTE_TYPES = {
    "shape": ValueType.SHAPE,
    "ndim": ValueType.NUMBER,
    **dict.fromkeys(("T", "mT", "H", "mH", "data", "real", "imag"), ValueType.TENSOR),
    **dict.fromkeys(("dtype", "device", "is_cuda", "requires_grad"), ValueType.SOMETHING),
}
_NUMBER_RESULTS = {"dim", "ndimension", "numel", "nelement", "item"}
_NUMBER_BUILTINS = {
    *("int", "float", "bool", "len", "index", "is_", "is_not", "not_", "contains", "all", "any"),
    *("isinstance", "hasattr", "callable"),
}
_CASTS = {"float", "half", "double", "bfloat16", "long", "int", "bool", "cpu", "cuda"}
_TENSOR_RESULTS = {"tensor", "as_tensor", "new_tensor", "norm", "einsum", "pad", *_CASTS}


def result_type(function: object, args: tuple[object, ...]) -> ValueType:
    """The type that a torch function, or a tensor method given by name, returns."""
    name = function if isinstance(function, str) else getattr(function, "__name__", "")
    if name == "size":
        return ValueType.NUMBER if len(args) > 1 else ValueType.SHAPE
    if name in _NUMBER_RESULTS:
        return ValueType.NUMBER
    annotation = getattr(function, "__annotations__", {}).get("return")
    if annotation in (Tensor, "Tensor") or name in _TENSOR_RESULTS:
        return ValueType.TENSOR
    return _type_from_schemas(name)


@functools.cache
def _type_from_schemas(name: str) -> ValueType:
    returns = {
        tuple(_schema_type(result.type) for result in schema.returns)
        for schema in torch_private.operator_schemas(name)
        if any(torch_private.holds_tensor_type(argument.type) for argument in schema.arguments)
        and not any(argument.is_out for argument in schema.arguments)
    } - {()}
    if returns == {(ValueType.TENSOR,)}:
        return ValueType.TENSOR
    several = (ValueType.TENSORS,), (ValueType.TENSOR, ValueType.TENSOR)
    if returns and all(types[:2] in several for types in returns):
        return ValueType.TENSORS
    return ValueType.SOMETHING


@functools.cache
def factory_type(name: str) -> ValueType | None:
    """The type that a torch function returns when it is given no tensor, if that is tensors."""
    schemas = torch_private.operator_schemas(name)
    types = {_schema_type(result.type) for schema in schemas for result in schema.returns}
    if name in _TENSOR_RESULTS or ValueType.TENSOR in types:
        return ValueType.TENSOR
    return ValueType.TENSORS if ValueType.TENSORS in types else None


def _schema_type(schema_type: object) -> ValueType:
    if torch_private.is_tensor_type(schema_type):
        return ValueType.TENSOR
    is_list = torch_private.is_tensor_list_type(schema_type)
    return ValueType.TENSORS if is_list else ValueType.SOMETHING


def item_type(container: ValueType, index: object) -> ValueType:
    is_slice = isinstance(index, slice)
    return {
        ValueType.TENSOR: ValueType.TENSOR,
        ValueType.TENSORS: ValueType.TENSORS if is_slice else ValueType.TENSOR,
        ValueType.SHAPE: ValueType.SHAPE if is_slice else ValueType.NUMBER,
        ValueType.SOMETHING: ValueType.SOMETHING,
    }.get(container, ValueType.UNKNOWN)


def type_of_value(value: object) -> ValueType:
    """Of a proxy, or of a value that the trace knows, once it is in the graph."""
    if type(value) is Traced:
        return value.value_type
    if type(value) in (tuple, list):
        items: Any = value
        kinds = {
            item_type(v.items.value_type, 0) if type(v) is Splice else type_of_value(v)
            for v in items
        }
        return ValueType.TENSORS if kinds == {ValueType.TENSOR} else ValueType.SOMETHING
    if type(value) in (bool, int, float):
        return ValueType.NUMBER
    if type(value) is Size:
        return ValueType.SHAPE
    return ValueType.UNKNOWN if value is None else ValueType.SOMETHING


def common_type(value_types: list[ValueType]) -> ValueType:
    if len(set(value_types)) == 1:
        return value_types[0]
    return ValueType.UNKNOWN if ValueType.UNKNOWN in value_types else ValueType.SOMETHING


def builtin_type(function: object, args: tuple[object, ...]) -> ValueType:
    """The type that one of Python's own functions returns."""
    name, first = getattr(function, "__name__", ""), type_of_value(args[0] if args else None)
    if name in _NUMBER_BUILTINS:
        return ValueType.NUMBER
    if first is ValueType.TENSORS and name == "sum":
        return ValueType.TENSOR
    if first is ValueType.TENSORS and name in ("getitem", "reversed"):
        is_slice = name == "reversed" or type(args[1]) is slice
        return ValueType.TENSORS if is_slice else ValueType.TENSOR
    return ValueType.UNKNOWN
