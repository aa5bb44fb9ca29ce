"""The ONNX forms of the ops that ``recording`` knows, the same as the exporter gives them.

A form takes the builder, the op's result and its arguments. Among those, a computed tensor is an
``ir.Value`` and a constant is itself.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy
import onnx_ir as ir
import torch
from torch import Tensor, fx

from fxquant.backends.onnx import resizing, rounding
from fxquant.backends.onnx.editing import LABEL, STACK_TRACE
from fxquant.backends.onnx.opsets import OPSET
from fxquant.deployment import labels
from fxquant.util.torch_private import SOFTMAX, UNSAFE_VIEW

Form = Callable[..., Any]
DEQUANTIZE = torch.ops.fxquant.dequantize.default
_IR_VERSION = 10


class UnknownForm(Exception):
    """The op has options that its form here does not cover."""


class Builder:
    """Like an opset of onnxscript, it has a method for each op. Other operands become constants."""

    def __init__(self) -> None:
        self.graph = ir.Graph([], [], nodes=[], opset_imports={"": OPSET}, name="main_graph")
        self.serial, self.constants = itertools.count(), dict[object, ir.Value]()

    def input(self) -> ir.Value:
        self.graph.inputs.append(value := ir.Value(name=f"input_{next(self.serial)}"))
        return value

    def model(self, outputs: Sequence[ir.Value]) -> ir.Model:
        self.graph.outputs.extend(outputs)
        return ir.Model(self.graph, ir_version=_IR_VERSION, producer_name="fxquant")

    def __getattr__(self, op_type: str) -> Callable[..., Any]:
        return functools.partial(self._node, op_type)

    def _node(self, op_type: str, *inputs: Any, count: int | None = None, **attributes: Any) -> Any:
        name, meta = f"node_{op_type}_{next(self.serial)}", fx.traceback.get_current_meta()
        operands = [each if each is None else self._value(each) for each in inputs]
        while operands and operands[-1] is None:
            operands.pop()
        node = ir.node(op_type, operands, attributes, num_outputs=count or 1, name=name)
        for output in node.outputs:
            output.name = f"val_{next(self.serial)}"
        node.metadata_props[STACK_TRACE] = meta.get("stack_trace", "")
        if label := meta.get(labels.CUSTOM, {}).get(labels.LABEL):
            node.metadata_props[LABEL] = label
        self.graph.append(node)
        return node.outputs[0] if count is None else list(node.outputs)

    def Constant(self, value: ir.TensorProtocol) -> ir.Value:
        return self._value(value.numpy())

    def _value(self, item: Any) -> ir.Value:
        if isinstance(item, ir.Value):
            return item
        if isinstance(item, Tensor):  # the graph keeps its memory alive, so that this stays unique
            key: object = item.data_ptr(), item.shape, item.stride(), item.dtype
            array = item.detach().numpy()
        else:
            array = numpy.asarray(item, "int64" if isinstance(item, list | tuple) else None)
            key = array.tobytes(), array.shape, array.dtype
        if key not in self.constants:
            tensor = ir.tensor(array, name=f"constant_{next(self.serial)}")
            self.constants[key] = value = ir.Value(name=tensor.name, const_value=tensor)
            value.shape, value.dtype = ir.Shape(array.shape), tensor.dtype
            self.graph.register_initializer(value)
        return self.constants[key]


def _float(operand: Any) -> Any:
    """Torch promotes a constant to the other operand's dtype, and ONNX does not."""
    if isinstance(operand, Tensor):
        return operand.float()
    return operand if operand is None or isinstance(operand, ir.Value) else numpy.float32(operand)


def _need(condition: object) -> None:
    if not condition:
        raise UnknownForm


