"""Swaps ONNX ops for equal ones that ONNX Runtime has integer kernels for."""

import numpy
import onnx_ir as ir

from fxquant.backends.onnx import editing, movement
from fxquant.backends.onnx.editing import activation_source, array_of, before, constant


def drop_zero_biases(graph: ir.Graph) -> None:
    """The exporter makes one up where there is none, and for Conv3d gives it a wrong shape."""
    for node in graph:
        has_bias = node.op_type in ("Conv", "Gemm") and len(node.inputs) > 2
        if has_bias and _is_zeros(node.inputs[2]):
            node.resize_inputs(2)


def _is_zeros(value: ir.Value | None) -> bool:
    if expand := editing.producer(value, "Expand"):  # too many to be folded, or of a free size
        return _is_zeros(expand.inputs[0])
    if fill := editing.producer(value, "ConstantOfShape"):
        tensor = fill.attributes.get_tensor("value")
        return tensor is None or not tensor.numpy().any()
    return (array := array_of(value)) is not None and not array.any()


def expand_weights_at_load(graph: ir.Graph) -> None:
    """For a float kernel. ONNX Runtime folds a Cast and a Mul, but dequantizes on each call."""
    for node in list(graph):
        if node.op_type != "DequantizeLinear":
            continue
        parts = list(map(array_of, node.inputs))
        if any(part is None for part in parts) or parts[2].any():
            continue
        if any(map(_may_be_integer_kernel, node.outputs[0].consumers())):
            continue
        op, (codes, scale, _) = editing.Writer(node), parts
        steps = op.Cast(node.inputs[0], to=ir.DataType.FLOAT)
        editing.replace(node.outputs[0], op.Mul(steps, scale.reshape(-1, *[1] * (codes.ndim - 1))))
        graph.remove(node, safe=True)


def look_up_floats(graph: ir.Graph) -> None:
    """For a runtime with no Gather of plain integers. It can fold the Cast of the table."""
    for gather in [node for node in graph if node.op_type == "Gather"]:
        table, cast = gather.inputs[0], editing.only_user(gather.outputs[0], "Cast")
        if cast is not None and editing.is_stored_int8(table):
            gather.replace_input_with(0, before(gather, "Cast", table, **cast.attributes))
            editing.replace(cast.outputs[0], gather.outputs[0])
            graph.remove(cast, safe=True)


def move_bytes_as_floats(graph: ir.Graph) -> None:
    """For a runtime that can do nothing with uint8 but cast it. Casts move up to the input."""
    for cast in [node for node in graph if node.op_type == "Cast"]:
        value, moves = cast.inputs[0], list[ir.Node]()
        while (node := value and value.producer()) and node.op_type in movement.MOVING:
            value, moves = node.inputs[0], [node, *moves]
        if moves and value is not None and value.dtype == ir.DataType.UINT8:
            value = before(cast, "Cast", value, to=ir.DataType.FLOAT)
            for node in moves:
                value = before(cast, node.op_type, value, *node.inputs[1:], **node.attributes)
            cast.replace_input_with(0, value)


def _may_be_integer_kernel(node: ir.Node) -> bool:
    source = _source_of_integers(node.inputs[0])
    takes_bytes = source is not None and array_of(source.inputs[2]).itemsize == 1
    return takes_bytes or editing.LABEL in node.metadata_props


def fence_float_ops(graph: ir.Graph, is_for_openvino: bool) -> None:
    """Runtimes turn an op between two quantizers into an integer one. These must stay float."""
    for node in list(graph):
        if node.op_type == "AveragePool":
            counts_padding = node.attributes.get_int("count_include_pad", 0)
            is_padded = any(node.attributes.get_ints("pads", []))
            stays_float = (counts_padding and node.attributes.get_int("ceil_mode", 0)) or (
                is_for_openvino and is_padded
            )
        else:
            is_layer = node.op_type in ("Conv", "ConvTranspose", "Gemm")
            stays_float = is_layer and not editing.producer(node.inputs[1], "DequantizeLinear")
        if stays_float and _source_of_integers(node.inputs[0]):
            lowest = constant(graph, numpy.float32("-inf"))
            node.replace_input_with(0, before(node, "Max", node.inputs[0], lowest))


