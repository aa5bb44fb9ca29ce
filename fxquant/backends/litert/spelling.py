"""Spells each op as LiteRT has it, now that it is known which ones work on integers."""

import math
from collections.abc import Sequence

from fxquant.backends.litert import graph
from fxquant.backends.litert.graph import CLAMP, HARD_SIGMOID, Encoding, Node

_FUSED = "fusedActivationFunction"
_NAMED = {(0, math.inf): "RELU", (0, 6): "RELU6", (-1, 1): "RELU_N1_TO_1"}
_FILTER_AXES = {"CONV_2D": 0, "DEPTHWISE_CONV_2D": 3, "FULLY_CONNECTED": 0}  # of output channels
_HOSTS = {*_FILTER_AXES, "ADD", "MUL"}


def spelled_out(outputs: Sequence[Node]) -> list[Node]:
    uses, new = graph.use_counts(outputs), dict[Node, Node]()
    for old in graph.in_order(outputs):
        node = old.rewired(new)
        if node.code == CLAMP:
            node = _clamp(node, may_fuse=uses[old.inputs[0]] == 1)
        elif node.code == HARD_SIGMOID:
            node = _hard_sigmoid(node)
        elif node.code in ("ADD", "MUL") and uses[old.inputs[0]] == 1:
            node = _folded_into_layer(node) or node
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


def _folded_into_layer(node: Node) -> Node | None:
    """A constant for each channel after a float layer, such as half of a BatchNorm."""
    layer, values = node.inputs[0], node.inputs[1].data
    if layer.code not in _FILTER_AXES or layer.encoding or _FUSED in layer.options:
        return None
    x, taps, bias = layer.inputs
    if values is None or values.size != values.shape[-1] or node.shape != layer.shape:
        return None
    if taps.data is None or bias.data is None:
        return None
    if node.code == "ADD":
        return layer.but(inputs=(x, taps, graph.constant(bias.data + values.ravel())))
    gains = values.reshape(-1, *[1] * (len(taps.shape) - 1 - _FILTER_AXES[layer.code]))
    scaled = taps.data * gains, bias.data * values.ravel()
    return layer.but(inputs=(x, *map(graph.constant, scaled)))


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
