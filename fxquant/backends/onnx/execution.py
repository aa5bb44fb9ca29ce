"""Follows the plan's integer ops into the file, and on into the graph that ONNX Runtime runs."""

import ast
import re
from collections.abc import Mapping

import onnx_ir as ir
import torch

from fxquant.backends.captured import label_of
from fxquant.backends.onnx import movement
from fxquant.backends.onnx.editing import LABEL
from fxquant.backends.onnx.runtime_products import INT8_LEVEL
from fxquant.deployment.protocol import Kernel

_SCOPES = "pkg.torch.onnx.name_scopes"  # a list, which ends in the name of the FX node
# Around an op's own node these convert, move or clamp, and an integer kernel absorbs them.
_AUXILIARY = movement.ON_INTEGERS | {
    *("QuantizeLinear", "DequantizeLinear", "Cast", "CastLike", "Clip", "Max", "Min"),
    *("Identity", "Dropout"),
}
_INTEGER = {
    *("QGemm", "QAttention", "ConvInteger", "MatMulInteger", "MatMulIntegerToFloat"),
    "DynamicQuantizeMatMul",
}
_RENAMED = re.compile(r"(_token_\d+)*(/.*)?$")  # what the optimizer adds to a node's name


def label(exported: "torch.onnx.ONNXProgram") -> None:
    """Copy the labels of the FX nodes to the ONNX nodes that they have become."""
    assert exported.exported_program is not None
    labels = {node.name: label_of(node) for node in exported.exported_program.graph.nodes}
    for node in exported.model.graph:
        scopes = node.metadata_props.get(_SCOPES)
        if op := scopes and labels.get(ast.literal_eval(scopes)[-1]):
            node.metadata_props[LABEL] = op


def computing_nodes(graph: ir.Graph) -> dict[ir.Node, str]:
    """The nodes that do the integer ops' arithmetic, as opposed to that on sizes or constants."""
    data, found = set(graph.inputs), {}
    for node in graph:
        if node.op_type not in ("Shape", "Size") and not data.isdisjoint(node.inputs):
            data.update(node.outputs)
            if LABEL in node.metadata_props and node.op_type not in _AUXILIARY:
                found[node] = node.metadata_props[LABEL]
    return found


def kernels_in(optimized: ir.Graph, labels: Mapping[str, str]) -> list[Kernel]:
    """An integer kernel keeps the name of the node that it replaces. A float one may not."""
    kernels, missing = [], dict(labels)
    for node in optimized:
        name = _RENAMED.sub("", node.name or "", count=1)
        is_integer = node.op_type in _INTEGER or node.op_type.startswith("QLinear")
        if node.op_type == "MatMulNBits":
            is_integer = node.attributes.get_int("accuracy_level") == INT8_LEVEL
        op = missing.pop(name, None) if node.op_type not in _AUXILIARY else None
        kernels.append(Kernel(node.op_type, is_integer, (op,) if op else ()))
    return kernels + [Kernel(None, False, (op,)) for op in missing.values()]
