"""Small tools for editing an ONNX graph."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy
import onnx_ir as ir

_serial = itertools.count()
STACK_TRACE = "pkg.torch.onnx.stack_trace"  # a node's metadata, as the exporter names it
LABEL = "fxquant.op"  # a node's metadata: the integer op that it is part of
CONTRIB = "com.microsoft"  # the domain of ONNX Runtime's own ops


def array_of(value: ir.Value | None) -> Any:
    """The value's constant, or None."""
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def is_stored_int8(value: ir.Value | None) -> bool:
    return (array := array_of(value)) is not None and array.dtype == numpy.int8


def producer(value: ir.Value | None, op_type: str) -> ir.Node | None:
    node = None if value is None else value.producer()
    return node if node is not None and node.op_type == op_type else None


def activation_source(value: ir.Value | None) -> ir.Node | None:
    """The DequantizeLinear that makes a value from computed integers."""
    node = producer(value, "DequantizeLinear")
    return node if node is not None and array_of(node.inputs[0]) is None else None


def only_user(value: ir.Value, op_type: str | None = None) -> ir.Node | None:
    """The one node that reads the elements of a value."""
    users = [user for user in value.consumers() if user.op_type != "Shape"]
    if len(users) != 1 or value.is_graph_output() or op_type not in (None, users[0].op_type):
        return None
    return users[0]


def constant(graph: ir.Graph, array: Any) -> ir.Value:
    tensor = ir.tensor(numpy.asarray(array), name=f"c{next(_serial)}")
    value = ir.Value(
        name=tensor.name,
        const_value=tensor,
        type=ir.TensorType(tensor.dtype),
        shape=ir.Shape(numpy.shape(array)),
    )
    graph.register_initializer(value)
    return value


def _new_node(
    op_type: str, inputs: Sequence[ir.Value | None], attributes: dict[str, Any]
) -> ir.Node:
    node = ir.node(op_type, inputs, attributes, name=f"{op_type}_n{next(_serial)}")
    node.outputs[0].name = f"v{next(_serial)}"
    return node


def before(anchor: ir.Node, op_type: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
    anchor.prepend(node := _new_node(op_type, inputs, attributes))
    if LABEL in anchor.metadata_props:
        node.metadata_props[LABEL] = anchor.metadata_props[LABEL]
    return node.outputs[0]


class Writer:
    """Adds nodes before an anchor, with a method for each op. Other operands become constants."""

    def __init__(self, anchor: ir.Node) -> None:
        assert isinstance(anchor.graph, ir.Graph)
        self.anchor, self.graph = anchor, anchor.graph

    def __getattr__(self, op_type: str) -> Callable[..., ir.Value]:
        return functools.partial(self._node, op_type)

    def kernel(self, op_type: str, *inputs: Any, **attributes: Any) -> ir.Value:
        """An op of ONNX Runtime's own, which does the anchor's work and has its label."""
        value = before(self.anchor, op_type, *map(self._value, inputs), **attributes)
        value.producer().domain = CONTRIB  # type: ignore[union-attr]
        self.graph.opset_imports[CONTRIB] = 1
        return value

    def _node(self, op_type: str, *inputs: Any, **attributes: Any) -> ir.Value:
        self.anchor.prepend(node := _new_node(op_type, [*map(self._value, inputs)], attributes))
        return node.outputs[0]

    def _value(self, item: Any) -> ir.Value | None:
        if item is None or isinstance(item, ir.Value):
            return item
        return constant(self.graph, numpy.float32(item) if type(item) is float else item)


def interpose(value: ir.Value, op_type: str, *inputs: ir.Value | None) -> ir.Value:
    """Put a new node on a value, and have everything that read the value read its result."""
    source = value.producer()
    assert source is not None
    uses = list(value.uses())
    source.append(node := _new_node(op_type, (value, *inputs), {}))
    _redirect(value, node.outputs[0], uses)
    return node.outputs[0]


def round_at(value: ir.Value, *qparams: ir.Value | None) -> None:
    """Put a QuantizeLinear and its DequantizeLinear on a value."""
    interpose(interpose(value, "QuantizeLinear", *qparams), "DequantizeLinear", *qparams)


def replace(old: ir.Value, new: ir.Value) -> None:
    _redirect(old, new, list(old.uses()))


def _redirect(old: ir.Value, new: ir.Value, uses: Sequence[Any]) -> None:
    new.shape, new.type = old.shape, old.type
    for user, index in uses:
        user.replace_input_with(index, new)
    if old.is_graph_output() and old.graph is not None:
        outputs = old.graph.outputs
        for index in [i for i, output in enumerate(outputs) if output is old]:
            outputs[index] = new


def same_qparams(first: ir.Node, second: ir.Node) -> bool:
    pairs = zip(map(array_of, first.inputs[1:]), map(array_of, second.inputs[1:]), strict=True)
    return all(a.dtype == b.dtype and numpy.array_equal(a, b) for a, b in pairs)
