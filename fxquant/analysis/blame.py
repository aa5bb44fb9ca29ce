"""Finds the quantizers that do the most harm, by running the model with only some at work.

The noise at a quantizer itself would not tell: a logarithm further on can make 40 dB into 0.
"""

import heapq
import math
from collections.abc import Sequence

from fxquant.analysis.fidelity import Fidelity
from fxquant.analysis.sites import Site
from fxquant.analysis.trials import Trials

_MOST_CULPRITS = 3
_SPARE_SPLITS = 3  # beyond those that the first culprit takes


def culprits(trials: Trials, sites: Sequence[Site], whole: Fidelity) -> list[tuple[Site, Fidelity]]:
    """The worst site, and others that would ruin the outputs alone, with what each alone leaves.

    The most harmful group is halved again and again, so the runs grow with the log of the sites.
    """
    found: list[tuple[Site, Fidelity]] = []
    groups = [(whole.rank, 0, len(sites), whole)] if sites else []
    splits_left = math.ceil(math.log2(len(sites) or 1)) + _SPARE_SPLITS
    while groups and len(found) < _MOST_CULPRITS:
        _, start, end, fidelity = heapq.heappop(groups)
        if found and not fidelity.is_ruined:
            break
        while end - start > 1 and (splits_left > 0 or not found):
            halves, middle, splits_left = [], (start + end) // 2, splits_left - 1
            for first, last in ((start, middle), (middle, end)):
                part = trials.fidelity({site.attribute for site in sites[first:last]})
                halves.append((part.rank, first, last, part))
            (_, start, end, fidelity), other = sorted(halves)
            heapq.heappush(groups, other)
        if end - start == 1 and (fidelity.is_ruined or not found):
            found.append((sites[start], fidelity))
    return found