def _source_of_integers(value: ir.Value | None) -> ir.Node | None:
    while (
        value is not None
        and (node := value.producer()) is not None
        and node.op_type in movement.ON_INTEGERS
    ):
        value = node.inputs[0]
    return activation_source(value)


def choose_integer_ops(graph: ir.Graph) -> None:
    for node in list(graph):
        if node.op_type in _SWAPS and activation_source(node.inputs[0]):
            _SWAPS[node.op_type](graph, node)


def _hard_sigmoid_as_add(graph: ir.Graph, node: ir.Node) -> None:
    """x + 3, saturated to a range from 0 to 6, has the codes of hardsigmoid(x) from 0 to 1."""
    quantize = editing.only_user(node.outputs[0], "QuantizeLinear")
    if quantize is None or not numpy.isclose(array_of(quantize.inputs[1]), 1 / 255):
        return
    zero = array_of(quantize.inputs[2])
    three = [constant(graph, part) for part in (zero + zero.dtype.type(1), numpy.float32(3), zero)]
    total = before(node, "Add", node.inputs[0], before(node, "DequantizeLinear", *three))
    quantize.replace_input_with(0, total)
    quantize.replace_input_with(1, constant(graph, numpy.float32(6 / 255)))


def mean_as_global_pool(graph: ir.Graph, node: ir.Node) -> None:
    shape = node.inputs[0].shape  # type: ignore[union-attr]
    axes = array_of(node.inputs[1]) if len(node.inputs) > 1 else None
    if shape is None or axes is None or sorted(axes % len(shape)) != list(range(2, len(shape))):
        return
    pooled = before(node, "GlobalAveragePool", node.inputs[0])
    if not node.attributes.get_int("keepdims", 1):
        pooled = before(node, "Flatten", pooled)
    editing.replace(node.outputs[0], pooled)
    graph.remove(node, safe=True)


def _pad_into_conv(graph: ir.Graph, node: ir.Node) -> None:
    conv, pads = editing.only_user(node.outputs[0], "Conv"), array_of(node.inputs[1])
    fill = array_of(node.inputs[2]) if len(node.inputs) > 2 else None
    is_zeros = node.attributes.get_string("mode", "constant") == "constant" and not fill
    if conv is None or pads is None or not is_zeros or len(node.inputs) > 3 or pads.min() < 0:
        return
    pads = pads.reshape(2, -1)
    if pads[:, :2].any() or conv.attributes.get_string("auto_pad", "NOTSET") != "NOTSET":
        return
    total = pads[:, 2:].flatten() + numpy.array(conv.attributes.get_ints("pads", [0]))
    conv.attributes["pads"] = ir.AttrInt64s("pads", total.tolist())
    conv.replace_input_with(0, node.inputs[0])


_SWAPS = {
    "HardSigmoid": _hard_sigmoid_as_add,
    "ReduceMean": mean_as_global_pool,
    "Pad": _pad_into_conv,
}


def requantize_as_add(graph: ir.Graph) -> None:
    """ONNX Runtime would merge two quantizers in a row, which costs the next layer its kernel."""
    for node in list(graph):
        source = activation_source(node.inputs[0]) if node.op_type == "QuantizeLinear" else None
        if source is None or editing.same_qparams(source, node):
            continue
        scale, zero = map(array_of, source.inputs[1:])
        if zero.dtype == array_of(node.inputs[2]).dtype and zero.itemsize == zero.size == 1:
            parts = (constant(graph, part) for part in (zero, scale, zero))
            nothing = before(node, "DequantizeLinear", *parts)
            node.replace_input_with(0, before(node, "Add", node.inputs[0], nothing))


