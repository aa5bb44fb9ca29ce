"""Respells what TensorRT's builder would refuse."""

import numpy
import onnx_ir as ir

from fxquant.backends.onnx import editing, kernels
from fxquant.backends.onnx.editing import array_of, is_stored_int8


def adapt(graph: ir.Graph) -> None:
    kernels.look_up_floats(graph)
    for node in list(graph):
        if node.op_type == "Cast" and is_stored_int8(node.inputs[0]):
            # Nothing but a DequantizeLinear may read an int8 constant.
            steps = editing.Writer(node).DequantizeLinear(node.inputs[0], 1.0, numpy.int8(0))
            node.replace_input_with(0, steps)
        elif node.op_type == "GRU":
            for weight in node.inputs[1:3]:
                _store_expanded(graph, weight)


def _store_expanded(graph: ir.Graph, weight: ir.Value | None) -> None:
    """A GRU whose weights come from a DequantizeLinear ends the build with an internal error."""
    if weight is None or (node := weight.producer()) is None:
        return
    if node.op_type == "DequantizeLinear" and is_stored_int8(node.inputs[0]):
        codes, scale = map(array_of, node.inputs[:2])
        editing.replace(weight, editing.constant(graph, codes * scale.reshape(-1, 1)))
    else:
        for source in node.inputs:
            _store_expanded(graph, source)
