"""Modules that compute on uint8 codes."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fxquant.layers.integer import FixedQuantizer, IntegerLayer

_OPS = torch.ops.onednn


class Codes(NamedTuple):
    """How to read a uint8 tensor."""

    scale: float
    zero_point: int


def quantize(x: Tensor, scale: float, zero_point: int) -> Tensor:
    # The cast truncates, so half a step is added first.
    shifted = torch.add(torch.scalar_tensor(zero_point + 0.5), x.detach().float(), alpha=1 / scale)
    return _saturated(shifted)


def _saturated(values: Tensor) -> Tensor:
    # Torch's cast from float to uint8 is not vectorized, and takes five times as long as these two.
    return values.clamp_(0, 255).short().byte()


def dequantize(codes: Tensor, scale: float, zero_point: int) -> Tensor:
    values = codes.float()
    return (values.sub_(zero_point) if zero_point else values).mul_(scale)


def rescale(
    codes: Tensor, old_scale: float, old_zero: int, scale: float, zero_point: int
) -> Tensor:
    ratio = old_scale / scale
    values = codes.float()
    torch.add(
        torch.scalar_tensor(zero_point + 0.5 - old_zero * ratio), values, alpha=ratio, out=values
    )
    return _saturated(values)


def max_pool(
    codes: Tensor, kernel_size: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool
) -> Tensor:
    """Over the last two axes. Torch's own fails on channels-last uint8."""
    options = (kernel_size, stride or kernel_size, padding, dilation)
    pairs = (list(o) * (2 // len(o)) if isinstance(o, list | tuple) else [o, o] for o in options)
    for axis, size, step, margin, gap in zip((-2, -1), *pairs, strict=True):
        length, span = codes.shape[axis], gap * (size - 1) + 1
        count = (length + 2 * margin - span + (step - 1) * ceil_mode) // step + 1
        count -= ceil_mode and (count - 1) * step >= length + margin
        # Each tap covers the outputs for which it falls inside, so no padded copy is made.
        taps = []
        for offset in range(-margin, span - margin, gap):
            first, end = max(0, -(offset // step)), min(count, (length - 1 - offset) // step + 1)
            if first < end:
                picked = slice(first * step + offset, (end - 1) * step + offset + 1, step)
                taps.append((first, codes[..., picked] if axis == -1 else codes[..., picked, :]))
        codes = _largest(taps, axis, count)
    return codes


def _largest(taps: list[tuple[int, Tensor]], axis: int, count: int) -> Tensor:
    """Each tap comes with the first output that it covers."""
    taps = sorted(taps, key=lambda tap: -tap[1].shape[axis])
    whole = [tap for _, tap in taps[:2] if tap.shape[axis] == count]
    if whole:
        pooled = torch.maximum(whole[0], whole[-1])
    else:
        shape = list(taps[0][1].shape)
        shape[axis] = count
        pooled = taps[0][1].new_zeros(shape)
    for first, tap in taps[len(whole) :]:
        part = pooled.narrow(axis, first, tap.shape[axis])
        torch.maximum(part, tap, out=part)
    return pooled


def _with_fourth_channel(codes: Tensor) -> Tensor:
    """Channels-last. Summing planes into 32-bit words is far faster than interleaving bytes."""
    red, green, blue = codes.int().unbind(1)
    words = torch.add(red, green, alpha=1 << 8).add_(blue, alpha=1 << 16)
    return words.contiguous()[..., None].view(torch.uint8).movedim(-1, 1)


def can_run(layer: IntegerLayer) -> bool:
    return (
        layer.layout.kind in ("linear", "conv1d", "conv2d", "conv3d") and layer.zero_point is None
    )


class Kernel:
    """A layer with its activation, its residual add and its output quantizer.

    It is no module, as calling one costs a noticeable part of a small kernel's time.
    """

    __name__ = "kernel"

    def __init__(
        self,
        layer: IntegerLayer,
        source: Codes,
        result: Codes | None,  # None for a float result
        activation: str = "none",
        summand: Codes | None = None,
        owns_summand: bool = False,  # nothing reads it afterwards
    ) -> None:
        self.layer = layer
        self.source = source
        self.result = result
        self.activation = activation
        self.summand = summand
        self.owns_summand = owns_summand
        self.plan: _CallPlan | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "plan": None}  # oneDNN's packed tensors cannot be copied

    def __call__(
        self, x: Tensor, summand: Tensor | None = None, bias: Tensor | None = None, **options: Any
    ) -> Tensor:
        if self.plan is None or self.plan.key != (x.shape, options):
            self.plan = self._plan_for(x, options)
        _, margins, adds_channel, weight, own_bias, rest = self.plan
        bias = own_bias if bias is None else bias.detach().float()
        if margins is None:
            return _OPS.qlinear_pointwise.default(x, *weight, bias, *rest, self.activation, [], "")
        is_batched = x.dim() == len(margins) // 2 + 2
        x = x if is_batched else x[None]
        x = F.pad(x, margins, value=self.source.zero_point) if any(margins) else x
        if adds_channel:
            x = _with_fourth_channel(x)
        if summand is None or self.summand is None:
            y = _OPS.qconv_pointwise.default(x, *weight, bias, *rest, self.activation, [], "")
        else:
            # The kernel overwrites its summand.
            total = summand if is_batched else summand[None]
            total = total.to(memory_format=torch.channels_last, copy=not self.owns_summand)
            y = _OPS.qconv2d_pointwise.binary(
                x, *weight, total, bias, *rest, *self.summand, "sum", 1.0, self.activation, [], ""
            )
        return y if is_batched else y[0]

    def _plan_for(self, x: Tensor, options: dict[str, Any]) -> "_CallPlan":
        layer = self.layer
        scale = layer.scale.expand(len(layer.codes)).contiguous()
        rest = (*(self.result or (1.0, 0)), None if self.result else torch.float32)
        adds_channel = (
            layer.codes.dim() > 2 and layer.codes.shape[1] == 3 and layer.layout.groups == 1
        )
        if layer.layout.kind == "linear":
            margins, packed = None, _OPS.qlinear_prepack(layer.codes, None)
        else:
            stride, padding, dilation = layer.layout.geometry(options, layer.codes.shape[2:])
            # The kernel pads both ends alike. Any surplus is padded beforehand.
            margins = [side for start, end in reversed(padding) for side in (0, end - start)]
            geometry = stride, [start for start, _ in padding], dilation, layer.layout.groups
            shape = [1] * (layer.layout.rank - x.dim()) + list(F.pad(x, margins).shape)
            codes = layer.codes
            if adds_channel:
                codes, shape[1] = torch.cat((codes, torch.zeros_like(codes[:, :1])), 1), 4
            packed = _OPS.qconv_prepack(codes, scale, *self.source, *geometry, shape)
            rest = (*geometry, *rest)  # type: ignore[assignment]
        weight = (*self.source, packed, scale, torch.zeros(len(scale), dtype=torch.int64))
        return _CallPlan((x.shape, options), margins, adds_channel, weight, layer.bias, rest)


class _CallPlan(NamedTuple):
    """The arguments that stay the same from call to call."""

    key: Any
    margins: list[int] | None  # None for a linear layer
    adds_channel: bool  # the kernel is fastest on fours, so RGB gets one with zero weights
    weight: tuple[Any, ...]
    bias: Tensor | None
    rest: tuple[Any, ...]


class DirectLayer(IntegerLayer):
    """For a weight that a Python forward uses: float in and out, integers in between."""

    def forward(
        self,
        x: Tensor,
        bias: Tensor | None = None,
        grid: FixedQuantizer | None = None,
        outputs: slice | None = None,
        **options: Any,
    ) -> Tensor:
        if grid is None:
            return super().forward(x, bias, grid, outputs, **options)
        kernels = vars(self).setdefault("kernels", {})
        if grid.name not in kernels:
            kernels[grid.name] = Kernel(self, Codes(*grid.numbers), None)
        if bias is not None and self.bias is not None:
            bias = bias + self.bias
        y = kernels[grid.name](quantize(x, *grid.numbers), None, bias, **options)
        return y if outputs is None else y[..., outputs]
