"""Modules that compute on uint8 codes."""

import functools
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fxquant.layers.integer import FixedQuantizer, IntegerLayer

_OPS = torch.ops.onednn


class Codes(NamedTuple):
    """How to read a uint8 tensor."""

    scale: float
    zero_point: int


def quantize(x: Tensor, scale: float, zero_point: int) -> Tensor:
    # The cast truncates, so half a step is added first.
    shifted = torch.add(torch.scalar_tensor(zero_point + 0.5), x.detach().float(), alpha=1 / scale)
    return shifted.clamp_(0, 255).to(torch.uint8)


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
    return values.clamp_(0, 255).to(torch.uint8)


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
        if (after := max((count - 1) * step + span - length - margin, 0)) or margin:
            codes = F.pad(codes, (0, 0) * (-1 - axis) + (margin, after))
        taps = codes.unfold(axis, span, step).narrow(axis - 1, 0, count)[..., ::gap].unbind(-1)
        codes = functools.reduce(torch.maximum, taps)
    return codes


def can_run(layer: IntegerLayer) -> bool:
    return (
        layer.layout.kind in ("linear", "conv1d", "conv2d", "conv3d") and layer.zero_point is None
    )


class Kernel(nn.Module):
    """A layer with its activation, its residual add and its output quantizer."""

    def __init__(
        self,
        layer: IntegerLayer,
        source: Codes,
        result: Codes | None,  # None for a float result
        activation: str = "none",
        summand: Codes | None = None,
    ) -> None:
        super().__init__()
        vars(self)["layer"] = layer
        self.source, self.result, self.activation, self.summand = (
            source,
            result,
            activation,
            summand,
        )
        self.packed: dict[Any, tuple[Tensor, Tensor, Tensor]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "packed": {}}  # oneDNN's packed tensors cannot be copied

    def forward(
        self, x: Tensor, summand: Tensor | None = None, bias: Tensor | None = None, **options: Any
    ) -> Tensor:
        layer: IntegerLayer = vars(self)["layer"]
        bias = layer.bias if bias is None else bias.detach().float()
        output = (*(self.result or (1.0, 0)), None if self.result else torch.float32)
        if layer.layout.kind == "linear":
            weight = self._weight(None, lambda scale: _OPS.qlinear_prepack(layer.codes, None))
            return _OPS.qlinear_pointwise(
                x, *self.source, *weight, bias, *output, self.activation, [], ""
            )
        if x.dim() < layer.layout.rank:
            return self.forward(
                x[None], None if summand is None else summand[None], bias, **options
            )[0]
        x, geometry = self._geometry(x, options)
        weight = self._weight(
            (x.shape, str(geometry)),
            lambda scale: _OPS.qconv_prepack(
                layer.codes, scale, *self.source, *geometry, list(x.shape)
            ),
        )
        if summand is None or self.summand is None:
            return _OPS.qconv_pointwise(
                x, *self.source, *weight, bias, *geometry, *output, self.activation, [], ""
            )
        total = summand.clone(memory_format=torch.channels_last)  # the kernel overwrites it
        return _OPS.qconv2d_pointwise.binary(
            x,
            *self.source,
            *weight,
            total,
            bias,
            *geometry,
            *output,
            *self.summand,
            "sum",
            1.0,
            self.activation,
            [],
            "",
        )

    def _weight(self, key: Any, pack: Any) -> tuple[Tensor, Tensor, Tensor]:
        if key not in self.packed:
            layer = vars(self)["layer"]
            scale = layer.scale.expand(len(layer.codes)).contiguous()
            self.packed = {key: (pack(scale), scale, torch.zeros(len(scale), dtype=torch.int64))}
        return self.packed[key]

    def _geometry(self, x: Tensor, options: dict[str, Any]) -> tuple[Tensor, tuple[Any, ...]]:
        layer = vars(self)["layer"]
        stride, padding, dilation = layer.layout.geometry(options, layer.codes.shape[2:])
        if any(start != end for start, end in padding):
            x = F.pad(
                x,
                [side for pair in reversed(padding) for side in pair],
                value=self.source.zero_point,
            )
            padding = [(0, 0)] * len(padding)
        return x, (stride, [start for start, _ in padding], dilation, layer.layout.groups)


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
