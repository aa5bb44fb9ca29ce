"""Pools on uint8 codes."""

import functools
from typing import Any

import torch
from torch import Tensor

from fxquant.backends.x86.kernels import dequantize


def max_pool(
    codes: Tensor, kernel_size: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool
) -> Tensor:
    """Over the last two axes, into a new tensor. Torch's own fails on channels-last uint8."""
    options = (kernel_size, stride or kernel_size, padding, dilation)
    pairs = [o if isinstance(o, list | tuple) else (o,) for o in options]
    for axis, end in ((-2, 0), (-1, -1)):
        count, taps = _taps(codes.shape[axis], *[pair[end] for pair in pairs], ceil_mode)
        whole = [_along(codes, axis, read) for read, written in taps[:2] if written is None]
        if whole:
            pooled = torch.maximum(whole[0], whole[-1])
        else:
            pooled = codes.new_zeros(*codes.shape[:axis], count, *codes.shape[axis:][1:])
        for read, written in taps[len(whole) :]:
            part = pooled if written is None else _along(pooled, axis, written)
            torch.maximum(part, _along(codes, axis, read), out=part)
        codes = pooled
    return codes


def _along(x: Tensor, axis: int, part: slice) -> Tensor:
    return x[..., part] if axis == -1 else x[..., part, :]


@functools.lru_cache(maxsize=256)
def _taps(
    length: int, size: int, step: int, margin: int, gap: int, ceil_mode: bool
) -> tuple[int, list[tuple[slice, slice | None]]]:
    """The count of outputs, and for each place in the window what it reads and where that goes.

    A tap covers the outputs for which it falls inside, so no padded copy is needed. Those that
    cover all come first, with None.
    """
    span = gap * (size - 1) + 1
    count = (length + 2 * margin - span + (step - 1) * ceil_mode) // step + 1
    count -= ceil_mode and (count - 1) * step >= length + margin
    taps = []
    for offset in range(-margin, span - margin, gap):
        first, end = max(0, -(offset // step)), min(count, (length - 1 - offset) // step + 1)
        if first < end:
            read = slice(first * step + offset, (end - 1) * step + offset + 1, step)
            taps.append((read, None if end - first == count else slice(first, end)))
    return count, sorted(taps, key=lambda tap: tap[1] is not None)


def global_average(codes: Tensor, scale: float, zero_point: int) -> Tensor:
    """In float, over height and width. Only the means are dequantized."""
    return dequantize(codes.float().mean((-2, -1), keepdim=True), scale, zero_point)
