"""Spells each op as LiteRT has it, now that it is known which ones work on integers."""

import math
from collections.abc import Sequence

from fxquant.backends.litert import graph
from fxquant.backends.litert.graph import CLAMP, HARD_SIGMOID, Encoding, Node

_FUSED = "fusedActivationFunction"
_NAMED = {(0, math.inf): "RELU", (0, 6): "RELU6", (-1, 1): "RELU_N1_TO_1"}
_HOSTS = {"CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "ADD", "MUL"}


def spelled_out(outputs: Sequence[Node]) -> list[Node]:
    uses, new = graph.use_counts(outputs), dict[Node, Node]()
    for old in graph.in_order(outputs):
        node = old.but(inputs=tuple(new[x] for x in old.inputs)) if old.inputs else old
        if node.code == CLAMP:
            node = _clamp(node, may_fuse=uses[old.inputs[0]] == 1)
        elif node.code == HARD_SIGMOID:
            node = _hard_sigmoid(node)
        elif node.code == "TRANSPOSE_CONV":
            x, taps, bias = node.inputs
            node = node.but(inputs=(graph.indices(node.shape), taps, x, bias))
        new[old] = node
    return [new[output] for output in outputs]


def _clamp(node: Node, may_fuse: bool) -> Node:
    (x,), low, high = node.inputs, node.options["low"], node.options["high"]
    name = _NAMED.get((low, high)) if x.encoding or x.dtype == "float32" else None
    if name and may_fuse and x.code in _HOSTS and _FUSED not in x.options:
        return x.but(options={**x.options, _FUSED: name})
    if name in ("RELU", "RELU6"):
        return node.but(code=name, options={})
    for code, limit in (("MAXIMUM", low), ("MINIMUM", high)):
        if math.isfinite(limit):
            x = node.but(code=code, inputs=(x, graph.scalar_like(x, limit)), options={})
    return x


def _hard_sigmoid(node: Node) -> Node:
    """In integers, x + 3 from 0 to 6 already has the codes of the result."""

    def number(value: float) -> Node:
        if node.encoding is None:
            return graph.constant(value, "float32")
        return graph.constant(graph.LAST, "int8", Encoding((value / graph.LAST,)))

    total = node.but(code="ADD", inputs=(*node.inputs, number(3)), options={_FUSED: "RELU6"})
    if node.encoding is not None:
        total = total.but(encoding=node.encoding._replace(scales=(6 * node.encoding.scale,)))
    return node.but(code="MUL", inputs=(total, number(1 / 6)))
