"""Linear layers on float inputs, on ONNX Runtime's own kernels.

Its kernel for float inputs takes 4-bit weights only: wider ones it would expand on each call. For
those, an input is split into three 8-bit terms, whose sum is about as exact as float32.
"""

import numpy
import onnx_ir as ir

from fxquant.backends.onnx.editing import Writer, array_of
from fxquant.backends.onnx.matrices import Matrices, Product, padded
from fxquant.backends.onnx.standard_products import ZERO_POINT, rounded, scale_of

FLOAT_LEVEL, INT8_LEVEL = 1, 4  # MatMulNBits' accuracy_level, which is how it holds its input
_BASE = 250.0  # of the digits, each of which fits a byte
_POWERS = numpy.array([[1], [_BASE], [_BASE**2]], "float32")
_POWERS_BEFORE = numpy.array([[0], [1], [_BASE]], "float32")


def by_token(op: Writer, product: Product) -> ir.Value:
    scale = scale_of(op, product.x)
    y = _integer_product(op, product, op.Div(product.x, scale))
    return product.plus_bias(op, op.Mul(y, scale))


def by_token_in_digits(op: Writer, product: Product) -> ir.Value:
    x = op.Unsqueeze(product.x, [-2])
    steps = op.Div(x, scale := scale_of(op, x))
    earlier = op.Mul(op.Round(op.Mul(steps, _POWERS_BEFORE)), _BASE)
    y = _integer_product(op, product, op.Sub(op.Mul(steps, _POWERS), earlier))
    return product.plus_bias(op, op.ReduceSum(op.Mul(y, op.Div(scale, _POWERS)), [-2], keepdims=0))


def _integer_product(op: Writer, product: Product, steps: ir.Value) -> ir.Value:
    # The runtime folds the Transpose, and a tied table can read the rows as they are stored.
    operands = op.QuantizeLinear(steps, 1.0, ZERO_POINT), op.Transpose(product.codes, perm=[1, 0])
    return op.kernel("MatMulIntegerToFloat", *operands, 1.0, product.scale, ZERO_POINT)


def by_block(op: Writer, product: Product, matrices: Matrices) -> ir.Value:
    level = INT8_LEVEL if product.is_dynamic else FLOAT_LEVEL
    return _n_bits(op, product, matrices, product.x, product.shape[1], level, product.bias)


def by_block_in_terms(op: Writer, product: Product, matrices: Matrices) -> ir.Value:
    """The kernel rounds each block as it is rounded here, so it leaves two terms as they are."""
    size, width, outer = _block_size(product), product.shape[1], [0] * (product.rank - 1)
    x, width = padded(op, product.x, product.rank, -width % size), width + -width % size
    blocks = op.Reshape(x, [*outer, 1, width // size, size])
    rest = op.Sub(blocks, first := rounded(op, blocks))
    second = rounded(op, rest)
    terms = op.Reshape(op.Concat(first, second, op.Sub(rest, second), axis=-3), [*outer, 3, width])
    y = _n_bits(op, product, matrices, terms, width, INT8_LEVEL, None)
    return product.plus_bias(op, op.ReduceSum(y, [-2], keepdims=0))


def _block_size(product: Product) -> int:
    """A row with one scale has it in each block."""
    return product.group or next((size for size in (128, 64) if not product.shape[1] % size), 32)


def _n_bits(
    op: Writer,
    product: Product,
    matrices: Matrices,
    x: ir.Value,
    width: int,
    level: int,
    bias: ir.Value | None,
) -> ir.Value:
    size, count, bits = _block_size(product), product.shape[0], 4 if product.bits <= 4 else 8
    scale = product.scale
    if product.group is None:
        scale = op.Expand(array_of(scale)[:, None], [count, -(-width // size)])
    operands = [x, matrices.packed(op, product.codes, size, bits), scale]
    operands += [] if bias is None else [None, None, bias]  # type: ignore[list-item]
    sizes = {"K": width, "N": count, "bits": bits, "block_size": size}
    return op.kernel("MatMulNBits", *operands, **sizes, accuracy_level=level)
