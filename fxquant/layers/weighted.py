"""A convolution, linear layer or embedding with fake-quantized weights."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fxquant.layers import affine
from fxquant.layers import norm as batch_norm
from fxquant.layers.affine import QParams, per_row, smoothed
from fxquant.layers.bias import LARGEST_CODE, rounded_bias
from fxquant.layers.kernels import compiled, launch, on_cpu, sizes, threads, weights
from fxquant.layers.kernels.weights import Operands, Trained
from fxquant.layers.norm import FunctionalNorm, Norm
from fxquant.layers.quantizer import Quantizer
from fxquant.layers.state import Flag, select
from fxquant.layers.switches import Switches
from fxquant.layers.weight_quantizer import REACH, Fit, WeightQuantizer
from fxquant.spec.layout import Layout
from fxquant.stored import Stored
from fxquant.util.torch_private import parameter_table

Options = Mapping[str, Any]  # the user's stride, padding and so on
# If a user patches these, the graph already holds what the patch does.
_linear, _embedding = F.linear, F.embedding


def compute(
    layout: Layout, x: Tensor, weight: Tensor, bias: Tensor | None, options: Options
) -> Tensor:
    if x.is_complex():  # the graph has looked through the user's own cast of a real weight
        weight, bias = weight.to(x.dtype), None if bias is None else bias.to(x.dtype)
    if layout.kind == "linear":
        return _linear(x, weight.t() if layout.transposed else weight, bias)
    if layout.kind == "embedding":
        return _embedding(x, weight, **options)
    return getattr(torch, layout.kind)(x, weight, bias, groups=layout.groups, **options)


class Folded(NamedTuple):
    """A layer as it is deployed, before rounding."""

    rows: Tensor
    bias: Tensor | None
    qparams: QParams
    fit: Fit
    factor: Tensor | None  # by which each row has been multiplied
    input_scale: Tensor | float | None  # None unless the bias is added in an integer accumulator


@dataclass
class LayerCall:
    """A layer with the operands of one call."""

    layer: "Layer"
    weight: Tensor
    bias: Tensor | None = None
    norm: Norm | None = None
    input_quantizer: Quantizer | None = None
    is_smoothed: bool = False  # that quantizer has divided the input by its smoothing factors
    equalizer: Quantizer | None = None  # the output must be divided by this one's factors
    options: Options = field(default_factory=dict)
    input: Tensor = field(default=None)  # type: ignore[assignment]  # unless read from a graph

    def own_factors(self) -> Tensor | None:
        """Those that the layer itself takes out of its input, or out of a table's rows."""
        is_matrix = self.layer.layout.kind in ("linear", "embedding")
        is_own = is_matrix and self.input_quantizer is None
        return self.layer.quantizer.smoothing_factors() if is_own else None

    def input_factors(self) -> Tensor | None:
        """What the weight's columns are multiplied by."""
        quantizer = self.input_quantizer if self.is_smoothed else None
        return self.own_factors() if quantizer is None else quantizer.smoothing_factors()

    def kernel_input(self) -> Tensor:
        """While quantizing, what the rounded rows are multiplied with."""
        quantizer, x = self.layer.quantizer, self.input
        if self.layer.layout.kind == "embedding":
            return x
        x = smoothed(x, self.own_factors(), -1)
        if quantizer.format.dynamic_input is None or not quantizer.is_rounding:
            return x
        return affine.fake_quantize_dynamically(x, quantizer.format.dynamic_input)

    def output_factors(self) -> Tensor | None:
        return None if self.equalizer is None else self.equalizer.smoothing_factors()

    def smoothed_input(self, x: Tensor) -> Tensor:
        """A float input, as the rows expect it."""
        if self.layer.layout.kind == "embedding":
            return x
        return smoothed(x, self.input_factors(), self.layer.layout.channel_axis)

    def smoothed_output(self, y: Tensor) -> Tensor:
        return smoothed(y, self.output_factors(), self.layer.layout.channel_axis)

    def rows(self) -> Tensor:
        layout, factors = self.layer.layout, self.input_factors()
        rows = layout.to_rows(self.weight).float()
        return rows if factors is None else layout.scale_inputs(rows, factors)

    def fit(self) -> Fit:
        return self.layer.quantizer.fit(self.layer.layout)

    def corrected_bias(self, rows: Tensor, fit: Fit) -> Tensor | None:
        if fit.correction is None or self.layer.layout.kind == "embedding":
            return self.bias
        correction = fit.correction[: len(rows)]
        return correction if self.bias is None else self.bias + correction

    def factor(self) -> Tensor | None:
        """What folding multiplies each row by."""
        factor = None if self.norm is None else batch_norm.factor_of(self.norm)
        if (divisors := self.output_factors()) is None:
            return factor
        return (1 if factor is None else factor) / divisors

    def folded_operands(self, fit: Fit) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """The rows, the bias, and the factor that is in them."""
        rows, factor = self.rows(), self.factor()
        bias = self.corrected_bias(rows, fit)
        if self.norm is not None:
            bias = batch_norm.folded_bias(bias, self.norm)
        if bias is not None and (divisors := self.output_factors()) is not None:
            bias = bias / divisors
        return rows if factor is None else rows * per_row(factor, rows), bias, factor

    def fold(self) -> Folded:
        fit, quantizer = self.fit(), self.layer.quantizer
        (rows, bias, factor), codes = self.folded_operands(fit), quantizer.format.codes
        qparams, input_scale = quantizer.qparams(rows, self.layer.layout, fit), None
        if self.input_quantizer is not None and codes.block.spans_rows:
            input_scale = self.input_quantizer.scale()
        if bias is not None and input_scale is not None:
            # A channel of almost no weight would need more than 32 bits for its bias.
            least = bias.detach().float().abs() / (input_scale * LARGEST_CODE)
            least = least if codes.block.separates_rows else least.max()
            scale = affine.legal_scale(torch.maximum(qparams.scale, least), codes)
            qparams = QParams(scale, qparams.lowest, qparams.highest)
        return Folded(rows, bias, qparams, fit, factor, input_scale)

    def fake_rows(self, fit: Fit | None = None) -> Tensor:
        """The rows as rounding leaves them, for a BatchNorm that is yet to be applied."""
        rows, quantizer, layout = self.rows(), self.layer.quantizer, self.layer.layout
        fit = self.fit() if fit is None else fit
        factor = None if quantizer.format.codes.commutes_with_fold else self.factor()
        if factor is None:
            return quantizer.fake_quantize(rows, quantizer.qparams(rows, layout, fit), fit)
        factor = factor.detach()
        factor = per_row(torch.where(factor.abs() > 1e-12, factor, 1e-12), rows)
        rows = rows * factor
        qparams = quantizer.qparams(rows, layout, fit)
        return quantizer.fake_quantize(rows, qparams, fit, factor) / factor


