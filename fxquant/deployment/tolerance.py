"""Decides whether a runtime's output is one that a correct runtime could give.

A sum that lands near a tie may round either way, and in a deep network such flips spread until two
correct runs have unrelated rounding errors. So no fixed tolerance fits. What stays the same is the
distance from the *centre*, the model without its 8-bit rounding: the runtime may be about as far
from it as the simulation is, or as the simulation with its ties broken in other ways.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

# A fault as large as the rounding noise makes the distance 1.41 times as long.
_MARGIN = 1.25
_DEVIATIONS = 4  # among the correct runs, whose distances vary where there are few values
_FLOAT_TOLERANCE = 2e-3
_ONE_STEP = 0.005  # of the largest value
_MASKED, _INFINITE = 1e4, 1e30
# A slice is judged alone too, since a norm would hide scores among pixel coordinates.
_SLICE_VALUES, _SLICE_MARGIN, _SLICE_TOLERANCE = 32, 4, 0.05

Place = tuple[int, ...]  # an axis and an index on it, or WHOLE
WHOLE: Place = ()


class Verdict(NamedTuple):
    faults: frozenset[Place]  # empty if it agrees
    error: float  # as a share of the output's norm, or of its values if those are integers
    explained: float


def as_real(tensor: Tensor) -> Tensor:
    tensor = tensor.detach().to_dense()
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def is_close(wanted: Tensor, got: Tensor) -> bool:
    """Whether float error explains the difference, so that no other run is needed."""
    return wanted.shape == got.shape and not judge(wanted, got, wanted, [wanted], True).faults


def without_rounding(wanted: Tensor, got: Tensor, step: float) -> Tensor:
    """``got``, less the error that rounding ``wanted`` to that step would explain."""
    if not step or wanted.shape != got.shape:
        return got
    return got - ((wanted / step).round() * step - wanted)


def judge(
    wanted: Tensor,
    got: Tensor,
    centre: Tensor,
    runs: Sequence[Tensor],
    is_early: bool,
    float_error: float = 0.0,
) -> Verdict:
    """``runs`` are correct. Unless ``is_early``, they are enough to show how much they vary."""
    is_open = any(each.shape != wanted.shape for each in (centre, *runs))
    if got.shape != wanted.shape and not (is_open and got.dim() == wanted.dim()):
        return Verdict(frozenset([WHOLE]), math.inf, 0.0)
    if is_open:  # the data decides the size, as with a detector's boxes
        if centre.dim() != wanted.dim():
            centre = wanted
        runs = [run for run in runs if run.dim() == wanted.dim()] or [wanted]
        shapes = (each.shape for each in (wanted, got, centre, *runs))
        common = tuple(slice(min(sizes)) for sizes in zip(*shapes, strict=True))
        wanted, got, centre, *runs = (each[common] for each in (wanted, got, centre, *runs))
    if not wanted.numel():
        return Verdict(frozenset(), 0.0 if got.shape == wanted.shape and not is_open else 1.0, 1.0)
    if not wanted.is_floating_point():
        differing = [run.ne(centre).sum().item() for run in runs]
        if max(differing) < wanted.numel() / 4:
            return _judge_choices(wanted, got, centre, differing, is_early)
    return _judge_amounts(wanted, got, centre, runs, is_early, float_error)


def _judge_choices(
    wanted: Tensor, got: Tensor, centre: Tensor, differing: list[float], is_early: bool
) -> Verdict:
    """For classes and indices, where one wrong value is as wrong as another."""
    allowed = _allowance([count**0.5 for count in differing], is_early) + any(differing)
    is_right = got.ne(centre).sum().item() ** 0.5 <= allowed
    shares = got.ne(wanted).sum().item() / wanted.numel(), max(differing) / wanted.numel()
    return Verdict(frozenset([] if is_right else [WHOLE]), *shares)


def _judge_amounts(
    wanted: Tensor,
    got: Tensor,
    centre: Tensor,
    runs: Sequence[Tensor],
    is_early: bool,
    float_error: float,
) -> Verdict:
    precision = torch.finfo(wanted.dtype).eps if wanted.is_floating_point() else 0.0
    # Masks would swamp every norm, and a NaN of the model's says nothing of the runtime.
    wanted, got = _finite(wanted), _finite(got)
    skipped = wanted.isnan() | ((wanted.abs() >= _MASKED) & (got == wanted))

    def difference(first: Tensor, second: Tensor | float) -> Tensor:
        return (first - second).masked_fill_(skipped, 0).nan_to_num_(_INFINITE)

    centre = _finite(centre)
    centre = torch.where(centre.isnan(), wanted, centre)
    noises = [difference(_finite(run), centre) for run in runs]
    signal, error = difference(wanted, 0.0), difference(got, centre)
    size, distances = _norm(signal), [_norm(noise) for noise in noises]
    tolerance = max(_FLOAT_TOLERANCE, 4 * precision, float_error)
    floor = tolerance * size + _ONE_STEP * signal.abs().max().item() * any(distances)
    if _norm(error) > math.hypot(_allowance(distances, is_early), floor):
        faults = {WHOLE}
    else:
        slack = max(_SLICE_TOLERANCE, tolerance) * signal.abs()
        slack += max(1e-5, 4 * precision) * size / math.sqrt(signal.numel())
        faults = _wrong_slices(error.abs() - slack, noises)
    shares = (_norm(difference(got, wanted)), max(distances))
    return Verdict(frozenset(faults), *(share / size if size else share for share in shares))


def _wrong_slices(excess: Tensor, noises: list[Tensor]) -> set[Place]:
    """Those in which most values are off by far more than that slice's own noise."""
    found: set[Place] = set()
    if excess.dim() < 2 or excess.max() <= 0:
        return found
    for axis, length in enumerate(excess.shape):
        if length > 1 and (count := excess.numel() // length) >= _SLICE_VALUES:
            others = [each for each in range(excess.dim()) if each != axis]
            powers = torch.stack([noise.square().mean(others, keepdim=True) for noise in noises])
            wrong = (excess > _SLICE_MARGIN * powers.amax(0).sqrt()).sum(others)
            found |= {(axis, index) for index in (wrong > count / 2).nonzero().flatten().tolist()}
    return found


def _allowance(distances: list[float], is_early: bool) -> float:
    mean = sum(distances) / len(distances)
    if is_early:
        return max(_MARGIN * mean, *distances)
    spread = math.sqrt(sum((d - mean) ** 2 for d in distances) / max(len(distances) - 1, 1))
    return max(_MARGIN * mean, mean + _DEVIATIONS * spread, *distances)


def _finite(tensor: Tensor) -> Tensor:
    is_wide = tensor.dtype in (torch.float64, torch.int64, torch.int32)
    return tensor.to(torch.float64 if is_wide else torch.float32).clamp(-_INFINITE, _INFINITE)


def _norm(tensor: Tensor) -> float:
    return torch.linalg.vector_norm(tensor, dtype=torch.float64).item()
