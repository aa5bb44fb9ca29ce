"""Our two graph ops in ONNX's terms."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from onnxscript import opset21 as op
from torch import fx
from torch.export import ExportedProgram

from fxquant.backends.captured import plain_attention
from fxquant.backends.onnx.rounding import constant, requantize

Value = Any  # the exporter reads these functions' annotations, and takes Any for any tensor


def _requantize(
    x: Value, scale: float, zero_point: int, first: int, last: int, rounding: str
) -> Value:
    return requantize(op, x, scale, zero_point, first, last, rounding)


def _dequantize(codes: Value, scale: Value, zero_point: Value | None = None) -> Value:
    count = scale.shape[0]
    zero_point = constant(op, [0] * count, "int8") if zero_point is None else zero_point
    if count == 1:
        return op.DequantizeLinear(codes, op.Squeeze(scale), op.Squeeze(zero_point))
    return op.DequantizeLinear(codes, scale, zero_point, axis=0)


def _floor_divide(size: Value, divisor: Value) -> Value:
    """The exporter's own rounds towards zero, which is wrong for ``-(-size // 4)``."""
    return op.Div(op.Sub(size, op.Mod(size, divisor)), divisor)


TABLE: dict[Any, Callable[..., Any]] = {
    operator.floordiv: _floor_divide,
    torch.ops.fxquant.requantize.default: _requantize,
    torch.ops.fxquant.dequantize.default: _dequantize,
}


def with_means(program: ExportedProgram) -> ExportedProgram:
    """The exporter would restride a global pool of a channels-last tensor, by a float gather."""
    aten = torch.ops.aten
    pools = (aten.adaptive_avg_pool2d.default, aten.adaptive_avg_pool3d.default)
    for node in program.graph.nodes:
        if node.target in pools and all(size == 1 for size in node.args[1]):
            axes = [-2, -1] if node.target is pools[0] else [-3, -2, -1]
            node.target, node.args = aten.mean.dim, (node.args[0], axes, True)
    program.graph_module.recompile()
    return program


def without_idle_squeezes(program: ExportedProgram) -> ExportedProgram:
    """Torch leaves an axis alone unless its size is 1, and ONNX rejects it."""
    aten = torch.ops.aten
    for node in program.graph.nodes:
        is_squeeze = node.target in (aten.squeeze.dim, aten.squeeze.dims)
        if is_squeeze and node.meta["val"].dim() == node.args[0].meta["val"].dim():
            node.target, node.args = aten.alias.default, node.args[:1]
    program.graph_module.recompile()
    return program


def with_constant_items(program: ExportedProgram) -> ExportedProgram:
    """Torch 2.9's exporter fails on a number that is read out of a constant tensor."""
    constants = program.graph_signature.inputs_to_lifted_tensor_constants
    known = {
        n: program.constants[constants[n.name]] for n in program.graph.nodes if n.name in constants
    }
    for node in list(program.graph.nodes):
        is_item = node.target is torch.ops.aten.item.default
        is_read = is_item or getattr(node.target, "is_view", False)
        if is_read and known.keys() >= set(node.all_input_nodes):
            args, kwargs = fx.map_arg((node.args, node.kwargs), known.__getitem__)
            known[node] = node.target(*args, **kwargs)
            if is_item:
                node.replace_all_uses_with(known[node])
                program.graph.erase_node(node)
    program.graph_module.recompile()
    return program


def with_plain_attention(program: ExportedProgram) -> ExportedProgram:
    """The exporter translates attention on four axes only. Any other is spelled out."""
    attention = torch.ops.aten.scaled_dot_product_attention.default
    calls = program.graph.find_nodes(op="call_function", target=attention)
    if all(call.meta["val"].dim() == 4 for call in calls):
        return program
    return program.run_decompositions({attention: plain_attention})
