"""Fits one layer's integer weights to the outputs that it should give."""

import torch
from torch import Tensor

from fxquant.calibration import scales
from fxquant.calibration.moments import Moments
from fxquant.errors import CalibrationError
from fxquant.layers.weighted import LayerCall

_DAMPING = 0.01
_TABLE_SHARE = 0.5  # the weight of a tied table's own error, beside that of its head's outputs
_WIDEST_FACTOR = 16.0
_MOST_OUTSIDE = 0.05


def fit_layer(call: LayerCall, moments: Moments, is_tied: bool = False) -> None:
    """Set its clips, offsets and bias correction. This uses up ``moments``."""
    if moments.far_outside > _MOST_OUTSIDE * moments.values:
        raise CalibrationError(
            f"{moments.far_outside / moments.values:.0%} of the inputs of {call.layer.name} lie "
            "far outside its range, so nothing was changed. Preprocess this data as that for "
            "calibration, or calibrate on it first."
        )
    try:
        _fit(call, moments, is_tied)
    except torch.linalg.LinAlgError:
        raise CalibrationError(
            f"The inputs of {call.layer.name} differ too much in size to be fitted, so nothing "
            "was changed. Check the data for outliers."
        ) from None


def _fit(call: LayerCall, moments: Moments, is_tied: bool) -> None:
    rows = call.rows()
    weight = rows.reshape(call.layer.layout.groups, -1, rows[0].numel())
    xx, mean_x = moments.sums["xx"].div_(moments.count), moments.sums["x"] / moments.count
    if not all(each.isfinite().all() for each in moments.sums.values()):
        raise CalibrationError(
            f"{call.layer.name} saw NaN or infinity, so nothing was changed. Check the data."
        )
    # The bias takes up the means, so the weights need fit only what varies.
    xx.baddbmm_(mean_x[:, :, None], mean_x[:, None], alpha=-1)
    diagonal = xx.diagonal(dim1=1, dim2=2)
    # Few samples call for caution, most of all with inputs that were seldom active in them.
    caution = 1e-4 + xx.shape[1] / moments.count + _TABLE_SHARE * is_tied
    floor = 1e-6 * mean_x.square().amax() + 1e-12
    diagonal += _DAMPING * diagonal + caution * diagonal.mean(1, keepdim=True) + floor
    ideal, mean_e, lower = weight, weight.new_zeros(weight.shape[:2]), torch.linalg.cholesky(xx)
    if "e" in moments.sums:
        xe, mean_e = moments.sums["xe"].div_(moments.count), moments.sums["e"] / moments.count
        xe.baddbmm_(mean_x[:, :, None], mean_e[:, None], alpha=-1)
        ideal = weight + torch.cholesky_solve(xe, lower).mT
    factors = _smooth(call, rows, lower[0]) if _takes_factors(call) else None
    del lower
    if factors is None:
        fitted = scales.requantize(call, xx, ideal)
    else:
        xx.div_(factors).div_(factors[:, None])
        fitted = scales.requantize(call, xx, ideal * factors).div_(factors)
    drift = ((weight - fitted) @ mean_x[:, :, None]).flatten()
    call.layer.quantizer.set_correction((mean_e.flatten() + drift) * fitted.flatten(0, 1).any(1))


def _takes_factors(call: LayerCall) -> bool:
    """Where the input is rounded too, its factors are calibration's to choose."""
    quantizer = call.layer.quantizer
    has_float_input = call.input_quantizer is None and quantizer.format.dynamic_input is None
    is_narrow = quantizer.has_groups and scales.may_stretch(quantizer.format.codes)
    return is_narrow and has_float_input and quantizer.can_smooth


def _smooth(call: LayerCall, rows: Tensor, lower: Tensor) -> Tensor:
    """Scale the columns, as AWQ does. Returns the factors, which come on top of earlier ones.

    A factor f divides a column's error by f squared, and widens its groups by its weights times f.
    The best trade is the fourth root of what the error costs, over the weights' mean square.
    """
    costs = 1 / torch.cholesky_inverse(lower).diagonal()  # if all other columns make up for it
    squares = rows.square()
    sizes = squares.div_(squares.mean(1, keepdim=True).clamp_min(1e-30)).mean(0)
    factors = (costs / (sizes + 1e-6)) ** 0.25
    factors = (factors / factors.median()).clamp(1 / _WIDEST_FACTOR, _WIDEST_FACTOR)
    earlier = call.own_factors()
    call.layer.quantizer.set_smoothing(
        factors * (1 if earlier is None else earlier[: len(factors)])
    )
    return factors
