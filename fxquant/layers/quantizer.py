"""The activation quantizer of one call site."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fxquant.errors import FallbackWarning
from fxquant.layers import affine, fake_quantize, state
from fxquant.layers.affine import QParams, smoothed
from fxquant.layers.fake_quantize import Clamp, clamped, covers
from fxquant.layers.kernels import activations, compiled, on_cpu, sizes, threads
from fxquant.layers.ranges import GROWTH, MOMENTUM, NARROWEST, reach_per_norm
from fxquant.layers.state import LEAST_WEIGHT, Flag, State, is_on_host
from fxquant.layers.switches import Switches
from fxquant.spec.formats import ActivationFormat
from fxquant.util import torch_private


class Quantizer(State):
    """Observes the range of a tensor, and fake-quantizes it."""

    range: Tensor  # weighted: low, high, and their weight
    log_gain: nn.Parameter | None  # a learned factor on the range
    # Weighted, with the weight last: a divisor for each channel. The layers after this quantizer
    # multiply their weights by it, as in SmoothQuant and cross-layer equalization.
    smoothing: Tensor | None
    # In place of that, the quantizers whose factors it has, end to end. They are stored once, so
    # no edit or partial load can leave the operands of an add with different ones.
    holders: tuple["Quantizer", ...] = ()
    channel_axis: int | None = None  # of the factors, from the end
    switches: Switches
    is_rounding = True  # off on throwaway copies, to measure how much this one matters

    def __init__(self, name: str, number_format: ActivationFormat, switches: Switches) -> None:
        super().__init__()
        self.name, self.format = name, number_format
        vars(self)["switches"] = switches  # the store holds its state
        self.register_buffer("range", state.zeros(3))
        self.register_buffer("smoothing", None)
        gain = nn.Parameter(state.zeros(1)) if number_format.learned else None
        self.register_parameter("log_gain", gain)
        if number_format.fixed_range:
            state.write(self.range, 0, (*number_format.fixed_range, 1))

    def extra_repr(self) -> str:
        return f"{self.name}, bits={self.format.codes.dtype.bits}"

    def reserve_smoothing(self, channels: int, axis: int | None = None) -> None:
        self.channel_axis = axis
        if self.smoothing is None or len(self.smoothing) <= channels:
            self.smoothing = self.range.new_zeros(channels + 1)

    def share_smoothing(self, holders: Sequence["Quantizer"], axis: int) -> None:
        self.holders, self.channel_axis = tuple(holders), axis

    def drop_smoothing(self) -> None:
        self.smoothing, self.holders, self.channel_axis = None, (), None

    def smoothing_factors(self) -> Tensor | None:
        """None if there are known to be none."""
        if len(self.holders) <= 1:
            return state.factors_in((self.holders or (self,))[0].own("smoothing"))
        parts = [(each.own("smoothing")[:-1], each.smoothing_factors()) for each in self.holders]
        if all(factors is None for _, factors in parts):
            return None
        return torch.cat([torch.ones_like(room) if f is None else f for room, f in parts])

    def weighted_factors(self) -> Tensor | None:
        """For kernels: as ``smoothing`` has them."""
        if len(self.holders) <= 1:
            return (self.holders or (self,))[0].own("smoothing")
        factors = self.smoothing_factors()
        return None if factors is None else torch.nn.functional.pad(factors, (0, 1), value=1.0)

    def set_smoothing(self, factors: Tensor | None) -> None:
        state.store_factors(self.smoothing, factors)

    @property
    def is_calibrated(self) -> bool:
        return self.range.tolist()[2] > 0

    def set_range(self, low: float, high: float) -> None:
        low = min(low, 0.0)
        state.write(self.range, 0, (low, max(high, 0.0 if low < 0 else NARROWEST), 1))
        if self.log_gain is not None:
            self.log_gain.detach().zero_()

    def qparams(self) -> QParams | None:
        """As Python numbers. None until it has seen data."""
        low, high, weight = self.own("range").tolist()
        if not weight > 0:
            return None
        if not (self.format.learned or self.format.codes.power_of_two):
            return affine.choose_qparams(low / weight, high / weight, self.format.codes)
        scale, lowest, highest = self._qparams_in_tensors(self._unweighted_range())
        return QParams(scale.item(), int(lowest), int(highest))

    def _qparams_in_tensors(self, unweighted: Tensor) -> QParams:
        (low, high, is_set), gain = unweighted.unbind(), None
        if self.log_gain is not None:
            high = high + (1 - is_set)  # an unset range's tiny scale would overflow its gradient
            gain = self.log_gain[0].exp()
        return affine.choose_qparams(low, high, self.format.codes, gain)

    def _unweighted_range(self) -> Tensor:
        """Low, high and 1; or zeros, if it is not set."""
        return self.range / self.range[2].clamp_min(LEAST_WEIGHT)

    def scale(self) -> Tensor | float | None:
        if is_on_host(self.own("range")):
            return None if (qparams := self.qparams()) is None else qparams.scale
        scale = self._qparams_in_tensors(unweighted := self._unweighted_range()).scale
        return torch.where(unweighted[2] > 0, scale.detach(), 1e-6)

    def forward(
        self,
        x: Any,
        clamp: Clamp | None = None,
        escapes: bool = False,
        channel_axis: int | None = None,
        kept_by: str | None = None,
        is_spent: bool = False,
    ) -> Any:
        """Round ``x``, after the activation ``clamp``. ``escapes`` if the result may be written to.

        ``channel_axis`` is given if the layers after this one make up for smoothing.
        ``kept_by`` names a layer whose rule says that its result, ``x``, has this scale already.
        It is empty after an op whose kernel keeps the scale. Neither result moves the range.
        ``is_spent`` if no other op reads ``x``, which may then be overwritten.
        """
        if not (isinstance(x, Tensor) and x.numel()):
            return clamped(x, clamp)
        switches = self.switches
        may_observe = self.training and not self.format.fixed_range and kept_by is None
        y = self._in_kernels(x, clamp, channel_axis, may_observe) if activations.takes(x) else None
        if y is not None:
            return y
        quantizing, observing = switches.read()
        if x.is_complex():  # never rounded, but it shows that data has come this way
            self.forward(x.detach().abs(), kept_by=kept_by)
            return clamped(x, clamp)
        if switches.on_tensor is not None and kept_by is None:
            switches.on_tensor(self, clamped(x, clamp), channel_axis)
        if not may_observe:
            observing = False
        if quantizing is False and observing is False:
            return clamped(x, clamp)
        if quantizing is True and threads.takes(x):
            y = self._in_cpu_kernels(x, clamp, channel_axis, observing is True, is_spent)
            if y is not None:
                return y
        if isinstance(quantizing, Tensor) and threads.takes_compiled(x):
            y = self._in_compiled_kernels(x, clamp, channel_axis, quantizing, observing)
            if y is not None:
                return y
        smooth = x if channel_axis is None else smoothed(x, self.smoothing_factors(), channel_axis)
        if not self.is_rounding:
            return clamped(smooth, clamp)
        observed = None
        if observing is not False:
            is_divided = channel_axis is not None or quantizing is True
            seen = smooth if is_divided else self._as_if_quantizing(x, quantizing)
            observed = self._observe(seen, clamp, observing)
        if quantizing is False or not x.is_floating_point():
            return clamped(x, clamp)
        is_learning = self.format.learned and torch.is_grad_enabled()
        if quantizing is True and not is_learning and x.dtype is torch.float32 and is_on_host(x):
            return self._round_on_host(smooth, clamp, escapes)
        y = self._round_in_tensors(clamped(smooth, clamp), observed, quantizing, is_learning)
        return y if smooth is x or quantizing is True else y.where(quantizing, clamped(x, clamp))

    def _as_if_quantizing(self, x: Tensor, quantizing: Flag) -> Tensor:
        """Only then does the layer before it divide by the factors."""
        if self.channel_axis is None or (factors := self.smoothing_factors()) is None:
            return x
        factors = state.select(quantizing, torch.ones_like(factors), factors)
        return smoothed(x.detach(), factors, self.channel_axis)

    def _in_kernels(
        self, x: Tensor, clamp: Clamp | None, channel_axis: int | None, may_observe: bool
    ) -> Tensor | None:
        """None if no kernel fits, or more or less than rounding is asked for."""
        if self.switches.is_held_off or self.switches.on_tensor is not None or not self.is_rounding:
            return None
        axis = channel_axis or self.channel_axis
        site = activations.Site(
            self.format.codes,
            self.own("range"),
            self.switches.own("values"),
            None if axis is None else self.weighted_factors(),
            axis,
            clamp,
            may_observe and not torch_private.is_in_backward(),
            is_divided=channel_axis is None,
        )
        log_gain = torch_private.parameter_table(self)["log_gain"]
        if not activations.fits(x, log_gain, site):
            return None
        return activations.fake_quantize(x, log_gain, site)

    def _has_cpu_kernel(self, clamp: Clamp | None) -> bool:
        only_rounds = self.is_rounding and self.switches.on_tensor is None
        return (
            only_rounds
            and self.format.codes.rounding == "half_even"
            and sizes.has_kernel_for(clamp)
        )

    def _in_cpu_kernels(
        self, x: Tensor, clamp: Clamp | None, axis: int | None, observing: bool, is_spent: bool
    ) -> Tensor | None:
        """None if no kernel fits, or there is no range to round to."""
        if not self._has_cpu_kernel(clamp):
            return None
        x, factors = on_cpu.dense(x), None if axis is None else self.smoothing_factors()
        if (runs := on_cpu.Runs.of(x, factors, axis)) is None:
            return None
        if observing and not torch_private.is_in_backward():
            needed = None
            if self.format.learned:
                needed = self._needed_reach(smoothed(x.detach(), factors, axis or 0), clamp).item()
            self._move_range(*on_cpu.extremes(x, runs), clamp, needed)
        if (qparams := self.qparams()) is None:
            return None
        scale = None
        if self.format.learned:
            scale = self._qparams_in_tensors(self._unweighted_range()).scale
        return on_cpu.fake_quantize(x, scale, on_cpu.Rounding(runs, qparams, clamp, is_spent))

    def _in_compiled_kernels(
        self, x: Tensor, clamp: Clamp | None, axis: int | None, quantizing: Tensor, observing: Flag
    ) -> Tensor | None:
        """None if no kernel fits. Without ``axis``, the layer before it divides by the factors."""
        if self.format.learned or not self._has_cpu_kernel(clamp):
            return None
        along = axis or self.channel_axis or 0
        factors = self.smoothing_factors() if along else None
        if factors is not None and (x.dim() < -along or len(factors) < x.shape[along]):
            return None
        if observing is False:
            unweighted = self._unweighted_range()
        else:
            seen = factors if factors is None or axis else torch.where(quantizing, 1.0, factors)
            observed = self._observe(compiled.extremes(x.detach(), seen, along), clamp, observing)
            assert observed is not None
            unweighted = observed
        divisors = torch.where(quantizing, factors, 1.0) if axis and factors is not None else None
        qparams, is_on = self._qparams_in_tensors(unweighted), unweighted[2].logical_and(quantizing)
        return compiled.fake_quantize(x, qparams, is_on, divisors, along, clamp)

    def _round_on_host(self, x: Tensor, clamp: Clamp | None, escapes: bool) -> Tensor:
        qparams, codes = self.qparams(), self.format.codes
        if qparams is None:
            self._warn_uncalibrated()
            return clamped(x, clamp)
        if clamp is not None and not covers(qparams, clamp):
            x, escapes = clamped(x, clamp), True
        if not (x.requires_grad and torch.is_grad_enabled()):
            return affine.fake_quantize(x, qparams, codes)
        # In eval mode each value must be exactly a step, as it is when deployed.
        is_exact = escapes or not self.training
        function = fake_quantize.SavingInput if is_exact else fake_quantize.SavingOutput
        is_relu = clamp is not None and clamp[0] == 0 == qparams.lowest
        return function.apply(x, qparams, codes, is_relu)

    def _round_in_tensors(
        self, x: Tensor, observed: Tensor | None, quantizing: Flag, is_learning: bool
    ) -> Tensor:
        unweighted = self._unweighted_range() if observed is None else observed
        qparams, codes, is_set = (
            self._qparams_in_tensors(unweighted),
            self.format.codes,
            unweighted[2],
        )
        is_on = is_set.logical_and(quantizing) if isinstance(quantizing, Tensor) else is_set > 0
        if is_learning:
            with torch.no_grad():
                steps = affine.nearest_steps(x.float(), qparams, codes)
                steps = affine.saturate_(steps, qparams, codes.block)
            y = affine.with_scale_gradient(x.float(), steps, qparams, codes.block)
            return torch.where(is_on, y.to(x.dtype), x)
        if torch.compiler.is_compiling() and not codes.symmetric:
            # Or the compiler works the qparams out again for each element.
            qparams = QParams(*torch.stack(list(qparams)).unbind())
        return fake_quantize.SavingMask.apply(x, *qparams, is_on, codes)

    def _observe(self, x: Tensor, clamp: Clamp | None, observing: Flag) -> Tensor | None:
        """Move the range. Where that is done in tensors, returns it unweighted."""
        if not torch.compiler.is_compiling() and torch_private.is_in_backward():
            return None  # a checkpointed forward, run again for backward
        needed = self._needed_reach(x, clamp) if self.format.learned else None
        smallest, largest = affine.extremes(x)
        if observing is True and is_on_host(x):
            as_number = None if needed is None else needed.item()
            self._move_range(smallest.item(), largest.item(), clamp, as_number)
            return None
        floor, ceiling = _limits(clamp)
        smallest, largest, old = smallest.float(), largest.float(), self._unweighted_range()
        one = torch.rsub(largest - smallest, 1, alpha=0)  # NaN unless both are finite
        ends = smallest.clamp(floor, 0.0), largest.clamp(min(NARROWEST, ceiling), ceiling)
        batch = torch.stack((*ends, one))
        if needed is None:
            moved = old.lerp(batch, MOMENTUM)
        else:
            reach = old[:2].abs().max()
            reach = GROWTH * reach * (reach < needed)
            near = batch.clamp(-reach, reach)
            moved = torch.stack((near[0].minimum(old[0]), near[1].maximum(old[1]), one))
        moved = torch.where(old[1] - old[0] > 2 * NARROWEST, moved, batch)
        new = torch.where(one == observing, moved, old)
        self.range.copy_(new)
        return new

    def _needed_reach(self, x: Tensor, clamp: Clamp | None) -> Tensor:
        norm = torch.linalg.vector_norm(clamped(x.detach(), clamp).float())
        return reach_per_norm(self.format.codes.dtype.bits, x.numel()) * norm

    def _move_range(
        self, low: float, high: float, clamp: Clamp | None, needed: float | None
    ) -> None:
        """As ``_observe``, in Python numbers. One overflow must not poison the range."""
        if not (math.isfinite(low) and math.isfinite(high)):
            return
        floor, ceiling = _limits(clamp)
        low, high = min(max(low, floor), 0.0), min(max(high, NARROWEST), ceiling)
        old_low, old_high, weight = (stored := self.own("range")).tolist()
        if old_high - old_low > 2 * NARROWEST * weight > 0:
            old_low, old_high = old_low / weight, old_high / weight
            if needed is None:
                low = old_low + MOMENTUM * (low - old_low)
                high = old_high + MOMENTUM * (high - old_high)
            else:
                reach = max(-old_low, old_high)
                reach = GROWTH * reach if reach < needed else 0.0
                low, high = min(old_low, max(low, -reach)), max(old_high, min(high, reach))
        stored.numpy()[:] = low, high, 1

    def _warn_uncalibrated(self) -> None:
        if not self.training:
            warnings.warn(
                "Quantizers that have seen no data let values through in float. "
                "Run fxquant.calibrate(prepared, loader), or train, first. To keep the other "
                "ranges, give it only_missing=True.",
                FallbackWarning,
                stacklevel=1,
            )


def _limits(clamp: Clamp | None) -> tuple[float, float]:
    floor, ceiling = clamp or (None, None)
    return -math.inf if floor is None else floor, math.inf if ceiling is None else ceiling
