"""A graph of LiteRT's ops. A node is an op and its one result, and is never changed."""

import dataclasses
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy

INPUT, CONSTANT = "input", "constant"
# Two ops that LiteRT lacks. Each is spelled out once it is known whether it works on integers.
CLAMP, HARD_SIGMOID = "clamp", "hard_sigmoid"
# These only move or pick the elements of their first input, so they commute with rounding.
MOVES = frozenset(
    {
        *("RESHAPE", "TRANSPOSE", "SLICE", "STRIDED_SLICE", "GATHER", "BROADCAST_TO"),
        *("PAD", "PADV2", "MIRROR_PAD", "MAX_POOL_2D", "RESIZE_NEAREST_NEIGHBOR"),
    }
)
LAYERS = frozenset({"CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED"})
FIRST, LAST = -128, 127  # of the codes


class Encoding(NamedTuple):
    scales: tuple[float, ...]  # one, or one for each index of the axis
    zero_point: int = 0
    axis: int = 0

    @property
    def scale(self) -> float:
        (scale,) = self.scales
        return scale

    def codes(self, values: Any) -> Any:
        steps = numpy.rint(numpy.asarray(values, "float64") / self.scale)
        return numpy.clip(steps + self.zero_point, FIRST, LAST).astype("int8")


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    code: str  # a builtin operator's name, or one of the words above
    inputs: tuple["Node", ...]
    shape: tuple[int, ...]
    dtype: str
    options: Mapping[str, Any] = field(default_factory=dict)  # by the schema's names
    encoding: Encoding | None = None
    data: Any = None  # of a constant
    label: str | None = None  # the plan's integer op that it is part of

    def but(self, **changes: Any) -> "Node":
        return dataclasses.replace(self, **changes)

    def rewired(self, new: Mapping["Node", "Node"]) -> "Node":
        """The same op on what a pass has made of its inputs."""
        return self.but(inputs=tuple(new[x] for x in self.inputs)) if self.inputs else self

    def reading(self, first: "Node") -> "Node":
        """The same op on another first input, whose type its result has too."""
        return self.but(
            inputs=(first, *self.inputs[1:]), dtype=first.dtype, encoding=first.encoding
        )


def constant(data: Any, dtype: str | None = None, encoding: Encoding | None = None) -> Node:
    array = numpy.asarray(data, dtype)
    return Node(CONSTANT, (), array.shape, array.dtype.name, encoding=encoding, data=array)


def indices(data: Any) -> Node:
    return constant(data, "int32")


def scalar_like(x: Node, value: float) -> Node:
    if x.encoding is None:
        return constant(value, x.dtype)
    return constant(x.encoding.codes(value), encoding=x.encoding)


def quantize(x: Node, encoding: Encoding) -> Node:
    return Node("QUANTIZE", (x,), x.shape, "int8", encoding=encoding)


def dequantize(codes: Node) -> Node:
    return Node("DEQUANTIZE", (codes,), codes.shape, "float32")


def codes_behind(x: Node) -> Node | None:
    return x.inputs[0] if x.code == "DEQUANTIZE" else None


def reshape(x: Node, shape: Sequence[int]) -> Node:
    x = x.inputs[0] if x.code == "RESHAPE" else x
    if x.shape == tuple(shape):
        return x
    return Node("RESHAPE", (x, indices(shape)), tuple(shape), x.dtype, encoding=x.encoding)


def in_order(outputs: Sequence[Node]) -> list[Node]:
    """All that the outputs need, each after its inputs."""
    done: dict[Node, None] = {}
    stack = list(reversed(outputs))
    while stack:
        if missing := [each for each in stack[-1].inputs if each not in done]:
            stack += reversed(missing)
        else:
            done[stack.pop()] = None
    return list(done)


def use_counts(outputs: Sequence[Node]) -> Counter[Node]:
    return Counter([*outputs, *(each for node in in_order(outputs) for each in node.inputs)])
