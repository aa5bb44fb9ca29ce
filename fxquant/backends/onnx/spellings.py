"""Spells out, while a model is captured, the functions that the exporter would get wrong."""

import re
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.overrides import TorchFunctionMode

from fxquant.backends.onnx import resizing

_ADAPTIVE = re.compile(r"_?adaptive_(avg|max)_pool(\d)d")


class SpelledOut(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result: Any = None
        if func is F.batch_norm:
            result = _batch_norm(*args, **kwargs)
        elif func is F.interpolate and kwargs.get("mode") == "area":
            sizes = func(*args, **kwargs | {"mode": "nearest"}).shape[2:]
            result = _adaptive_pool(False, len(sizes), args[0], sizes)
        elif func is F.interpolate:
            result = resizing.interpolated(*args, **kwargs)
        elif func is F.scaled_dot_product_attention:
            result = _attention(*args, **kwargs)
        elif func in (F.max_pool1d, torch.max_pool1d):
            result = _max_pool1d(*args, **kwargs)
        elif func in (torch.chunk, Tensor.chunk):
            result = _chunks(*args, **kwargs)
        elif func is Tensor.__getitem__ and torch.__version__ < "2.10":
            result = _first_rows(*args)
        elif func in (torch.mean, Tensor.mean) and kwargs.get("dim", ()) is None:
            result = func(*args, **kwargs | {"dim": list(range(args[0].dim()))})
        elif found := _ADAPTIVE.fullmatch(getattr(func, "__name__", "")):
            result = _adaptive_pool(found[1] == "max", int(found[2]), *args, **kwargs)
        return func(*args, **kwargs) if result is None else result


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    *args: Any,
    **kwargs: Any,
) -> Tensor | None:
    """Torch gives zeros for a query whose keys are all masked, as in a left-padded batch."""
    if attn_mask is None:
        return None
    is_open = attn_mask if attn_mask.dtype is torch.bool else attn_mask != -torch.inf
    if attn_mask.dtype is torch.bool:  # for which the exporter would test each score for NaN
        zeros = torch.zeros_like(is_open, dtype=query.dtype)
        attn_mask = zeros.masked_fill(~is_open, torch.finfo(query.dtype).min)
    result = F.scaled_dot_product_attention(query, key, value, attn_mask, *args, **kwargs)
    return result.masked_fill(~is_open.any(-1, keepdim=True), 0)


def _max_pool1d(
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor | None:
    """Torch's own fixes the length."""
    if return_indices or type(input.shape[-1]) is int:
        return None
    sizes = zip((1, 1, 0, 1), (kernel_size, stride or kernel_size, padding, dilation), strict=True)
    pairs = [(rows, n[0] if isinstance(n, Sequence) else n) for rows, n in sizes]
    return torch.ops.aten.max_pool2d(input.unsqueeze(-2), *pairs, ceil_mode).squeeze(-2)


def _chunks(input: Tensor, chunks: int, dim: int = 0) -> tuple[Tensor, ...] | None:
    """The exporter cannot split a free axis."""
    if type(length := input.shape[dim]) is int:
        return None
    size = (length + chunks - 1) // chunks
    starts = (index * size for index in range(chunks) if not index or index * size < length)
    return tuple(torch.ops.aten.slice(input, dim, start, start + size) for start in starts)


def _first_rows(x: Tensor, index: Any) -> Tensor | None:
    """Torch 2.9 cannot slice an axis whose length depends on the data, as after NMS."""
    if not isinstance(index, slice) or type(index.stop) is not int or index != slice(index.stop):
        return None
    if index.stop < 0 or not free_unbacked_symbols(x.shape[0]):
        return None
    return x.index_select(0, torch.arange(torch.sym_min(x.shape[0], index.stop)))


def _batch_norm(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Tensor | None:
    """Where there are running statistics, the exporter uses them even in place of the batch's."""
    if not training or running_mean is None or running_var is None:
        return None
    axes, count = [0, *range(2, x.dim())], x.numel() // x.shape[1]
    mean = x.mean(axes, keepdim=True)
    variance = (x - mean).square().mean(axes, keepdim=True)
    for running, new in ((running_mean, mean), (running_var, variance * count / (count - 1))):
        running.copy_(running * (1 - momentum) + new.flatten() * momentum)
    y = (x - mean) * (variance + eps).rsqrt()
    y = y if weight is None else y * weight.view(mean.shape)
    return y if bias is None else y + bias.view(mean.shape)


def _adaptive_pool(
    is_max: bool, rank: int, input: Tensor, output_size: Any, return_indices: bool = False
) -> Tensor | None:
    """The exporter keeps the example's windows at every size, and has no uneven ones for max."""
    sizes = list(output_size) if isinstance(output_size, Sequence) else [output_size]
    sizes *= rank // len(sizes)
    pooled = {axis: n for axis, n in enumerate(sizes, input.dim() - rank) if n is not None}
    pairs = [(input.shape[axis], size) for axis, size in pooled.items()]
    is_global = len(pooled) == rank and all(type(size) is int and size == 1 for size in sizes)
    is_fixed = all(type(size) is int for size in (*input.shape[-rank:], *pooled.values()))
    is_even = is_fixed and not any(old % new for old, new in pairs)
    if return_indices or is_global or is_even or (is_fixed and not is_max):
        return None
    for axis, size in pooled.items():
        input = _pooled_along(input, axis, size, is_max)
    return input


def _pooled_along(x: Tensor, axis: int, size: int, is_max: bool) -> Tensor:
    """Each window is gathered, and filled up to one width with its last element."""
    length, index = x.shape[axis], torch.arange(size)[:, None]
    edges = torch.stack([index * length, (index + 1) * length + size - 1])
    # That is edges // size, which TensorRT cannot build.
    starts, ends = (torch.arange(1, length + 1) * size <= edges).sum(2, keepdim=True)
    places = starts + torch.arange((length + size - 1) // size + 1)
    windows = x.index_select(axis, torch.minimum(places, ends - 1).flatten())
    windows = windows.unflatten(axis, places.shape)
    if is_max:
        return windows.amax(axis + 1)
    inside, counts = places < ends, (ends - starts).squeeze(1).to(x.dtype)
    for _ in range(axis + 1, x.dim()):
        inside, counts = inside.unsqueeze(-1), counts.unsqueeze(-1)
    return windows.masked_fill(~inside, 0).sum(axis + 1) / counts
