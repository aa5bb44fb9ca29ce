"""Respells layers that ONNX Runtime would run in float as ones that it runs in integers."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fxquant.layers.integer import IntegerLayer, cast
from fxquant.layers.weighted import Options, compute
from fxquant.prepared.parts import parts_of


def respell(model: nn.Module) -> None:
    for layer in parts_of(model, "export").store.all_of(IntegerLayer):
        if type(layer) is not IntegerLayer:
            continue
        if layer.layout.kind == "linear":
            layer.__class__ = _MatrixLinear
        elif layer.layout.kind == "conv_transpose2d":
            layer.__class__ = _SubPixel


class _MatrixLinear(IntegerLayer):
    """Gemm takes an integer bias and a weight in rows, but only two axes."""

    def run(
        self, x: Tensor, bias: Tensor | None, outputs: slice | None, options: Options
    ) -> Tensor:
        rows = cast(self.rows(outputs), x.dtype)
        # Without a bias the exporter may write a MatMul. A later step drops these zeros.
        bias = torch.zeros(len(rows), dtype=x.dtype) if bias is None else bias
        if x.dim() == 2:
            return F.linear(x, rows, bias)
        return F.linear(x.reshape(-1, x.shape[-1]), rows, bias).reshape(*x.shape[:-1], len(rows))


class _SubPixel(IntegerLayer):
    """A transposed convolution is a plain one for each phase of the stride, interleaved."""

    def run(
        self, x: Tensor, bias: Tensor | None, outputs: slice | None, options: Options
    ) -> Tensor:
        stride, padding, extra, dilation = (
            _pair(options.get(name, usual))
            for name, usual in (
                ("stride", 1),
                ("padding", 0),
                ("output_padding", 0),
                ("dilation", 1),
            )
        )
        if dilation != (1, 1) or self.zero_point is not None:
            return compute(self.layout, x, self.weight().to(x.dtype), bias, options)
        size = self.codes.shape[2:]
        taps = [-(-(k + e) // s) for k, e, s in zip(size, extra, stride, strict=True)]
        codes = F.pad(
            self.codes, (0, taps[1] * stride[1] - size[1], 0, taps[0] * stride[0] - size[0])
        )
        codes = codes.unflatten(3, (taps[1], stride[1])).unflatten(2, (taps[0], stride[0]))
        codes = codes.flip(2, 4).permute(0, 3, 5, 1, 2, 4).flatten(0, 2)
        phases = stride[0] * stride[1]
        scale = self.scale.repeat_interleave(phases) if len(self.scale) > 1 else self.scale
        bias = None if bias is None else bias.repeat_interleave(phases)
        weight = self.dequantized(codes, scale, None).to(x.dtype)
        y = F.conv2d(x, weight, bias, 1, (taps[0] - 1, taps[1] - 1), 1, self.layout.groups)
        if stride[0] == stride[1]:
            y = F.pixel_shuffle(y, stride[0])
        else:
            y = y.unflatten(1, (-1, *stride)).permute(0, 1, 4, 2, 5, 3).flatten(4).flatten(2, 3)
        for axis, (k, s, p, e, t) in enumerate(
            zip(size, stride, padding, extra, taps, strict=True), 2
        ):
            surplus = t * s - k - e + p
            if p or surplus:
                y = y[(slice(None),) * axis + (slice(p, -surplus or None),)]
        return y


def _pair(value: Any) -> tuple[int, ...]:
    return tuple(value) * (2 // len(value)) if isinstance(value, list | tuple) else (value, value)
