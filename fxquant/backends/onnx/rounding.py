"""``fxquant::requantize`` in ONNX's terms."""

from typing import Any

import numpy
import onnx_ir as ir

import fxquant.layers.integer  # noqa: F401 - defines torch.ops.fxquant


def constant(op: Any, value: object, dtype: str) -> Any:
    return op.Constant(value=ir.tensor(numpy.array(value, dtype)))


def requantize(
    op: Any, x: Any, scale: float, zero_point: int, first: int, last: int, _: str
) -> Any:
    """``op`` has a function for each of ONNX's ops."""
    dtype = f"{'' if first < 0 else 'u'}int{8 if last - first < 256 else 16}"
    parameters = constant(op, scale, "float32"), constant(op, zero_point, dtype)
    is_float32 = x.dtype == ir.DataType.FLOAT
    codes = op.QuantizeLinear(x if is_float32 else op.Cast(x, to=ir.DataType.FLOAT), *parameters)
    if last < numpy.iinfo(dtype).max:
        codes = op.Clip(codes, constant(op, first, dtype), constant(op, last, dtype))
    y = op.DequantizeLinear(codes, *parameters)
    return y if is_float32 else op.Cast(y, to=x.dtype)
