"""Respells what Qualcomm's HTP would refuse, or compute differently."""

import numpy
import onnx_ir as ir

from fxquant.backends.onnx import editing, kernels
from fxquant.backends.onnx.editing import activation_source, array_of
from fxquant.backends.onnx.naming import place_of
from fxquant.errors import ExportError


def adapt(graph: ir.Graph) -> None:
    kernels.expand_weights_at_load(graph)
    kernels.look_up_floats(graph)
    for node in list(graph):
        if node.op_type == "Concat":
            _keep_saturation(node)
        elif node.op_type == "Resize":
            _refuse_fractional_size(node)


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
