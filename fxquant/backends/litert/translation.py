"""Translates a captured model into LiteRT's float ops, between quantizers."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram

from fxquant.backends import ports
from fxquant.backends.captured import is_random, label_of
from fxquant.backends.half_precision import widened
from fxquant.backends.litert import arithmetic, decompositions, graph, layers, shapes
from fxquant.backends.litert.graph import Encoding, Node
from fxquant.backends.litert.layouts import (
    Builder,
    NoFormError,
    Order,
    Value,
    Weight,
    dtype_name,
    plain_order,
)
from fxquant.deployment import capture
from fxquant.deployment.source_lines import place_in
from fxquant.errors import ExportError


def _requantize(
    _: Builder, x: Value, scale: float, zero_point: int, first: int, last: int, rounding: str
) -> Value:
    if (first, last) != (graph.FIRST, graph.LAST):
        raise NoFormError(f"its codes go from {first} to {last}, not from -128 to 127")

    def rounded(value: Value) -> Value:
        codes = graph.quantize(value.node, Encoding((scale,), zero_point))
        return Value(
            graph.dequantize(codes), value.order, value.unflattened and rounded(value.unflattened)
        )

    return rounded(x)


_TABLE = shapes.TABLE | arithmetic.TABLE | layers.TABLE | {"requantize": _requantize}
_VIEWS = ("view", "permute", "squeeze", "unsqueeze", "slice", "clone", "alias")
_WHOLE = ("pad", "matmul", "softmax", "log_softmax", "hardswish", "hardsigmoid")
_FROM_SHAPE = ("full_like", "empty_like")


def translated(program: ExportedProgram, is_channels_last: bool) -> tuple[list[Node], list[Node]]:
    """The graph's inputs and its outputs."""

    def order_of(tensor: Tensor) -> Order:
        is_turned = is_channels_last and ports.is_image(tensor)
        return ports.CHANNELS_LAST if is_turned else plain_order(tensor.dim())

    program = _decomposed(widened(program))
    state, signature = program.state_dict | program.constants, program.graph_signature
    paths = {spec.arg.name: spec.target for spec in signature.input_specs}
    builder, values, inputs = Builder(), dict[fx.Node, Any](), []
    for node in program.graph.nodes:
        try:
            if node.op == "placeholder" and (path := paths[node.name]) is not None:
                values[node] = state[path].detach()
            elif node.op == "placeholder":
                order = order_of(tensor := node.meta["val"])
                shape = tuple(tensor.shape[axis] for axis in order)
                inputs.append(Node(graph.INPUT, (), shape, dtype_name(tensor.dtype)))
                values[node] = Value(inputs[-1], order)
            elif node.op != "output" and node.users:
                values[node] = _result(builder, node, values)
        except NoFormError as error:
            what = f"the op {node.target}" if node.op == "call_function" else "an input"
            raise ExportError(
                f"A .tflite file has no form for {what}{place_in(node.stack_trace)}"
                f"{f': {error}' if error.args else ''}. Replace that, or export the parts before "
                "and after it."
            ) from None
    results = program.graph.output_node().args[0][-len(signature.user_outputs) :]
    return inputs, [builder.arranged(values[y], order_of(y.meta["val"])) for y in results]


def _translation_of(op: Any) -> Callable[..., Any] | None:
    name = op.__name__
    return _TABLE.get(name) or _TABLE.get(name.partition(".")[0])


def _decomposed(program: ExportedProgram) -> ExportedProgram:
    with capture.quiet():
        table = torch.export.default_decompositions()
        for op in list(table.keys()):
            if _is_kept_whole(op):
                table.pop(op)
        table.update(decompositions.TABLE)
        return program.run_decompositions(table)


def _is_kept_whole(op: Any) -> bool:
    """The others have overloads with other arguments, which decompose into the usual one."""
    name = op.__name__.partition(".")[0]
    return op.__name__ in _TABLE or name in {*layers.TABLE, *_WHOLE}


def _result(builder: Builder, node: Any, values: dict[fx.Node, Any]) -> Any:
    if node.op != "call_function":
        raise NoFormError
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
    if node.target is operator.getitem:
        return args[0][args[1]]
    if node.target.__name__.partition(".")[0] in _FROM_SHAPE:
        like = node.meta["val"]
        return torch.full(like.shape, (*args, 0)[1], dtype=like.dtype)
    if not (is_random(node) or any(_is_computed(values[each]) for each in node.all_input_nodes)):
        return _folded(node, values)
    if (translation := _translation_of(node.target)) is None:
        raise NoFormError
    builder.label, builder.result = label_of(node), node.meta["val"]
    return translation(builder, *args, **kwargs)


def _is_computed(value: Any) -> bool:
    return isinstance(value, Value) or (type(value) is list and isinstance(value[0], Value))


def _folded(node: Any, values: dict[fx.Node, Any]) -> Any:
    def call(part: int) -> Any:
        def operand(each: fx.Node) -> Any:
            return values[each][part] if isinstance(values[each], Weight) else values[each]

        args, kwargs = fx.node.map_arg((node.args, node.kwargs), operand)
        return node.target(*args, **kwargs)

    result = call(0)
    if node.target is torch.ops.fxquant.dequantize.default and not any(node.args[2:]):
        scale = values[node.args[1]].view(-1, *[1] * (result.dim() - 1))
        return Weight(result, scale.expand_as(result).contiguous())
    is_view = node.target.__name__.partition(".")[0] in _VIEWS
    return (
        Weight(result, call(1)) if is_view and isinstance(values[node.args[0]], Weight) else result
    )
