"""Fits one layer's integer weights to the outputs that it should give."""

import torch
from torch import Tensor

from fxquant.calibration.patches import patches_of
from fxquant.calibration.rounding import Codes, polish, round_in_turn
from fxquant.errors import CalibrationError
from fxquant.layers.affine import nearest_steps, per_row
from fxquant.layers.weighted import LayerCall

_DAMPING = 0.01
_CHUNK_ELEMENTS = 1 << 24
_STRETCHES = (0.8, 0.92, 1.05, 1.2, 1.45, 1.9)  # of a row's range, tried for narrow weights
_WIDEST_STRETCHED = 5


class LayerFit:
    """Sums over samples, for each group: x is a quantized input patch, e what the output lacks."""

    def __init__(self) -> None:
        self.call: LayerCall | None = None
        self.count = 0
        self.sums = [torch.zeros(())] * 4  # of x times x, x times e, x and e

    def add(self, wanted: LayerCall, given: LayerCall) -> None:
        if wanted.input.shape != given.input.shape or not given.input.numel():
            return  # rounding has changed which boxes a detector keeps
        self.call, layout, exact = given, given.layer.layout, given.smoothed_input(wanted.input)
        rows = given.rows()
        weight = rows.reshape(layout.groups, -1, rows[0].numel())
        lead = (-1, *exact.shape[layout.channel_axis :])
        inputs = given.input.float().reshape(lead)
        deficits = (exact - given.input).float().reshape(lead)
        size = max(1, _CHUNK_ELEMENTS // (inputs[0].numel() * rows[0, 0].numel()))
        for some, deficit in zip(inputs.split(size), deficits.split(size), strict=True):
            x = patches_of(some, given, rows)
            e = patches_of(deficit, given, rows) @ weight.mT
            terms = x.mT @ x, x.mT @ e, x.sum(1), e.sum(1)
            self.sums = [total + term for total, term in zip(self.sums, terms, strict=True)]
            self.count = self.count + x.shape[1]

    def apply(self) -> None:
        if self.call is None:
            return
        call, quantizer = self.call, self.call.layer.quantizer
        xx, xe, mean_x, mean_e = (total / self.count for total in self.sums)
        if not xx.isfinite().all():
            raise CalibrationError(
                f"{quantizer.name} saw NaN or infinity, so nothing was changed. Check the data."
            )
        # The bias takes up the means, so the weights need fit only what varies.
        xx -= mean_x[:, :, None] * mean_x[:, None]
        xe -= mean_x[:, :, None] * mean_e[:, None]
        diagonal = xx.diagonal(dim1=1, dim2=2)
        # Few samples call for caution, most of all with inputs that were seldom active in them.
        caution = 1e-4 + xx.shape[1] / self.count
        floor = 1e-6 * mean_x.square().amax() + 1e-12
        diagonal += _DAMPING * diagonal + caution * diagonal.mean(1, keepdim=True) + floor
        rows = call.rows()
        weight = rows.reshape(len(xx), -1, xx.shape[1])
        fitted = _requantize(
            call, weight + torch.cholesky_solve(xe, torch.linalg.cholesky(xx)).mT, xx
        )
        drift = ((weight - fitted) @ mean_x[:, :, None]).flatten()
        quantizer.set_correction((mean_e.flatten() + drift) * fitted.flatten(0, 1).any(1))


def _requantize(call: LayerCall, ideal: Tensor, covariance: Tensor) -> Tensor:
    """Set the layer's ranges and offsets to come nearest to ``ideal``. Returns what they give."""
    quantizer, (groups, count, _) = call.layer.quantizer, ideal.shape
    quantizer.clear_offsets()
    number_format, (rows, _, qparams, fit, factor, _) = quantizer.format.codes, call.fold()
    factor = rows.new_ones(len(rows)) if factor is None else factor
    is_alive = factor.abs() > 1e-12
    unit = (qparams.scale / torch.where(is_alive, factor, 1.0)).view(groups, count, 1)
    may_stretch = number_format.has_free_scales and number_format.dtype.bits <= _WIDEST_STRETCHED
    stretches = rows.new_tensor(_STRETCHES if may_stretch else [1.0])
    # Each row is rounded once for each stretch, all at the same time.
    lowest, highest = [
        torch.as_tensor(end).to(rows).expand(len(rows)).reshape(groups, count)
        for end in qparams[1:]
    ]
    exact = torch.cat([ideal / (unit * stretch) for stretch in stretches], 1)
    steps = round_in_turn(
        exact,
        covariance,
        Codes(lowest.repeat(1, len(stretches)), highest.repeat(1, len(stretches)), number_format),
    )
    errors = ((steps - exact) @ covariance * (steps - exact)).sum(2).view(groups, -1, count)
    best = (errors * stretches.square()[:, None]).argmin(1)
    steps = steps.view(groups, -1, count, steps.shape[2]).take_along_dim(best[:, None, :, None], 1)[
        :, 0
    ]
    unit = unit * stretches[best][:, :, None]
    steps = polish(steps, ideal / unit, covariance, Codes(lowest, highest, number_format))
    if may_stretch:
        earlier = 0 if fit.log_clip is None else fit.log_clip[: len(rows)]
        quantizer.set_log_clip(earlier + stretches[best].flatten().log())
    nearest = nearest_steps(rows, call.fold().qparams, number_format)
    offsets = (steps.reshape(rows.shape) - nearest) * per_row(factor.sign() * is_alive, rows)
    quantizer.set_offsets(offsets.clamp(-127, 127), call.layer.layout)
    return steps * unit * is_alive.view(groups, count, 1)
