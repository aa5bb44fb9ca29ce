"""Modules that compute on uint8 codes."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fxquant.errors import CheckpointError
from fxquant.layers.integer import FixedQuantizer, IntegerLayer
from fxquant.prepared.parts import parts_of
from fxquant.prepared.store import STORE
from fxquant.stored import ByName, Stored, keep_version_1_names

_OPS = torch.ops.onednn
_PIECE = 1 << 18
_QPARAMS = ("source", "result", "summand")  # of a kernel

keep_version_1_names(globals())


class ByteQParams(NamedTuple):
    """How to read a uint8 tensor."""

    scale: float
    zero_point: int


def qparams_of(quantizer: FixedQuantizer) -> ByteQParams:
    scale, zero_point = quantizer.scale_and_zero_point()  # tensors, while any thread exports
    return ByteQParams(float(scale), int(zero_point))


def quantize(x: Tensor, scale: float, zero_point: int) -> Tensor:
    x = torch.as_tensor(x)  # a loop's sum may begin as a Python number
    return _to_codes(x.detach(), 1 / scale, zero_point)


def _to_codes(x: Tensor, factor: float, offset: float) -> Tensor:
    """``x * factor + offset``, rounded and saturated, in pieces that stay in the cache."""
    codes = torch.empty_like(x, dtype=torch.uint8)
    pieces: Any = [(x, codes)]
    if x.numel() > _PIECE and x.stride() == codes.stride():
        flat = (t.as_strided((t.numel(),), (1,)).split(_PIECE) for t in (x, codes))
        pieces = zip(*flat, strict=True)
    start = torch.scalar_tensor(offset + 0.5)  # the cast truncates
    for piece, result in pieces:
        # Torch's own cast from float to uint8 takes five times as long as going through int16.
        result.copy_(torch.add(start, piece.float(), alpha=factor).clamp_(0, 255).short())
    return codes


def quantize_each(items: tuple[Tensor, ...], scale: float, zero_point: int) -> list[Tensor]:
    return [quantize(item, scale, zero_point) for item in items]


def dequantize(codes: Tensor, scale: float, zero_point: int) -> Tensor:
    values = codes.float()
    return (values.sub_(zero_point) if zero_point else values).mul_(scale)


def rescale(
    codes: Tensor, old_scale: float, old_zero: int, scale: float, zero_point: int
) -> Tensor:
    ratio = old_scale / scale
    return _to_codes(codes, ratio, zero_point - old_zero * ratio)


def _with_fourth_channel(codes: Tensor) -> Tensor:
    """Channels-last. Summing planes into 32-bit words is far faster than interleaving bytes."""
    red, green, blue = codes.int().unbind(1)
    words = torch.add(red, green, alpha=1 << 8).add_(blue, alpha=1 << 16)
    return words.contiguous()[..., None].view(torch.uint8).movedim(-1, 1)


def can_run(layer: IntegerLayer) -> bool:
    return (
        layer.layout.kind in ("linear", "conv1d", "conv2d", "conv3d") and layer.zero_point is None
    )


class _RefusesOtherWeights:
    """A hook for ``load_state_dict``. Scales are part of the graphs, and weights are packed."""

    def __call__(self, root: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
        own = parts_of(root, "load_state_dict").store.state_dict(prefix=f"{prefix}{STORE}.")
        for key, tensor in own.items():
            if not key.endswith(".header") and not tensor.equal(state.get(key, tensor).cpu()):
                raise CheckpointError(
                    f"The checkpoint has another {key}, and a model that is lowered for x86 has "
                    "packed its own. Load it into the converted model, and lower that again."
                )

    def __reduce__(self) -> tuple[object, ...]:
        return getattr, (ByName(Kernel), "load_hook")


class Kernel(Stored):
    """A layer with its activation, its residual add and its output quantizer.

    It is no module, as calling one costs a noticeable part of a small kernel's time.
    """

    __name__ = "kernel"
    load_hook = _RefusesOtherWeights()  # pickles find it here

    def __init__(
        self,
        layer: IntegerLayer,
        source: ByteQParams,
        result: ByteQParams | None,  # None for a float result
        activation: str = "none",
        summand: ByteQParams | None = None,
        owns_summand: bool = False,  # nothing reads it afterwards
    ) -> None:
        self.layer = layer
        self.source = source
        self.result = result
        self.activation = activation
        self.summand = summand
        self.owns_summand = owns_summand
        self.plan: _CallPlan | None = None

    def _to_data(self) -> dict[str, Any]:
        numbers = {name: getattr(self, name) and tuple(getattr(self, name)) for name in _QPARAMS}
        return vars(self) | numbers | {"plan": None}  # oneDNN's packed tensors cannot be copied

    def _from_data(self, data: dict[str, Any]) -> None:
        vars(self).update(data, **{n: data[n] and ByteQParams(*data[n]) for n in _QPARAMS})

    def __call__(
        self, x: Tensor, summand: Tensor | None = None, bias: Tensor | None = None, **options: Any
    ) -> Tensor:
        plan = self.plan  # read once: another thread may bring another shape
        # A linear layer's packed weight serves any shape.
        if plan is None or (plan.rank is not None and plan.key != (x.shape, options)):
            plan = self.plan = self._plan_for(x, options)
        _, rank, margins, adds_channel, weight, own_bias, rest, shape, unfused = plan
        if summand is not None and summand.shape != shape:  # the kernel cannot broadcast
            assert unfused and self.summand and self.result
            total = unfused(x, **options) + dequantize(summand, *self.summand)
            return quantize(total, *self.result)
        bias = own_bias if bias is None else bias.detach().float()  # given only for a float result
        if rank is None:
            return _OPS.qlinear_pointwise.default(x, *weight, bias, *rest)
        is_batched = x.dim() == rank
        x = x if is_batched else x[None]
        x = F.pad(x, margins, value=self.source.zero_point) if margins else x
        if adds_channel:
            x = _with_fourth_channel(x)
        if summand is None:
            y = _OPS.qconv_pointwise.default(x, *weight, bias, *rest)
        else:
            total = summand if is_batched else summand[None]
            if not (self.owns_summand and total.is_contiguous(memory_format=torch.channels_last)):
                total = total.clone(memory_format=torch.channels_last)  # the kernel overwrites it
            y = _OPS.qconv2d_pointwise.binary(x, *weight, total, bias, *rest)
        return y if is_batched else y[0]

    def _plan_for(self, x: Tensor, options: dict[str, Any]) -> "_CallPlan":
        layer = self.layer
        # Each scale other than 1 costs time on each call, so they go into the weights' scales.
        result = self.result or ByteQParams(1.0, 0)
        unit = result.scale if self.activation == "none" else 1.0
        source = 1.0, self.source.zero_point
        scale = (layer.scale * (self.source.scale / unit)).expand(len(layer.codes)).contiguous()
        bias = None if layer.bias is None else layer.bias / unit
        rest: tuple[Any, ...] = (result.scale / unit, result.zero_point)
        rest += (None if self.result else torch.float32,)
        if self.summand:
            rest += (self.summand.scale / unit, self.summand.zero_point, "sum", 1.0)
        rest += (self.activation, [], "")
        adds_channel = (
            layer.codes.dim() > 2 and layer.codes.shape[1] == 3 and layer.layout.groups == 1
        )
        result_shape: tuple[int, ...] = ()
        if layer.layout.kind == "linear":
            rank, margins, packed = None, [], _OPS.qlinear_prepack(layer.codes, None)
        else:
            stride, padding, dilation = layer.layout.geometry(options, layer.codes.shape[2:])
            # The kernel pads both ends alike. Any surplus is padded beforehand.
            margins = [side for start, end in reversed(padding) for side in (0, end - start)]
            geometry = stride, [start for start, _ in padding], dilation, layer.layout.groups
            shape = [1] * (layer.layout.rank - x.dim()) + list(F.pad(x, margins).shape)
            spans = zip(shape[2:], layer.codes.shape[2:], *geometry[:3], strict=True)
            sizes = [
                (n + 2 * pad - gap * (k - 1) - 1) // step + 1 for n, k, step, pad, gap in spans
            ]
            result_shape = (shape[0], len(layer.codes), *sizes)[-x.dim() :]
            codes = layer.codes
            if adds_channel:
                codes, shape[1] = torch.cat((codes, torch.zeros_like(codes[:, :1])), 1), 4
            packed = _OPS.qconv_prepack(codes, scale, *source, *geometry, shape)
            rank, rest = layer.layout.rank, (*geometry, *rest)
            margins = margins if any(margins) else []
        weight = (*source, packed, scale, torch.zeros(len(scale), dtype=torch.int64))
        unfused = Kernel(layer, self.source, None) if self.summand else None
        key = x.shape, options
        return _CallPlan(
            key, rank, margins, adds_channel, weight, bias, rest, result_shape, unfused
        )


class _CallPlan(NamedTuple):
    """The arguments that stay the same from call to call."""

    key: object
    rank: int | None  # of a batched input; None for a linear layer
    margins: list[int]
    adds_channel: bool  # the kernel is fastest on fours, so RGB gets one with zero weights
    weight: tuple[Any, ...]
    bias: Tensor | None
    rest: tuple[Any, ...]
    result_shape: tuple[int, ...]
    unfused: Kernel | None  # without the summand


class DirectLayer(IntegerLayer):
    """For a weight that a Python forward uses: float in and out, integers in between."""

    def forward(
        self,
        x: Tensor,
        bias: Tensor | None = None,
        input_quantizer: FixedQuantizer | None = None,
        outputs: slice | None = None,
        **options: Any,
    ) -> Tensor:
        if input_quantizer is None:
            return super().forward(x, bias, input_quantizer, outputs, **options)
        kernels = vars(self).setdefault("kernels", {})
        if (kernel := kernels.get(input_quantizer.name)) is None:
            kernel = kernels[input_quantizer.name] = Kernel(self, qparams_of(input_quantizer), None)
        if bias is not None and self.bias is not None:
            bias = bias + self.bias
        y = kernel(quantize(x, *kernel.source), None, bias, **options)
        return y if outputs is None else y[..., outputs]
