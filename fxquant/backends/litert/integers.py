"""Turns the float ops between quantizers into integer ones, wherever the numbers stay the same."""

import math
from collections.abc import Sequence

import numpy

from fxquant.backends.litert import graph
from fxquant.backends.litert.graph import CLAMP, HARD_SIGMOID, LAYERS, MOVES, Encoding, Node

_ANY_SCALES = ("ADD", "MUL", "MEAN", "BATCH_MATMUL", "HARD_SWISH", "LEAKY_RELU", HARD_SIGMOID)
# LiteRT's kernels for these have one encoding of their result.
_PROBABILITIES, _PROBABILITY = ("LOGISTIC", "SOFTMAX"), Encoding((1 / 256,), graph.FIRST)


def in_integers(outputs: Sequence[Node], rounds_probabilities: bool) -> list[Node]:
    """With ``rounds_probabilities``, an output that is known to lie from 0 to 1 is rounded too."""
    if rounds_probabilities:
        outputs = list(map(_rounded_if_probability, outputs))
    return _Fusion(outputs).run()


def _rounded_if_probability(output: Node) -> Node:
    source = output
    while source.code in ("RESHAPE", "TRANSPOSE"):
        source = source.inputs[0]
    if source.code not in _PROBABILITIES or output.dtype != "float32":
        return output
    return graph.dequantize(graph.quantize(output, _PROBABILITY))


class _Fusion:
    def __init__(self, outputs: Sequence[Node]) -> None:
        self.outputs, self.uses = outputs, graph.use_counts(outputs)
        self.new: dict[Node, Node] = {}
        self.rounded: dict[tuple[Node, Encoding], Node] = {}

    def run(self) -> list[Node]:
        for old in graph.in_order(self.outputs):
            if old.code == "QUANTIZE" and old.encoding:
                self.new[old] = self._codes(old.inputs[0], old.encoding)
                continue
            node = old.rewired(self.new)
            codes = graph.codes_behind(node.inputs[0]) if node.inputs else None
            if codes is not None and codes.data is None and _keeps_codes(node):
                node = graph.dequantize(_moved(node, codes))
            self.new[old] = node
        return [self.new[output] for output in self.outputs]

    def _codes(self, old: Node, encoding: Encoding) -> Node:
        if (old, encoding) not in self.rounded:
            self.rounded[old, encoding] = self._round(old, encoding)
        return self.rounded[old, encoding]

    def _round(self, old: Node, encoding: Encoding) -> Node:
        """Rounding moves up through the ops that commute with it, to the kernel that can do it."""
        node = self.new[old]
        if node.data is not None:
            return graph.constant(encoding.codes(node.data), encoding=encoding)
        if (codes := graph.codes_behind(node)) is not None:
            return _rescaled(codes, encoding)
        if self.uses[old] == 1 and (old.code in MOVES or old.code == CLAMP):
            return _moved(node, self._codes(old.inputs[0], encoding))
        if self.uses[old] == 1 and old.code == "CONCATENATION":
            parts = tuple(self._codes(part, encoding) for part in old.inputs)
            return node.but(inputs=parts, dtype="int8", encoding=encoding)
        return _kernel(node, encoding) or graph.quantize(node, encoding)


def _keeps_codes(node: Node) -> bool:
    """Whether its result lies on its input's steps."""
    if node.code == "PADV2":  # a max pool's, whose fill never wins
        return node.inputs[2].data == numpy.finfo("float32").min
    is_relu = node.code == CLAMP and node.options == {"low": 0, "high": math.inf}
    return is_relu or node.code in MOVES


def _moved(node: Node, codes: Node) -> Node:
    assert codes.encoding is not None
    if node.code == "PADV2":
        fill = graph.scalar_like(codes, node.inputs[2].data)
        if fill.data == codes.encoding.zero_point:
            return node.but(code="PAD", inputs=node.inputs[:2]).reading(codes)
        return node.but(inputs=(*node.inputs[:2], fill)).reading(codes)
    if node.code == CLAMP:
        limits = codes.encoding.codes([node.options["low"], node.options["high"]])
        if list(limits) == [graph.FIRST, graph.LAST]:
            return codes
    return graph.reshape(codes, node.shape) if node.code == "RESHAPE" else node.reading(codes)


def _rescaled(codes: Node, encoding: Encoding) -> Node:
    """An ADD of 0. The default delegate's QUANTIZE rounds the ratio of scales to 256ths."""
    if codes.encoding == encoding:
        return codes
    return Node("ADD", (codes, graph.scalar_like(codes, 0)), codes.shape, "int8", encoding=encoding)


def _kernel(node: Node, encoding: Encoding) -> Node | None:
    count = 2 if node.code in {*LAYERS, "ADD", "MUL", "BATCH_MATMUL"} else 1
    codes = [each for x in node.inputs[:count] if (each := graph.codes_behind(x)) is not None]
    if len(codes) < count:
        return None
    result = node.but(inputs=(*codes, *node.inputs[count:]), dtype="int8", encoding=encoding)
    if node.code in _PROBABILITIES:
        is_its_own = math.isclose(encoding.scale, _PROBABILITY.scale, rel_tol=1e-6)
        return result if is_its_own and encoding.zero_point == graph.FIRST else None
    if node.code == "RESIZE_BILINEAR":  # its kernel cannot change the scale
        return result if codes[0].encoding == encoding else None
    if node.label is None:
        return None
    if node.code in LAYERS:
        return _with_integer_bias(result)
    if node.code == "AVERAGE_POOL_2D":
        return _as_convolution(result)
    return result if node.code in _ANY_SCALES else None


def _with_integer_bias(layer: Node) -> Node | None:
    x, weight, bias = layer.inputs
    if bias.data is None or weight.data is None:
        return None
    assert x.encoding and weight.encoding
    steps = numpy.float32(x.encoding.scale) * numpy.array(weight.encoding.scales, "float32")
    codes = numpy.clip(numpy.rint(bias.data.astype("float64") / steps), -(2**31), 2**31 - 1)
    return layer.but(inputs=(x, weight, graph.constant(codes, "int32", Encoding(tuple(steps)))))


def _as_convolution(pool: Node) -> Node | None:
    """LiteRT's average pool cannot change the scale. A depthwise convolution by ones can."""
    options, channels = dict(pool.options), pool.shape[-1]
    size = options.pop("filterHeight"), options.pop("filterWidth")
    encoding = Encoding((1 / (graph.LAST * math.prod(size)),) * channels, 0, 3)
    ones = graph.constant(numpy.full((1, *size, channels), graph.LAST), "int8", encoding)
    inputs = pool.inputs[0], ones, graph.constant(numpy.zeros(channels, "float32"))
    options["depthMultiplier"] = 1
    return _with_integer_bias(pool.but(code="DEPTHWISE_CONV_2D", inputs=inputs, options=options))
