"""Resizes for which ONNX's float32 arithmetic would give other pixels or sizes than torch's."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy
import torch
import torch.nn.functional as F
from torch import Tensor

_LONG_AXIS = 4096  # stands for a free one


def picks_alike(old: int, new: int, factor: float | None = None) -> bool:
    """Whether both take the same nearest pixels: torch multiplies a position, and ONNX divides."""
    single, places = numpy.float32, numpy.arange(new, dtype="float32")
    step = single(old) / single(new) if factor is None else single(1 / factor)
    scale = single(new) / single(old) if factor is None else single(factor)
    return numpy.array_equal(numpy.floor(places * step), numpy.floor(places / scale))


def interpolated(x: Tensor, **options: Any) -> Tensor | None:
    """None if the exporter's own form is right."""
    given, olds = options.get("scale_factor"), x.shape[2:]
    factors = list(given) if isinstance(given, Sequence) else [given] * len(olds)
    for old, factor in zip(olds, factors, strict=False):
        if isinstance(factor, float) and float(numpy.float32(factor)) != factor:
            operator.index(old)  # fixes the axis: at some sizes the result would be a pixel off
    if options.get("mode", "nearest") != "nearest":
        return None
    news = F.interpolate(x, **options).shape[2:]
    if options.get("recompute_scale_factor"):
        factors = [None] * len(olds)
    axes = list(zip(olds, news, factors, strict=True))
    if all(_is_exact(*axis) for axis in axes):
        return None
    for dim, (old, new, factor) in enumerate(axes, 2):
        if factor is None:
            step = torch.scalar_tensor(old, dtype=torch.float32) / new
        else:
            step = torch.scalar_tensor(1 / factor, dtype=torch.float32)
        x = x.index_select(dim, (torch.arange(new).float() * step).long().clamp(max=old - 1))
    return x


def _is_exact(old: Any, new: Any, factor: Any) -> bool:
    if type(old) is int and type(new) is int:
        return picks_alike(old, new, factor)
    return isinstance(factor, int | float) and picks_alike(_LONG_AXIS, _LONG_AXIS, factor)
