"""The ATen ops that move elements, as LiteRT's."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fxquant.backends.litert import graph
from fxquant.backends.litert.layouts import Builder, NoFormError, Value, plain_order
from fxquant.util.torch_private import TO_COPY


def _same(_: Builder, x: Value, *args: Any, **kwargs: Any) -> Value:
    return x


def _cast(b: Builder, x: Value, *_: Any, **kwargs: Any) -> Value:
    node = b.arranged(x, x.order, b.result.dtype)
    return x if node is x.node else Value(node, x.order)


def _reshape(b: Builder, x: Value, *_: Any) -> Value:
    return b.reshaped(x, b.result.shape)


def _permute(_: Builder, x: Value, dims: Sequence[int]) -> Value:
    dims = [axis % x.rank for axis in dims]
    return Value(x.node, tuple(map(dims.index, x.order)))


def _expand(b: Builder, x: Any, *_: Any, **kwargs: Any) -> Value:
    x, shape = b.value(x), tuple(b.result.shape)
    order = x.order if x.rank == len(shape) else plain_order(len(shape))
    node, wanted = b.arranged(x, order, b.result.dtype), tuple(shape[axis] for axis in order)
    if node.shape == wanted:
        return Value(node, order)
    return b.finish("BROADCAST_TO", [node, graph.indices(wanted)], order)


def sliced(
    b: Builder,
    x: Value,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> Value:
    place, shape = x.place_of(dim), list(x.node.shape)
    taken = range(shape[place])[start:end:step]
    if len(taken) == shape[place]:
        return x
    begins, ends, steps = [0] * x.rank, list(shape), [1] * x.rank
    begins[place], ends[place], steps[place] = taken.start, taken.stop, step
    shape[place] = len(taken)
    code, bounds = ("SLICE", [shape]) if step == 1 else ("STRIDED_SLICE", [ends, steps])
    return Value(b.node(code, [x.node, *map(graph.indices, (begins, *bounds))], shape), x.order)


def _select(b: Builder, x: Value, dim: int, index: int) -> Value:
    return b.reshaped(sliced(b, x, dim, index, index + 1 or None), b.result.shape)


def _split(b: Builder, x: Value, sizes: Sequence[int], dim: int = 0) -> list[Value]:
    return [sliced(b, x, dim, sum(sizes[:i]), sum(sizes[: i + 1])) for i in range(len(sizes))]


def _cat(b: Builder, parts: Sequence[Any], dim: int = 0) -> Value:
    parts = [part for part in parts if 0 not in b.value(part).shape]
    order = next((p for p in parts if isinstance(p, Value)), b.value(parts[0])).order
    nodes = [b.arranged(part, order, b.result.dtype) for part in parts]
    if len(nodes) == 1:
        return Value(nodes[0], order)
    return b.finish("CONCATENATION", nodes, order, axis=order.index(dim % len(order)))


def _slice_scatter(
    b: Builder, x: Any, part: Any, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Value:
    if step != 1:
        raise NoFormError("it writes to a slice with a step")
    x = b.value(x)
    taken = range(x.shape[dim])[start:end]
    return _cat(b, [sliced(b, x, dim, 0, taken.start), part, sliced(b, x, dim, taken.stop)], dim)


def picked(b: Builder, x: Any, dim: int, index: Any) -> Value:
    """``x`` with one axis replaced by those of the index."""
    x = b.value(x)
    if isinstance(index, Tensor):
        index = index % x.shape[dim]
    positions = b.arranged(index, dtype=torch.int32)
    order = x.order if len(positions.shape) == 1 else plain_order(x.rank)
    node, place = b.arranged(x, order), order.index(dim % x.rank)
    shape = (*node.shape[:place], *positions.shape, *node.shape[place + 1 :])
    order = order if len(shape) == x.rank else plain_order(len(shape))
    return Value(b.node("GATHER", [node, positions], shape, axis=place), order)


def _index(b: Builder, x: Any, indices: Sequence[Any]) -> Value:
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    if len(given) != 1 or b.value(given[0][1]).node.dtype == "bool":
        raise NoFormError("it takes a mask, or tensors for several axes")
    return picked(b, x, *given[0])


def _flip(b: Builder, x: Value, dims: Sequence[int]) -> Value:
    for dim in dims:
        x = picked(b, x, dim, torch.arange(x.shape[dim]).flip(0))
    return x


def _repeat(b: Builder, x: Value, counts: Sequence[int]) -> Value:
    x = b.reshaped(x, (1,) * (len(counts) - x.rank) + x.shape)
    for dim, count in enumerate(counts):
        x = x if count == 1 else picked(b, x, dim, torch.arange(x.shape[dim]).repeat(count))
    return x


def padded(
    b: Builder, x: Value, margins: Sequence[int], mode: str = "constant", value: Any = None
) -> Value:
    """The arguments are those of ``F.pad``."""
    sides = {x.rank - 1 - i: pair for i, pair in enumerate(zip(margins[::2], margins[1::2]))}  # noqa: B905
    if mode not in ("constant", "reflect"):
        for dim, pair in sides.items():
            places = F.pad(torch.arange(x.shape[dim]).double()[None], pair, mode)
            x = picked(b, x, dim, places[0].long()) if any(pair) else x
        return x
    for dim, (start, end) in sides.items():
        x = sliced(b, x, dim, max(-start, 0), min(end, 0) or None)
    widths = [[max(side, 0) for side in sides.get(axis, (0, 0))] for axis in x.order]
    if not any(map(any, widths)):
        return x
    inputs, code = [x.node, graph.indices(widths)], "MIRROR_PAD" if mode == "reflect" else "PAD"
    if value:
        inputs, code = [*inputs, graph.scalar_like(x.node, value)], "PADV2"
    shape = [size + sum(pair) for size, pair in zip(x.node.shape, widths, strict=True)]
    return Value(b.node(code, inputs, shape), x.order)


TABLE: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("alias", "clone", "detach"), _same),
    **dict.fromkeys(("view", "squeeze", "unsqueeze"), _reshape),
    TO_COPY.overloadpacket.__name__: _cast,
    "permute": _permute,
    "expand": _expand,
    "copy": lambda b, _, source, *rest: _expand(b, source),
    "slice": sliced,
    "select": _select,
    "split_with_sizes": _split,
    "cat": _cat,
    "slice_scatter": _slice_scatter,
    "select_scatter": lambda b, x, part, dim, index: _slice_scatter(
        b,
        x,
        b.reshaped(b.value(part), b.result.select(dim, index).unsqueeze(dim).shape),
        dim,
        index,
        index + 1 or None,
    ),
    "index_select": picked,
    "index": _index,
    "embedding": lambda b, table, ids, *_: picked(b, table, 0, ids),
    "flip": _flip,
    "repeat": _repeat,
    "pad": padded,
    "constant_pad_nd": lambda b, x, margins, value=0: padded(b, x, margins, "constant", value),
}
