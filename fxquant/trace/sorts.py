"""What is known of a traced value's Python type, without running anything."""

import enum
import functools
from typing import Any

import torch
from torch import Tensor


class Sort(enum.Enum):
    TENSOR = enum.auto()
    TENSORS = enum.auto()  # a tuple of them
    NUMBER = enum.auto()
    SHAPE = enum.auto()
    SOMETHING = enum.auto()  # of an unknown type, but not None
    UNKNOWN = enum.auto()


ATTRIBUTE_SORTS = {
    "shape": Sort.SHAPE,
    "ndim": Sort.NUMBER,
    **dict.fromkeys(("T", "mT", "H", "mH", "data", "real", "imag"), Sort.TENSOR),
    **dict.fromkeys(("dtype", "device", "is_cuda", "requires_grad"), Sort.SOMETHING),
}
_NUMBER_RESULTS = {"dim", "ndimension", "numel", "nelement", "item"}
_CASTS = {"float", "half", "double", "bfloat16", "long", "int", "bool", "cpu", "cuda"}
_TENSOR_RESULTS = {"tensor", "as_tensor", "new_tensor", "norm", "einsum", "pad", *_CASTS}


def result_sort(function: Any, args: tuple[Any, ...]) -> Sort:
    """The sort that a torch function, or a tensor method given by name, returns."""
    name = function if isinstance(function, str) else getattr(function, "__name__", "")
    if name == "size":
        return Sort.NUMBER if len(args) > 1 else Sort.SHAPE
    if name in _NUMBER_RESULTS:
        return Sort.NUMBER
    annotation = getattr(function, "__annotations__", {}).get("return")
    if annotation in (Tensor, "Tensor") or name in _TENSOR_RESULTS:
        return Sort.TENSOR
    return _sort_from_schemas(name)


@functools.cache
def _sort_from_schemas(name: str) -> Sort:
    returns = {
        tuple(str(result.type) for result in schema.returns)
        for schema in torch._C._jit_get_schemas_for_operator(f"aten::{name}")
        if any("Tensor" in str(argument.type) for argument in schema.arguments)
        and not any(argument.is_out for argument in schema.arguments)
    } - {()}
    if returns == {("Tensor",)}:
        return Sort.TENSOR
    if returns and all(r == ("List[Tensor]",) or r[:2] == ("Tensor",) * 2 for r in returns):
        return Sort.TENSORS
    return Sort.SOMETHING


def operator_sort(sorts: list[Sort]) -> Sort:
    """The sort of an arithmetic result, given those of its traced operands."""
    if Sort.TENSOR in sorts:
        return Sort.TENSOR
    return Sort.NUMBER if set(sorts) == {Sort.NUMBER} else Sort.SOMETHING


def item_sort(container: Sort, index: Any) -> Sort:
    is_slice = isinstance(index, slice)
    return {
        Sort.TENSOR: Sort.TENSOR,
        Sort.TENSORS: Sort.TENSORS if is_slice else Sort.TENSOR,
        Sort.SHAPE: Sort.SHAPE if is_slice else Sort.NUMBER,
        Sort.SOMETHING: Sort.SOMETHING,
    }.get(container, Sort.UNKNOWN)
