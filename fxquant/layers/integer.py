"""The layers of a converted model: integer weights, and qparams that no longer move."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fxquant.errors import ModelError
from fxquant.layers import affine
from fxquant.layers.affine import Number, QParams, smoothed
from fxquant.layers.bias import rounded_bias
from fxquant.layers.fake_quantize import Clamp, clamped, covers
from fxquant.layers.quantizer import Quantizer
from fxquant.layers.state import State, is_on_host
from fxquant.layers.weighted import LayerCall, Options, compute
from fxquant.spec.layout import Layout
from fxquant.spec.number_format import PER_CHANNEL, IntegerType, NumberFormat, Rounding
from fxquant.util.torch_private import buffer_table

# In a captured graph these two stay whole, for a back end to translate.
_LIBRARY = torch.library.Library("fxquant", "DEF")
_LIBRARY.define(
    "requantize(Tensor x, float scale, int zero_point, int first, int last, str rounding) -> Tensor"
)
_LIBRARY.define("dequantize(Tensor codes, Tensor scale, Tensor? zero_point) -> Tensor")


def _requantize(
    x: Tensor, scale: Number, zero_point: Number, first: int, last: int, rounding: Rounding
) -> Tensor:
    dtype = IntegerType((last - first).bit_length(), signed=first < 0)
    number_format = NumberFormat(dtype, (first, last), rounding=rounding)
    qparams = QParams(scale, first - zero_point, last - zero_point)
    return affine.fake_quantize(x.float(), qparams, number_format).to(x.dtype)


def _dequantize(codes: Tensor, scale: Tensor, zero_point: Tensor | None) -> Tensor:
    return affine.dequantize(codes, scale, zero_point, PER_CHANNEL)


_LIBRARY.impl("requantize", _requantize, "CompositeExplicitAutograd")
_LIBRARY.impl("dequantize", _dequantize, "CompositeExplicitAutograd")

torch.library.register_fake("fxquant::requantize", lambda x, *_: torch.empty_like(x), lib=_LIBRARY)
torch.library.register_fake(
    "fxquant::dequantize", lambda codes, scale, *_: scale.new_empty(codes.shape), lib=_LIBRARY
)


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """A ``to`` that does nothing would still be two nodes of a captured graph."""
    return x if x.dtype is dtype else x.to(dtype)


def _make_room_for_factors(module: State, state: dict[str, Any], prefix: str) -> None:
    """Whether there are any depends on the calibration that a checkpoint has had."""
    stored, own = state.get(f"{prefix}smoothing"), buffer_table(module).get("smoothing")
    if f"{prefix}scale" in state and (stored is None) != (own is None):
        room = None if stored is None else module.own("scale").new_ones(stored.shape)
        module.register_buffer("smoothing", room)


class FixedQuantizer(State):
    scale: Tensor
    zero_point: Tensor
    smoothing: Tensor | None
    # Set only on the throwaway copies that are captured and checked.
    constants: tuple[float, int] | None = None  # the scale and the zero point, for an exporter
    is_rounding = True  # off to measure how much rounding matters

    def __init__(self, source: Quantizer) -> None:
        super().__init__()
        qparams, self.name, self.format = source.qparams(), source.name, source.format.codes
        assert qparams is not None
        zero_point = qparams.zero_point(self.format)
        self.register_buffer("scale", torch.tensor(qparams.scale, dtype=torch.float32))
        self.register_buffer("zero_point", torch.tensor(zero_point, dtype=torch.int32))
        self.register_buffer("smoothing", source.smoothing_factors())

    def before_load(self, state: dict[str, Any], prefix: str) -> None:
        _make_room_for_factors(self, state, prefix)

    def scale_and_zero_point(self) -> tuple[Number, Number]:
        if self.constants is not None:
            return self.constants
        scale, zero_point = self.scale, self.zero_point
        return (scale.item(), zero_point.item()) if is_on_host(scale) else (scale, zero_point)

    def qparams(self) -> QParams:
        (scale, zero_point), (first, last) = self.scale_and_zero_point(), self.format.limits
        return QParams(scale, first - zero_point, last - zero_point)

    def extra_repr(self) -> str:
        if self.scale.is_meta:
            return self.name
        return f"{self.name}, scale={float(self.scale):.4g}, zero_point={int(self.zero_point)}"

    def forward(
        self,
        x: Any,
        clamp: Clamp | None = None,
        escapes: bool = False,
        channel_axis: int | None = None,
        kept_by: str | None = None,
    ) -> Any:
        if not (isinstance(x, Tensor) and x.is_floating_point()):
            return clamped(x, clamp)
        if channel_axis is not None:
            x = smoothed(x, self.smoothing, channel_axis)
        if not self.is_rounding:
            return clamped(x, clamp)
        qparams = self.qparams()
        if clamp is not None and (isinstance(qparams.scale, Tensor) or not covers(qparams, clamp)):
            x = clamped(x, clamp)
        if self.constants is not None:
            return self.captured(x, *self.constants)
        return affine.fake_quantize(x.float(), qparams, self.format).to(x.dtype)

    def captured(self, x: Tensor, scale: float, zero_point: int) -> Tensor:
        limits, rounding = self.format.limits, self.format.rounding
        return torch.ops.fxquant.requantize(x, scale, zero_point, *limits, rounding)


class IntegerLayer(State):
    """Holds int8 weights, with any BatchNorm folded in, and computes in float what they mean."""

    codes: Tensor  # output channels first
    scale: Tensor
    zero_point: Tensor | None
    bias: Tensor | None  # already rounded
    is_captured = False  # set on the throwaway copy that a back end translates

    @torch.no_grad()
    def __init__(self, call: LayerCall) -> None:
        super().__init__()
        quantizer = call.layer.quantizer
        self.name, self.layout, self.format = quantizer.name, call.layer.layout, quantizer.format
        self.dtype, self.is_folded = call.weight.dtype, call.norm is not None
        if not self.dtype.is_floating_point:
            raise ModelError(
                f"{self.name} has had its weights changed to {self.dtype}, which is not rounded. "
                "Prepare the model again."
            )
        # Before the float copies, or the heap could not give those back.
        codes = torch.empty(self.layout.to_rows(call.weight).shape, dtype=torch.int8, device="cpu")
        rows, bias, qparams, fit, factor, input_scale = call.fold()
        ends = torch.stack((rows.amin(), rows.amax()))  # a test of each value would copy them all
        if not (ends.isfinite().all() and (bias is None or bias.isfinite().all())):
            raise ModelError(
                f"{self.name} has weights that are not finite. Load a sound checkpoint."
            )
        is_copy = factor is not None or call.input_factors() is not None
        steps, zero_point = quantizer.steps(rows, qparams, fit, factor, is_copy), None
        if not self.format.codes.symmetric:
            zero_point = qparams.zero_point(self.format.codes).to(torch.int8)
            steps += affine.spread(zero_point, rows, self.format.codes.block)
        bias = rounded_bias(bias, qparams.scale, input_scale, self.format.bias_bits)
        self.register_buffer("codes", codes.to(steps.device).copy_(steps))
        self.register_buffer("scale", qparams.scale.clone())
        self.register_buffer("zero_point", zero_point)
        self.register_buffer("bias", None if bias is None else bias.detach().float().clone())
        if (factors := call.own_factors()) is not None:
            self.register_buffer("smoothing", factors[: rows.shape[1]].clone())

    def before_load(self, state: dict[str, Any], prefix: str) -> None:
        _make_room_for_factors(self, state, prefix)

    def own_factors(self) -> Tensor | None:
        """They are in the columns of the codes, and the layer takes them out again."""
        return buffer_table(self).get("smoothing")

    def extra_repr(self) -> str:
        return (
            f"{self.name}, {self.layout.kind}, bits={self.format.bits}, {tuple(self.codes.shape)}"
        )

    def rows(self, outputs: slice | None = None) -> Tensor:
        parts = self.codes, self.scale, self.zero_point
        if outputs is not None:
            parts = tuple(p if p is None or len(p) == 1 else p[outputs] for p in parts)  # type: ignore[assignment]
        return self.dequantized(*parts)

    def dequantized(self, codes: Tensor, scale: Tensor, zero_point: Tensor | None) -> Tensor:
        block = self.format.codes.block
        if not self.is_captured:
            return affine.dequantize(codes, scale, zero_point, block).to(self.dtype)
        if block.last is None:
            return cast(torch.ops.fxquant.dequantize(codes, scale, zero_point), self.dtype)
        # The op has a scale for each row, so each group is one.
        width, missing = codes.shape[1], -codes.shape[1] % block.last
        groups = (F.pad(codes, (0, missing)) if missing else codes).reshape(-1, block.last)
        zero_point = None if zero_point is None else zero_point.flatten()
        rows = torch.ops.fxquant.dequantize(groups, scale.flatten(), zero_point)
        return cast(rows.reshape(len(codes), -1)[:, :width], self.dtype)

    def weight(self) -> Tensor:
        return self.layout.from_rows(self.rows())

    def forward(
        self,
        x: Tensor,
        bias: Tensor | None = None,
        input_quantizer: FixedQuantizer | None = None,
        outputs: slice | None = None,
        **options: Any,
    ) -> Tensor:
        """A Python forward passes its quantizer, and a ``bias`` that it may have computed."""
        if self.layout.kind == "embedding":
            return smoothed(self._look_up(x), self.own_factors(), -1)
        if self.is_folded and x.dim() != self.layout.rank:
            raise ModelError(
                f"{self.name} has a BatchNorm folded in, which needs inputs of {self.layout.rank} "
                f"axes, but got {x.dim()}. Prepare the model with example inputs of this shape."
            )
        if not (x.is_floating_point() or x.is_complex()):
            # Torch then raises what it does for the float layer.
            return compute(self.layout, x, self.weight(), None, options)
        if bias is None:
            bias = self.bias
        else:
            bias = bias if self.bias is None else bias + self.bias
            if not (self.is_captured and self.format.bias_bits == 32):  # or the back end does
                has_accumulator = input_quantizer is not None and self.format.codes.block.spans_rows
                input_scale = input_quantizer.qparams().scale if has_accumulator else None  # type: ignore[union-attr]
                bias = rounded_bias(bias, self.scale, input_scale, self.format.bias_bits)
        if bias is not None:
            bias = cast(bias if outputs is None else bias[outputs], x.dtype)
        return self.run(self.kernel_input(x), bias, outputs, options)

    def kernel_input(self, x: Tensor) -> Tensor:
        return self.rounded_input(smoothed(x, self.own_factors(), -1))

    @property
    def dynamic_input(self) -> NumberFormat | None:
        """How it rounds its own input, if it does."""
        return self.format.dynamic_input if self.layout.kind == "linear" else None

    def rounded_input(self, x: Tensor) -> Tensor:
        if self.dynamic_input is None:
            return x
        return affine.fake_quantize_dynamically(x, self.dynamic_input)

    def run(
        self, x: Tensor, bias: Tensor | None, outputs: slice | None, options: Options
    ) -> Tensor:
        rows = cast(self.rows(outputs), x.dtype)
        if self.layout.kind == "linear":
            return compute(Layout("linear"), x, rows, bias, options)
        return compute(self.layout, x, self.layout.from_rows(rows), bias, options)

    def _look_up(self, ids: Tensor) -> Tensor:
        def of_each(values: Tensor) -> Tensor:
            if values.numel() == 1:
                return values
            found = F.embedding(ids, values.view(len(values), -1))
            if (size := self.format.codes.block.last) is None:
                return found
            each = found[..., None].expand(*found.shape, size)
            return each.flatten(-2)[..., : self.codes.shape[1]]

        steps = F.embedding(ids, self.codes).float()
        steps = steps if self.zero_point is None else steps - of_each(self.zero_point)
        return (steps * of_each(self.scale)).to(self.dtype)
