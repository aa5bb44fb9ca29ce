"""The weights of linear layers, in the layouts that kernels read."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy
import onnx_ir as ir

from fxquant.backends.onnx import editing
from fxquant.backends.onnx.editing import Writer, array_of

Unpack = Callable[[Writer, ir.Value], ir.Value]  # from stored blocks to the codes, in their order


@dataclass(frozen=True)
class Product:
    """A linear layer on a float32 input. Its weights are symmetric."""

    x: ir.Value
    codes: ir.Value  # a constant, with a row for each output
    scale: ir.Value  # a constant, with one value for each row, for each group, or for all
    bias: ir.Value | None
    rank: int  # of the input
    tokens: int | None  # None if an axis is free
    bits: int
    limit: int  # the largest code
    group: int | None
    is_dynamic: bool  # it rounds its input to 8 bits
    input_group: int | None  # None: each token has one range

    @property
    def shape(self) -> tuple[int, int]:
        return array_of(self.codes).shape

    def plus_bias(self, op: Writer, y: ir.Value) -> ir.Value:
        return y if self.bias is None else op.Add(y, self.bias)


class Matrices:
    """Each matrix is stored once, however many layers and lookups read it."""

    def __init__(self) -> None:
        self.stored: dict[tuple[ir.Value, int, int | None], tuple[ir.Value, Unpack]] = {}

    def in_blocks(self, op: Writer, codes: ir.Value, size: int) -> ir.Value:
        """Int8, by row, block and place in the block."""
        if (key := (codes, size, None)) not in self.stored:
            stored = editing.constant(op.graph, _blocks(array_of(codes), size))
            self.stored[key] = stored, lambda _, blocks: blocks
        return self.stored[key][0]

    def packed(self, op: Writer, codes: ir.Value, size: int, bits: int) -> ir.Value:
        """As MatMulNBits reads them: unsigned, and with 4 bits two to a byte, the first below."""
        if (key := (codes, size, bits)) not in self.stored:
            blocks = _blocks(array_of(codes), size).view("uint8") + numpy.uint8(1 << bits - 1)
            blocks = blocks if bits == 8 else blocks[..., ::2] | blocks[..., 1::2] << 4
            unpack = functools.partial(_unpacked, bits=bits)
            self.stored[key] = editing.constant(op.graph, blocks), unpack
        return self.stored[key][0]

    def share_with_lookups(self) -> None:
        """A table that is tied to a layer takes its rows from what that layer stores."""
        for (codes, size, _), (stored, unpack) in self.stored.items():
            width = array_of(codes).shape[1]
            for node in codes.consumers():
                shape = node.outputs[0].shape
                axis = node.attributes.get_int("axis", 0)
                if node.op_type != "Gather" or axis or shape is None:
                    continue
                op = Writer(node)
                blocks = unpack(op, op.Gather(stored, node.inputs[1]))
                rows = op.Reshape(blocks, [0] * (len(shape) - 1) + [width + -width % size])
                rows = op.Slice(rows, [0], [width], [-1]) if width % size else rows
                editing.replace(node.outputs[0], rows)
                op.graph.remove(node, safe=True)


def _blocks(codes: Any, size: int) -> Any:
    return numpy.pad(codes, [(0, 0), (0, -codes.shape[1] % size)]).reshape(len(codes), -1, size)


def _unpacked(op: Writer, blocks: ir.Value, bits: int) -> ir.Value:
    values = op.Cast(blocks, to=ir.DataType.FLOAT)
    if bits == 4:
        values = op.Unsqueeze(values, [-1])
        second = op.Floor(op.Div(values, 16.0))
        values = op.Concat(op.Sub(values, op.Mul(second, 16.0)), second, axis=-1)
    return op.Cast(op.Sub(values, float(1 << bits - 1)), to=ir.DataType.INT8)


def padded(op: Writer, x: ir.Value, rank: int, count: int) -> ir.Value:
    """With so many zeros after each token."""
    return op.Pad(x, [0] * (2 * rank - 1) + [count]) if count else x
