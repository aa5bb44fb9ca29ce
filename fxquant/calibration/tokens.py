"""Smoothing factors for a linear layer that ranges each token of its input at run time."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fxquant.calibration import noise
from fxquant.layers.weighted import LayerCall

_POWER = 6  # a norm of this order stands in for a token's largest value
_STRENGTHS = (0.15, 0.3, 0.45, 0.6, 0.75, 0.9)
_WIDEST_SPAN = 2.0**8
_AFTER_FITTING = 0.4  # what fitting its scales and its bias leaves of a weight's noise
_LEAST_GAIN = 10 ** (0.5 / 10)


@dataclass
class Tokens:
    """Sums for each channel. Each token counts alike, however large it is."""

    powers: Tensor  # the squares, and then the powers of `_POWER`

    @classmethod
    def of(cls, call: LayerCall) -> "Tokens | None":
        quantizer = call.layer.quantizer
        if quantizer.format.dynamic_input is None or not quantizer.can_smooth:
            return None
        if call.layer.layout.kind != "linear" or call.input_quantizer is not None:
            return None
        effects = call.input.float().reshape(-1, call.input.shape[-1]) * _gains(call)
        squares = (effects / effects.norm(dim=1, keepdim=True).clamp_min(1e-30)).square_()
        return cls(torch.stack((squares.sum(0), squares.pow(_POWER // 2).sum(0))).cpu().double())

    def __add__(self, other: "Tokens") -> "Tokens":
        return Tokens(self.powers + other.powers)


def _gains(call: LayerCall) -> Tensor:
    norms = call.layer.layout.to_rows(call.weight).float().norm(dim=0)
    return norms.clamp_min(norms.mean() / _WIDEST_SPAN + 1e-20)


def best_factors(call: LayerCall, tokens: Tokens) -> Tensor | None:
    """Those that leave the least noise from rounding both the tokens and the weight."""
    codes, count = call.layer.quantizer.format.dynamic_input, tokens.powers[0].sum()
    assert codes is not None
    if not count > 0:
        return None
    gains, (squares, powers) = _gains(call).cpu().double(), tokens.powers / count
    effects = powers ** (1 / _POWER)
    effects = effects.clamp_min(effects[effects > 0].quantile(0.25))
    candidates = torch.stack([effects**strength / gains for strength in _STRENGTHS])
    candidates /= candidates.median(1, keepdim=True).values
    candidates = torch.cat((torch.ones_like(gains)[None], candidates))
    scaled = candidates.clamp_(1 / _WIDEST_SPAN, _WIDEST_SPAN) * gains
    size = codes.block.last or len(gains)
    reaches, costs = (
        torch.nn.functional.pad(each, (0, -len(gains) % size)).unflatten(1, (-1, size)).sum(2)
        for each in (powers / scaled**_POWER, scaled.square())
    )
    errors = (reaches ** (2 / _POWER) * costs).sum(1) / codes.limits[1] ** 2 / 12
    row_costs = torch.ones(len(call.layer.layout.to_rows(call.weight))).double()
    variances = squares / gains**2 * _AFTER_FITTING
    errors += noise.weight_noises(call, variances, row_costs, candidates.float(), None)
    best = int(errors.argmin())
    return candidates[best].float() if errors[best] * _LEAST_GAIN < errors[0] else None
