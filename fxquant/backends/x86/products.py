"""Linear layers whose input no quantizer has rounded, on oneDNN's integer kernel.

Torch's own kernels for weights alone are fast only in bfloat16, which training has not simulated.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fxquant.layers.affine import SMALLEST_SCALE
from fxquant.layers.integer import IntegerLayer, cast
from fxquant.layers.weighted import Options
from fxquant.spec.number_format import PER_TOKEN, IntegerType, NumberFormat

_OPS = torch.ops.onednn
_BY_TOKEN = NumberFormat(IntegerType(8, True), (-127, 127), PER_TOKEN, True)
_ZERO_POINT = 128
_BASE = 250.0  # of the digits, each of which fits a byte
# Three passes in integers beat one in float only while reading the weights takes most of the time.
_MANY_TOKENS = 24


def can_run(layer: IntegerLayer) -> bool:
    is_plain = layer.layout.kind == "linear" and layer.zero_point is None
    return is_plain and layer.dynamic_input in (None, _BY_TOKEN)


class Product(IntegerLayer):
    """It packs or expands its weight at the first call that needs it so."""

    def _to_data(self) -> dict[str, Any]:  # oneDNN's packed tensors cannot be copied
        return {k: v for k, v in super()._to_data().items() if k not in ("packed", "expanded")}

    def rounded_input(self, x: Tensor) -> Tensor:
        return x  # `run` does that

    def run(
        self, x: Tensor, bias: Tensor | None, outputs: slice | None, options: Options
    ) -> Tensor:
        if x.is_complex() or not x.numel() or outputs is not None:
            return super().run(super().rounded_input(x), bias, outputs, options)
        has_kernel, tokens = self.format.codes.block.spans_rows, x.numel() // x.shape[-1]
        if not has_kernel or (self.dynamic_input is None and tokens > _MANY_TOKENS):
            if "expanded" not in vars(self):
                vars(self)["expanded"] = self.rows()
            return F.linear(super().rounded_input(x), cast(self.expanded, x.dtype), bias)  # type: ignore[arg-type]
        values = cast(x.detach(), torch.float32)
        scale = values.abs().amax(-1, keepdim=True).div_(127).clamp_min_(SMALLEST_SCALE)
        steps = values / scale
        y = self._times(steps.round_()) if self.dynamic_input else self._times_in_digits(steps)
        return cast(y.mul_(scale) if bias is None else torch.addcmul(bias, y, scale), x.dtype)

    def _times_in_digits(self, steps: Tensor) -> Tensor:
        """Three of them are about as exact as float32."""
        first = steps.round()
        second = (rest := (steps - first).mul_(_BASE)).round()
        high, middle, low = self._times(
            torch.stack((first, second, rest.sub_(second).mul_(_BASE).round_()))
        )
        return high.add_(middle.add_(low, alpha=1 / _BASE), alpha=1 / _BASE)

    def _times(self, steps: Tensor) -> Tensor:
        if (packed := vars(self).get("packed")) is None:
            scale = self.scale.expand(len(self.codes)).contiguous()
            zeros = torch.zeros(len(scale), dtype=torch.int64)
            packed = vars(self)["packed"] = _OPS.qlinear_prepack(self.codes, None), scale, zeros
        codes = steps.add_(_ZERO_POINT).short().byte().reshape(-1, steps.shape[-1])
        y = _OPS.qlinear_pointwise.default(
            codes, 1.0, _ZERO_POINT, *packed, None, 1.0, 0, torch.float32, "none", [], ""
        )
        return y.view(*steps.shape[:-1], -1)