def _each_axis(sizes: Sequence[int], rank: int) -> list[int]:
    return list(sizes) * (rank // len(sizes))


def _dequantize(op: Builder, _: Tensor, codes: Tensor, scale: Tensor, zero: Tensor | None) -> Any:
    zero_point = numpy.zeros(len(scale), "int8") if zero is None else zero.numpy()
    if len(scale) == 1:
        return op.DequantizeLinear(codes, scale[0], zero_point[0])
    return op.DequantizeLinear(codes, scale, zero_point, axis=0)


def _convolution(op: Builder, y: Tensor, x: Any, weight: Any, bias: Any, *options: Any) -> Any:
    *sizes, is_transposed, _, groups = options
    _need(not is_transposed)
    stride, padding, dilation = (_each_axis(each, y.dim() - 2) for each in sizes)
    return op.Conv(
        x, weight, bias, strides=stride, pads=padding * 2, dilations=dilation, group=groups
    )


def _linear(op: Builder, y: Tensor, x: Any, weight: Any, bias: Any = None) -> Any:
    _need(len(weight.shape) == 2)
    if y.dim() == 2:
        return op.Gemm(x, weight, bias, transB=1)
    columns = weight.T if isinstance(weight, Tensor) else op.Transpose(weight, perm=[1, 0])
    product = op.MatMul(x, columns)
    return product if bias is None else op.Add(product, bias)


def _binary(op_type: str) -> Form:
    def form(op: Builder, _: Tensor, x: Any, other: Any, alpha: float = 1) -> Any:
        _need(alpha == 1)
        return getattr(op, op_type)(_float(x), _float(other))

    return form


def _unary(op_type: str, **attributes: Any) -> Form:
    return lambda op, _, x: getattr(op, op_type)(x, **attributes)


def _clamp(op: Builder, _: Tensor, x: Any, low: Any = None, high: Any = None) -> Any:
    return op.Clip(x, _float(low), _float(high))


def _reshape(op: Builder, y: Tensor, x: Any, *_: Any) -> Any:
    return x if tuple(x.shape) == y.shape else op.Reshape(x, list(y.shape))


def _expand(op: Builder, y: Tensor, x: Any, *_: Any, **__: Any) -> Any:
    return x if tuple(x.shape) == y.shape else op.Expand(x, list(y.shape))


def _permute(op: Builder, y: Tensor, x: Any, axes: Sequence[int]) -> Any:
    _need(y.dim())
    return op.Transpose(x, perm=[axis % y.dim() for axis in axes])


def _transpose(op: Builder, y: Tensor, x: Any, first: int = 0, second: int = -1) -> Any:
    _need(y.dim())
    axes = list(range(y.dim()))
    axes[first], axes[second] = axes[second], axes[first]
    return _permute(op, y, x, axes)


def _slice(
    op: Builder, y: Tensor, x: Any, axis: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Any:
    if tuple(x.shape) == y.shape:
        return x
    start, end, step = slice(start, end, step).indices(x.shape[axis])
    return op.Slice(x, [start], [end], [axis], [step])


def _split(op: Builder, parts: list[Tensor], x: Any, _: Any, axis: int = 0) -> Any:
    return op.Split(x, [part.shape[axis] for part in parts], axis=axis, count=len(parts))


def _cat(op: Builder, y: Tensor, parts: Sequence[Any], axis: int = 0) -> Any:
    _need(all(len(part.shape) == y.dim() for part in parts))
    return op.Concat(*map(_float, parts), axis=axis)


def _max_pool(
    op: Builder,
    y: Tensor,
    x: Any,
    size: Any,
    stride: Any = (),
    padding: Any = (0,),
    dilation: Any = (1,),
    ceil_mode: bool = False,
) -> Any:
    _need(y.dim() == 4 and not ceil_mode)
    size, stride, padding, dilation = (
        _each_axis(each, 2) for each in (size, stride or size, padding, dilation)
    )
    return op.MaxPool(x, kernel_shape=size, strides=stride, pads=padding * 2, dilations=dilation)


def _mean(op: Builder, _: Tensor, x: Any, axes: Any, keepdim: bool = False, **options: Any) -> Any:
    _need(axes and len(x.shape) and not any(options.values()))
    return op.ReduceMean(x, list(axes), keepdims=int(keepdim))


def _global_pool(op: Builder, y: Tensor, x: Any, sizes: Sequence[int]) -> Any:
    _need(set(sizes) == {1})
    return _mean(op, y, x, [-2, -1], True)


def _nearest(op: Builder, y: Tensor, x: Any, _: Any, factors: Sequence[float] | None) -> Any:
    scales = numpy.divide(y.shape, tuple(x.shape), dtype="float32")
    _need(not (scales % 1).any() and not any(factor % 1 for factor in factors or ()))
    _need(all(map(resizing.picks_alike, tuple(x.shape), y.shape)))
    modes = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    return op.Resize(x, None, scales, mode="nearest", **modes)


def _softmax(op: Builder, y: Tensor, x: Any, axis: int, _: bool) -> Any:
    _need(y.dim())
    return op.Softmax(x, axis=axis)


_aten = torch.ops.aten
_RESHAPES = (_aten.view.default, getattr(_aten, UNSAFE_VIEW).default, _aten.unsqueeze.default)
_COPIES = (_aten.clone.default, _aten.detach.default, _aten.alias.default)
_FORMS: dict[Any, Form] = {
    torch.ops.fxquant.requantize.default: lambda op, _, *args: rounding.requantize(op, *args),
    DEQUANTIZE: _dequantize,
    _aten.convolution.default: _convolution,
    _aten.linear.default: _linear,
    _aten.matmul.default: _binary("MatMul"),
    _aten.bmm.default: _binary("MatMul"),
    _aten.add.Tensor: _binary("Add"),
    _aten.sub.Tensor: _binary("Sub"),
    _aten.mul.Tensor: _binary("Mul"),
    _aten.div.Tensor: _binary("Div"),
    _aten.relu.default: _unary("Relu"),
    _aten.sigmoid.default: _unary("Sigmoid"),
    _aten.tanh.default: _unary("Tanh"),
    _aten.hardsigmoid.default: _unary("HardSigmoid", alpha=1 / 6, beta=0.5),
    _aten.hardswish.default: _unary("HardSwish"),
    _aten.silu.default: lambda op, _, x: op.Mul(x, op.Sigmoid(x)),
    _aten.leaky_relu.default: lambda op, _, x, slope=0.01: op.LeakyRelu(x, alpha=float(slope)),
    _aten.hardtanh.default: lambda op, y, x, low=-1, high=1: _clamp(op, y, x, low, high),
    _aten.clamp.default: _clamp,
    SOFTMAX: _softmax,
    _aten.max_pool2d.default: _max_pool,
    _aten.mean.dim: _mean,
    _aten.adaptive_avg_pool2d.default: _global_pool,
    _aten.upsample_nearest2d.vec: _nearest,
    _aten.cat.default: _cat,
    _aten.split.Tensor: _split,
    _aten.split_with_sizes.default: _split,
    _aten.slice.Tensor: _slice,
    _aten.select.int: lambda op, _, x, axis, index: op.Gather(x, numpy.int64(index), axis=axis),
    _aten.expand.default: _expand,
    _aten.permute.default: _permute,
    _aten.transpose.int: _transpose,
    _aten.t.default: _transpose,
    **dict.fromkeys((*_RESHAPES, _aten.squeeze.default, _aten.squeeze.dim), _reshape),
    **dict.fromkeys(_COPIES, lambda op, _, x, **__: x),
}


@functools.cache
def form_of(op: Any) -> Form | None:
    """An op that writes its values in place has the form of the one that does not."""
    namespace, name, overload = str(op).split(".")
    if namespace == "aten" and name.endswith("_") and torch.Tag.inplace_view not in op.tags:
        op = getattr(getattr(_aten, name[:-1], None), overload, None)
    return _FORMS.get(op)
