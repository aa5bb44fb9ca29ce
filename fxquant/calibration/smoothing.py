"""SmoothQuant and cross-layer equalization: each moves a factor for each channel between
activations and weights, and leaves their product unchanged."""

from collections import defaultdict

import torch
from torch import Tensor

from fxquant.layers.affine import per_row
from fxquant.layers.quantizer import Quantizer
from fxquant.layers.weighted import LayerCall

_FEWEST_TOKENS = 32  # below this, a channel's largest value is mostly chance
_OUTLIER_RATIO = 4.0
_EQUALIZING_ROUNDS = 4


def smooth(quantizer: Quantizer, x: Tensor) -> None:
    """Share outlier channels with the weights. They are the same on all data: one batch will do."""
    tokens = x.reshape(-1, x.shape[-1])
    if x.dim() > 2 and len(tokens) >= _FEWEST_TOKENS:
        peaks = tokens.abs().amax(0).float()
        ratios = peaks / peaks.median().clamp_min(1e-12)
        if _OUTLIER_RATIO < ratios.max() < 1e6:
            quantizer.set_smoothing(ratios.clamp_min(1).sqrt())


def equalize(calls: list[LayerCall]) -> dict[Quantizer, int]:
    """Give each channel the same range in a layer and the next. Returns the channel axes."""
    readers = defaultdict[Quantizer | None, list[LayerCall]](list)
    for call in calls:
        if call.is_smoothed:
            readers[call.input_quantizer].append(call)
    writers = [(call, call.equalizer) for call in calls if call.equalizer is not None]
    for call, quantizer in writers * _EQUALIZING_ROUNDS:
        written = _folded_rows(call).abs().flatten(1).amax(1)
        read = torch.stack([_input_peaks(reader) for reader in readers[quantizer]]).amax(0)
        factors = torch.where((written > 1e-8) & (read > 1e-8), (written / read).sqrt(), 1.0)
        if (earlier := quantizer.smoothing_factors()) is not None:
            factors *= earlier
        quantizer.set_smoothing(factors.clamp(1 / 16, 16))
    return {quantizer: call.layer.layout.channel_axis for call, quantizer in writers}


def _folded_rows(call: LayerCall) -> Tensor:
    rows, factor = call.rows(), call.factor()
    return rows if factor is None else rows * per_row(factor, rows)


def _input_peaks(call: LayerCall) -> Tensor:
    rows = _folded_rows(call).abs()
    grouped = rows.reshape(call.layer.layout.groups, -1, rows.shape[1], rows[0, 0].numel())
    return grouped.amax((1, 3)).flatten()
