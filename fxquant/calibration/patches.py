"""A convolution or linear layer, seen as one matrix product."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fxquant.layers.weighted import LayerCall

KINDS = ("linear", "conv1d", "conv2d", "conv3d")


def patches_of(x: Tensor, call: LayerCall, rows: Tensor, most: int | None = None) -> Tensor:
    """What each output position reads, as (groups, positions, columns). ``most`` takes a sample."""
    layout, options, size = call.layer.layout, call.options, rows.shape[2:]
    if layout.kind == "linear":
        return _sampled(x, 1, most)[None]
    strides, padding, dilations = layout.geometry(options, size)
    x = F.pad(x, [side for pair in reversed(padding) for side in pair])
    for axis, (length, stride, dilation) in enumerate(
        zip(size, strides, dilations, strict=True), 2
    ):
        x = x.unfold(axis, dilation * (length - 1) + 1, stride)[..., ::dilation]
    x = _sampled(x.movedim(1, 1 + len(size)), 1 + len(size), most)
    return x.reshape(-1, layout.groups, rows[0].numel()).transpose(0, 1)


def _sampled(x: Tensor, leading_axes: int, most: int | None) -> Tensor:
    positions = x.shape[:leading_axes]
    if most is None or positions.numel() <= most:
        return x
    chosen = torch.randint(positions.numel(), (most,), generator=torch.Generator().manual_seed(0))
    return x[torch.unravel_index(chosen, positions)]
