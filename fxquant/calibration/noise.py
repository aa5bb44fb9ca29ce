"""Estimates the noise that rounding adds to a layer's output, from its inputs' statistics alone."""

import itertools
from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fxquant.calibration.histogram import Histogram
from fxquant.layers import norm
from fxquant.layers.affine import per_row
from fxquant.layers.quantizer import Quantizer
from fxquant.layers.weighted import Layer, LayerCall
from fxquant.spec.number_format import NumberFormat


def holders_of(quantizer: Quantizer) -> tuple[Quantizer, ...]:
    return quantizer.holders or (quantizer,)


def weight_blocks(call: LayerCall) -> Tensor:
    """With any BatchNorm and no smoothing, as (groups, rows of one, its input channels, taps)."""
    rows = call.layer.layout.to_rows(call.weight).float()
    if call.norm is not None:
        rows = rows * per_row(norm.factor_of(call.norm), rows)
    return rows.reshape(call.layer.layout.groups, -1, rows.shape[1], rows[0, 0].numel()).cpu()


class Reader:
    """A layer whose input may be smoothed. Its errors count as a share of its output's power."""

    def __init__(self, call: LayerCall, variances: Tensor, row_costs: Tensor | None) -> None:
        self.call, self.variances, blocks = call, variances, weight_blocks(call)
        costs = torch.ones(blocks.shape[:2]) if row_costs is None else row_costs / row_costs.max()
        costs = costs.float().view(len(blocks), 1, -1)
        energies = (costs @ blocks.square().sum(3)).flatten().double()
        power = (energies * self.variances).sum()
        share = 1 / power if power > 0 else 0.0
        self.importance = energies * share  # of each input channel
        self.row_costs = costs.flatten().double() * share

    def weight_noises(self, candidates: Tensor) -> Tensor:
        """For each row of factors on its input channels."""
        return weight_noises(
            self.call, self.variances, self.row_costs, candidates, self.call.output_factors()
        )


def weight_noises(
    call: LayerCall, variances: Tensor, row_costs: Tensor, inputs: Tensor, outputs: Tensor | None
) -> Tensor:
    """Of rounding the weight, for each row of factors on its ``inputs`` or its ``outputs``."""
    blocks, number_format = weight_blocks(call), call.layer.quantizer.format
    (groups, _, columns, taps), peaks = blocks.shape, blocks.abs().amax(3)
    inputs = inputs.view(-1, groups, 1, columns)
    if not number_format.codes.block.spans_rows:
        return _group_noises(peaks[0], variances, row_costs, inputs[:, 0], number_format.codes)
    reaches = torch.stack([(peaks * each).amax(2) for each in inputs]).flatten(1).double()
    if not number_format.codes.block.separates_rows:
        divisors = torch.ones(1) if outputs is None else outputs.cpu()
        reaches = (reaches / divisors).amax(1, keepdim=True) * divisors
    is_depthwise = columns == 1 and groups > 1
    first, last = (number_format.depthwise_codes if is_depthwise else number_format.codes).limits
    noises = (row_costs * (2 * reaches / (last - first)).square() / 12).unflatten(1, (groups, -1))
    powers = (variances.view(groups, 1, columns) / inputs.double().square()).sum(3) * taps
    return (noises * powers).sum((1, 2))


def _group_noises(
    peaks: Tensor, variances: Tensor, row_costs: Tensor, inputs: Tensor, codes: NumberFormat
) -> Tensor:
    def grouped(x: Tensor) -> Tensor:
        return F.pad(x, (0, -x.shape[1] % size)).unflatten(1, (-1, size))

    size, (first, last) = codes.block.last or 1, codes.limits
    steps = (grouped(peaks * each).amax(2).double() * 2 / (last - first) for each in inputs)
    powers = grouped(variances / inputs[:, 0].double().square()).sum(2)
    return (torch.stack([row_costs @ each.square() for each in steps]) * powers).sum(1) / 12


def readers_of(
    calls: Sequence[LayerCall],
    histograms: Mapping[Quantizer, Histogram],
    variances: Mapping[Layer, Tensor],
) -> tuple[list[Reader], dict[Quantizer, Tensor]]:
    """The layers that make up for factors, and the importance of each quantizer's channels.

    ``calls`` and ``histograms`` are in the order of a forward. An output channel counts as much as
    the later layers make of it, so the result does not depend on how the model scales a channel.
    ``variances`` are those of some layers' inputs, in place of the histograms'.
    """
    readers, importances = list[Reader](), dict[Quantizer, Tensor]()
    totals: dict[Quantizer, Tensor] = {}  # by holder, of the readers so far
    pending = list(histograms)
    places = {quantizer: index for index, quantizer in enumerate(pending)}

    def settle(count: int) -> None:
        while len(pending) > count:
            holders = holders_of(quantizer := pending.pop())
            if all(holder in totals for holder in holders):
                importances[quantizer] = torch.cat([totals[holder] for holder in holders])

    split = {quantizer for quantizer, each in histograms.items() if each.axis is not None}
    reads = [(c, q) for c in calls if c.is_smoothed and (q := c.input_quantizer) in split]
    # A shortcut may read an early value late.
    latest = itertools.accumulate((places[before] for _, before in reads), max)
    for (call, before), place in reversed(list(zip(reads, latest, strict=True))):
        settle(place + 1)
        costs = totals.get(call.equalizer) if call.equalizer else None
        own = variances[call.layer] if call.layer in variances else histograms[before].variances()
        reader = Reader(call, own, costs if costs is not None and costs.any() else None)
        readers.append(reader)
        holders = holders_of(before)
        parts = reader.importance.split([channel_count(holder) for holder in holders])
        for holder, part in zip(holders, parts, strict=True):
            totals[holder] = totals.get(holder, 0) + part
    settle(0)
    return readers, importances


def channel_count(quantizer: Quantizer) -> int:
    """Zero if it cannot smooth."""
    return sum(len(h.smoothing) - 1 for h in holders_of(quantizer) if h.smoothing is not None)
