"""The quantizable stand-ins for functional ops, and the marker of a float island's edge."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fxquant.errors import FallbackWarning
from fxquant.layers.affine import smoothed
from fxquant.layers.kernels import activations, on_cpu, threads
from fxquant.layers.quantizer import Quantizer
from fxquant.layers.state import Flag, select
from fxquant.stored import Stored

GATES: dict[str, Callable[[Tensor], Tensor]] = {"hardswish": F.hardsigmoid, "silu": torch.sigmoid}
_GATE_STEP = 1 / 255


class _Binary(Stored, nn.Module):
    def __init__(self, keeps_dtype: bool = False) -> None:
        super().__init__()
        self.keeps_dtype = keeps_dtype  # as the in-place spelling does

    def _typed(self, result: Tensor, first: Tensor) -> Tensor:
        return (
            result.to(first.dtype) if self.keeps_dtype and result.dtype != first.dtype else result
        )


class Add(_Binary):
    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return self._typed(x + y, x)


class Mul(_Binary):
    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return self._typed(x * y, x)


class Cat(Stored, nn.Module):
    def forward(self, *parts: Tensor, dim: int = 0) -> Tensor:
        return torch.cat(parts, dim)


class Dequantize(Stored, nn.Module):
    """Where values leave the integer domain. Simulated values are float already."""

    def forward(self, x: Any) -> Any:
        return x


class Unsmooth(Stored, nn.Module):
    """Takes a quantizer's smoothing out of a value, for an op that cannot make up for it."""

    def forward(self, x: Any, quantizer: Any, axis: int) -> Any:
        if not isinstance(quantizer, Quantizer):  # converted
            factors = getattr(quantizer, "smoothing", None)
            return x if factors is None else smoothed(x, 1 / factors, axis)
        quantizing, factors = quantizer.switches.read()[0], quantizer.smoothing_factors()
        if quantizing is False or factors is None:
            return x
        return select(quantizing, smoothed(x, 1 / factors, axis), x)


class UnseenArm(Stored, nn.Module):
    """In a converted model, it stands for a quantizer in a branch that no data has taken."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name

    def forward(self, x: Any, clamp: Any = None, **_: Any) -> Any:
        if isinstance(x, Tensor) and x.numel():
            warnings.warn(
                f"{self.name} stays in float: no calibration data took this path through the "
                "forward. Include such inputs in calibration, and convert again.",
                FallbackWarning,
                stacklevel=2,
            )
        return x if clamp is None else x.clamp(*clamp)


class Gated(Stored, nn.Module):
    """``x * gate(x)`` with the gate rounded to 8 bits: how runtimes keep such ops in integers."""

    def __init__(self, kind: str) -> None:
        super().__init__()
        self.kind = kind

    def extra_repr(self) -> str:
        return self.kind

    def forward(self, x: Tensor, gate: nn.Module) -> Tensor:
        if not isinstance(gate, Quantizer):  # converted
            return x * gate(GATES[self.kind](x))
        top = (gate.format.fixed_range or (0, 1))[1]  # the fast kernels know only 1
        if top == 1 and activations.takes(x) and not gate.switches.is_held_off:
            return _FusedGate.apply(x, self.kind, gate.switches.own("values"))
        if (quantizing := gate.switches.read()[0]) is False or not x.is_floating_point():
            return getattr(F, self.kind)(x)
        # Its sigmoid may differ from torch's in the last bit, and eval mode must be exact.
        if top == 1 and quantizing is True and gate.training and threads.takes(x):
            return _CpuGate.apply(x, self.kind)
        return _RoundedGate.apply(x, self.kind, quantizing, top)


class _Gate(torch.autograd.Function):
    """Has the gradient of the op without rounding."""

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        backward = getattr(torch.ops.aten, f"{ctx.kind}_backward")
        return backward(grad, *ctx.saved_tensors), None, None, None


class _RoundedGate(_Gate):
    @staticmethod
    def forward(ctx: Any, x: Tensor, kind: str, quantizing: Flag, top: float) -> Tensor:
        ctx.save_for_backward(x)
        ctx.kind = kind
        gate, step = GATES[kind](x.float()), top * _GATE_STEP
        steps = (gate.div_(step) if quantizing is True else gate / step).round_()
        rounded = (steps if top == 1 else steps.clamp_max_(255)).mul_(step)
        rounded = rounded if quantizing is True else select(quantizing, rounded, gate)
        return rounded.mul_(x).to(x.dtype)


class _FusedGate(_Gate):
    @staticmethod
    def forward(ctx: Any, x: Tensor, kind: str, switches: Any) -> Tensor:
        ctx.save_for_backward(x)
        ctx.kind = kind
        return activations.gated(x, kind, switches)


class _CpuGate(_Gate):
    @staticmethod
    def forward(ctx: Any, x: Tensor, kind: str) -> Tensor:
        ctx.save_for_backward(x)
        ctx.kind = kind
        return on_cpu.gated(x, kind, _GATE_STEP)
