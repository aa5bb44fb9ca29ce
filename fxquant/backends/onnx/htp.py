"""Respells what Qualcomm's HTP would refuse, or compute differently."""

import numpy
import onnx_ir as ir

from fxquant.backends.onnx import editing, kernels, opsets
from fxquant.backends.onnx.editing import activation_source, array_of
from fxquant.backends.onnx.naming import place_of
from fxquant.errors import ExportError


def adapt(graph: ir.Graph) -> None:
    kernels.expand_weights_at_load(graph)
    kernels.look_up_floats(graph)
    kernels.move_bytes_as_floats(graph)
    for node in list(graph):
        if node.op_type == "Concat":
            _keep_saturation(node)
        elif node.op_type == "Resize":
            _refuse_fractional_size(node)
        elif node.op_type == "Pad" and _has_fill(node):
            _keep_fill(graph, node)
        elif node.op_type == "GatherND":
            _gather_along_one_axis(node)
        elif node.op_type == "GroupNormalization":
            opsets.spell_out_group_norm(node)
        elif node.op_type == "AveragePool" and node.attributes.get_int("ceil_mode"):
            _correct_overhang(node)
        elif node.op_type == "Cast" and node.inputs[0] in _bytes_in(graph):
            _read_bytes(node)


def _bytes_in(graph: ir.Graph) -> list[ir.Value]:
    return [value for value in graph.inputs if value.dtype == ir.DataType.UINT8]


def _read_bytes(cast: ir.Node) -> None:
    """The HTP's own Cast of a uint8 input gives other values."""
    steps = editing.Writer(cast).DequantizeLinear(cast.inputs[0], 1.0, numpy.uint8(0))
    cast.replace_input_with(0, steps)


def _has_fill(pad: ir.Node) -> bool:
    fill = array_of(pad.inputs[2]) if len(pad.inputs) > 2 else None
    return fill is not None and fill.dtype == numpy.float32 and bool(fill)


def _keep_fill(graph: ir.Graph, pad: ir.Node) -> None:
    """The HTP would merge the pad into the next layer's own padding, which is zeros."""
    editing.interpose(pad.outputs[0], "Min", editing.constant(graph, numpy.float32("inf")))


def _correct_overhang(pool: ir.Node) -> None:
    """The HTP counts what ``ceil_mode`` adds to a window. It gets whole ones, and a factor."""
    x, y, options = pool.inputs[0], pool.outputs[0], pool.attributes
    assert x is not None and x.shape is not None and y.shape is not None and y.dtype
    size = options.get_ints("kernel_shape", [])
    strides = options.get_ints("strides", [1] * len(size))
    pads = options.get_ints("pads", [0] * len(size))[: len(size)]
    ends, factor = [], numpy.ones(())
    axes = zip(x.shape.numpy()[2:], y.shape.numpy()[2:], size, strides, pads, strict=True)
    for old, new, width, stride, pad in axes:
        starts = numpy.arange(new) * stride - pad
        counted = pad * options.get_int("count_include_pad", 0)
        counts = numpy.minimum(starts + width, old + counted) - numpy.maximum(starts, -counted)
        factor = numpy.multiply.outer(factor, width / counts)
        ends.append(int(starts[-1] + width - old))
    del options["ceil_mode"]
    if all(end <= pad for end, pad in zip(ends, pads, strict=True)):
        return
    op = editing.Writer(pool)
    pool.replace_input_with(0, op.Pad(x, [0, 0, *pads, 0, 0, *(max(end, 0) for end in ends)]))
    options.pop("pads", None)
    editing.interpose(y, "Mul", editing.constant(op.graph, factor.astype(y.dtype.numpy())))


def _gather_along_one_axis(gather: ir.Node) -> None:
    """Some of the HTP's GatherND ops, as in a linear resize, give other values."""
    places = array_of(gather.inputs[1])
    if places is not None and places.shape[-1] == 1 and not gather.attributes.get_int("batch_dims"):
        picked = editing.Writer(gather).Gather(gather.inputs[0], places[..., 0])
        editing.replace(gather.outputs[0], picked)


def _keep_saturation(cat: ir.Node) -> None:
    """The HTP has a kernel write straight into a cat, at that scale, and so skips its saturation.

    A Min that changes nothing stops that. A Clip or an Add would be optimized away.
    """
    if (result := editing.only_user(cat.outputs[0], "QuantizeLinear")) is None:
        return
    for index, part in enumerate(cat.inputs):
        source = activation_source(part)
        if source is None or editing.same_qparams(source, result):
            continue
        scale, zero_point = map(array_of, source.inputs[1:])
        op = editing.Writer(cat)
        top = zero_point.dtype.type(numpy.iinfo(zero_point.dtype).max)
        clipped = op.Min(part, op.DequantizeLinear(top, scale, zero_point))
        codes = op.QuantizeLinear(clipped, *result.inputs[1:])
        cat.replace_input_with(index, op.DequantizeLinear(codes, *result.inputs[1:]))


def _refuse_fractional_size(resize: ir.Node) -> None:
    x, factors = resize.inputs[0], array_of(resize.inputs[2]) if len(resize.inputs) > 2 else None
    if x is None or x.shape is None or factors is None or not factors.size:
        return
    sizes = numpy.array(x.shape.numpy()[-len(factors) :]) * factors
    mode = resize.attributes.get_string("coordinate_transformation_mode")
    if mode != "align_corners" and not numpy.allclose(sizes, sizes.round(), 0, 1e-3):
        raise ExportError(
            f"The HTP would read other pixels than torch in the resize{place_of(resize)}, as its "
            "scale_factor gives no whole size. Pass it size= or recompute_scale_factor=True."
        )
