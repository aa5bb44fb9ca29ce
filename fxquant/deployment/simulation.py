"""Runs a private copy of a converted model: as it is, or as another correct runtime might."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fxquant.deployment.call import Call, Result
from fxquant.deployment.ties import FirstOfEqualValues
from fxquant.errors import FallbackWarning
from fxquant.layers import affine
from fxquant.layers.affine import smoothed
from fxquant.layers.fake_quantize import Clamp
from fxquant.layers.integer import FixedQuantizer, IntegerLayer
from fxquant.prepared.parts import parts_of
from fxquant.spec.number_format import NumberFormat
from fxquant.util import warning_filters
from fxquant.util.copying import structural_copy

# With this many steps or more, runtimes take liberties of a step, such as merging two quantizers.
_FINE_STEPS = 250
_FINE_NUDGE = 0.15  # in steps
_TIE = 1e-4  # in steps: what float error leaves of an exact one
_FLOAT_ERROR = 2e-6  # of a sum in float32, as a share of its range

Round = Callable[[Tensor], Tensor]


class Rounding(NamedTuple):
    """Stands in for each rounding of an activation."""

    # It gets the quantizer, the value, and the usual way to round it.
    static: Callable[[FixedQuantizer, Tensor, Round], Tensor]
    dynamic: Callable[[Tensor, NumberFormat], Tensor] = affine.fake_quantize_dynamically


class _Control:
    rounding: Rounding | None = None
    on_lookup: Callable[[IntegerLayer, Tensor], None] | None = None
    values = 0  # that the last run has rounded
    has_met_nan = False

    def __init__(self) -> None:
        self.called: dict[str, None] = {}  # the quantizers, in the order of their first calls


class _Quantizer(FixedQuantizer):
    control: _Control

    def forward(
        self,
        x: Any,
        clamp: Clamp | None = None,
        escapes: bool = False,
        channel_axis: int | None = None,
        kept_by: str | None = None,
    ) -> Any:
        if not (isinstance(x, Tensor) and x.is_floating_point() and x.numel()):
            return super().forward(x, clamp, escapes, channel_axis, kept_by)
        x = x if channel_axis is None else smoothed(x, self.smoothing, channel_axis)

        def usual(value: Tensor) -> Tensor:
            return FixedQuantizer.forward(self, value, clamp, escapes, None, kept_by)

        if self.control.rounding is not None:
            return self.control.rounding.static(self, x, usual)
        y = usual(x)
        self.control.called[self.name] = None
        self.control.values += y.numel()
        self.control.has_met_nan |= bool(y.sum(dtype=torch.float32).isnan())
        return y


class _Dynamic(IntegerLayer):
    control: _Control

    def rounded_input(self, x: Tensor) -> Tensor:
        if self.dynamic_input is None or not (x.is_floating_point() and x.numel()):
            return x
        if self.control.rounding is not None:
            return self.control.rounding.dynamic(x, self.dynamic_input)
        y = super().rounded_input(x)
        self.control.values += y.numel()
        self.control.has_met_nan |= bool(y.sum(dtype=torch.float32).isnan())
        return y


class _Table(IntegerLayer):
    control: _Control

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if self.control.on_lookup is not None:
            self.control.on_lookup(self, x)
        return super().forward(x, *args, **kwargs)


class Simulation:
    """The user's model is never called, so that its state stays as it is."""

    def __init__(self, original: nn.Module) -> None:
        self.original, self.control = original, _Control()
        store = parts_of(original, "export").store
        self.quantizers = list(store.all_of(FixedQuantizer))
        self.weights = sum(layer.codes.numel() for layer in store.all_of(IntegerLayer))
        dynamic = (layer.dynamic_input for layer in store.all_of(IntegerLayer))
        self.formats = {*(each.format for each in self.quantizers), *filter(None, dynamic)}
        self.starts_afresh = False  # for a model that keeps state outside its buffers
        self.reset()

    def reset(self) -> None:
        self.model = structural_copy(self.original, clone=True)
        for module in parts_of(self.model, "export").store.children():
            if isinstance(module, FixedQuantizer):
                module.__class__, vars(module)["control"] = _Quantizer, self.control
            elif type(module) is IntegerLayer and module.layout.kind == "embedding":
                module.__class__, vars(module)["control"] = _Table, self.control
            elif type(module) is IntegerLayer and module.dynamic_input:
                module.__class__, vars(module)["control"] = _Dynamic, self.control

    def twin(self) -> "Simulation":
        """For runs that may leave the copy in any state."""
        twin = copy.copy(self)
        twin.control = _Control()
        twin.reset()
        return twin

    @property
    def has_fine_quantizers(self) -> bool:
        return any(_steps(each) >= _FINE_STEPS for each in self.formats)

    def run(self, call: Call, rounding: Rounding | None = None) -> Result:
        if self.starts_afresh:  # the second call shows the state that the first has left
            self.reset()
            with self._using(rounding):
                call.run(self.model)
        with self._using(rounding):
            return call.run(self.model)

    def attempt(self, call: Call, rounding: Rounding | None = None) -> Result | None:
        """For an input of our making. None if the model rejects it, or rounds a NaN on it."""
        try:
            with warning_filters.ignored():
                result = self.run(call, rounding)
        except Exception:  # noqa: BLE001 - the model may raise anything
            self.reset()
            return None
        return None if rounding is None and self.control.has_met_nan else result

    def first(self, example: Call) -> Result:
        with warning_filters.raised(FallbackWarning):
            return self.run(example)

    @contextlib.contextmanager
    def _using(self, rounding: Rounding | None) -> Iterator[None]:
        if rounding is None:
            self.control.values, self.control.has_met_nan = 0, False
        self.control.rounding = rounding
        try:
            yield
        finally:
            self.control.rounding = None

    def unrounded(self, call: Call) -> Result | None:
        """Fine quantizers only saturate. Each correct runtime is about equally far from this."""

        def rounding(quantizer: FixedQuantizer, x: Tensor, usual: Round) -> Tensor:
            if _steps(quantizer.format) < _FINE_STEPS:
                return usual(x)
            quantizer.is_rounding = False
            try:
                return usual(x).clamp(*range_of(quantizer))
            finally:
                quantizer.is_rounding = True

        def dynamic(x: Tensor, number_format: NumberFormat) -> Tensor:
            is_fine = _steps(number_format) >= _FINE_STEPS
            return x if is_fine else affine.fake_quantize_dynamically(x, number_format)

        return self.attempt(call, Rounding(rounding, dynamic))

    def nudged(self, call: Call, index: int) -> Result | None:
        """Values near a tie round either way. Each even run and the next one nudge oppositely."""
        generator, sign = torch.Generator().manual_seed(index // 2), (-1) ** index

        def noise(x: Tensor) -> Tensor:
            return torch.rand(x.shape, generator=generator).sub_(0.5).mul_(2 * sign)

        def moved(x: Tensor, scale: Tensor | float, number_format: NumberFormat) -> Tensor:
            """Kernels break exact ties all one way, so the first two runs do too."""
            steps = _steps(number_format)
            reach = steps * max(_FLOAT_ERROR, torch.finfo(x.dtype).eps)
            if steps < _FINE_STEPS:
                return x.float() + reach * (sign if index < 2 else noise(x).sign()) * scale
            shift = noise(x) * max(reach, _FINE_NUDGE)
            if index < 2:  # a bilinear resize makes many
                is_tie = (x.float() / scale).frac_().abs_().sub_(0.5).abs_() < _TIE
                shift.masked_fill_(is_tie, 2 * _TIE * sign)
            return x.float() + shift * scale

        def rounding(quantizer: FixedQuantizer, x: Tensor, usual: Round) -> Tensor:
            exact, scale = usual(x), quantizer.qparams().scale
            other = usual(moved(x, scale, quantizer.format)).to(x.dtype)
            return torch.where(exact == x, exact, other)

        def dynamic(x: Tensor, number_format: NumberFormat) -> Tensor:
            tokens = x.reshape(-1, x.shape[-1])
            qparams = affine.dynamic_qparams(tokens.float(), number_format)
            scale = affine.spread(qparams.scale, tokens, number_format.block)
            other = moved(tokens, scale, number_format)
            return affine.fake_quantize(other, qparams, number_format).to(x.dtype).view(x.shape)

        def jiggled(x: Tensor) -> Tensor:
            """Shows what float error does to a computation that magnifies it."""
            if not x.is_floating_point():
                return x
            return torch.where(x == x.round(), x, x * (1 + _FLOAT_ERROR * noise(x)).to(x.dtype))

        with FirstOfEqualValues() if index % 2 else contextlib.nullcontext():
            return self.attempt(call.map(jiggled), Rounding(rounding, dynamic))


def _steps(number_format: NumberFormat) -> int:
    first, last = number_format.limits
    return last - first


def range_of(quantizer: FixedQuantizer) -> tuple[float, float]:
    scale, lowest, highest = quantizer.qparams()
    return float(scale * lowest), float(scale * highest)
