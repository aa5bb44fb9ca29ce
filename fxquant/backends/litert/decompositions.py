"""Spells the ops that LiteRT lacks, and torch does not decompose, in ones that it has."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fxquant.backends.captured import plain_attention
from fxquant.util.torch_private import BATCH_NORM_IN_EVAL

_ATEN = torch.ops.aten


def _standardized(x: Tensor, dims: Sequence[int], eps: float) -> Tensor:
    centred = x - x.mean(tuple(dims), keepdim=True)
    return centred * ((centred * centred).mean(tuple(dims), keepdim=True) + eps).rsqrt()


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None, shape: Sequence[int]) -> Tensor:
    x = x if weight is None else x * weight.view(shape)
    return x if bias is None else x + bias.view(shape)


def _channels(x: Tensor) -> list[int]:
    return [-1, *[1] * (x.dim() - 2)]


def _layer_norm(
    x: Tensor,
    shape: Sequence[int],
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    *_: Any,
) -> Tensor:
    return _affine(_standardized(x, range(-len(shape), 0), eps), weight, bias, shape)


def _group_norm(
    x: Tensor, groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any
) -> Tensor:
    y = _standardized(x.unflatten(1, (groups, -1)), range(2, x.dim() + 1), eps)
    return _affine(y.flatten(1, 2), weight, bias, _channels(x))


def _batch_norm(
    x: Tensor, weight: Any, bias: Any, mean: Tensor, var: Tensor, momentum: float, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    gain = (var + eps).rsqrt() * (1 if weight is None else weight)
    y = _affine(x, gain, (0 if bias is None else bias) - mean * gain, _channels(x))
    return y, mean.new_zeros(0), mean.new_zeros(0)


def _instance_norm(
    x: Tensor,
    weight: Any,
    bias: Any,
    mean: Any,
    var: Any,
    measures: bool,
    _: float,
    eps: float,
    *rest: Any,
) -> Tensor:
    if not measures:
        return _batch_norm(x, weight, bias, mean, var, 0, eps)[0]
    return _affine(_standardized(x, range(2, x.dim()), eps), weight, bias, _channels(x))


def _variance(
    x: Tensor, dim: Any = None, *, correction: float | None = None, keepdim: bool = False
) -> Tensor:
    centred = x - x.mean(dim, keepdim=True)
    total = (centred * centred).sum(dim, keepdim=keepdim)
    return total / (x.numel() // total.numel() - (1 if correction is None else correction))


def _elu(x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Tensor:
    return torch.where(x > 0, x * scale, ((x * input_scale).exp() - 1) * (alpha * scale))


def _adaptive_max(x: Tensor, size: Sequence[int]) -> Any:
    if set(size) != {1}:
        return NotImplemented
    values, places = x.flatten(-len(size)).max(-1)
    return tuple(each.view(*each.shape, *size) for each in (values, places))


TABLE: dict[Any, Callable[..., Any]] = {
    _ATEN.layer_norm.default: _layer_norm,
    _ATEN.group_norm.default: _group_norm,
    BATCH_NORM_IN_EVAL: _batch_norm,
    _ATEN.instance_norm.default: _instance_norm,
    _ATEN.var.correction: _variance,
    _ATEN.scaled_dot_product_attention.default: plain_attention,
    _ATEN.addmm.default: lambda c, a, b, beta=1, alpha=1: torch.add(c * beta, a @ b, alpha=alpha),
    _ATEN.adaptive_max_pool2d.default: _adaptive_max,
    _ATEN.elu.default: _elu,
    _ATEN.expm1.default: lambda x: x.exp() - 1,
    _ATEN.log1p.default: lambda x: (x + 1).log(),
    _ATEN.max.default: lambda x: x.amax(),
    _ATEN.min.default: lambda x: x.amin(),
}
