"""Elementwise ATen ops, reductions and matrix products, as LiteRT's."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fxquant.backends.litert import graph
from fxquant.backends.litert.graph import CLAMP, HARD_SIGMOID
from fxquant.backends.litert.layouts import (
    Builder,
    NoFormError,
    Order,
    Value,
    dtype_name,
    plain_order,
    values_of,
)

_UNARY = {
    **{name: name.upper() for name in ("abs", "neg", "exp", "log", "sqrt", "rsqrt", "sin", "cos")},
    **{name: name.upper() for name in ("tanh", "floor", "ceil", "round", "sign", "logical_not")},
    **{"sigmoid": "LOGISTIC", "hardswish": "HARD_SWISH", "hardsigmoid": HARD_SIGMOID},
}
_BINARY = ("mul", "maximum", "minimum", "logical_and", "logical_or")
_ON_BOOLEANS = {"bitwise_and": "LOGICAL_AND", "bitwise_or": "LOGICAL_OR"}
_COMPARISONS = {
    **{"eq": "EQUAL", "ne": "NOT_EQUAL", "lt": "LESS", "gt": "GREATER"},
    **{"le": "LESS_EQUAL", "ge": "GREATER_EQUAL"},
}
_REDUCTIONS = {
    **{"mean": "MEAN", "sum": "SUM", "any": "REDUCE_ANY"},
    **{"amax": "REDUCE_MAX", "amin": "REDUCE_MIN"},
}


def _order_for(b: Builder, operands: Sequence[Any]) -> Order:
    """That of the largest operand, which then needs no transpose."""
    whole = [x for x in operands if isinstance(x, Value) and x.rank == b.result.dim()]
    largest = max(whole, key=lambda x: math.prod(x.shape), default=None)
    return largest.order if largest else plain_order(b.result.dim())


def _elementwise(code: str, b: Builder, *operands: Any, **options: Any) -> Value:
    order = _order_for(b, operands)
    return b.finish(
        code, [b.arranged(x, order, b.result.dtype) for x in operands], order, **options
    )


def _on_booleans(code: str, b: Builder, *operands: Any) -> Value:
    if b.result.dtype is not torch.bool:
        raise NoFormError("it works on the bits of integers")
    return _elementwise(code, b, *operands)


def _compare(code: str, b: Builder, *operands: Any) -> Value:
    order = _order_for(b, operands)
    kinds = (
        torch.empty([1] * x.rank, dtype=getattr(torch, x.node.dtype)) if isinstance(x, Value) else x
        for x in operands
    )
    dtype = torch.result_type(*map(values_of, kinds))
    return b.finish(code, [b.arranged(x, order, dtype) for x in operands], order)


def _sum(code: str, b: Builder, x: Any, y: Any, alpha: float = 1) -> Value:
    if alpha != 1:
        order = _order_for(b, [x, y])
        term = b.arranged(y, order, b.result.dtype)
        y = Value(b.node("MUL", [term, graph.scalar_like(term, alpha)], term.shape), order)
    return _elementwise(code, b, x, y)


def _div(b: Builder, x: Any, y: Any, rounding_mode: str | None = None) -> Value:
    if rounding_mode == "trunc":
        raise NoFormError("it rounds towards zero")
    return _elementwise("FLOOR_DIV" if rounding_mode else "DIV", b, x, y)


def _pow(b: Builder, x: Any, y: Any) -> Value:
    is_square = isinstance(y, int | float) and y == 2
    return _elementwise("MUL", b, x, x) if is_square else _elementwise("POW", b, x, y)


def _where(b: Builder, condition: Any, x: Any, y: Any) -> Value:
    order = _order_for(b, [x, y, condition])
    values = (b.arranged(each, order, b.result.dtype) for each in (x, y))
    return b.finish("SELECT_V2", [b.arranged(condition, order), *values], order)


def _clamp(b: Builder, x: Value, min: Any = None, max: Any = None) -> Value:
    if all(isinstance(limit, int | float | None) for limit in (min, max)):
        low, high = -math.inf if min is None else min, math.inf if max is None else max
        return _elementwise(CLAMP, b, x, low=low, high=high)
    x = x if min is None else _elementwise("MAXIMUM", b, x, min)
    return x if max is None else _elementwise("MINIMUM", b, x, max)


def reduced(
    code: str, b: Builder, x: Value, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Value:
    dims = [dim] if isinstance(dim, int) else dim or range(x.rank)
    places = sorted(map(x.place_of, dims)) if x.rank else []
    node = b.arranged(x, x.order, b.result.dtype)
    shape = [1 if place in places else size for place, size in enumerate(node.shape)]
    result = b.node(code, [node, graph.indices(places)], shape, keepDims=True)
    return b.reshaped(Value(result, x.order), b.result.shape)


def _position(
    code: str, b: Builder, x: Value, dim: int | None = None, keepdim: bool = False
) -> Value:
    x, dim = (b.reshaped(x, [math.prod(x.shape)]), 0) if dim is None else (x, dim)
    place, shape = x.place_of(dim), list(x.node.shape)
    inputs, rest = [x.node, graph.indices(place)], shape[:place] + shape[place + 1 :]
    found = b.node(code, inputs, rest, "int64", outputType="INT64")
    shape[place] = 1
    return b.reshaped(Value(graph.reshape(found, shape), x.order), b.result.shape)


def _extreme(side: str, b: Builder, x: Value, dim: int, keepdim: bool = False) -> list[Value]:
    b.result, positions = b.result
    values = reduced(f"REDUCE_{side}", b, x, dim)
    b.result = positions
    return [values, _position(f"ARG_{side}", b, x, dim)]


def _softmax(code: str, b: Builder, x: Value, dim: int, dtype: Any = None) -> Value:
    order = (*(axis for axis in x.order if axis != dim % x.rank), dim % x.rank)
    options = {"beta": 1.0} if code == "SOFTMAX" else {}
    return b.finish(code, [b.arranged(x, order, b.result.dtype)], order, **options)


def _cumsum(b: Builder, x: Value, dim: int, dtype: Any = None) -> Value:
    inputs = [b.arranged(x, x.order, b.result.dtype), graph.indices(x.place_of(dim))]
    return b.finish("CUMSUM", inputs, x.order)


def _matmul(b: Builder, x: Any, y: Any) -> Value:
    first, second = b.arranged(x), b.arranged(y)
    first = graph.reshape(first, (1, *first.shape)) if len(first.shape) == 1 else first
    second = graph.reshape(second, (*second.shape, 1)) if len(second.shape) == 1 else second
    batch = torch.broadcast_shapes(first.shape[:-2], second.shape[:-2])
    shape = (*batch, first.shape[-2], second.shape[-1])
    product = b.node("BATCH_MATMUL", [first, second], shape, dtype_name(b.result.dtype))
    return Value(graph.reshape(product, b.result.shape), plain_order(b.result.dim()))


def _each(function: Callable[..., Any], codes: dict[str, str]) -> dict[str, Callable[..., Any]]:
    return {name: functools.partial(function, code) for name, code in codes.items()}


TABLE: dict[str, Callable[..., Any]] = {
    **_each(_elementwise, _UNARY | {name: name.upper() for name in _BINARY}),
    **_each(_on_booleans, _ON_BOOLEANS | {"bitwise_not": "LOGICAL_NOT"}),
    **_each(_compare, _COMPARISONS),
    **_each(_sum, {"add": "ADD", "sub": "SUB"}),
    **_each(reduced, _REDUCTIONS),
    **_each(_position, {"argmax": "ARG_MAX", "argmin": "ARG_MIN"}),
    **_each(_softmax, {"softmax": "SOFTMAX", "log_softmax": "LOG_SOFTMAX"}),
    **_each(_extreme, {"max.dim": "MAX", "min.dim": "MIN"}),
    **dict.fromkeys(("matmul", "mm", "bmm"), _matmul),
    "div": _div,
    "pow": _pow,
    "where.self": _where,
    "cumsum": _cumsum,
    "reciprocal": lambda b, x: _elementwise("DIV", b, 1.0, x),
    "clamp": _clamp,
    "relu": lambda b, x: _clamp(b, x, 0),
    "hardtanh": lambda b, x, min_val=-1, max_val=1: _clamp(b, x, min_val, max_val),
    "leaky_relu": lambda b, x, slope=0.01: _elementwise("LEAKY_RELU", b, x, alpha=slope),
    "gelu": lambda b, x, approximate="none": _elementwise(
        "GELU", b, x, approximate=approximate == "tanh"
    ),
}
