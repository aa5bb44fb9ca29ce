"""Respells what TensorRT's builder would refuse, and warns of what cannot be respelled."""

import numpy
import onnx_ir as ir

from fxquant.backends.onnx import editing, kernels, naming
from fxquant.backends.onnx.editing import array_of, is_stored_int8
from fxquant.deployment.notes import ExportWarning
from fxquant.errors import warn
from fxquant.util.lists import some

# Those of ONNX's ops that torch can export and TensorRT's parser lacks, by its operators.md.
LACKED = {
    *("AffineGrid", "Bernoulli", "BitShift", "BitwiseAnd", "BitwiseNot", "BitwiseOr"),
    *("BitwiseXor", "Col2Im", "Compress", "ConcatFromSequence", "DFT", "Det", "Multinomial"),
    *("NegativeLogLikelihoodLoss", "SequenceAt", "SequenceConstruct", "SequenceEmpty"),
    *("SequenceInsert", "SequenceLength", "SoftmaxCrossEntropyLoss", "SplitToSequence", "Unique"),
}


def adapt(graph: ir.Graph) -> None:
    kernels.look_up_floats(graph)
    kernels.move_bytes_as_floats(graph)
    for node in list(graph):
        if node.op_type == "Cast" and is_stored_int8(node.inputs[0]):
            # Nothing but a DequantizeLinear may read an int8 constant.
            steps = editing.Writer(node).DequantizeLinear(node.inputs[0], 1.0, numpy.int8(0))
            node.replace_input_with(0, steps)
        elif node.op_type == "GRU":
            for weight in node.inputs[1:3]:
                _store_expanded(graph, weight)
        elif node.op_type == "STFT" and (cast := editing.producer(node.inputs[2], "CastLike")):
            window = array_of(cast.inputs[0])  # it must be a constant, with nothing between
            if window is not None and window.dtype == numpy.float32:
                node.replace_input_with(2, cast.inputs[0])


def warn_of_refused(graph: ir.Graph) -> None:
    found = ((_refused_part(node), node) for node in graph.all_nodes())
    if ops := dict.fromkeys(f"{part}{naming.place_of(node)}" for part, node in found if part):
        warn(
            ExportWarning(
                f"TensorRT's parser refuses {some(list(ops))}. Replace such ops, export the parts "
                "between them, or give TensorRT a plugin for them."
            )
        )


def _refused_part(node: ir.Node) -> str | None:
    op, options = node.op_type, node.attributes
    if op in LACKED:
        return op
    if op.endswith("Pool") and any(step != 1 for step in options.get_ints("dilations", [])):
        return f"a dilated {op}"
    if op == "MaxPool" and any(y.uses() or y.is_graph_output() for y in node.outputs[1:]):
        return "a MaxPool with indices"
    if op == "Resize" and options.get_int("antialias"):
        return "an antialiased Resize"
    reads_bytes = any(x is not None and x.dtype == ir.DataType.UINT8 for x in node.inputs)
    if reads_bytes and op not in ("Cast", "Identity", "Shape", "Size"):
        return f"{op} on uint8"
    return None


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
