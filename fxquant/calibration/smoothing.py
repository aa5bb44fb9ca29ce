"""Moves a factor for each channel between activations and weights. The product is unchanged."""

from collections import defaultdict

import torch
from torch import Tensor

from fxquant.layers.quantizer import Quantizer
from fxquant.layers.weight_quantizer import per_row
from fxquant.layers.weighted import LayerCall
from fxquant.prepared.sites import eval_layer_calls
from fxquant.prepared.store import Store

_FEWEST_TOKENS = 32  # below this, a channel's largest value is mostly chance
_OUTLIER_RATIO = 4.0
_EQUALIZING_ROUNDS = 4


def smooth(quantizer: Quantizer, x: Tensor) -> None:
    """Share outlier channels with the weights. They are the same on all data: one batch will do."""
    assert quantizer.balance is not None
    tokens = x.reshape(-1, x.shape[-1])
    if x.dim() > 2 and len(tokens) >= _FEWEST_TOKENS:
        peaks = tokens.abs().amax(0).float()
        ratios = peaks / peaks.median().clamp_min(1e-12)
        if _OUTLIER_RATIO < ratios.max() < 1e6:
            quantizer.balance[: len(peaks)] = ratios.clamp_min(1).sqrt()
            quantizer.refresh()


def equalize(store: Store) -> dict[Quantizer, int]:
    """Give each channel the same range in a layer and the next. Returns the channel axes."""
    sites, readers = (
        list(eval_layer_calls(store)),
        defaultdict[Quantizer | None, list[LayerCall]](list),
    )
    for site in sites:
        if site.is_balanced:
            readers[site.grid].append(site)
    for _ in range(_EQUALIZING_ROUNDS):
        for site in sites:
            if site.into is not None and site.into.balance is not None:
                written = _folded_rows(site).abs().flatten(1).amax(1)
                read = torch.stack([_input_peaks(reader) for reader in readers[site.into]]).amax(0)
                is_alive = (written > 1e-8) & (read > 1e-8)
                site.into.balance *= torch.where(is_alive, (written / read).sqrt(), 1.0)
                site.into.balance.clamp_(1 / 16, 16)
                site.into.refresh()
    return {site.into: site.layer.layout.channel_axis for site in sites if site.into is not None}


def _folded_rows(site: LayerCall) -> Tensor:
    rows, factor = site.rows(), site.factor()
    return rows if factor is None else rows * per_row(factor, rows)


def _input_peaks(site: LayerCall) -> Tensor:
    rows = _folded_rows(site).abs()
    grouped = rows.reshape(site.layer.layout.groups, -1, rows.shape[1], rows[0, 0].numel())
    return grouped.amax((1, 3)).flatten()
