"""The range that a histogram suggests for some smoothing factors, and the error that it leaves."""

from typing import NamedTuple

import torch
from torch import Tensor

from fxquant.calibration.histogram import Bins, Histogram
from fxquant.spec.number_format import NumberFormat

_TAIL = 1e-4  # that "percentile" drops at each end
_WIDEST_CLIPPED = 10
# New data exceeds each channel's extreme now and then. In as much data again, about so many values
# reach these multiples of it.
_EXCESSES, _EXCESS_COUNTS = torch.tensor([[1.1, 1.3, 1.6], [1.0, 0.15, 0.02]])
_USUAL_GAP = 0.08  # between the extremes of the two furthest examples, if there is no bound
_COARSE = 16  # so many trailing bits of a value do not matter


class Range(NamedTuple):
    low: float
    high: float
    error: float  # the mean of its square, summed over the channels by their importance


class Ranges:
    """``importance`` is what a squared error in each channel costs."""

    def __init__(
        self, histogram: Histogram, number_format: NumberFormat, importance: Tensor | None = None
    ) -> None:
        self.format, self.samples, self.bins = number_format, histogram.samples, histogram.bins()
        self.ends = torch.stack((histogram.low, histogram.high))
        # In a sequence the largest values are often those of the few tokens that matter most, such
        # as a class token or an attention sink. A convolution treats all positions alike.
        tokens = histogram.samples / max(histogram.examples, 1) if histogram.axis == -1 else 1
        self.is_sequence, self.clipping_weight = tokens > 1, max(tokens, 1) ** 0.5
        # Without the example that reaches furthest, which so stands in for new data. A sequence
        # has that weight as a margin already, and goes half the way.
        peaks = histogram.runners_up
        self.usual_peaks = (peaks * histogram.peaks).sqrt() if self.is_sequence else peaks
        # Data whose examples all reach equally far, such as pixels, has a bound.
        gaps = 1 - (peaks / histogram.peaks)[histogram.peaks > 0]
        share = min(gaps.mean().item() / _USUAL_GAP, 1.0) if len(gaps) else 0.0
        self.excesses = 1 + (_EXCESSES - 1) * share
        is_known = importance is not None and bool((importance * histogram.peaks).any())
        self.importance = importance if is_known else torch.ones(self.ends.shape[1]).double()

    def best(self, method: str, factors: Tensor | None = None, points: int = 128) -> Range:
        """``points`` is how many places are tried for each end."""
        is_clipping = method == "mse" and self.format.dtype.bits <= _WIDEST_CLIPPED
        bins, ends, importance = self.bins, self.ends, self.importance
        assert importance is not None
        if is_clipping:
            bins, ends = self._with_excesses(), ends * self.excesses[-1]
        if factors is not None:
            bins = bins._replace(values=bins.values / factors[bins.channels])
            ends = ends / factors
            importance = importance * factors.double().square()
        low, high = ends.min().item(), ends.max().item()
        if not len(bins.values):
            return Range(low, high, 0.0)
        if method == "percentile" and self.format.dtype.bits <= _WIDEST_CLIPPED:
            low, high = _percentiles(*_merged(bins.values, bins.counts.double()))
        shrink = 10 ** (-4 * torch.linspace(0, 1, points if is_clipping else 1).double() ** 2.5)
        values, weights = _merged(bins.values, bins.counts * importance[bins.channels])
        if self.format.symmetric:
            highs = max(-low, high) * shrink
            lows = -highs
        else:
            lows, highs = (end * (shrink if end else shrink[:1]) for end in (low, high))
            lows = lows[:, None]
        steps = (highs - lows) / ((1 << self.format.dtype.bits) - 1)
        errors = _clipping(-values.flip(0), weights.flip(0), -lows) + _clipping(
            values, weights, highs
        )
        errors = self.clipping_weight * errors + _rounding(values, weights, steps)
        best = errors.argmin()
        chosen = [each.expand_as(errors).flatten()[best].item() for each in (lows, highs, errors)]
        if factors is None:  # past a clamp's limit, a runtime could no longer fuse the clamp
            low, high = self.ends.min().item(), self.ends.max().item()
        return Range(max(chosen[0], low), min(chosen[1], high), chosen[2] / self.samples)

    def _with_excesses(self) -> Bins:
        counts = _EXCESS_COUNTS / self.clipping_weight
        values = self.ends[..., None] * self.excesses
        channels = torch.arange(self.ends.shape[1])[:, None]
        extra = (each.expand_as(values).flatten() for each in (channels, values, counts))
        return Bins(*map(torch.cat, zip(self.bins, extra, strict=True)))


def drop_outliers(histogram: Histogram) -> None:
    """For "percentile": what it will clip must not decide a channel's factor either."""
    _, values, counts = histogram.bins()
    if len(values):
        low, high = _percentiles(*_merged(values, counts.double()))
        histogram.limit(2 * low, 2 * high)


def _merged(values: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Fewer of them, in ascending order."""
    keys = (values.abs().view(torch.int32) >> _COARSE).clamp_min_(1)
    keys = keys * 2 + (values < 0)
    keys -= keys.min()
    totals, sums = (torch.bincount(keys, each) for each in (weights, weights * values))
    values, order = (sums[totals > 0] / totals[totals > 0]).sort()
    return values, totals[totals > 0][order]


def _percentiles(values: Tensor, counts: Tensor) -> tuple[float, float]:
    below = counts.cumsum(0) / counts.sum()
    low, high = (values[below >= share][0].item() for share in (_TAIL, 1 - _TAIL))
    return min(low, 0.0), max(high, 0.0)


def _clipping(values: Tensor, weights: Tensor, limits: Tensor) -> Tensor:
    """The squared error of the values above each limit."""
    terms = torch.stack((weights, weights * values, weights * values.square())).flip(1)
    counts = len(values) - torch.searchsorted(values, limits)
    total, first, second = _running_sums(terms)[:, counts]
    return (second - 2 * limits * first + limits.square() * total).clamp_min(0)


def _rounding(values: Tensor, weights: Tensor, steps: Tensor) -> Tensor:
    """A value far below one step is not off by more than its own size."""
    squares, order = values.square().sort()
    noise, weights = steps.square() / 12, weights[order]
    sums = _running_sums(torch.stack((weights, weights * squares)))
    small, lost = sums[:, torch.searchsorted(squares, noise)]
    return lost + (sums[0, -1] - small) * noise


def _running_sums(terms: Tensor) -> Tensor:
    return torch.nn.functional.pad(terms.cumsum(1), (1, 0))
