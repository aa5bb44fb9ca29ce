"""Writes each integer op, with its fixed-point multiplier and shift."""

import math
import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from fxquant.backends.reference import arithmetic
from fxquant.backends.reference.document import Document, Encoding, Value
from fxquant.errors import OverflowWarning
from fxquant.ir.op import CONVOLUTIONS
from fxquant.layers.affine import per_row, round_
from fxquant.layers.bias import bias_step
from fxquant.layers.integer import IntegerLayer
from fxquant.normalize.spellings import bind_options

_BY_TABLE = {
    *("sigmoid", "hardsigmoid", "hardswish", "silu", "gelu", "tanh"),
    *("leaky_relu", "hardtanh", "clamp"),
}


@dataclass
class Weight:
    layer: IntegerLayer | None
    codes: Tensor
    scale: Tensor
    zero_point: Tensor | None


@dataclass
class Call:
    name: str
    target: Any
    args: Any  # integer operands are Values, weights are Weights, and float operands are nodes
    kwargs: Any
    input_shape: Any


def integer_op(document: Document, call: Call, encoding: Encoding | None, name: str) -> Any:
    """The result on ``encoding``, or in float without one. None if the call has no integer form."""
    x, *rest = call.args or [None]
    if call.name == "cat" and encoding and all(isinstance(part, Value) for part in x):
        parts = [
            {"value": requantized(document, p, encoding, f"{name}_{i}").name}
            for i, p in enumerate(x)
        ]
        document.nodes.append(
            {
                "op": "move",
                "name": name,
                "aten": "cat.default",
                "args": [parts, *rest],
                "kwargs": {},
            }
        )
        return Value(name, encoding)
    if not isinstance(x, Value) or any(isinstance(value, fx.Node) for value in rest):
        return None
    if call.name in CONVOLUTIONS | {"linear"} and isinstance(rest[0], Weight):
        return _layer(document, call, encoding, name)
    is_pair = len(rest) == 1 and isinstance(rest[0], Value) and not call.kwargs
    if is_pair and (call.name in ("matmul", "bmm", "mm") or (call.name == "mul" and encoding)):
        op, terms = ("mul", 1) if call.name == "mul" else ("matmul", call.input_shape[-1])
        bound = terms * _reach(x.encoding) * _reach(rest[0].encoding)
        return _scaled(
            document,
            op,
            name,
            [x, rest[0]],
            torch.tensor([x.encoding.scale * rest[0].encoding.scale]),
            encoding,
            bound,
        )
    if encoding is None:
        return None
    if is_pair and call.name == "add":
        ratios = (
            torch.tensor([x.encoding.scale, rest[0].encoding.scale], dtype=torch.float64)
            / encoding.scale
        )
        _, shift = arithmetic.fixed_point(ratios.max(), 30)
        multiplier = torch.ldexp(ratios, shift).round().int()
        return document.add(
            "add", name, [x, rest[0]], encoding, multiplier=multiplier, shift=shift.int()
        )
    if call.name in _BY_TABLE and not any(isinstance(value, Value) for value in rest):
        values = (
            torch.arange(x.encoding.min, x.encoding.max + 1) - x.encoding.zero_point
        ) * x.encoding.scale
        steps = round_(
            call.target(values, *rest, **call.kwargs) / encoding.scale, document.rounding
        )
        table = (steps + encoding.zero_point).clamp(encoding.min, encoding.max).int()
        return document.add(
            "lookup",
            name,
            [x._replace(encoding=x.encoding._replace(zero_point=x.encoding.min))],
            encoding,
            table=table,
        )
    return _pool(document, call, encoding, name)


def requantized(document: Document, x: Value, encoding: Encoding, name: str) -> Value:
    if (
        x.encoding[:2] == encoding[:2]
        and encoding.min <= x.encoding.min
        and x.encoding.max <= encoding.max
    ):
        return x
    return _scaled(
        document,
        "requantize",
        name,
        [x],
        torch.tensor([x.encoding.scale]),
        encoding,
        _reach(x.encoding),
    )


def dequantized(document: Document, x: Value) -> str:
    name = f"{x.name}_float"
    if f"{name}.scale" not in document.tensors:
        document.add(
            "dequantize", name, [x], None, scale=torch.tensor([x.encoding.scale]), trailing_axes=0
        )
    return name


def _reach(encoding: Encoding) -> int:
    return max(encoding.zero_point - encoding.min, encoding.max - encoding.zero_point)


