"""Has the ops that only move or pick elements work on the integers themselves."""

import onnx_ir as ir

from fxquant.backends.onnx import editing
from fxquant.backends.onnx.editing import activation_source, array_of

_REARRANGING = {"Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze", "DepthToSpace", "Slice"}
MOVING = _REARRANGING | {"Gather", "GatherND", "Expand"}
ON_INTEGERS = MOVING - {"GatherND"} | {"Split", "MaxPool", "Relu", "Pad", "Resize"}
_KERNELS = {"Conv", "Gemm", "GlobalAveragePool"}


def hoist_quantizers(graph: ir.Graph) -> None:
    for node in list(graph):
        if node.op_type in _KERNELS:
            _hoist_quantizer(node)


def move_integers(graph: ir.Graph) -> None:
    hoist_quantizers(graph)
    for node in list(graph):
        source = activation_source(node.inputs[0]) if node.inputs else None
        if source is None:
            continue
        if node.op_type == "Shape":
            node.replace_input_with(0, source.inputs[0])
        elif node.op_type == "QuantizeLinear" and editing.same_qparams(source, node):
            editing.replace(node.outputs[0], source.inputs[0])  # type: ignore[arg-type]
        elif _adapt_to_integers(node, source):
            node.replace_input_with(0, source.inputs[0])
            for output in node.outputs[: 1 if node.op_type == "MaxPool" else None]:
                editing.interpose(output, "DequantizeLinear", *source.inputs[1:])


def _hoist_quantizer(kernel: ir.Node) -> None:
    """A kernel is integer only if its quantizer follows at once."""
    value = kernel.outputs[0]
    while (user := editing.only_user(value)) is not None and user.op_type in _REARRANGING:
        value = user.outputs[0]
    if user is not None and user.op_type == "QuantizeLinear" and value is not kernel.outputs[0]:
        editing.round_at(kernel.outputs[0], *user.inputs[1:])


def keeps_steps(node: ir.Node) -> bool:
    """Whether an op's result lies on the steps of its first input."""
    if node.op_type == "Pad" and node.attributes.get_string("mode", "constant") == "constant":
        return len(node.inputs) < 3 or node.inputs[2] is None or array_of(node.inputs[2]) == 0
    if node.op_type == "Resize":
        return node.attributes.get_string("mode", "nearest") == "nearest"
    return node.op_type in ON_INTEGERS


def _adapt_to_integers(node: ir.Node, source: ir.Node) -> bool:
    """Whether an op can take the codes in place of the values. If so, it is made to."""
    zero_point = source.inputs[2]
    if array_of(zero_point).itemsize > 1 or not keeps_steps(node):
        return False
    if node.op_type == "Relu":
        node.op_type = "Clip"
        node.resize_inputs(2)
        node.replace_input_with(1, zero_point)
    elif node.op_type == "Pad" and node.attributes.get_string("mode", "constant") == "constant":
        node.resize_inputs(max(len(node.inputs), 3))
        node.replace_input_with(2, zero_point)
    return True
