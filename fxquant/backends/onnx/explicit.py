"""The plain QDQ form of Qualcomm's HTP and of TensorRT, in which no op takes the codes."""

import numpy
import onnx_ir as ir

from fxquant.backends.onnx import editing, htp, kernels, movement, tensorrt
from fxquant.backends.onnx.editing import activation_source, array_of, constant
from fxquant.spec.targets import Target


def arrange(graph: ir.Graph, target: Target) -> None:
    for node in list(graph):
        if node.op_type == "ReduceMean" and activation_source(node.inputs[0]):
            kernels.mean_as_global_pool(graph, node)
    movement.hoist_quantizers(graph)
    for node in list(graph):
        if (source := activation_source(node.inputs[0]) if node.inputs else None) is None:
            continue
        if node.op_type == "QuantizeLinear" and editing.same_qparams(source, node):
            editing.replace(node.outputs[0], source.inputs[0])  # type: ignore[arg-type]
        elif movement.keeps_steps(node):
            for output in node.outputs[: 1 if node.op_type == "MaxPool" else None]:
                editing.round_at(output, *source.inputs[1:])
        elif array_of(source.inputs[2]).dtype == numpy.uint16:
            _round_wide_gate(graph, node)
    if target.runtime == "qnn":
        htp.adapt(graph)
    else:
        tensorrt.adapt(graph)
    if target.bias_bits is not None:
        kernels.quantize_biases(graph)


def _round_wide_gate(graph: ir.Graph, node: ir.Node) -> None:
    """That of a 16-bit SiLU or HardSwish, where it changes too little to be simulated."""
    x, product = node.inputs[0], editing.only_user(node.outputs[0], "Mul")
    if editing.LABEL not in node.metadata_props:
        return
    if node.op_type == "HardSwish":
        gate = editing.before(node, "HardSigmoid", x, alpha=1 / 6, beta=0.5)
        editing.replace(node.outputs[0], editing.before(node, "Mul", x, gate))
        graph.remove(node, safe=True)
    elif node.op_type == "Sigmoid" and product is not None:
        gate = node.outputs[0]
    else:
        return
    editing.round_at(
        gate, constant(graph, numpy.float32(2.0**-16)), constant(graph, numpy.uint16(0))
    )