def _scaled(
    document: Document,
    op: str,
    name: str,
    inputs: list[Value],
    step: Tensor,
    encoding: Encoding | None,
    bound: int,
    trailing_axes: int = 0,
    **fields: Any,
) -> Any:
    """An op whose sum, at most ``bound`` in size, counts multiples of ``step``."""
    needed, width = bound.bit_length() + 1, document.target.accumulator_bits
    if needed > width:
        warnings.warn(
            f"{fields.get('layer', name)} needs an accumulator of {needed} bits in the worst case, "
            f"and {document.target.name} has {width}. Give that layer fewer bits, or check it on "
            "real data.",
            OverflowWarning,
            stacklevel=2,
        )
    fields["accumulator_bits_needed"] = needed
    if encoding is None:
        total = document.add(op, f"{name}_sum", inputs, None, **fields)
        return document.add(
            "dequantize", name, [total], None, scale=step.float(), trailing_axes=trailing_axes
        )
    multiplier, shift = arithmetic.fixed_point(step.double() / encoding.scale, min(31, 62 - needed))
    return document.add(
        op, name, inputs, encoding, multiplier=multiplier.int(), shift=shift.int(), **fields
    )


def _layer(document: Document, call: Call, encoding: Encoding | None, name: str) -> Any:
    options = bind_options(call.name, tuple(call.args[1:]), dict(call.kwargs))
    x = call.args[0]
    weight = options.pop("weight")
    bias = options.pop("bias")
    groups = options.pop("groups", 1)
    layer, codes = weight.layer, weight.codes
    if layer is None or layer.layout.kind != call.name:
        return None
    zero_point = (
        torch.zeros(1, dtype=torch.int8) if weight.zero_point is None else weight.zero_point
    )
    step, is_packed = weight.scale * x.encoding.scale, layer.format.bits <= 4
    bound = (codes.long() - per_row(zero_point.long(), codes)).abs().flatten(1).sum(1) * _reach(
        x.encoding
    )
    fields = {"layer": layer.name, "kind": call.name, "groups": groups, "options": options}
    fields |= {"weight": arithmetic.pack(codes) if is_packed else codes, "packed": is_packed}
    fields |= {
        "weight_shape": list(codes.shape),
        "weight_zero_point": zero_point,
        "weight_scale": weight.scale,
    }
    if bias is not None:
        bits = layer.format.bias_bits or 32
        coarse = bias_step(bias, weight.scale, x.encoding.scale, bits)
        assert coarse is not None
        shift = torch.log2(coarse / step).round().int().expand(len(bias))
        if shift.any():
            document.bias_shifts[layer.name] = bits, int(shift.max())
        dtype = torch.int8 if bits <= 8 else torch.int16 if bits <= 16 else torch.int32
        fields |= {"bias": (bias.double() / coarse).round().to(dtype), "bias_shift": shift}
        bound = bound + (fields["bias"].long().abs() << shift)
    return _scaled(
        document, "layer", name, [x], step, encoding, int(bound.max()), codes.dim() - 2, **fields
    )


def _pool(document: Document, call: Call, encoding: Encoding, name: str) -> Value | None:
    x, *rest = call.args
    rank = len(call.input_shape)
    if call.name.lstrip("_").startswith("adaptive_avg_pool") and set(rest[0]) == {1}:
        fields: dict[str, Any] = {"axes": list(range(rank - len(rest[0]), rank)), "keepdim": True}
        count = math.prod(call.input_shape[-len(rest[0]) :])
    elif call.name == "mean" and rest and rest[0]:
        fields = {"axes": list(rest[0]), "keepdim": bool(rest[1:] and rest[1])}
        count = math.prod(call.input_shape[axis] for axis in rest[0])
    elif call.name == "avg_pool2d":
        options = bind_options("avg_pool", tuple(rest), dict(call.kwargs))
        if options["ceil_mode"] or options["divisor_override"] or not options["count_include_pad"]:
            return None
        size = options["kernel_size"] * (2 // len(options["kernel_size"]))
        fields = {"window": [size, options["stride"] or size, options["padding"]]}
        count = math.prod(size)
    else:
        return None
    step = torch.tensor([x.encoding.scale / count], dtype=torch.float64)
    return _scaled(
        document, "sum_pool", name, [x], step, encoding, count * _reach(x.encoding), **fields
    )
