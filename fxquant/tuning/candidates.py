"""Builds the calibrated model that a config stands for, and scores it."""

import functools
import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from rich.console import Console
from torch import nn

from fxquant.analysis.op_rows import Listing, list_ops
from fxquant.analysis.trials import Incomparable, Trials
from fxquant.calibration import calibrate
from fxquant.calibration.refinement import refine
from fxquant.errors import CalibrationError
from fxquant.match.patterns import Pattern
from fxquant.preparation.prepare import auto_prepare
from fxquant.prepared.parts import parts_of
from fxquant.spec.config import Config
from fxquant.spec.targets import Target
from fxquant.tuning.data import Data
from fxquant.tuning.goal import Goal, Score
from fxquant.util import randomness
from fxquant.util.modes import set_mode


@dataclass
class Job:
    """All but the config."""

    model: nn.Module
    data: Data
    example_inputs: Any
    target: str | os.PathLike[str] | Target
    patterns: Sequence[Pattern]


class Candidate:
    """The same job and config always give the same model."""

    def __init__(self, job: Job, config: Config) -> None:
        self.config, self.data = config, (data := job.data)
        self.prepared = prepared = set_mode(
            auto_prepare(job.model, job.example_inputs, job.target, config, job.patterns, True),
            False,
        )
        self.parts = parts_of(prepared, "quantize")
        # A selector can name only these ops, and none of a graph that a later call builds.
        variants = (each for region in self.parts.regions.values() for each in region.variants)
        self.op_names = {row.name for variant in variants for row in variant.rows}
        fit = functools.partial(
            calibrate, prepared, forward=data.forward, method=config.range_method
        )
        with randomness.kept():
            fit(data.fitted, check_accuracy=False)
            if data.held_out:  # a branch that only they reach would have no ranges
                fit(data.held_out, check_accuracy=False, only_missing=True)
            if config.refine:
                refine(prepared, data.fitted, data.forward)

    @functools.cached_property
    def trials(self) -> Trials:
        """Raises ``Incomparable``."""
        return Trials(self.prepared, self.data.calls(), thins=True)

    @functools.cached_property
    def listing(self) -> Listing:
        return list_ops(self.parts)


@dataclass
class Candidates:
    """Remembers each config's score, and the last model alone."""

    job: Job
    goal: Goal
    scores: list[tuple[Config, Score]] = field(default_factory=list)
    latest: Candidate | None = None
    incomparable: str | None = None  # why some score has no SQNR

    def built(self, config: Config) -> Candidate:
        if self.latest is None or not _is_same(self.latest.config, config):
            self.latest = None  # its memory is free for the next
            self.latest = Candidate(self.job, config)
        return self.latest

    def score(self, config: Config) -> Score:
        for known, score in self.scores:
            if _is_same(known, config):
                return score
        candidate = self.built(config)
        has_integers = any(row.weight_bits for row in candidate.listing.rows)
        score = Score(self._sqnr(candidate), self.goal.metric_of(candidate.prepared), has_integers)
        self.scores.append((config, score))
        if self.goal.is_given:
            _show_progress(len(self.scores), score)
        return score

    def meets_goal(self, config: Config) -> bool:
        return self.goal.is_met(self.score(config))

    def _sqnr(self, candidate: Candidate) -> float | None:
        try:
            return candidate.trials.decibels()
        except Incomparable as error:
            if self.goal.min_sqnr is not None and not self.scores:
                raise CalibrationError(
                    f"The model has no SQNR to hold against min_sqnr, because {error}. Give a "
                    "forward= that returns its float outputs, or metric= and max_drop=."
                ) from error
            self.incomparable = str(error)
            return None


def _show_progress(count: int, score: Score) -> None:
    """A search can take long enough to look like a hang."""
    figures = [] if score.sqnr is None else [f"SQNR {score.sqnr:.1f} dB"]
    figures += [] if score.metric is None else [f"metric {score.metric:.5g}"]
    logging.getLogger("fxquant").info(line := f"Candidate {count}: {', '.join(figures)}")
    if (console := Console(stderr=True)).is_terminal or console.is_jupyter:
        console.out(line, highlight=False)


def _is_same(first: Config, second: Config) -> bool:
    """Later overrides win, so their order counts too."""
    return first == second and list(first.overrides) == list(second.overrides)
