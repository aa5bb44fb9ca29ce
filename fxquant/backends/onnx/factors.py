"""Folds the multiplication by smoothing factors into the norm before it."""

from typing import Any

import numpy
import onnx_ir as ir

from fxquant.backends.onnx import editing
from fxquant.backends.onnx.editing import array_of, constant

_NORMS = ("LayerNormalization", "RMSNormalization")


def fold_into_norms(graph: ir.Graph) -> None:
    """A norm that is written by hand ends in a Mul by its weight."""
    for node in list(graph):
        if node.op_type != "Mul" or (factors := _vector(node.inputs[1])) is None:
            continue
        x = node.inputs[0]
        source = None if x is None else x.producer()
        if x is None or source is None or x.consumers() != (node,) or x.is_graph_output():
            continue
        if source.op_type in _NORMS and x is source.outputs[0]:
            places = [index for index, value in enumerate(source.inputs) if index and value]
        elif source.op_type == "Mul":
            places = [i for i in (0, 1) if _vector(source.inputs[i]) is not None][:1]
        else:
            continue
        arrays = [_vector(source.inputs[index]) for index in places]
        if arrays and all(each is not None and each.shape == factors.shape for each in arrays):
            for index, array in zip(places, arrays, strict=True):
                source.replace_input_with(index, constant(graph, array * factors))
            editing.replace(node.outputs[0], x)
            graph.remove(node, safe=True)


def _vector(value: ir.Value | None) -> Any:
    array = array_of(value)
    return array if array is not None and array.ndim == 1 and array.dtype == numpy.float32 else None