def convolve_into_floats(graph: ir.Graph) -> None:
    """For a patch embedding with no quantizer after it. Unsigned weights get the faster kernel."""
    for node in list(graph):
        if node.op_type != "Conv" or _is_requantized(node):
            continue
        x = activation_source(node.inputs[0])
        weight = editing.producer(node.inputs[1], "DequantizeLinear")
        if x is None or weight is None or array_of(x.inputs[2]).dtype != numpy.uint8:
            continue
        codes, scale, zero_point = map(array_of, weight.inputs)
        strides = tuple(node.attributes.get_ints("strides", []))
        if codes is None or zero_point.any() or strides != codes.shape[2:] or max(strides) == 1:
            continue
        op, shape = editing.Writer(node), (-1, *[1] * len(strides))
        unsigned = (constant(graph, each) for each in (codes.view("uint8") ^ 128, numpy.uint8(128)))
        operands = x.inputs[0], next(unsigned), x.inputs[2], next(unsigned)
        sums = before(node, "ConvInteger", *operands, **node.attributes)
        steps = (array_of(x.inputs[1]) * scale).reshape(shape)
        y = op.Mul(op.Cast(sums, to=ir.DataType.FLOAT), steps)
        if len(node.inputs) > 2 and node.inputs[2] is not None:
            y = op.Add(y, op.Reshape(node.inputs[2], numpy.array(shape)))
        editing.replace(node.outputs[0], y)
        graph.remove(node, safe=True)


def _is_requantized(node: ir.Node) -> bool:
    user = editing.only_user(node.outputs[0])
    if user is not None and user.op_type in ("Relu", "Clip"):
        return _is_requantized(user)
    return user is not None and user.op_type == "QuantizeLinear"


def quantize_biases(graph: ir.Graph) -> None:
    """An integer kernel wants an int32 bias, in steps of the input's scale times the weight's."""
    for node in list(graph):
        if node.op_type not in ("Conv", "Gemm") or len(node.inputs) < 3 or node.inputs[2] is None:
            continue
        x = activation_source(node.inputs[0])
        weight = editing.producer(node.inputs[1], "DequantizeLinear")
        bias = array_of(node.inputs[2])
        if x is None or weight is None or bias is None or array_of(weight.inputs[1]) is None:
            continue
        step = array_of(x.inputs[1]) * array_of(weight.inputs[1])
        codes = numpy.clip(numpy.rint(bias.astype("float64") / step), -(2**31), 2**31 - 1)
        parts = constant(graph, codes.astype("int32")), constant(graph, step)
        axis = {"axis": 0} if step.ndim else {}
        node.replace_input_with(2, before(node, "DequantizeLinear", *parts, **axis))


def pack_narrow_weights(graph: ir.Graph) -> None:
    """Two weights to a byte. A runtime folds the Cast when it loads the file."""
    for value in list(graph.initializers.values()):
        codes = array_of(value)
        if (
            codes.dtype == numpy.int8
            and codes.ndim > 1
            and codes.size
            and -8 <= codes.min() <= codes.max() < 8
        ):
            packed = constant(graph, codes.astype(ir.DataType.INT4.numpy()))
            editing.replace(value, before(graph[0], "Cast", packed, to=ir.DataType.INT8))


def store_in_float16(graph: ir.Graph) -> None:
    """The float weights of a widened model, which lose nothing by it. A runtime folds the Cast."""
    for value in list(graph.initializers.values()):
        weight = array_of(value)
        if weight.dtype == numpy.float32 and weight.ndim > 1 and weight.size > 1:
            with numpy.errstate(over="ignore"):
                narrow = weight.astype("float16")
            if numpy.array_equal(narrow, weight):
                stored = constant(graph, narrow)
                editing.replace(value, before(graph[0], "Cast", stored, to=ir.DataType.FLOAT))
