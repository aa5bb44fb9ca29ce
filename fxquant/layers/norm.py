"""BatchNorm, as a layer needs it for folding."""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fxquant.util.torch_private import BatchNorm

_STOCK = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


class Norm(Protocol):
    """A BatchNorm of torch's, a frozen one of another library, or a ``FunctionalNorm``."""

    running_mean: Tensor
    running_var: Tensor
    weight: Tensor | None
    bias: Tensor | None
    training: bool

    def __call__(self, x: Tensor) -> Tensor: ...


@dataclass
class FunctionalNorm:
    """A call of ``F.batch_norm``, with the attributes of the module."""

    running_mean: Tensor
    running_var: Tensor
    weight: Tensor | None
    bias: Tensor | None
    training: bool
    momentum: float
    eps: float

    def __call__(self, x: Tensor) -> Tensor:
        return F.batch_norm(x, **vars(self))


def uses_batch_statistics(norm: Norm) -> bool:
    # A frozen BatchNorm of another library has a training flag too, and ignores it.
    return norm.training and isinstance(norm, (BatchNorm, FunctionalNorm))


def eps_of(norm: Norm) -> float:
    return float(getattr(norm, "eps", 1e-5))


def stand_in_for_bias(norm: Any) -> tuple[Tensor | None, float]:
    """Batch statistics cancel a bias, which so shows in the running mean alone.

    Adding it there, times the number returned, saves a pass over the layer's output. The tensor is
    None where that would not come to the same.
    """
    if type(norm) in _STOCK and norm.training and norm.track_running_stats:
        mean, momentum = norm.running_mean, norm.momentum
        if momentum is not None and momentum < 1 and mean.dtype is torch.float32:
            return mean, momentum / (1 - momentum)
    return None, 0.0


def factor_of(norm: Norm) -> Tensor:
    factor = torch.rsqrt(norm.running_var.float() + eps_of(norm))
    return factor if norm.weight is None else factor * norm.weight


def folded_bias(bias: Tensor | None, norm: Norm) -> Tensor:
    folded = factor_of(norm) * (-norm.running_mean if bias is None else bias - norm.running_mean)
    return folded if norm.bias is None else folded + norm.bias
