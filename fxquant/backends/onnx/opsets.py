"""Rewrites a graph of our own operator set for the one that the user asks for."""

import math
from typing import NoReturn

import numpy
import onnx.defs
import onnx_ir as ir
from onnx.helper import get_attribute_value

from fxquant.backends.onnx import editing
from fxquant.backends.onnx.editing import array_of, before, constant
from fxquant.backends.onnx.naming import place_of
from fxquant.errors import ExportError

OPSET, WITH_INT4 = 21, 21
_KNOWN = range(17, 24)
_RENAMED_MODES = {"linear": "bilinear", "cubic": "bicubic"}  # GridSample's, before 20


def checked(opset: object) -> int:
    if opset is None:
        return OPSET
    if type(opset) is not int or opset not in _KNOWN:
        raise ExportError(f"opset is {opset!r}. Give a number from {_KNOWN[0]} to {_KNOWN[-1]}.")
    return opset


def rewrite_for(model: ir.Model, opset: int) -> None:
    """Later sets only add types and options to the ops of ours."""
    for node in list(model.graph.all_nodes()) if opset < OPSET else ():
        if node.op_type == "Gelu" and not onnx.defs.has("Gelu", opset):
            _spell_out_gelu(node)
        elif node.op_type == "GroupNormalization":
            spell_out_group_norm(node)
        elif not node.domain:
            _step_back(node, opset)
    model.opset_imports[""] = opset


def _step_back(node: ir.Node, opset: int) -> None:
    if not onnx.defs.has(node.op_type, opset):
        _refuse(node, opset)
    new, old = (onnx.defs.get_schema(node.op_type, version) for version in (OPSET, opset))
    if new.since_version == old.since_version:
        return
    if node.op_type.startswith("Reduce") and "axes" in old.attributes and len(node.inputs) > 1:
        if (axes := array_of(node.inputs[1])) is not None:
            node.attributes["axes"] = ir.AttrInt64s("axes", axes.reshape(-1).tolist())
            node.resize_inputs(1)
    elif node.op_type == "Split" and "num_outputs" not in old.attributes:
        node.attributes.pop("num_outputs", None)  # it then splits evenly, or fails to run
    elif node.op_type == "GridSample" and old.since_version < 20:
        mode = node.attributes.get_string("mode", "linear")
        node.attributes["mode"] = ir.AttrString("mode", _RENAMED_MODES.get(mode, mode))
    for name in node.attributes.keys() - old.attributes.keys():
        default, value = new.attributes[name].default_value, node.attributes.pop(name).value
        value = value.encode() if isinstance(value, str) else value
        if not default.name or value != get_attribute_value(default):
            _refuse(node, opset)
    types = {each.type_param_str: each.allowed_type_strs for each in old.type_constraints}
    for formal, value in zip(old.inputs, node.inputs, strict=False):
        is_wide = value is not None and value.dtype in (ir.DataType.INT16, ir.DataType.UINT16)
        if is_wide and "tensor(uint16)" not in types.get(formal.type_str, ()):
            _refuse(node, opset)
    if len(node.inputs) > old.max_input or node.op_type == "DFT":  # whose meaning has changed
        _refuse(node, opset)


def spell_out_group_norm(node: ir.Node) -> None:
    """Each group is one channel of an instance norm."""
    op, (x, weight, bias) = editing.Writer(node), node.inputs
    assert x is not None and x.dtype is not None
    groups, epsilon = (
        node.attributes["num_groups"].value,
        node.attributes.get_float("epsilon", 1e-5),
    )
    ones = numpy.ones(groups, x.dtype.numpy())
    y = op.InstanceNormalization(op.Reshape(x, [0, groups, -1]), ones, 0 * ones, epsilon=epsilon)
    y = op.Reshape(y, op.Concat(op.Shape(x, end=2), [-1], axis=0))
    y = op.Add(op.Mul(y, op.Unsqueeze(weight, [1])), op.Unsqueeze(bias, [1]))
    editing.replace(node.outputs[0], op.Reshape(y, op.Shape(x)))
    op.graph.remove(node, safe=True)


def _spell_out_gelu(node: ir.Node) -> None:
    x, graph = node.inputs[0], node.graph
    assert x is not None and isinstance(graph, ir.Graph)

    def number(value: float) -> ir.Value:
        return constant(graph, numpy.array(value, (x.dtype or ir.DataType.FLOAT).numpy()))

    if node.attributes.get_string("approximate", "none") == "tanh":
        cube = before(node, "Mul", before(node, "Pow", x, number(3)), number(0.044715))
        inner = before(node, "Mul", before(node, "Add", x, cube), number(math.sqrt(2 / math.pi)))
        gate = before(node, "Tanh", inner)
    else:
        gate = before(node, "Erf", before(node, "Div", x, number(math.sqrt(2))))
    product = before(node, "Mul", x, before(node, "Add", gate, number(1)))
    editing.replace(node.outputs[0], before(node, "Mul", product, number(0.5)))
    graph.remove(node, safe=True)


def _refuse(node: ir.Node, opset: int) -> NoReturn:
    needed = onnx.defs.get_schema(node.op_type, OPSET).since_version
    raise ExportError(
        f"Opset {opset} has no {node.op_type} as the model uses it{place_of(node)}. Export with "
        f"opset={needed} or later, or replace that op."
    )