class Layer(Stored, nn.Module):
    """The user's layer keeps its parameters: the graph passes them in."""

    quantizer: WeightQuantizer
    switches: Switches

    def __init__(self, layout: Layout, quantizer: WeightQuantizer, switches: Switches) -> None:
        super().__init__()
        self.name, self.layout = quantizer.name, layout
        vars(self).update(quantizer=quantizer, switches=switches)  # the store holds their state

    def extra_repr(self) -> str:
        return f"{self.name}, {self.layout.kind}, bits={self.quantizer.format.bits}"

    def forward(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        norm: Norm | None = None,
        input_quantizer: Quantizer | None = None,
        is_smoothed: bool = False,
        equalizer: Quantizer | None = None,
        outputs: slice | None = None,
        **options: Any,
    ) -> Tensor:
        """``outputs`` picks some of the rows. The other arguments are those of a ``LayerCall``."""
        is_foreign = x.dtype != weight.dtype and x.is_floating_point() and not weight.is_complex()
        if is_foreign and not torch.is_autocast_enabled(x.device.type):
            weight, bias = weight.to(x.dtype), None if bias is None else bias.to(x.dtype)
        call = LayerCall(
            self, weight, bias, norm, input_quantizer, is_smoothed, equalizer, options, x
        )
        if not weight.is_floating_point():  # it was cast after preparation
            return self.run(call, False, outputs)
        if self.switches.on_layer is not None and not x.is_complex():
            self.switches.on_layer(call)
        if launch.takes(weight) and (y := self._output_by_kernel(call, outputs)) is not None:
            return y
        return self.run(call, self.switches.read()[0], outputs)

    def run(self, call: LayerCall, quantizing: Flag, outputs: slice | None = None) -> Tensor:
        if quantizing is False:
            return self._output(call, (call.weight, call.bias), False, outputs)
        folds = self._folds(call)
        weight, bias = self._operands(call, quantizing, folds)
        # In eager mode, this write would spoil the backward pass of the BatchNorm's earlier calls.
        if bias is not None and torch.compiler.is_compiling():
            mean, share = self._stand_in_for_bias(call, folds)
            if mean is not None:
                mean.add_(share * bias.detach())
                bias = None
        if (x := call.kernel_input()) is not call.input:
            call = replace(call, input=select(quantizing, x, call.input))
        y = self._output(call, (weight, bias), folds, outputs)
        if self.layout.kind == "embedding" and (factors := call.own_factors()) is not None:
            return select(quantizing, smoothed(y, factors, -1), y)
        if folds or call.equalizer is None:
            return y
        return select(quantizing, call.smoothed_output(y), y)

    def _folds(self, call: LayerCall) -> bool:
        """Whether the operands are those of the deployed layer, with any BatchNorm in them."""
        return self.quantizer.is_rounding and (
            (norm := call.norm) is None
            or not (batch_norm.uses_batch_statistics(norm) or call.input.dim() != self.layout.rank)
        )

    def _stand_in_for_bias(self, call: LayerCall, folds: bool) -> tuple[Tensor | None, float]:
        """For a layer whose only bias is its correction."""
        # With more axes or fewer, the BatchNorm's channels are not this layer's.
        if folds or call.bias is not None or call.input.dim() != self.layout.rank:
            return None, 0.0
        return batch_norm.stand_in_for_bias(call.norm)

    def _output(
        self, call: LayerCall, operands: Operands, folds: bool, outputs: slice | None
    ) -> Tensor:
        weight, bias = operands
        if outputs is not None:
            weight, bias = weight[outputs], None if bias is None else bias[outputs]
        y = compute(self.layout, call.input, weight, bias, call.options)
        return y if folds or call.norm is None else call.norm(y)

    def _operands(self, call: LayerCall, quantizing: Flag, folds: bool) -> Operands:
        rows, bias = self._rounded_operands(call, folds)
        if quantizing is not True:
            rows, bias = self._float_unless(quantizing, call, folds, rows, bias)
        dtype = call.weight.dtype
        return self.layout.from_rows(rows).to(dtype), None if bias is None else bias.to(dtype)

    def _output_by_kernel(self, call: LayerCall, outputs: slice | None) -> Tensor | None:
        """As ``run``, if a kernel fits the call."""
        quantizer, norm, before = self.quantizer, call.norm, call.input_quantizer
        folds = self._folds(call)
        if self.switches.is_held_off or not quantizer.is_rounding:
            return None
        if call.input.is_complex() or quantizer.can_smooth:
            return None
        dtype, kind = call.weight.dtype, "cuda" if call.weight.is_cuda else "cpu"
        if dtype is torch.float32 and torch.is_autocast_enabled(kind):
            dtype = dtype if self.layout.kind == "embedding" else torch.get_autocast_dtype(kind)
        # Backward may need this, which must not keep the input alive.
        in_torch = functools.partial(self._operands_of, norm, before, call.is_smoothed, folds)
        job = weights.Job(quantizer, self.layout, self.switches.own("values"), dtype, in_torch)
        gamma = beta = None
        if before is not None and call.is_smoothed:
            job.smoothing = before.weighted_factors()
        if (
            call.equalizer is not None
            and (divisors := call.equalizer.weighted_factors()) is not None
        ):
            job.divisors, job.multipliers = divisors, divisors.new_empty(len(divisors) - 1)
        if before is not None and folds:
            job.input_range, job.input_codes = before.own("range"), before.format.codes
            job.input_gain = parameter_table(before)["log_gain"]
        if norm is not None and (folds or not quantizer.format.codes.commutes_with_fold):
            job.variance, job.eps, gamma = norm.running_var, batch_norm.eps_of(norm), norm.weight
            if folds:
                job.mean, beta = norm.running_mean, norm.bias
            elif gamma is not None:
                gamma = gamma.detach()
        job.moving_mean, job.mean_share = self._stand_in_for_bias(call, folds)
        log_clip = parameter_table(quantizer)["log_clip"]
        trained = Trained(call.weight, call.bias, gamma, beta, log_clip)
        if (operands := weights.fake_quantize(trained, job)) is None:
            return None
        y = self._output(call, operands, folds, outputs)
        if job.multipliers is None:
            return y
        return y * job.multipliers.view(-1, *[1] * (-1 - self.layout.channel_axis)).to(y.dtype)

    def _operands_of(
        self,
        norm: Norm | None,
        input_quantizer: Quantizer | None,
        is_smoothed: bool,
        folds: bool,
        trained: Trained,
    ) -> Operands:
        if norm is not None and folds:
            statistics = norm.running_mean, norm.running_var
            eps = batch_norm.eps_of(norm)
            norm = FunctionalNorm(*statistics, trained.gamma, trained.beta, False, 0.0, eps)
        call = LayerCall(self, trained.weight, trained.bias, norm, input_quantizer, is_smoothed)
        return self._operands(call, self.switches.read()[0], folds)

    def _rounded_operands(self, call: LayerCall, folds: bool) -> tuple[Tensor, Tensor | None]:
        if not self.quantizer.is_rounding:
            return call.rows(), call.bias
        if (operands := self._rounded_on_cpu(call, folds)) is not None:
            return operands
        if not folds:
            rows = call.fake_rows(fit := call.fit())
            return rows, call.corrected_bias(rows, fit)
        rows, bias, qparams, fit, factor, input_scale = call.fold()
        bias = rounded_bias(bias, qparams.scale, input_scale, self.quantizer.format.bias_bits)
        return self.quantizer.fake_quantize(rows, qparams, fit, factor), bias

    def _rounded_on_cpu(self, call: LayerCall, folds: bool) -> Operands | None:
        """As ``_rounded_operands``, if the CPU's kernel fits."""
        work = 0 if call.input is None else call.input.numel()
        is_compiled = threads.takes_compiled(call.weight, work)
        if not (is_compiled or threads.takes(call.weight, work)):
            return None
        own, before = self.quantizer.format, call.input_quantizer
        codes = own.depthwise_codes if self.layout.is_depthwise(call.weight) else own.codes
        if not (codes.commutes_with_fold and codes.block.spans_rows and sizes.has_kernel(codes)):
            return None
        if own.learned or not codes.symmetric or codes.dtype.bits in REACH or own.bias_bits != 32:
            return None
        if is_compiled:
            return self._rounded_by_compiled_op(call, folds, sizes.step_limits(codes))
        if (fit := call.fit()).is_refined:
            return None
        if folds:
            rows, bias, _ = call.folded_operands(fit)
        else:
            bias = call.corrected_bias(rows := call.rows(), fit)
        if not (launch.is_plain(rows) and len(rows) <= self.quantizer.rows):
            return None
        if not (bias is None or launch.is_vector(bias, len(rows))):
            return None
        gains = None if fit.log_clip is None else fit.log_clip.exp()
        input_scale = before.scale() if folds and before is not None else None
        return on_cpu.RoundedOperands.apply(
            rows, bias, gains, sizes.step_limits(codes), input_scale
        )

    def _rounded_by_compiled_op(
        self, call: LayerCall, folds: bool, limits: tuple[float, float]
    ) -> Operands | None:
        fit, quantizer, before = call.fit(), self.quantizer, call.input_quantizer
        if folds:
            rows, bias, factor = call.folded_operands(fit)
        else:
            bias, factor = call.corrected_bias(rows := call.rows(), fit), None
        if bias is None or fit.log_clip is None:
            return None
        if not (quantizer.fits(rows) and len(rows) <= quantizer.rows):
            return None
        signs = (rows.new_ones(1) if factor is None else factor.detach().sign()) * fit.is_refined
        input_scale = before.scale() if folds and before is not None else None
        exact, state = (rows, bias.float()), (fit.log_clip.exp(), quantizer.offsets, signs)
        operands = (each.detach() for each in exact)
        rounded = compiled.round_operands(*operands, input_scale, *state, *limits)
        through = affine.StraightThrough.apply
        return through(rows, rounded[0]), through(exact[1], rounded[1])

    def _float_unless(
        self, quantizing: Flag, call: LayerCall, folds: bool, rows: Tensor, bias: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """Where the switch cannot be read, it chooses between both sets of operands."""
        exact_rows, exact_bias = self.layout.to_rows(call.weight).float(), call.bias
        if folds and call.norm is not None:
            exact_rows = exact_rows * per_row(batch_norm.factor_of(call.norm), exact_rows)
            exact_bias = batch_norm.folded_bias(exact_bias, call.norm)
        has_own_gradient = (
            self.quantizer.format.learned
            or self.quantizer.can_smooth
            or call.is_smoothed
            or call.equalizer is not None
        )

        def choose(rounded: Tensor, exact: Tensor) -> Tensor:
            if has_own_gradient:
                return select(quantizing, rounded, exact)
            chosen = select(quantizing, rounded.detach(), exact.detach())
            return affine.StraightThrough.apply(exact.float(), chosen)

        if bias is not None:
            bias = bias * quantizing if exact_bias is None else choose(bias, exact_bias)
        return choose(rows, exact_rows), bias

    def fake_weight(self, weight: Tensor) -> Tensor:
        """For an op that reads a weight in its own way."""
        if (quantizing := self.switches.read()[0]) is False or not self.quantizer.is_rounding:
            return weight
        rows = (call := LayerCall(self, weight)).fake_rows()
        rows = smoothed(rows, call.own_factors(), -1)
        return select(quantizing, self.layout.from_rows(rows).to(weight.dtype), weight)
