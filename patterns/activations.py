"""Activations written out by hand, rewritten to the single ops that targets know."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

import fxquant


@fxquant.rewrite(F.hardsigmoid)
def hard_sigmoid(x: Tensor) -> Tensor:
    """relu6(x + 3) / 6."""
    return F.relu6(x + 3) / 6


@fxquant.rewrite(F.hardsigmoid)
def hard_sigmoid_by_product(x: Tensor) -> Tensor:
    """relu6(x + 3) * (1 / 6)."""
    return F.relu6(x + 3) * (1 / 6)


@fxquant.rewrite(F.hardswish)
def hard_swish(x: Tensor) -> Tensor:
    """x * relu6(x + 3) / 6."""
    return x * F.relu6(x + 3) / 6


@fxquant.rewrite(F.hardswish)
def hard_swish_by_gate(x: Tensor) -> Tensor:
    """x * hardsigmoid(x)."""
    return x * F.hardsigmoid(x)


@fxquant.rewrite(F.silu)
def silu(x: Tensor) -> Tensor:
    """x * sigmoid(x)."""
    return x * torch.sigmoid(x)


@fxquant.rewrite(F.mish)
def mish(x: Tensor) -> Tensor:
    """x * tanh(softplus(x))."""
    return x * torch.tanh(F.softplus(x))


@fxquant.rewrite(F.gelu)
def gelu(x: Tensor) -> Tensor:
    """GELU through erf."""
    return x * 0.5 * (1 + torch.erf(x / math.sqrt(2)))


def _tanh_gelu(x: Tensor) -> Tensor:
    return F.gelu(x, approximate="tanh")


@fxquant.rewrite(_tanh_gelu)
def gelu_tanh(x: Tensor) -> Tensor:
    """GELU's approximation through tanh."""
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


PATTERNS = [
    hard_swish,
    hard_swish_by_gate,
    hard_sigmoid,
    hard_sigmoid_by_product,
    silu,
    mish,
    gelu,
    gelu_tanh,
]
