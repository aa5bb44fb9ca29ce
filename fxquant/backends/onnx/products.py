"""Chooses the ONNX form of each linear layer whose input no quantizer has rounded.

While the model is captured, such a layer is one stand-in node, since the exporter is slow on each
op and knows nothing of ONNX Runtime's own. ``expand`` then writes the real nodes.
"""

import math
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor, nn

from fxquant.backends.float_inputs import layers_on_float_inputs
from fxquant.backends.onnx import editing, runtime_products, standard_products
from fxquant.backends.onnx.editing import LABEL, Writer, array_of
from fxquant.backends.onnx.matrices import Matrices, Product
from fxquant.layers.integer import IntegerLayer, cast
from fxquant.layers.weighted import Options
from fxquant.spec.number_format import IntegerType, NumberFormat

_DOMAIN = "fxquant"
_UNSATURATED = 64  # the largest weight code that no CPU's uint8 by int8 kernel saturates on
_GROUP_SIZES = (16, 32, 64, 128, 256)  # of MatMulNBits
# Three passes in integers beat one in float only while reading the weights takes most of the time.
_MANY_TOKENS = 64


def layers_of(model: nn.Module) -> list[IntegerLayer]:
    return list(filter(_has_form, layers_on_float_inputs(model)))


def respell(model: nn.Module) -> None:
    for layer in layers_of(model):
        layer.__class__ = _StandIn


def _has_form(layer: IntegerLayer) -> bool:
    """Any other is captured as plain ops, which are right but slow."""
    if layer.layout.kind != "linear" or layer.zero_point is not None:
        return False
    if (dynamic := layer.dynamic_input) is None:
        return True
    return dynamic == NumberFormat(IntegerType(8, True), (-127, 127), dynamic.block, True)


class _StandIn(IntegerLayer):
    def rounded_input(self, x: Tensor) -> Tensor:
        return x  # the node does that

    def run(
        self, x: Tensor, bias: Tensor | None, outputs: slice | None, options: Options
    ) -> Tensor:
        if x.is_complex():
            return super().run(x, bias, outputs, options)
        start, stop, _ = (outputs or slice(None)).indices(len(self.codes))
        codes, dynamic = self.format.codes, self.dynamic_input
        attributes: dict[str, Any] = {
            "start": start,
            "stop": stop,
            "bits": codes.dtype.bits,
            "limit": codes.limits[1],
            "group": codes.block.last or 0,
            "input_group": -1 if dynamic is None else dynamic.block.last or 0,
        }
        biases = [] if bias is None else [cast(bias, torch.float32)]
        y = torch.onnx.ops.symbolic(
            f"{_DOMAIN}::Linear",
            [cast(x, torch.float32), self.codes, self.scale, *biases],
            attributes,
            dtype=torch.float32,
            shape=[*x.shape[:-1], stop - start],
            version=1,
        )
        return cast(y, x.dtype)


def expand(model: ir.Model, is_for_runtime: bool) -> None:
    """ONNX Runtime's own ops go only into the files that are for it."""
    graph, matrices = model.graph, Matrices()
    nodes = {node: node.metadata_props.get(LABEL) for node in graph if node.domain == _DOMAIN}
    labels = set(nodes.values())
    for node in graph:  # such as the Mul by the layer's smoothing factors
        if node not in nodes and node.metadata_props.get(LABEL) in labels:
            node.metadata_props.pop(LABEL, None)
    for node in nodes:
        y = _write(Writer(node), _product_at(node), matrices, is_for_runtime)
        editing.replace(node.outputs[0], y)
        graph.remove(node, safe=True)
    matrices.share_with_lookups()
    model.opset_imports.pop(_DOMAIN, None)


def _product_at(node: ir.Node) -> Product:
    x, codes, scale, *bias = node.inputs
    assert x is not None and x.shape is not None and codes is not None and scale is not None
    number, graph = node.attributes.get_int, node.graph
    assert isinstance(graph, ir.Graph)
    if (rows := slice(number("start"), number("stop"))) != slice(0, len(array_of(codes))):
        codes = editing.constant(graph, array_of(codes)[rows])
        if len(array_of(scale)) > 1:
            scale = editing.constant(graph, array_of(scale)[rows])
    sizes = x.shape[:-1]
    return Product(
        x,
        codes,
        scale,
        next(iter(bias), None),
        rank=len(x.shape),
        tokens=math.prod(sizes) if all(type(size) is int for size in sizes) else None,  # type: ignore[arg-type]
        bits=number("bits", 8),
        limit=number("limit", 127),
        group=number("group") or None,
        is_dynamic=number("input_group") != -1,
        input_group=max(number("input_group", 0), 0) or None,
    )


def _write(op: Writer, product: Product, matrices: Matrices, is_for_runtime: bool) -> ir.Value:
    is_plain = product.group is None and product.limit <= _UNSATURATED
    has_blocks = is_for_runtime and product.group in (None, *_GROUP_SIZES)
    if product.is_dynamic:
        if is_for_runtime and is_plain:
            return runtime_products.by_token(op, product)
        if has_blocks and product.group is not None and product.input_group == product.group:
            return runtime_products.by_block(op, product, matrices)
    elif has_blocks and product.bits <= 4:
        return runtime_products.by_block(op, product, matrices)
    elif has_blocks and (product.tokens or 0) <= _MANY_TOKENS:
        if is_plain:
            return runtime_products.by_token_in_digits(op, product)
        return runtime_products.by_block_in_terms(op, product, matrices)
    return standard_products.write(op, product, matrices)
