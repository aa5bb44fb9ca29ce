"""Whole blocks. They fuse on a target that lists them under ``kernels``."""

from torch import Tensor, nn

import fxquant


@fxquant.fusion(if_supported=True)
def squeeze_excite(
    x: Tensor,
    pool: nn.AdaptiveAvgPool2d,
    squeeze: nn.Conv2d,
    act: nn.ReLU | nn.SiLU | nn.Hardswish,
    excite: nn.Conv2d,
    gate: nn.Sigmoid | nn.Hardsigmoid,
) -> Tensor:
    """Squeeze-excite block."""
    return x * gate(excite(act(squeeze(pool(x)))))


@fxquant.fusion(if_supported=True)
def attention(q: Tensor, k: Tensor, v: Tensor, scale: float, drop: nn.Dropout | None) -> Tensor:
    """Attention that multiplies its scores by a constant."""
    return drop((q @ k * scale).softmax(-1)) @ v  # type: ignore[misc]


@fxquant.fusion(if_supported=True)
def attention_div(q: Tensor, k: Tensor, v: Tensor, root: float, drop: nn.Dropout | None) -> Tensor:
    """Attention that divides its scores by a constant."""
    return drop((q @ k / root).softmax(-1)) @ v  # type: ignore[misc]


@fxquant.fusion(if_supported=True)
def attention_prescaled(q: Tensor, k: Tensor, v: Tensor, drop: nn.Dropout | None) -> Tensor:
    """Attention whose queries are already scaled."""
    return drop((q @ k).softmax(-1)) @ v  # type: ignore[misc]


PATTERNS = [squeeze_excite, attention, attention_div, attention_prescaled]
