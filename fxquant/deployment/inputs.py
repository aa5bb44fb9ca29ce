"""Makes inputs like the example that fill the calibrated ranges, whatever the example holds."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fxquant.deployment.call import Call
from fxquant.deployment.simulation import Round, Rounding, Simulation, range_of
from fxquant.layers.integer import FixedQuantizer, IntegerLayer

Interval = tuple[float, float]
_MASKED = 1e9  # a value of this size stands for infinity
_SPECIAL_TOKENS = 4  # the first ids often mean padding, and a model may need those in their places
_FITTING_ROUNDS = 3
_FILLED = 0.2  # the misfit at which an input fills its quantizer's range well enough


class _Reached(BaseException):
    """Ends a run at the quantizer that was looked for. No ``except`` of the model's stops it."""


class _Sighting(NamedTuple):
    position: int  # among the calls of quantizers
    seen: Interval
    wanted: Interval

    @property
    def misfit(self) -> float:
        """0 if the values fill the range, and 1 if they are nowhere near it."""
        (low, high), (first, last) = self.seen, self.wanted
        overlap, union = min(high, last) - max(low, first), max(high, last) - min(low, first)
        return 1 - overlap / union if math.isfinite(union) else math.inf


class Inputs:
    """Draws from a generator of its own, so that each export is judged alike."""

    def __init__(self, simulation: Simulation, example: Call) -> None:
        self.generator, self.example = torch.Generator().manual_seed(0), example
        tensors = example.tensors[: len(example.tensors) - len(example.state)]
        scout = simulation.twin()
        self.intervals = {
            index: self._interval(scout, index)
            for index, tensor in enumerate(tensors)
            if tensor.is_floating_point() and tensor.numel()
        }
        self.vocabularies = self._vocabularies(scout, tensors)
        self.count = len(tensors)

    def drawn(self, like: Call, is_flat: bool = False, only_floats: bool = False) -> Call:
        """Bell-shaped, as most data is; or flat, which reaches the ends of each range."""
        tensors = like.tensors
        for index, x in enumerate(tensors[: self.count]):
            if index in self.intervals:
                tensors[index] = self._floats(x, self.intervals[index], is_flat)
            elif x.is_complex():
                noise = torch.randn(x.shape, generator=self.generator, dtype=x.dtype)
                tensors[index] = noise * (x.abs().mean().item() or 1)
            elif x.numel() and not only_floats:
                tensors[index] = self._integers(x, self.vocabularies.get(index), is_flat)
        return like.with_tensors(tensors)

    def near(self, call: Call) -> Call:
        """So like ``call`` that a fault shows on both, and so unlike that a tie does not."""

        def mixed(index: int, x: Tensor, other: Tensor) -> Tensor:
            if index in self.intervals:
                is_mark = (x == 0) & x.any()  # such as of a missing value
                return torch.where(is_mark | (x == other), x, x.lerp(other, 0.05))
            if index in self.vocabularies or _is_image(x):
                return torch.where(torch.rand(x.shape, generator=self.generator) < 0.1, other, x)
            return x

        pairs = zip(call.tensors, self.drawn(call).tensors, strict=True)
        return call.with_tensors(mixed(index, *pair) for index, pair in enumerate(pairs))

    def _floats(self, x: Tensor, interval: Interval, is_flat: bool) -> Tensor:
        if is_flat:
            shares = torch.rand(x.shape, generator=self.generator)
        else:
            shares = torch.randn(x.shape, generator=self.generator).div_(7).add_(0.5).clamp_(0, 1)
        values = shares.mul_(interval[1] - interval[0]).add_(interval[0]).to(x.dtype)
        return torch.where(x.abs() < _MASKED, values, x)

    def _integers(self, x: Tensor, vocabulary: int | None, is_flat: bool) -> Tensor:
        if vocabulary is not None or _is_image(x):
            end = vocabulary or 256
            start = _SPECIAL_TOKENS if vocabulary and vocabulary > 4 * _SPECIAL_TOKENS else 0
            return torch.randint(start, end, x.shape, generator=self.generator).to(x.dtype)
        values = set(x.unique().tolist())
        if not values <= {0, 1}:  # indices or lengths, whose values may be the only valid ones
            return x.flatten().roll(1 + is_flat).view(x.shape)
        if len(values) == 1 and x.dim() > 1 and is_flat:  # a mask that hides nothing gets padding
            x = x.clone()
            x[..., x.shape[-1] - x.shape[-1] // 4 :] = not values.pop()
        return x

    def _interval(self, scout: Simulation, index: int) -> Interval:
        """The values of an input that fill the range of the first quantizer that they reach.

        Preprocessing may lie between the two, so it is fitted as a straight line, a few times.
        """
        x = self.example.tensors[index]
        plain = x[x.abs() < _MASKED].float()
        low, high = map(float, plain.aminmax()) if plain.numel() else (0.0, 0.0)
        best = interval = (low, high) if low < high else (min(low, 0), max(high, 0) + 1)
        first = self._sight(scout, index, torch.full_like(x, math.nan), None)
        least = math.inf
        for _ in range(_FITTING_ROUNDS + 1 if first else 0):
            trial = self._floats(x, interval, is_flat=True)
            sighting = first and self._sight(scout, index, trial, first.position)
            if sighting is None:
                break
            if x.numel() == 1 and sighting.seen[0] == trial.item():
                return sighting.wanted
            if sighting.misfit < least - 0.05:
                best, least = interval, sighting.misfit
            (low, high), (start, end) = sighting.seen, map(float, trial.aminmax())
            if least < _FILLED or not 0 < high - low < math.inf:
                break
            slope = (end - start) / (high - low)
            bottom, top = (start + (edge - low) * slope for edge in sighting.wanted)
            if (interval := (bottom, top)) and not max(-bottom, top) < _MASKED:
                break
        return best

    def _sight(
        self, scout: Simulation, index: int, x: Tensor, position: int | None
    ) -> _Sighting | None:
        """What reaches the quantizer at a position, or else the first one that gets a NaN."""
        tensors, count = self.example.tensors, 0
        tensors[index] = x

        def watch(quantizer: FixedQuantizer, value: Tensor, usual: Round) -> Tensor:
            nonlocal count
            if count == position or (position is None and value.isnan().any()):
                low, high = map(float, value.aminmax())
                raise _Reached(_Sighting(count, (low, high), range_of(quantizer)))
            count += 1
            return usual(value)

        try:
            if scout.quantizers:
                scout.attempt(self.example.with_tensors(tensors), Rounding(watch))
        except _Reached as reached:
            return reached.args[0]
        return None

    def _vocabularies(self, scout: Simulation, tensors: list[Tensor]) -> dict[int, int]:
        """For each input that an embedding looks up as it is, the embedding's count of rows."""
        waiting = {i: x for i, x in enumerate(tensors) if x.dtype in (torch.int32, torch.int64)}
        found: dict[int, int] = {}

        def note(layer: IntegerLayer, ids: Tensor) -> None:
            for index, x in waiting.items():
                if index not in found and x.numel() and ids.flatten().equal(x.flatten().to(ids)):
                    found[index] = len(layer.codes)
                    break
            if len(found) == len(waiting):
                raise _Reached

        scout.control.on_lookup = note
        try:
            if waiting:
                scout.attempt(self.example)
        except _Reached:
            pass
        return found


def _is_image(x: Tensor) -> bool:
    return x.dtype is torch.uint8 and x.dim() > 2 and x.numel() > 0 and x.max().item() != 1
