"""Gives convolutions the channel counts that ONNX Runtime's fast integer kernel takes."""

from typing import Any

import numpy
import onnx_ir as ir

from fxquant.backends.onnx import editing
from fxquant.backends.onnx.editing import activation_source, array_of, before, constant


def move_strides_into_channels(graph: ir.Graph) -> None:
    """A stem of stride 2 becomes one of stride 1 on 2x2 blocks, whose channels come in fours."""
    for node in [each for each in graph if each.op_type == "Conv"]:
        x = activation_source(node.inputs[0])
        weight, ints = (
            editing.producer(node.inputs[1], "DequantizeLinear"),
            node.attributes.get_ints,
        )
        if x is None or weight is None or (codes := array_of(weight.inputs[0])) is None:
            continue
        sizes, pads = list(x.outputs[0].shape or ())[2:], ints("pads", [0] * 4)
        is_plain = node.attributes.get_int("group", 1) == 1 and set(ints("dilations", [1])) == {1}
        is_plain &= node.attributes.get_string("auto_pad", "NOTSET") == "NOTSET"
        is_plain &= (
            array_of(x.inputs[2]).dtype == numpy.uint8 and not array_of(weight.inputs[2]).any()
        )
        are_even = len(sizes) == 2 and all(type(size) is int and not size % 2 for size in sizes)
        if not (is_plain and are_even and list(ints("strides", [])) == [2, 2]):
            continue
        # A smaller filter would gain more zeros than filling its channels up does.
        if (
            not codes.shape[1] % 4
            or min(codes.shape[2:]) < 7
            or not all(n % 2 for n in codes.shape[2:])
        ):
            continue
        if [2 * pad + 1 for pad in pads] != [*codes.shape[2:]] * 2:
            continue
        margins = [(pad % 2, 1 - pad % 2) for pad in pads[:2]]
        rows, _, height, width = (codes := numpy.pad(codes, [(0, 0), (0, 0), *margins])).shape
        blocks = codes.reshape(rows, -1, height // 2, 2, width // 2, 2).transpose(0, 3, 5, 1, 2, 4)
        taps = constant(graph, blocks.reshape(rows, -1, height // 2, width // 2).copy())
        folded = _in_blocks(editing.Writer(node), x.inputs[0], codes.shape[1], *sizes)
        node.replace_input_with(0, before(node, "DequantizeLinear", folded, *x.inputs[1:]))
        node.replace_input_with(
            1, before(node, "DequantizeLinear", taps, *weight.inputs[1:], axis=0)
        )
        starts = [(pad + 1) // 2 for pad in pads[:2]]
        node.attributes["pads"] = ir.AttrInt64s("pads", [*starts, *(pad // 2 for pad in pads[:2])])
        node.attributes["strides"] = ir.AttrInt64s("strides", [1, 1])
        node.attributes.pop("kernel_shape", None)


def _in_blocks(op: editing.Writer, x: ir.Value | None, channels: int, *sizes: Any) -> ir.Value:
    """SpaceToDepth, which ONNX Runtime 1.26 lacks for integers. It cancels the outer transposes."""
    height, width = (size // 2 for size in sizes)
    rows = op.Reshape(op.Transpose(x, perm=[0, 2, 3, 1]), [-1, 2, width, 2 * channels])
    blocks = op.Reshape(op.Transpose(rows, perm=[0, 2, 1, 3]), [-1, height, width, 4 * channels])
    return op.Transpose(blocks, perm=[0, 3, 1, 2])


def round_up_channels(graph: ir.Graph) -> None:
    """The fast kernel takes inputs in fours and outputs in eights. Zero weights fill them."""
    for node in list(graph):
        if node.op_type != "Conv" or node.attributes.get_int("group", 1) != 1:
            continue
        x = activation_source(node.inputs[0])
        weight = editing.producer(node.inputs[1], "DequantizeLinear")
        if x is None or weight is None or (codes := array_of(weight.inputs[0])) is None:
            continue
        scale, zero_point = map(array_of, weight.inputs[1:])
        quantize = editing.only_user(node.outputs[0], "QuantizeLinear")
        rows, columns = -codes.shape[0] % 8, -codes.shape[1] % 4
        if quantize is None or zero_point.any() or codes[0, 0].size == 1 or not (rows or columns):
            continue
        if columns:
            pads = constant(
                graph, numpy.array([0] * (codes.ndim + 1) + [columns] + [0] * (codes.ndim - 2))
            )
            padded = before(node, "Pad", x.inputs[0], pads, x.inputs[2])
            node.replace_input_with(0, before(node, "DequantizeLinear", padded, *x.inputs[1:]))
        parts = [numpy.pad(codes, [(0, rows), (0, columns), *[(0, 0)] * (codes.ndim - 2)])]
        parts += [
            numpy.pad(part, (0, rows), "edge") if part.ndim else part
            for part in (scale, zero_point)
        ]
        node.replace_input_with(
            1, before(node, "DequantizeLinear", *(constant(graph, p) for p in parts), axis=0)
        )
        if rows:
            if len(node.inputs) > 2 and node.inputs[2] is not None:
                node.replace_input_with(
                    2, constant(graph, numpy.pad(array_of(node.inputs[2]), (0, rows)))
                )
            bounds = (constant(graph, numpy.array([value])) for value in (0, len(codes), 1))
            editing.interpose(quantize.outputs[0], "Slice", *bounds)
