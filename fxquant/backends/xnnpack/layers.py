"""Respells quantizers and layers in the ops that the XNNPACK delegate knows."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fxquant.backends.float_inputs import layers_on_float_inputs
from fxquant.deployment import capture
from fxquant.errors import FallbackWarning, warn
from fxquant.layers import affine
from fxquant.layers.integer import FixedQuantizer, IntegerLayer, cast
from fxquant.layers.weighted import Options, compute
from fxquant.prepared.parts import parts_of
from fxquant.util import torch_private

with capture.quiet():
    OPS = torch_private.decomposed_quantization_ops()


def respell(model: nn.Module) -> None:
    on_floats = layers_on_float_inputs(model)
    for module in parts_of(model, "export").store.children():
        if isinstance(module, FixedQuantizer):
            module.__class__ = _Quantizer
        elif isinstance(module, IntegerLayer) and module.dynamic_input:
            _Dynamic.adopt(module)
        elif isinstance(module, IntegerLayer):
            (_Expanded if module in on_floats and _multiplies(module) else _Layer).adopt(module)


def _multiplies(layer: IntegerLayer) -> bool:
    return layer.layout.kind != "embedding"


def warn_of_float_weights(model: nn.Module) -> None:
    layers = layers_on_float_inputs(model)
    if names := [each.name for each in layers if _multiplies(each) and not each.dynamic_input]:
        warn(
            FallbackWarning(
                f"XNNPACK has no kernel for integer weights on float inputs, so {len(names)} "
                f"layers, such as {names[0]}, are stored and run in float. For linear layers, "
                "prepare with Config(dynamic_activations=True)."
            )
        )


class _Quantizer(FixedQuantizer):
    def captured(self, x: Tensor, scale: float, zero_point: int) -> Tensor:
        qparams = (scale, zero_point, *self.format.limits, torch.int8)
        codes = OPS.quantize_per_tensor.default(cast(x, torch.float32), *qparams)
        return cast(OPS.dequantize_per_tensor.default(codes, *qparams), x.dtype)


class _Layer(IntegerLayer):
    """The delegate wants the weight's dequantize to feed the kernel directly, from constants."""

    stored: Tensor
    zeros: Tensor

    @classmethod
    def adopt(cls, layer: IntegerLayer) -> None:
        layer.__class__ = cls
        is_transposed = layer.layout.kind.startswith("conv_transpose") and layer.layout.groups == 1
        layer.register_buffer(
            "stored",
            layer.layout.from_rows(layer.codes).contiguous() if is_transposed else layer.codes,
        )
        if layer.format.codes.block.spans_rows:
            layer.scale = layer.scale.expand(len(layer.codes)).contiguous()
        layer.register_buffer("zeros", torch.zeros(len(layer.codes), dtype=torch.int64))

    def dequantized(
        self, codes: Tensor, scale: Tensor, zero_point: Tensor | None, axis: int = 0
    ) -> Tensor:
        zeros = self.zeros if len(scale) == len(self.zeros) else self.zeros[: len(scale)]
        rows = OPS.dequantize_per_channel.default(codes, scale, zeros, axis, -127, 127, torch.int8)
        return cast(rows, self.dtype)

    def run(
        self, x: Tensor, bias: Tensor | None, outputs: slice | None, options: Options
    ) -> Tensor:
        if self.layout.kind.startswith("conv_transpose") and self.layout.groups == 1:
            return compute(
                self.layout, x, self.dequantized(self.stored, self.scale, None, 1), bias, options
            )
        return super().run(x, bias, outputs, options)


class _Expanded(IntegerLayer):
    expanded: Tensor

    @classmethod
    def adopt(cls, layer: IntegerLayer) -> None:
        block = layer.format.codes.block
        rows = affine.dequantize(layer.codes, layer.scale, layer.zero_point, block)
        layer.register_buffer("expanded", rows.to(layer.dtype))
        layer.__class__ = cls

    def rows(self, outputs: slice | None = None) -> Tensor:
        return self.expanded if outputs is None else self.expanded[outputs]


class _Dynamic(_Layer):
    """The delegate knows these ops as one kernel, which ranges each token by itself."""

    @classmethod
    def adopt(cls, layer: IntegerLayer) -> None:
        super().adopt(layer)
        if size := layer.format.codes.block.last:
            layer.stored = F.pad(layer.codes, (0, -layer.codes.shape[1] % size))
            layer.zeros = torch.zeros_like(layer.scale, dtype=torch.int64)

    def rounded_input(self, x: Tensor) -> Tensor:
        return x  # `run` does that, after padding

    def run(
        self, x: Tensor, bias: Tensor | None, outputs: slice | None, options: Options
    ) -> Tensor:
        values, missing = cast(x, torch.float32), self.stored.shape[1] - self.codes.shape[1]
        values = F.pad(values, (0, missing)) if missing else values
        qparams = OPS.choose_qparams_per_token_asymmetric.default(values, torch.int8)
        codes = OPS.quantize_per_token.default(values, *qparams, -128, 127, torch.int8)
        values = OPS.dequantize_per_token.default(
            codes, *qparams, -128, 127, torch.int8, torch.float32
        )
        parts = [self.stored, self.scale, self.zeros]
        parts = parts if outputs is None else [each[outputs] for each in parts]
        if size := self.format.codes.block.last:
            rows = OPS.dequantize_per_channel_group.default(
                *parts, -8, 7, torch.int8, size, torch.float32
            )
        else:
            rows = OPS.dequantize_per_channel.default(*parts, 0, -127, 127, torch.int8)
        return cast(F.linear(values, rows, None if bias is None else bias.float()), x.dtype)
