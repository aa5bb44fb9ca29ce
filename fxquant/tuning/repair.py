"""Tries remedies until a goal is met, the cheapest first, and gives back the needless ones."""

import bisect
import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Literal

from fxquant.spec.config import Config
from fxquant.tuning.candidates import Candidates
from fxquant.tuning.outcome import Step
from fxquant.tuning.remedies import Kind, Remedy, applied, ranked

_METHODS: tuple[Literal["mse", "percentile", "minmax"], ...] = ("mse", "minmax", "percentile")
_LEAST_GAIN_DB = 0.2  # less is chance
_MOST_SINGLE_TRIES = 6


class Repair:
    """Its config is ``base`` with ``remedies``. Each candidate is built and scored in full."""

    def __init__(self, candidates: Candidates, config: Config) -> None:
        self.candidates, self.goal = candidates, candidates.goal
        self.given = self.base = config
        self.remedies: list[Remedy] = []
        self.steps: list[Step] = []
        self._note("start", config)

    @property
    def config(self) -> Config:
        return applied(self.base, self.remedies)

    @property
    def is_done(self) -> bool:
        return self.candidates.meets_goal(self.config)

    def run(self) -> None:
        if not self.candidates.score(self.given).has_integers:
            return
        has_ranges = any(row.quantizers for row in self.candidates.built(self.given).listing.rows)
        for method in _METHODS:
            if has_ranges and method != self.given.range_method and not self.is_done:
                self._try_base(method, dataclasses.replace(self.base, range_method=method))
        if not (self.base.refine or self.is_done):
            self._try_base("refine", dataclasses.replace(self.base, refine=True))
        stages = [(len(self.steps), self.config, list(self.remedies))]
        for kind in Kind:
            if not self.is_done:
                self._try_layers(kind)
                stages.append((len(self.steps), self.config, list(self.remedies)))
        if not self.is_done:  # a remedy that was kept on trust may have done harm
            count, _, self.remedies = max(
                stages, key=lambda stage: self.goal.rank(self.candidates.score(stage[1]))
            )
            for step in self.steps[count:]:
                step["kept"] = False
        elif self.remedies:
            self._give_back()

    def _try_base(self, remedy: str, base: Config) -> None:
        is_kept = self._helps(base)
        self._note(remedy, base, is_kept=is_kept)
        if is_kept:
            self.base = base

    def _try_layers(self, kind: Kind) -> None:
        if not (options := ranked(self.candidates.built(self.config), kind)):
            return
        count = self._fewest(self.remedies, options, self._guess(options))
        chosen = options[:count]
        config = applied(self.base, [*self.remedies, *chosen])
        # More bits may help only once another layer is in float, so they stay until then.
        is_kept = kind is not Kind.FLOAT or self._helps(config)
        self._note(kind.value, config, chosen, is_kept)
        if is_kept:
            self.remedies += chosen

    def _helps(self, config: Config) -> bool:
        *new, new_sqnr = self.goal.rank(self.candidates.score(config))
        *old, old_sqnr = self.goal.rank(self.candidates.score(self.config))
        is_nearer = (*new, new_sqnr) > (*old, old_sqnr + _LEAST_GAIN_DB)
        return is_nearer or self.candidates.meets_goal(config)

    def _guess(self, options: Sequence[Remedy]) -> int:
        """How many of them it takes, if noises add up."""
        sqnr = self.candidates.score(self.config).sqnr
        if self.goal.min_sqnr is None or sqnr is None:
            return 1
        excess = 10 ** (-sqnr / 10) - 10 ** (-self.goal.min_sqnr / 10)
        gains = list(itertools.accumulate(remedy.gain for remedy in options))
        return min(bisect.bisect_left(gains, excess) + 1, len(options))

    def _fewest(self, kept: Sequence[Remedy], options: Sequence[Remedy], guess: int) -> int:
        """How many of ``options`` meet the goal, beside ``kept``. All, if even they do not."""

        def is_enough(count: int) -> bool:
            return self.candidates.meets_goal(applied(self.base, [*kept, *options[:count]]))

        return least_count(is_enough, guess, len(options))

    def _give_back(self) -> None:
        before = self.remedies
        for kind in reversed(Kind):  # first the remedies that gained least, many at a time
            floats = {r.layer for r in self.remedies if r.kind is Kind.FLOAT}
            own = [r for r in self.remedies if r.kind is kind]
            own = sorted(own, key=lambda remedy: -remedy.gain)
            if kind is not Kind.FLOAT:
                own = [remedy for remedy in own if remedy.layer not in floats]
            others = [r for r in self.remedies if r.kind is not kind]
            self.remedies = [*others, *own[: self._fewest(others, own, len(own))]]
        kinds = list(Kind)
        dearest = sorted(self.remedies, key=lambda r: (kinds.index(r.kind), r.cost), reverse=True)
        for remedy in dearest[:_MOST_SINGLE_TRIES]:
            rest = [each for each in self.remedies if each != remedy]
            if self.candidates.meets_goal(applied(self.base, rest)):
                self.remedies = rest
        settings = []
        for key in ("refine", "range_method"):
            base = dataclasses.replace(self.base, **{key: getattr(self.given, key)})
            if base != self.base and self.candidates.meets_goal(applied(base, self.remedies)):
                self.base = base
                settings.append(key)
        floats = {remedy.layer for remedy in self.remedies if remedy.kind is Kind.FLOAT}
        returned = [r for r in before if r not in self.remedies and r.layer not in floats]
        if settings or returned:
            self._note("give_back", self.config, returned, settings=settings)

    def _note(
        self,
        remedy: str,
        config: Config,
        layers: Sequence[Remedy] = (),
        is_kept: bool = True,
        settings: Sequence[str] = (),
    ) -> None:
        score, names = self.candidates.score(config), dict.fromkeys(r.layer for r in layers)
        self.steps.append(
            {
                "remedy": remedy,
                "layers": list(names),
                "settings": list(settings),
                "sqnr": score.sqnr,
                "metric": score.metric,
                "kept": is_kept,
            }
        )


def least_count(is_enough: Callable[[int], bool], guess: int, most: int) -> int:
    """The least count that is enough, or ``most``. A good guess makes it quick.

    It gallops from the guess, and then bisects. Even where more is not always better, a result
    below ``most`` has been seen to be enough.
    """
    low, high, stride = -1, most + 1, 1  # too few, and enough
    count = guess
    while high - low > 1:
        if is_enough(count):
            high = count
        else:
            low = count
        if low < 0:
            count = max(high - stride, 0)
        elif high > most:
            count = min(low + stride, most)
        else:
            count = (low + high) // 2
        stride *= 4
    return min(high, most)
