"""A histogram for each channel, of constant size, that is the same for any order of its data."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

_MANTISSA_BITS = 23
_ROOM = 18  # the bits of the number of bins, as long as there are few channels


class Bins(NamedTuple):
    """Those that are not empty, without the values that are zero or far below the largest."""

    channels: Tensor
    values: Tensor
    counts: Tensor


class Histogram:
    """Its bins are the leading bits of a float, so a factor for each channel can be chosen later.

    Each channel keeps some octaves below its largest magnitude. What falls out of them counts as 0.
    """

    def __init__(self, channels: int = 1, axis: int | None = None) -> None:
        self.axis, octaves = axis, 32 if channels == 1 else 16
        fineness = min(max(_ROOM - (2 * octaves * channels - 1).bit_length(), 3), 7)
        self.shift, self.width = _MANTISSA_BITS - fineness, octaves << fineness
        self.counts = torch.zeros(channels, 2, self.width)  # the positive values first
        self.low, self.high = torch.zeros(2, channels)
        self.samples = self.examples = 0  # for each channel
        # For each channel, the largest magnitudes of the two examples that reach furthest.
        self.records = torch.zeros(0, channels)

    @property
    def peaks(self) -> Tensor:
        return torch.maximum(-self.low, self.high)

    def fits(self, x: Tensor) -> bool:
        axis = self.axis
        return axis is None or (x.dim() >= -axis and x.shape[axis] == len(self.counts))

    def add(self, x: Tensor) -> bool:
        """False, with nothing added, if a value is not finite."""
        x, channels = x.detach().float(), len(self.counts)
        examples = len(x) if x.dim() > -(self.axis or -1) else 1
        if self.axis is None:
            x = x.reshape(examples, 1, 1, -1)
        elif x.stride(self.axis) == 1:
            x = x.movedim(self.axis, -1).reshape(examples, -1, channels, 1)
        else:
            x = x.reshape(examples, -1, channels, math.prod(x.shape[self.axis :][1:]))
        lows, highs = x.amin((1, 3)), x.amax((1, 3))
        low, high = lows.amin(0).cpu(), highs.amax(0).cpu()
        if not (high - low).isfinite().all():
            return False
        self._widen(low, high)
        self._note_records(torch.maximum(-lows, highs))
        firsts = torch.arange(channels, dtype=torch.int32) * 2 * self.width
        offsets, firsts = (t[:, None].to(x.device) for t in (firsts - self._bases(), firsts))
        bins = x.abs().view(torch.int32).bitwise_right_shift_(self.shift)
        bins.add_(offsets).clamp_min_(firsts)
        if low.min() < 0:
            bins.add_(x < 0, alpha=self.width)
        counts = torch.bincount(bins.flatten(), minlength=self.counts.numel())
        self.counts += counts.view_as(self.counts).cpu()
        self.samples += x.numel() // channels
        self.examples += examples
        return True

    def merge(self, other: "Histogram") -> None:
        """It may widen ``other``."""
        self._widen(other.low, other.high)
        other._widen(self.low, self.high)
        self._note_records(other.records)
        self.counts += other.counts
        self.samples += other.samples
        self.examples += other.examples

    def limit(self, low: float, high: float) -> None:
        """Count the values outside these ends as if they were at them."""
        channels, values, counts = self.bins()
        self.low, self.high = self.low.clamp_min(low), self.high.clamp_max(high)
        values = values.clamp(low, high)
        places = (values.abs().view(torch.int32) >> self.shift) - self._bases()[channels]
        indices = channels, (values < 0).long(), places.clamp(0, self.width - 1)
        self.counts.zero_().index_put_(indices, counts, accumulate=True)

    @property
    def runners_up(self) -> Tensor:
        """The peaks that there would be without the example that sets each."""
        return self.records[-1].minimum(self.peaks) if len(self.records) else self.peaks

    def _note_records(self, peaks: Tensor) -> None:
        both = torch.cat((self.records.to(peaks.device), peaks))
        self.records = both.topk(min(len(both), 2), 0).values.cpu()

    def _bases(self) -> Tensor:
        """The leading bits of each channel's lowest bin."""
        return (self.peaks.abs().view(torch.int32) >> self.shift) - (self.width - 1)

    def _widen(self, low: Tensor, high: Tensor) -> None:
        before = self._bases()
        self.low, self.high = self.low.minimum(low), self.high.maximum(high)
        moves = self._bases() - before
        if self.samples and len(moved := moves.nonzero()[:, 0]):
            counts = self.counts[moved]
            places = (torch.arange(self.width) - moves[moved, None, None]).clamp_min(0)
            self.counts[moved] = torch.zeros_like(counts).scatter_add_(
                2, places.expand_as(counts), counts
            )

    def bins(self) -> Bins:
        """Each stands for its middle; the outermost of a channel, for the extreme value."""
        channels, is_negative, places = self.counts[:, :, 1:].nonzero().unbind(1)
        counts = self.counts[channels, is_negative, places + 1]
        leading = (self._bases()[channels] + places + 1).int()
        middles = ((leading << self.shift) + (1 << self.shift - 1)).view(torch.float32)
        ends = torch.stack((self.high, -self.low)).abs()[is_negative, channels]
        sizes = middles.where(ends.view(torch.int32) >> self.shift > leading, ends)
        is_kept = leading > 0
        return Bins(channels[is_kept], (sizes * (1 - 2 * is_negative))[is_kept], counts[is_kept])

    def variances(self) -> Tensor:
        channels, values, counts = self.bins()
        values, shares = values.double(), counts.double() / max(self.samples, 1)
        mean, power = (
            torch.bincount(channels, shares * values**n, len(self.counts)) for n in (1, 2)
        )
        return power - 0.99 * mean.square()  # the bins are too coarse to show less
