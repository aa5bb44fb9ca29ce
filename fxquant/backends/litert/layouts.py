"""Keeps each value in the order of axes that made it, so that few transposes are needed.

A convolution's result stays NHWC until an op needs another order. A permute costs nothing.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxquant.backends.litert import graph
from fxquant.backends.litert.graph import Node

Order = tuple[int, ...]  # torch's axis at each of the file's


class NoFormError(Exception):
    """LiteRT cannot express this call of an op."""


@dataclass(frozen=True, eq=False)
class Value:
    node: Node
    order: Order
    unflattened: "Value | None" = None  # a linear layer can read that, with reordered weights

    @property
    def shape(self) -> tuple[int, ...]:
        """As torch has it."""
        return tuple(self.node.shape[self.order.index(axis)] for axis in range(self.rank))

    @property
    def rank(self) -> int:
        return len(self.order)

    def place_of(self, axis: int) -> int:
        return self.order.index(axis % self.rank)


class Weight(NamedTuple):
    """Integer weights, as their values and the scale of each."""

    values: Tensor
    scales: Tensor


def values_of(x: Any) -> Any:
    return x.values if isinstance(x, Weight) else x


def plain_order(rank: int) -> Order:
    return tuple(range(rank))


def dtype_name(dtype: torch.dtype) -> str:
    name = str(dtype).removeprefix("torch.")
    if name not in ("float32", "float16", "int64", "int32", "int16", "int8", "uint8", "bool"):
        raise NoFormError(f"it has no {name}")
    return name


class Builder:
    """Makes the nodes for one ATen op after another."""

    def __init__(self) -> None:
        self.label: str | None = None
        self.result: Any = None  # what the op returns, as fake tensors
        self._arranged: dict[tuple[Node, Order], Node] = {}

    def node(
        self,
        code: str,
        inputs: Sequence[Node],
        shape: Sequence[int],
        dtype: str | None = None,
        **options: Any,
    ) -> Node:
        dtype = dtype or inputs[0].dtype
        return Node(code, tuple(inputs), tuple(shape), dtype, options, label=self.label)

    def finish(self, code: str, inputs: Sequence[Node], order: Order, **options: Any) -> Value:
        """The node that gives the op's own result."""
        shape = [self.result.shape[axis] for axis in order]
        return Value(
            self.node(code, inputs, shape, dtype_name(self.result.dtype), **options), order
        )

    def value(self, x: Any) -> Value:
        return x if isinstance(x, Value) else Value(self.arranged(x), plain_order(_tensor(x).dim()))

    def arranged(
        self, x: Any, order: Order | None = None, dtype: torch.dtype | None = None
    ) -> Node:
        """A value or a constant in that order, with leading axes added as in broadcasting."""
        if not isinstance(x, Value):
            tensor = _tensor(x, dtype)
            if order is not None:
                tensor = tensor[(None,) * (len(order) - tensor.dim())].permute(order)
            return graph.constant(tensor.contiguous().numpy(), dtype_name(tensor.dtype))
        order = plain_order(x.rank) if order is None else order
        if missing := len(order) - x.rank:
            padded = graph.reshape(x.node, (1,) * missing + x.node.shape)
            x = Value(padded, (*range(missing), *(axis + missing for axis in x.order)))
        key = x.node, tuple(map(x.place_of, order))
        if key not in self._arranged:
            self._arranged[key] = _transposed(*key)
        node = self._arranged[key]
        if dtype is None or dtype_name(dtype) == node.dtype:
            return node
        return Node("CAST", (node,), node.shape, dtype_name(dtype))

    def reshaped(self, x: Value, shape: Sequence[int]) -> Value:
        """Axes that are split or merged together keep their place among the others."""
        if not math.prod(shape):
            return Value(graph.reshape(self.arranged(x), shape), plain_order(len(shape)))
        groups = sorted(_groups(x.shape, shape), key=lambda pair: min(map(x.place_of, pair[0])))
        old, new = ([axis for pair in groups for axis in pair[side]] for side in (0, 1))
        node, order = self.arranged(x, _with_ones(old, x.rank)), _with_ones(new, len(shape))
        is_flattened = len(shape) == 2 < x.rank and shape[0] == x.shape[0]
        result = graph.reshape(node, [shape[axis] for axis in order])
        return Value(result, order, x if is_flattened else None)


def _tensor(x: Any, dtype: torch.dtype | None = None) -> Tensor:
    return torch.as_tensor(values_of(x), dtype=dtype)


def _transposed(x: Node, places: Order) -> Node:
    shape = tuple(x.shape[place] for place in places)
    moved = [place for place in places if x.shape[place] != 1]
    if moved == sorted(moved):
        return graph.reshape(x, shape)
    return Node("TRANSPOSE", (x, graph.indices(places)), shape, x.dtype)


def _groups(old: Sequence[int], new: Sequence[int]) -> list[tuple[list[int], list[int]]]:
    """The shortest runs of old and new axes that hold the same elements. Size 1 is left out."""
    ends = [list(itertools.accumulate(shape, lambda a, b: a * b)) for shape in (old, new)]
    cuts = sorted({1} | (set(ends[0]) & set(ends[1])))

    def between(side: int, start: int, end: int) -> list[int]:
        sizes = (old, new)[side]
        return [i for i, count in enumerate(ends[side]) if start < count <= end and sizes[i] != 1]

    return [(between(0, *span), between(1, *span)) for span in itertools.pairwise(cuts)]


def _with_ones(axes: Sequence[int], rank: int) -> Order:
    """An order for all axes, in which these keep theirs. The others have size 1."""
    usual = [(0, 2, 3, 1)] * (rank == 4) + [plain_order(rank)]
    fitting = (order for order in usual if [axis for axis in order if axis in axes] == list(axes))
    return next(fitting, (*(axis for axis in range(rank) if axis not in axes), *axes))
