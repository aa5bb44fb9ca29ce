"""A histogram of constant size that grows with its data, and the ranges that it suggests."""

import math

import torch
from torch import Tensor

from fxquant.layers import affine
from fxquant.spec.number_format import NumberFormat

_BINS = 4096
_PERCENTILE = 99.99


class Histogram:
    """Its bins span ``-reach`` to ``reach``. That only ever doubles, so bins merge exactly."""

    def __init__(self) -> None:
        self.counts = torch.zeros(_BINS, dtype=torch.float64)
        self.reach, self.low, self.high = 0.0, math.inf, -math.inf

    def add(self, x: Tensor, needs_counts: bool) -> bool:
        """False, with nothing added, if a value is not finite."""
        low, high = map(float, affine.extremes(x))
        if not (math.isfinite(low) and math.isfinite(high)):
            return False
        self.low, self.high = min(self.low, low), max(self.high, high)
        if needs_counts and (largest := max(-low, high)) > 0:
            self.widen(2.0 ** math.ceil(math.log2(largest)))
            counts = _counts(x.float(), self.reach).cpu().double()
            # Zero is always exact, so the many zeros after a ReLU must not count as errors.
            counts[_BINS // 2] = counts[_BINS // 2 + 1]
            self.counts += counts
        return True

    def merge(self, other: "Histogram") -> None:
        """It may widen ``other``."""
        self.low, self.high = min(self.low, other.low), max(self.high, other.high)
        self.widen(other.reach)
        other.widen(self.reach)
        self.counts += other.counts

    def widen(self, reach: float) -> None:
        self.reach = self.reach or reach
        while self.reach < reach:
            merged = self.counts.view(-1, 2).sum(1)
            self.counts = torch.nn.functional.pad(merged, (_BINS // 4, _BINS // 4))
            self.reach *= 2

    def range(self, method: str, number_format: NumberFormat) -> tuple[float, float]:
        low, high = min(self.low, 0.0), max(self.high, 0.0)
        if method == "minmax" or not self.counts.any() or number_format.dtype.bits > 10:
            return low, high
        centres = (torch.arange(_BINS, dtype=torch.float64) + 0.5 - _BINS / 2) * (
            2 * self.reach / _BINS
        )
        centres, counts = centres[self.counts > 0].clamp(low, high), self.counts[self.counts > 0]
        if method == "percentile":
            below, tail = counts.cumsum(0) / counts.sum(), 1 - _PERCENTILE / 100
            ends = centres[below >= tail][0].item(), centres[below >= 1 - tail][0].item()
            return min(ends[0], 0.0), max(ends[1], 0.0)
        return _least_squares(centres, counts, low, high, number_format)


def _counts(x: Tensor, reach: float) -> Tensor:
    if x.is_cpu:
        return torch.histc(x, _BINS, -reach, reach)
    # On CUDA, histc raises in deterministic mode.
    bins = (x / reach).add_(1).mul_(_BINS // 2).int().clamp_(0, _BINS - 1)
    return torch.bincount(bins.flatten(), minlength=_BINS)


def _least_squares(
    centres: Tensor, counts: Tensor, low: float, high: float, number_format: NumberFormat
) -> tuple[float, float]:
    """Trades the error of clipping against that of rounding, over all pairs of ends."""
    shrink = torch.logspace(0, -1.5, 96, dtype=torch.float64)
    lows, highs = low * shrink, high * shrink
    if number_format.symmetric:
        highs = max(-low, high) * shrink
        lows = -highs
    under = ((lows[:, None] - centres).clamp_min(0).square() * counts).sum(1)
    over = ((centres - highs[:, None]).clamp_min(0).square() * counts).sum(1)
    step = (highs - lows[:, None]) / ((1 << number_format.dtype.bits) - 1)
    errors = under[:, None] + over + counts.sum() * step.square() / 12
    if number_format.symmetric:
        best = int(errors.diagonal().argmin())
        return max(lows[best].item(), low), min(highs[best].item(), high)
    row, column = divmod(int(errors.argmin()), len(shrink))
    return lows[row].item(), highs[column].item()
