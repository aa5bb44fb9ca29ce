"""Chooses other values for the axes that a file declares free."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from fxquant.deployment import key_values
from fxquant.deployment.call import Call, Capture, Condition

_LARGEST = 2**16  # beyond it lie only the limits of torch's own kernels
Place = tuple[int, int]  # an input, and an axis of it


class Axis(NamedTuple):
    """The places, by input and axis, that have one name and so one size."""

    name: str
    size: int
    places: tuple[Place, ...]


Sizes = dict[Axis, int]


def free_axes(example: Call, capture: Capture) -> list[Axis]:
    tensors = example.tensors
    groups: dict[tuple[str, int], list[tuple[int, int]]] = defaultdict(list)
    by_symbol: dict[object, tuple[str, int]] = {}  # the capture has found these to be equal
    total = _total_length(example)
    for place, name in capture.names.items():
        if total is not None and place == total[0]:
            continue
        key = name, tensors[place[0]].shape[place[1]]
        groups[by_symbol.setdefault(capture.symbols.get(place, place), key)].append(place)
    return [Axis(name, size, tuple(places)) for (name, size), places in groups.items()]


def resized(call: Call, sizes: Sizes) -> Call:
    tensors = call.tensors

    def resize(place: Place, size: int) -> None:
        index, dim = place
        if old := tensors[index].shape[dim]:
            tensors[index] = tensors[index].index_select(dim, torch.arange(size) % old)

    for axis, size in sizes.items():
        for place in axis.places:
            resize(place, size)
    if (total := _total_length(call)) is not None:
        resize(total[0], sum(tensors[index].shape[dim] for index, dim in total[1:]))
    return call.with_tensors(tensors)


def without_ones(call: Call, axes: Sequence[Mapping[int, str]]) -> Call:
    """With 2 for each free size of 1, which torch and models treat as a special case."""
    names = {(i, axis): name for i, free in enumerate(axes) for axis, name in free.items()}
    ones = {axis: 2 for axis in free_axes(call, Capture(names, {}, [])) if axis.size == 1}
    return resized(call, ones) if ones else call


def _total_length(call: Call) -> tuple[Place, Place, Place] | None:
    """The axis of a decoder's mask, and the two whose sum it is: the cache's and the tokens'."""
    tensors = call.tensors
    caches = key_values.caches_in(call.args, call.kwargs)
    grown = (t for each in caches for name, t in each.tensors.items() if key_values.grows(name))
    if (past := next(grown, None)) is None:
        return None
    lengths = {(i, 1): t.shape[1] for i, t in enumerate(tensors) if t.dim() in (2, 3)}
    for index in key_values.of_encoder(call.args, call.kwargs):
        lengths.pop((index, 1), None)
    cache = next(index for index, tensor in enumerate(tensors) if tensor is past), 2
    for tokens, mask in itertools.permutations(lengths, 2):
        if tensors[mask[0]].dim() == 2 and lengths[mask] == past.shape[2] + lengths[tokens]:
            return mask, cache, tokens
    return None


def describe(sizes: Sizes) -> str:
    return " and ".join(f"{axis.name} {size}" for axis, size in sizes.items())


def larger_and_smaller(size: int, is_costly: bool) -> list[list[int]]:
    """Two lists, best first. A model may take only some sizes, such as multiples of its stride."""
    larger = [size + (1 << power) for power in range(7) if 1 << power < size]
    if not is_costly:  # far off, and odd if the example's is even
        larger.insert(0, size + (size // 2 | 1))
    smaller = [1] * (size <= 8) + [size // 2, size // 64 * 32, size - 1]
    return [[*larger, 2 * size], [each for each in dict.fromkeys(smaller) if 0 < each < size]]


def beyond_conditions(axes: list[Axis], capture: Capture) -> Iterator[tuple[Condition, Sizes]]:
    """For each thing that the capture took for granted, the nearest sizes at which it is false.

    Most are harmless, such as torch's tests for a size of 1. Only a run can tell.
    """
    spatial = [axis for axis in axes if all(dim for _, dim in axis.places)]
    directions = [[axis] for axis in axes] + [spatial] * (len(spatial) > 1)
    for condition in {each.test: each for each in reversed(capture.conditions)}.values():
        for moved in directions:
            if (size := _nearest_breach(condition, moved, axes, capture)) is not None:
                yield condition, dict.fromkeys(moved, size)


def far_beyond(axes: list[Axis], capture: Capture) -> Iterator[tuple[Condition, Sizes]]:
    """In ``if h > 20 and w > 40`` the capture sees only the first test. These sizes meet both."""
    users = (pair for pair in beyond_conditions(axes, capture) if pair[0].source)
    for condition, nearest in users:
        size = max(nearest.values())
        is_larger = size > min(axis.size for axis in nearest)
        for each in (size, 2 * size, 4 * size) if is_larger else (size, size // 2 + 1):
            yield condition, dict.fromkeys(axes, each)
            yield condition, {axis: each for axis in axes if all(dim for _, dim in axis.places)}


def holds(condition: Condition, sizes: Sizes, axes: list[Axis], capture: Capture) -> bool:
    # Slow to import, and torch.export has done so by now.
    import sympy  # type: ignore[import-untyped]

    values = {
        capture.symbols[place]: sympy.Integer(sizes.get(axis, axis.size))
        for axis in axes
        for place in axis.places
        if place in capture.symbols
    }
    try:
        return condition.test.xreplace(values) is not sympy.false
    except (ArithmeticError, AssertionError, TypeError, ValueError):  # no model runs at that size
        return True


def _nearest_breach(
    condition: Condition, moved: list[Axis], axes: list[Axis], capture: Capture
) -> int | None:
    symbols = {capture.symbols.get(place) for axis in moved for place in axis.places}
    if not symbols & condition.test.free_symbols:
        return None

    def holds_at(size: int) -> bool:
        return holds(condition, dict.fromkeys(moved, size), axes, capture)

    start = max(axis.size for axis in moved)
    named = [abs(int(n)) for n in condition.test.atoms() if getattr(n, "is_Integer", False)]
    if condition.source and len(condition.test.free_symbols) > 1:  # such as h == 2 * w
        sizes = [axis.size for axis in axes]
        named += [n for size in sizes for k in (1, *named) if k for n in (size * k, size // k)]
    near = sorted({start + 1, start + 2, start - 1, 1, *named}, key=lambda n: abs(n - start))
    if size := next((n for n in near if 0 < n <= _LARGEST and not holds_at(n)), None):
        return size
    if holds_at(_LARGEST):
        return None
    good, bad = start, _LARGEST
    while bad - good > 1:
        middle = (good + bad) // 2
        good, bad = (middle, bad) if holds_at(middle) else (good, middle)
    return bad
