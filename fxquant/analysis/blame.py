"""Finds the quantizers that do the most harm, by running the model with only some at work.

The noise at a quantizer itself would not tell: a logarithm further on can make 40 dB into 0.
"""

import functools
import heapq
import math
from collections.abc import Callable, Sequence

from fxquant.analysis.fidelity import Fidelity
from fxquant.analysis.sites import Site
from fxquant.analysis.trials import Trials

_MOST_CULPRITS, _SPLITS_PER_DOUBLING = 3, 3
Blame = tuple[Site, Fidelity]  # with what that site alone leaves of the outputs


def culprits(
    trials: Trials, sites: Sequence[Site], whole: Fidelity, leniency: float, budget: float
) -> list[Blame]:
    """The most harmful site. If it ruins the outputs alone, also others that do.

    The others are sought only while that keeps the number of trials within ``budget``.
    """
    trial = functools.cache(trials.fidelity)

    def only(some: list[Site]) -> Fidelity:
        return trial(frozenset(site.attribute for site in some))

    found: list[Blame] = []
    rest = list(sites)
    while rest and len(found) < _MOST_CULPRITS:
        site = _most_harmful(only, rest, whole)
        alone = only([site])
        if alone.is_ruined(leniency) or not found:
            found.append((site, alone))
        # The remedy for a site puts its layers in float, and their other sites with them.
        mended = {layer for each, _ in found for layer in each.layers}
        rest = [each for each in rest if not mended.issuperset(each.layers)]
        can_afford = trial.cache_info().misses + len(rest).bit_length() + 2 <= budget
        may_have_more = rest and can_afford and alone.is_ruined(leniency)
        if not (may_have_more and (whole := only(rest)).is_ruined(leniency)):
            break
    return found


def _most_harmful(
    only: Callable[[list[Site]], Fidelity], sites: list[Site], whole: Fidelity
) -> Site:
    """Bisects. Noises add up, so a run of one half also tells of the other."""
    noise = _noise(whole)
    while len(sites) > 1:
        middle = len(sites) // 2
        first = only(sites[:middle])
        if first.is_constant or _noise(first) >= noise / 2:
            sites, noise = sites[:middle], _noise(first)
        else:
            sites, noise = sites[middle:], noise - _noise(first)
    return sites[0]


def noise_by_site(trials: Trials, kinds: Sequence[Sequence[Site]]) -> dict[str, float]:
    """The noise that each site adds to the outputs, over their power, by its attribute.

    It halves the noisiest group, starting from ``kinds``, for a number of trials that grows with
    the logarithm of the number of sites. The sites of a group that is left share its noise.
    """
    groups: list[tuple[float, list[str]]] = []  # a heap, with the noise negated
    found: dict[str, float] = {}

    def measure(group: list[str]) -> None:
        noise = math.pow(10, -trials.decibels(frozenset(group)) / 10)
        found.update(dict.fromkeys(group, noise / len(group)))
        if len(group) > 1:
            heapq.heappush(groups, (-noise, group))

    for sites in filter(None, kinds):
        measure([site.attribute for site in sites])
    for _ in range(_SPLITS_PER_DOUBLING * len(found).bit_length()):
        if groups:
            _, group = heapq.heappop(groups)
            measure(group[: len(group) // 2])
            measure(group[len(group) // 2 :])
    return found


def _noise(fidelity: Fidelity) -> float:
    return math.pow(10, -fidelity.margin / 10)
