"""``integer_io`` and ``channels_last`` for an ONNX graph whose inputs and outputs are named."""

import json
from typing import Any

import numpy
import onnx_ir as ir
import onnx_ir.passes.common

from fxquant.backends import ports
from fxquant.backends.onnx import editing
from fxquant.backends.onnx.editing import array_of
from fxquant.backends.ports import CHANNELS_FIRST, CHANNELS_LAST, Port

_PROBABILITIES = ("Sigmoid", "Softmax")


def convert(
    model: ir.Model, is_integer: bool, is_channels_last: bool, is_for_openvino: bool
) -> None:
    if not (is_integer or is_channels_last):
        return
    graph, found = model.graph, dict[str, Port]()
    floats = [[_is_float(value) for value in side] for side in (graph.inputs, graph.outputs)]
    for value, is_float in zip(graph.inputs, floats[0], strict=True):
        if is_float:
            port = _integer_input(graph, value, is_for_openvino) if is_integer else Port()
            if is_channels_last and value.shape is not None and len(value.shape) == 4:
                _turn_input(graph, value)
                port = port._replace(is_channels_last=True)
            found[str(value.name)] = port
    left = [name for name, port in found.items() if port.dtype is None], list[str]()
    for index, value in enumerate(list(graph.outputs)):
        if floats[1][index]:
            name = str(value.name)
            found[name] = _output(graph, index, is_integer, is_channels_last)
            left[1].extend([name] * (found[name].dtype is None))
    ir.passes.common.RemoveUnusedNodesPass()(model)
    ir.passes.common.NameFixPass()(model)
    model.metadata_props[ports.KEY] = ports.described(found)
    if is_integer:
        ports.warn_of_floats(*left)


def ports_of(model: ir.Model) -> tuple[list[Port], list[Port]]:
    """Of the inputs and of the outputs, as the file tells its users."""
    described = json.loads(model.metadata_props.get(ports.KEY, "{}"))
    inputs, outputs = (
        [Port.from_dict(described.get(value.name, {})) for value in side]
        for side in (model.graph.inputs, model.graph.outputs)
    )
    return inputs, outputs


def _is_float(value: ir.Value) -> bool:
    return value.dtype is not None and value.dtype.is_floating_point()


def _port_of(quantizer: ir.Node) -> Port:
    scale, zero_point = map(array_of, quantizer.inputs[1:])
    return Port(False, zero_point.dtype.name, float(scale), int(zero_point))


def _type_of(port: Port) -> ir.TensorType:
    return ir.TensorType(ir.DataType.from_numpy(numpy.dtype(port.dtype)))


def _integer_input(graph: ir.Graph, value: ir.Value, keeps_quantizer: bool) -> Port:
    """OpenVINO finds its integer kernels from a quantizer, and loses them at a transpose."""
    readers = [node for node in value.consumers() if node.op_type != "Shape"]
    is_rounded = all(node.op_type == "QuantizeLinear" for node in readers)
    if value.is_graph_output() or not is_rounded or len(set(map(_port_of, readers))) != 1:
        return Port()
    for node in readers:
        if keeps_quantizer:
            node.replace_input_with(0, editing.before(node, "DequantizeLinear", *node.inputs))
        else:
            node.outputs[0].replace_all_uses_with(value)
    value.type = _type_of(port := _port_of(readers[0]))
    return port


def _turn_input(graph: ir.Graph, value: ir.Value) -> None:
    uses = list(value.uses())
    planes = editing.before(graph[0], "Transpose", value, perm=CHANNELS_FIRST)
    for user, index in uses:
        user.replace_input_with(index, planes)
    value.shape = _turned(value.shape)


def _turned(shape: Any) -> ir.Shape:
    return ir.Shape([shape[axis] for axis in CHANNELS_LAST])


def _output(graph: ir.Graph, index: int, is_integer: bool, is_channels_last: bool) -> Port:
    """A new value takes the name, as the old one may have other readers."""
    old = new = graph.outputs[index]
    name, shape, port, source = old.name, old.shape, Port(), old.producer()

    def appended(op_type: str, *inputs: Any, **attributes: Any) -> ir.Value:
        graph.append(node := ir.node(op_type, inputs, attributes, name=f"{op_type}_output{index}"))
        return node.outputs[0]

    if is_integer and (rounded := editing.activation_source(old)):
        new, port = appended("Identity", rounded.inputs[0]), _port_of(rounded)
    elif (
        is_integer
        and source
        and source.op_type in _PROBABILITIES
        and old.dtype == ir.DataType.FLOAT
    ):
        qparams = (editing.constant(graph, each) for each in _probability_qparams(graph))
        new = appended("QuantizeLinear", old, *qparams)
        port = _port_of(graph[-1])
    if is_channels_last and shape is not None and len(shape) == 4:
        new, shape = appended("Transpose", new, perm=CHANNELS_LAST), _turned(shape)
        port = port._replace(is_channels_last=True)
    if new is not old:
        new.shape, new.type = shape, _type_of(port) if port.dtype else old.type
        graph.outputs[index] = new
        if not old.is_graph_input():
            old.name = f"{name}_float"
        new.name = name
    return port


def _probability_qparams(graph: ir.Graph) -> tuple[Any, Any]:
    """With a zero point of 0, in the type of the graph's other codes."""
    first = next((node for node in graph if node.op_type == "QuantizeLinear"), None)
    dtype = numpy.dtype("uint8") if first is None else array_of(first.inputs[2]).dtype
    return numpy.float32(1 / numpy.iinfo(dtype).max), dtype.type(0)
