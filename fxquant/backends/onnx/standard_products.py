"""Linear layers on float inputs, in ONNX's standard ops."""

import numpy
import onnx_ir as ir

from fxquant.backends.onnx.editing import Writer, array_of, before
from fxquant.backends.onnx.matrices import Matrices, Product, padded
from fxquant.layers.affine import SMALLEST_SCALE

ZERO_POINT = numpy.uint8(128)


def scale_of(op: Writer, x: ir.Value) -> ir.Value:
    """For symmetric 8-bit codes, along the last axis."""
    return op.Max(op.Div(op.ReduceMax(op.Abs(x), [-1]), 127.0), SMALLEST_SCALE)


def rounded(op: Writer, x: ir.Value) -> ir.Value:
    scale = scale_of(op, x)
    return op.Mul(op.Round(op.Div(x, scale)), scale)


def write(op: Writer, product: Product, matrices: Matrices) -> ir.Value:
    """The product is a Gemm, which has two axes."""
    (count, width), x = product.shape, product.x
    x = x if product.rank == 2 else op.Reshape(x, [-1, width])
    if product.is_dynamic and product.group is None:
        y = product.plus_bias(op, _in_integers(op, product, x))
    else:
        y = _in_float(op, product, x, matrices)
    if product.rank == 2:
        return y
    return op.Reshape(y, op.Concat(op.Shape(product.x, end=-1), [count], axis=0), allowzero=1)


def _in_integers(op: Writer, product: Product, x: ir.Value) -> ir.Value:
    """Divided by its own scale, each token has the same fixed one, which any int8 kernel takes."""
    scale = scale_of(op, x)
    codes = op.QuantizeLinear(op.Div(x, scale), 1.0, ZERO_POINT)
    steps = op.DequantizeLinear(codes, 1.0, ZERO_POINT)
    scales = numpy.broadcast_to(array_of(product.scale), product.shape[:1]).copy()
    weight = op.DequantizeLinear(product.codes, scales, numpy.zeros_like(scales, "int8"), axis=0)
    return op.Mul(before(op.anchor, "Gemm", steps, weight, transB=1), scale)


def _in_float(op: Writer, product: Product, x: ir.Value, matrices: Matrices) -> ir.Value:
    """ONNX Runtime expands such weights once, as it loads them. OpenVINO keeps them compressed."""
    (count, width), size = product.shape, product.group
    if size is None:
        codes = op.Cast(product.codes, to=ir.DataType.FLOAT)
        weight = op.Mul(codes, array_of(product.scale)[:, None])
    else:
        codes = op.Cast(matrices.in_blocks(op, product.codes, size), to=ir.DataType.FLOAT)
        weight = op.Reshape(op.Mul(codes, op.Unsqueeze(product.scale, [-1])), [count, -1])
        x, width = padded(op, x, 2, -width % size), width + -width % size
    if product.is_dynamic:
        blocks = op.Reshape(x, [-1, product.input_group or width])
        x = op.Reshape(rounded(op, blocks), [-1, width])
    biases = [] if product.bias is None else [product.bias]
    return before(op.anchor, "Gemm", x, weight, *biases, transB=1)
