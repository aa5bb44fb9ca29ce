"""Chooses a layer's scales together with its codes, and stores both as clips and offsets."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fxquant.calibration.rounding import Levels, Rounder, harm
from fxquant.layers.affine import nearest_steps, per_row
from fxquant.layers.weighted import LayerCall
from fxquant.spec.number_format import NumberFormat

_WIDEST_STRETCHED = 5
_ROW_STRETCHES = (0.8, 0.92, 1.05, 1.2, 1.45, 1.9)  # of a range, tried for narrow weights
_GROUP_STRETCHES = (0.6, 0.7, 0.78, 0.84, 0.88, 0.92, 0.95, 0.98, 1.01, 1.04, 1.08, 1.13, 1.25, 1.4)
_POLISHING_ROUNDS = 2
_CHUNK_ELEMENTS = 1 << 24


def may_stretch(codes: NumberFormat) -> bool:
    return codes.has_free_scales and codes.dtype.bits <= _WIDEST_STRETCHED


def requantize(call: LayerCall, covariance: Tensor, ideal: Tensor | None = None) -> Tensor:
    """Round one layer as GPTQ does, and set its clips and offsets. Returns what they give.

    ``covariance`` is that of the smoothed input's patches, damped so that it is positive definite.
    The result comes near to ``ideal``, which by default is the layer's own rows.
    """
    quantizer, codes = call.layer.quantizer, call.layer.quantizer.format.codes
    if ideal is None:
        ideal = call.rows().reshape(len(covariance), -1, covariance.shape[1])
    parts, count, columns = ideal.shape
    quantizer.clear_offsets()
    if quantizer.has_groups and may_stretch(codes):
        quantizer.set_log_clip(ideal.new_zeros(count))
    rows, _, qparams, fit, factor, _ = call.fold()
    factor = rows.new_ones(len(rows)) if factor is None else factor
    is_alive, size = factor.abs() > 1e-12, codes.block.last or columns
    scale = qparams.scale.view(len(qparams.scale), -1) / factor.where(is_alive, 1.0)[:, None]
    lowest, highest = (
        torch.as_tensor(end).to(scale).view(-1, scale.shape[1]).expand_as(scale)
        if isinstance(end, Tensor)
        else scale.new_full((), end).expand_as(scale)
        for end in qparams[1:]
    )
    levels = Levels(scale, lowest, highest, size, codes.rounding)
    levels = levels.map(lambda each: each.unflatten(0, (parts, count)))
    values, gains = _rounded(ideal, covariance, levels, may_stretch(codes), quantizer.has_groups)
    if may_stretch(codes) and quantizer.has_groups:
        quantizer.set_log_clip(gains[0].log())
    elif may_stretch(codes):
        earlier = 0 if fit.log_clip is None else fit.log_clip[: len(rows)]
        quantizer.set_log_clip(earlier + gains.flatten().log())
    steps = (values / levels.times(gains).for_each_column(columns).scale).round_()
    offsets = steps.reshape(rows.shape) - nearest_steps(rows, call.fold().qparams, codes)
    offsets *= per_row(factor.sign() * is_alive, rows)
    quantizer.set_offsets(offsets.clamp_(-127, 127), call.layer.layout)
    return values.mul_(is_alive.view(parts, count, 1))


def _rounded(
    ideal: Tensor, covariance: Tensor, levels: Levels, is_free: bool, has_groups: bool
) -> tuple[Tensor, Tensor]:
    """The rounded weights, and the factors on their scales. Rows are taken in chunks."""
    stretches = _ROW_STRETCHES if is_free and not has_groups else (1.0,)
    length = max(1, _CHUNK_ELEMENTS // (ideal[:, 0].numel() * len(stretches)))
    spans = [slice(start, start + length) for start in range(0, ideal.shape[1], length)]
    chunks = [(ideal[:, span], levels.of_rows(span)) for span in spans]
    harms = [harm(exact, own.times(each)) for exact, own in chunks for each in stretches]
    rounder = Rounder(covariance, torch.stack(harms).sum(0))
    results = [
        _by_groups(*chunk, rounder)
        if is_free and has_groups
        else _by_rows(*chunk, rounder, stretches)
        for chunk in chunks
    ]
    values, gains = zip(*results, strict=True)
    return torch.cat(values, 1), torch.cat(gains, 1)


def _by_rows(
    exact: Tensor, levels: Levels, rounder: Rounder, stretches: Sequence[float]
) -> tuple[Tensor, Tensor]:
    """Each row is rounded once for each stretch, all at the same time, and keeps the best."""
    factors, count = exact.new_tensor(stretches), exact.shape[1]
    repeated = exact.repeat(1, len(factors), 1)
    tried = levels.map(lambda each: each.repeat(1, len(factors), 1))
    values = rounder.round_in_turn(repeated, tried.times(factors.repeat_interleave(count)[:, None]))
    gains = exact.new_ones(len(exact), count, 1)
    if len(factors) > 1:
        best = rounder.errors(values, repeated).unflatten(1, (-1, count)).argmin(1)
        values = values.unflatten(1, (-1, count)).take_along_dim(best[:, None, :, None], 1)[:, 0]
        gains = factors[best][:, :, None]
    for _ in range(_POLISHING_ROUNDS):
        values = rounder.polish(values, exact, levels.times(gains))
    return values, gains


def _by_groups(exact: Tensor, levels: Levels, rounder: Rounder) -> tuple[Tensor, Tensor]:
    """The scales come first, so that columns may go in any order. Then both improve in turn."""
    gains = _best_stretches(exact, levels, rounder.costs)
    values = rounder.round_in_turn(exact, levels.times(gains))
    for _ in range(_POLISHING_ROUNDS):
        values = rounder.polish(values, exact, levels.times(gains))
        more = rounder.best_gains(values, exact, levels.size)
        values = values * more.repeat_interleave(levels.size, 2)[:, :, : exact.shape[2]]
        gains = gains * more
    return values, gains


def _best_stretches(exact: Tensor, levels: Levels, costs: Tensor) -> Tensor:
    """For each group, the one with which rounding to the nearest code costs least."""
    exact, costs = (
        F.pad(each, (0, -each.shape[2] % levels.size)).unflatten(2, (-1, levels.size))
        for each in (exact, costs[:, None])
    )
    levels = levels.map(lambda each: each[..., None])
    errors = [
        levels.times(stretch).nearest(exact).sub_(exact).square_().mul_(costs).sum(3)
        for stretch in _GROUP_STRETCHES
    ]
    return exact.new_tensor(_GROUP_STRETCHES)[torch.stack(errors, 3).argmin(3)]
