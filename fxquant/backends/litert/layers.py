"""Convolutions, linear layers, pools and resizes, as LiteRT's ops on NHWC tensors."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy
import torch
import torch.nn.functional as F
from torch import Tensor

from fxquant.backends.litert import arithmetic, graph, shapes
from fxquant.backends.litert.graph import Encoding, Node
from fxquant.backends.litert.layouts import (
    Builder,
    NoFormError,
    Value,
    Weight,
    plain_order,
    values_of,
)
from fxquant.backends.ports import CHANNELS_LAST
from fxquant.spec.layout import Layout
from fxquant.util.torch_private import NEAREST_EXACT

Margins = Sequence[tuple[int, int]]  # for the height, and for the width
_LOWEST = torch.finfo(torch.float32).min


def _as_image(b: Builder, x: Any, rank: int) -> Value:
    """With a batch axis, and a height of 1 if it has none. ``rank`` counts its spatial axes."""
    *batch, channels = (x := b.value(x)).shape[:-rank]
    shape = (math.prod(batch), channels, *[1] * (2 - rank), *x.shape[-rank:])
    x = x if x.shape == shape else b.reshaped(x, shape)
    return Value(b.arranged(x, CHANNELS_LAST), CHANNELS_LAST)


def _as_result(b: Builder, node: Node) -> Value:
    y = Value(node, CHANNELS_LAST)
    return y if y.shape == b.result.shape else b.reshaped(y, b.result.shape)


def _result_size(b: Builder, rank: int) -> tuple[int, ...]:
    return (1, *b.result.shape[-rank:])[-2:]


def _for_both_axes(value: Any, rank: int, usual: Any) -> list[Any]:
    values = list(value) if isinstance(value, Sequence) else [value]
    return [usual] * (2 - rank) + values * (rank // len(values))


def _window(
    b: Builder, x: Value, span: Sequence[int], stride: Sequence[int], margins: Margins, fill: float
) -> tuple[Node, dict[str, Any]]:
    """The input and the options. LiteRT pads by itself only in TensorFlow's way."""
    axes = zip(x.shape[2:], span, stride, strict=True)
    totals = [max((-(-size // step) - 1) * step + reach - size, 0) for size, reach, step in axes]
    is_same = list(margins) == [(total // 2, total - total // 2) for total in totals]
    if not is_same:
        x = shapes.padded(b, x, [*margins[1], *margins[0]], value=fill)
    padding = "SAME" if is_same and any(totals) else "VALID"
    return x.node, {"padding": padding, "strideH": stride[0], "strideW": stride[1]}


def _filter(b: Builder, weight: Any, arrange: Callable[[Tensor], Tensor], axis: int = 0) -> Node:
    """``arrange`` may add zeros, and puts the output channels on ``axis``."""
    if isinstance(weight, Value):
        raise NoFormError("its weight is computed from the input")
    if not isinstance(weight, Weight):
        return b.arranged(arrange(weight))
    values, scales = map(arrange, weight)
    largest = scales.amax([each for each in range(scales.dim()) if each != axis], keepdim=True)
    if not scales.eq(largest).logical_or(scales == 0).all():  # it is read across its rows
        return b.arranged(values)
    codes = (values / largest).round().to(torch.int8).contiguous().numpy()
    encoding = Encoding(tuple(largest.flatten().tolist()), 0, axis)
    return graph.dequantize(graph.constant(codes, encoding=encoding))


def _bias(b: Builder, bias: Any, count: int) -> Node:
    return graph.constant(numpy.zeros(count, "float32")) if bias is None else b.arranged(bias)


def _convolution(
    rank: int,
    b: Builder,
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Value:
    x, (rows, columns, *size) = _as_image(b, x, rank), values_of(weight).shape
    given = {"stride": stride, "padding": padding, "dilation": dilation}
    steps, margins, gaps = Layout(f"conv{rank}d").geometry(given, size)
    size, steps, gaps = (_for_both_axes(each, rank, 1) for each in (size, steps, gaps))
    span = [gap * (taps - 1) + 1 for gap, taps in zip(gaps, size, strict=True)]
    node, options = _window(b, x, span, steps, _for_both_axes(margins, rank, (0, 0)), 0)
    options |= {"dilationHFactor": gaps[0], "dilationWFactor": gaps[1]}
    code, order, axis = "CONV_2D", CHANNELS_LAST, 0
    if columns == 1 < groups:
        code, order, axis = "DEPTHWISE_CONV_2D", (1, 2, 3, 0), 3
        options["depthMultiplier"] = rows // groups
    taps = _filter(b, weight, lambda w: w.reshape(rows, columns, *size).permute(order), axis)
    shape = (x.shape[0], *_result_size(b, rank), rows)
    return _as_result(b, b.node(code, [node, taps, _bias(b, bias, rows)], shape, **options))


def _transposed_convolution(
    rank: int,
    b: Builder,
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Value:
    """LiteRT's has no groups, dilation or padding. Zeros in the filter and a crop stand in."""
    x, (columns, share, *size) = _as_image(b, x, rank), values_of(weight).shape
    size, steps, gaps = (_for_both_axes(each, rank, 1) for each in (size, stride, dilation))
    crops, extras = (_for_both_axes(each, rank, 0) for each in (padding, output_padding))
    span = [
        gap * (taps - 1) + 1 + max(extra - crop, 0)
        for gap, taps, extra, crop in zip(gaps, size, extras, crops, strict=True)
    ]

    def arrange(w: Tensor) -> Tensor:
        dense = w.new_zeros(groups, share, *span, groups, columns // groups)
        taps = dense[:, :, :: gaps[0], :: gaps[1]][:, :, : size[0], : size[1]]
        for index, part in enumerate(w.reshape(groups, -1, share, *size)):
            taps[index, ..., index, :] = part.permute(1, 2, 3, 0)
        return dense.view(groups * share, *span, columns)

    axes = zip(x.shape[2:], steps, span, strict=True)
    shape = (x.shape[0], *((n - 1) * step + reach for n, step, reach in axes), groups * share)
    inputs = [x.node, _filter(b, weight, arrange), _bias(b, bias, shape[-1])]
    options = {"padding": "VALID", "strideH": steps[0], "strideW": steps[1]}
    y = Value(b.node("TRANSPOSE_CONV", inputs, shape, **options), CHANNELS_LAST)
    for dim, crop, length in zip((2, 3), crops, _result_size(b, rank), strict=True):
        y = shapes.sliced(b, y, dim, crop, crop + length)
    return _as_result(b, y.node)


def _linear(b: Builder, x: Any, weight: Any, bias: Any = None) -> Value:
    x, (rows, columns) = b.value(x), values_of(weight).shape
    places = torch.arange(columns)
    if (whole := x.unflattened) is not None:
        order = (0, *(axis for axis in whole.order if axis))
        places = places.view(1, *whole.shape[1:]).permute(order).flatten()
        x = Value(graph.reshape(b.arranged(whole, order), x.shape), plain_order(2))
    order = (*(axis for axis in x.order if axis != x.rank - 1), x.rank - 1)
    matrix = graph.reshape(b.arranged(x, order), (math.prod(x.shape[:-1]), columns))
    taps = (
        b.arranged(weight)
        if isinstance(weight, Value)
        else _filter(b, weight, lambda w: w[:, places])
    )
    y = b.node("FULLY_CONNECTED", [matrix, taps, _bias(b, bias, rows)], (matrix.shape[0], rows))
    return Value(graph.reshape(y, [b.result.shape[axis] for axis in order]), order)


def _pool(code: str, rank: int, b: Builder, x: Any, size: Any, stride: Any, padding: Any) -> Node:
    x, lengths = _as_image(b, x, rank), _result_size(b, rank)
    size, steps = (_for_both_axes(each, rank, 1) for each in (size, stride or size))
    axes = zip(x.shape[2:], lengths, size, steps, _for_both_axes(padding, rank, 0), strict=True)
    margins = [(pad, max((new - 1) * s + k - old - pad, 0)) for old, new, k, s, pad in axes]
    if code == "MAX_POOL_2D":
        node, options = _window(b, x, size, steps, margins, _LOWEST)
    else:  # its own padding would not be counted
        node = shapes.padded(b, x, [*margins[1], *margins[0]]).node
        options = {"padding": "VALID", "strideH": steps[0], "strideW": steps[1]}
    options |= {"filterHeight": size[0], "filterWidth": size[1]}
    return b.node(code, [node], (x.shape[0], *lengths, x.shape[1]), **options)


def _max_pool(
    rank: int,
    b: Builder,
    x: Any,
    kernel_size: Any,
    stride: Any = (),
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> Value:
    if _for_both_axes(dilation, rank, 1) != [1, 1]:
        raise NoFormError("it has a dilation")
    return _as_result(b, _pool("MAX_POOL_2D", rank, b, x, kernel_size, stride, padding))


def _avg_pool(
    rank: int, b: Builder, x: Any, kernel_size: Any, stride: Any = (), padding: Any = 0, *rest: Any
) -> Value:
    """Where torch does not divide by the whole window, a constant makes up for that."""
    node = _pool("AVERAGE_POOL_2D", rank, b, x, kernel_size, stride, padding)
    ones, geometry = torch.ones(1, 1, *b.value(x).shape[-rank:]), (kernel_size, stride, padding)
    wanted = getattr(torch.ops.aten, f"avg_pool{rank}d")(ones, *geometry, *rest)
    size, steps = (_for_both_axes(each, rank, 1) for each in (kernel_size, stride or kernel_size))
    whole = F.avg_pool2d(
        ones.view(1, 1, -1, ones.shape[-1]),
        *(size, steps, _for_both_axes(padding, rank, 0), bool(rest and rest[0])),
        divisor_override=math.prod(size),
    )
    if not torch.allclose(factors := wanted.view(whole.shape) / whole, torch.ones(())):
        node = b.node("MUL", [node, b.arranged(factors, CHANNELS_LAST)], node.shape)
    return _as_result(b, node)


def _adaptive_pool(rank: int, b: Builder, x: Any, lengths: Sequence[int]) -> Value:
    x = b.value(x)
    olds = x.shape[-rank:]
    if tuple(lengths) == olds:
        return x
    if set(lengths) == {1}:
        return arithmetic.reduced("MEAN", b, x, list(range(-rank, 0)))
    if rank > 2 or any(old % new for old, new in zip(olds, lengths, strict=True)):
        raise NoFormError("its windows differ in size")
    size = [old // new for old, new in zip(olds, lengths, strict=True)]
    return _as_result(b, _pool("AVERAGE_POOL_2D", rank, b, x, size, size, 0))


def _resized(b: Builder, code: str, x: Any, rank: int, **options: Any) -> Value:
    x, lengths = _as_image(b, x, rank), _result_size(b, rank)
    shape = (x.shape[0], *lengths, x.shape[1])
    return _as_result(b, b.node(code, [x.node, graph.indices(lengths)], shape, **options))


def _nearest(mode: str, b: Builder, x: Any, size: Any, factors: Any) -> Value:
    """LiteRT's own picks other pixels than torch's at some ratios, so torch says which."""
    x = b.value(x)
    picks = []
    for index, old in enumerate(x.shape[2:]):
        length, factor = size and size[index], factors and factors[index]
        places = torch.arange(old, dtype=torch.float32).view(1, 1, -1)
        picks.append(F.interpolate(places, length, factor, mode).flatten().long())
    evenly = (
        each.equal(torch.arange(old).repeat_interleave(len(each) // old))
        for old, each in zip(x.shape[2:], picks, strict=True)
    )
    if len(picks) <= 2 and all(evenly):
        return _resized(b, "RESIZE_NEAREST_NEIGHBOR", x, len(picks))
    for dim, each in enumerate(picks, 2):
        x = shapes.picked(b, x, dim, each)
    return x


def _bilinear(rank: int, b: Builder, x: Any, _: Any, align_corners: bool, factors: Any) -> Value:
    axes = zip(b.value(x).shape[2:], b.result.shape[2:], factors or (), strict=False)
    if not align_corners and any(abs(old * factor - new) > 1e-4 for old, new, factor in axes):
        raise NoFormError("its scale_factor gives no whole size")
    options = {"alignCorners": align_corners, "halfPixelCenters": not align_corners}
    return _resized(b, "RESIZE_BILINEAR", x, rank, **options)


def _by_rank(name: str, function: Callable[..., Value], *ranks: int) -> dict[str, Any]:
    return {name.format(rank): functools.partial(function, rank) for rank in ranks}


TABLE: dict[str, Callable[..., Any]] = {
    "linear": _linear,
    **_by_rank("conv{}d", _convolution, 1, 2),
    **_by_rank("conv_transpose{}d", _transposed_convolution, 1, 2),
    **_by_rank("max_pool{}d", _max_pool, 1, 2),
    **_by_rank("avg_pool{}d", _avg_pool, 1, 2),
    **_by_rank("adaptive_avg_pool{}d", _adaptive_pool, 1, 2, 3),
    **{f"upsample_nearest{n}d.vec": functools.partial(_nearest, "nearest") for n in (1, 2, 3)},
    **{
        f"{NEAREST_EXACT}_exact{n}d.vec": functools.partial(_nearest, "nearest-exact")
        for n in (1, 2, 3)
    },
    "upsample_linear1d.vec": functools.partial(_bilinear, 1),
    "upsample_bilinear2d.vec": functools.partial(_bilinear, 2),
}
