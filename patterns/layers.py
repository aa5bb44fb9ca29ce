"""A convolution, linear layer or add, with what follows it."""

from torch import Tensor, nn

import fxquant

Conv = (
    nn.Conv1d | nn.Conv2d | nn.Conv3d | nn.ConvTranspose1d | nn.ConvTranspose2d | nn.ConvTranspose3d
)
Norm = nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d
Activation = nn.ReLU | nn.Hardtanh | nn.LeakyReLU | nn.Hardswish | nn.SiLU
Pad = nn.ZeroPad1d | nn.ZeroPad2d | nn.ZeroPad3d

supported_fusion = fxquant.fusion(if_supported=True)


@supported_fusion
def conv_bn(x: Tensor, conv: Conv, bn: Norm) -> Tensor:
    """Convolution and BatchNorm."""
    return bn(conv(x))


@supported_fusion
def conv_act(x: Tensor, conv: Conv, act: Activation) -> Tensor:
    """Convolution and activation."""
    return act(conv(x))


@supported_fusion
def conv_bn_act(x: Tensor, conv: Conv, bn: Norm, act: Activation) -> Tensor:
    """Convolution, BatchNorm and activation."""
    return act(bn(conv(x)))


@supported_fusion
def pad_conv(x: Tensor, pad: Pad, conv: Conv, bn: Norm | None, act: Activation | None) -> Tensor:
    """Zero padding that becomes part of the convolution after it."""
    return act(bn(conv(pad(x))))  # type: ignore[misc]


@supported_fusion
def linear_bn(x: Tensor, linear: nn.Linear, bn: nn.BatchNorm1d) -> Tensor:
    """Linear layer and BatchNorm."""
    return bn(linear(x))


@supported_fusion
def linear_act(x: Tensor, linear: nn.Linear, act: Activation) -> Tensor:
    """Linear layer and activation."""
    return act(linear(x))


@supported_fusion
def linear_bn_act(x: Tensor, linear: nn.Linear, bn: nn.BatchNorm1d, act: Activation) -> Tensor:
    """Linear layer, BatchNorm and activation."""
    return act(bn(linear(x)))


@supported_fusion
def add_act(x: Tensor, y: Tensor, act: Activation) -> Tensor:
    """Add and activation."""
    return act(x + y)


@supported_fusion
def residual(
    x: Tensor, skip: Tensor, conv: Conv, bn: Norm | None, act: Activation | None
) -> Tensor:
    """Convolution that accumulates onto a skip connection."""
    return act(bn(conv(x)) + skip)  # type: ignore[misc]


PATTERNS = [
    conv_bn_act,
    conv_bn,
    conv_act,
    pad_conv,
    linear_bn_act,
    linear_bn,
    linear_act,
    add_act,
    residual,
]
