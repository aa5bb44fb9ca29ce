"""How well quantized outputs follow the float ones, and when they count as ruined."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

_RUINED_DB, _RUINED_CENTRED_DB = 14.0, 6.0
_NO_NOISE_DB = 200.0
_FEWEST_TO_CENTRE = 8  # the spread of fewer values is mostly chance
# Shares of an output's power. Less variation than this is not what the model is for.
_LEAST_SPREAD, _LEAST_RESPONSE = 1e-3, 1e-5
_FEWEST_SAMPLES, _MOST_COLUMNS, _LIVELY, _LOST_DB = 4, 32, 0.05, 3.0  # to judge one output alone
_CONSTANT = 0.05  # the share of float's response to the input that is left


@dataclass(frozen=True)
class Fidelity:
    decibels: float  # the SQNR
    centred_decibels: float  # with the outputs' mean taken out, which would pass for signal
    is_constant: bool = False  # float responds to the input, and the quantized model does not

    @property
    def margin(self) -> float:
        """In dB, above the level at which outputs count as ruined."""
        return min(self.decibels - _RUINED_DB, self.centred_decibels - _RUINED_CENTRED_DB)

    def is_ruined(self, leniency: float = 0.0) -> bool:
        return self.is_constant or self.margin < -leniency

    @property
    def is_plainly_ruined(self) -> bool:
        """By the SQNR alone. The other signs need more samples than two to be trusted."""
        return self.decibels < _RUINED_DB

    @property
    def rank(self) -> tuple[bool, float]:
        """The worst sorts first."""
        return not self.is_constant, self.margin

    def __str__(self) -> str:
        if self.centred_decibels > self.decibels - 3:
            return f"{self.decibels:.1f} dB"
        return f"{self.decibels:.1f} dB, or {self.centred_decibels:.1f} dB without their mean"


def worst_fidelity(
    exact: Sequence[Sequence[Tensor]], rounded: Sequence[Sequence[Tensor]]
) -> Fidelity | None:
    """Of the worst output, given the outputs of several calls. None if no shapes agree."""
    pooled: dict[object, list[tuple[Tensor, Tensor]]] = {}
    for wanted, got in zip(exact, rounded, strict=True):
        for index, (a, b) in enumerate(zip(wanted, got, strict=False)):
            if a.shape == b.shape and a.numel():
                pooled.setdefault((index, a.shape[1:]), []).append((_rows(a), _rows(b)))
    found = (_fidelity(*map(torch.cat, zip(*pairs, strict=True))) for pairs in pooled.values())
    return min(found, key=lambda each: each.rank, default=None)


def worst_decibels(
    exact: Sequence[Sequence[Tensor]], rounded: Sequence[Sequence[Tensor]]
) -> float | None:
    """The worst output's SQNR: over all calls, or of its median sample if that is lower.

    None if no shapes agree.
    """
    powers: dict[int, list[Tensor]] = {}
    for wanted, got in zip(exact, rounded, strict=True):
        for index, (a, b) in enumerate(zip(wanted, got, strict=False)):
            if a.shape == b.shape and a.numel():
                powers.setdefault(index, []).append(row_powers(a, b))
    outputs = [torch.cat(each) for each in powers.values()]
    pairs = (pair for rows in outputs for pair in (rows.sum(0), rows.median(0).values))
    return min((decibels(*pair.tolist()) for pair in pairs), default=None)


def row_powers(exact: Tensor, rounded: Tensor) -> Tensor:
    """For each row, the sums of squares of signal and noise, without masked values: (rows, 2)."""
    exact, rounded = _unmasked(_rows(exact), _rows(rounded))
    unit = exact.abs().max().clamp_min(1e-30)  # or the squares might overflow
    norms = torch.stack([(x / unit).norm(dim=1) for x in (exact, rounded - exact)], dim=1)
    return (norms.cpu().double() * unit.item()).square().nan_to_num(math.inf, math.inf)


def decibels(signal: float, noise: float) -> float:
    """Always finite, so that it can be stored and drawn."""
    if not noise:
        return _NO_NOISE_DB
    return min(10 * math.log10(max(signal / noise, 1e-20)), _NO_NOISE_DB)


def _unmasked(exact: Tensor, rounded: Tensor) -> tuple[Tensor, Tensor]:
    """With zeros where the float output is masked, as logits are by minus infinity or the like."""
    if exact.abs().max() < 1e9:
        return exact, rounded
    is_masked = ~exact.isfinite() | ((exact.abs() >= 1e9) & exact.isclose(rounded, rtol=1e-6))
    return exact.masked_fill(is_masked, 0), rounded.masked_fill(is_masked, 0)


def _rows(x: Tensor) -> Tensor:
    x = x.to_dense()
    x = torch.view_as_real(x.resolve_conj()) if x.is_complex() else x
    return x.float().reshape(len(x) if x.dim() else 1, -1)


def _fidelity(exact: Tensor, rounded: Tensor) -> Fidelity:
    """Medians over the samples, so that one huge sample cannot speak for all."""
    exact, rounded = _unmasked(exact, rounded)
    if (largest := exact.abs().max()) >= 1e9:  # the squares would overflow
        exact, rounded = exact / largest, rounded / largest
    whole = _of_all(exact, rounded)
    columns = (_of_all(exact[:, [i]], rounded[:, [i]]) for i in _small_columns(exact))
    lost = [column for column in columns if column.decibels < _LOST_DB]
    return min([whole, *lost], key=lambda each: each.rank)


def _small_columns(exact: Tensor) -> list[int]:
    """Of a few outputs in different units, such as a price and a rate, those that others drown."""
    if len(exact) < _FEWEST_SAMPLES or not 1 < exact.shape[1] <= _MOST_COLUMNS:
        return []
    power, response = (rows.square().median(0).values for rows in (exact, exact.diff(dim=0)))
    if response.mean() < _LIVELY * power.mean() or exact.sum(1).allclose(exact.new_ones(()), 1e-3):
        return []  # it hardly responds, or its small values are probabilities of unlikely classes
    is_small = (power < _LEAST_SPREAD * power.mean()) & (response > _LIVELY * power) & (power > 0)
    return is_small.nonzero().flatten().tolist()


def _of_all(exact: Tensor, rounded: Tensor) -> Fidelity:
    signal = power = _power(exact)
    if exact.numel() >= _FEWEST_TO_CENTRE:
        signal = max(_power(exact - exact.mean(1).median()), _LEAST_SPREAD * power)
    noise = _power(rounded - exact)
    if not noise or not signal:
        return Fidelity(_NO_NOISE_DB, _NO_NOISE_DB)
    is_constant = False
    if len(exact) > 1 and exact.numel() >= _FEWEST_TO_CENTRE:
        wanted, got = _power(exact.diff(dim=0)), _power(rounded.diff(dim=0))
        is_constant = wanted > _LEAST_RESPONSE * power and got < _CONSTANT * wanted
    plain, centred = (10 * math.log10(max(each / noise, 1e-20)) for each in (power, signal))
    return Fidelity(plain, centred, is_constant)


def _power(rows: Tensor) -> float:
    return rows.square().mean(1).nan_to_num(math.inf, math.inf).median().item()
