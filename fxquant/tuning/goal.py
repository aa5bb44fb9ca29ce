"""What ``quantize`` is asked to reach, and how a candidate stands against that."""

import math
import numbers
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from fxquant.errors import ConfigError
from fxquant.util import randomness
from fxquant.util.copying import structural_copy
from fxquant.util.modes import set_mode

Metric = Callable[[Any], float]  # takes a model


@dataclass(frozen=True)
class Score:
    sqnr: float | None  # None if the outputs cannot be compared
    metric: float | None  # None if there is none, or it is not finite
    has_integers: bool  # a model with every layer in float meets no goal


class Goal:
    def __init__(
        self, min_sqnr: float | None, metric: Metric | None, max_drop: float | None
    ) -> None:
        if (metric is None) != (max_drop is None):
            raise ConfigError(
                "quantize() takes metric and max_drop together: a function that scores a model, "
                "and how far that score may fall."
            )
        if metric is not None and not callable(metric):
            raise ConfigError(
                f"metric is {metric!r}. Give a function that takes a model and returns its score, "
                "where more is better."
            )
        self.min_sqnr, self.max_drop = _number("min_sqnr", min_sqnr), _number("max_drop", max_drop)
        if self.max_drop is not None and self.max_drop < 0:
            raise ConfigError(
                f"max_drop is {max_drop}, and must be 0 or more. If less is better, as with a "
                "loss, negate the metric."
            )
        self.metric = metric
        self.float_metric: float | None = None

    @property
    def is_given(self) -> bool:
        return self.min_sqnr is not None or self.metric is not None

    def score_float_model(self, model: nn.Module) -> None:
        self.float_metric = self.metric_of(model)
        if self.metric is not None and self.float_metric is None:
            raise ConfigError(
                "metric gives NaN or infinity for the float model, so there is no score to keep. "
                "Check the metric and its data."
            )

    def metric_of(self, model: nn.Module) -> float | None:
        """On a copy, which the metric may change, and with the same random numbers each time."""
        if self.metric is None:
            return None
        with randomness.kept(), torch.no_grad():
            result = self.metric(set_mode(structural_copy(model, clone=True), False))
        try:
            value = float(result)
        except (TypeError, ValueError, RuntimeError):  # the last, for a tensor of several values
            raise ConfigError(
                f"metric returned a {type(result).__name__}. Return one number; more is better."
            ) from None
        return value if math.isfinite(value) else None

    def is_met(self, score: Score) -> bool:
        has_integers, shortfall, sqnr = self.rank(score)
        return has_integers and not shortfall and (self.min_sqnr is None or sqnr >= self.min_sqnr)

    def rank(self, score: Score) -> tuple[bool, float, float]:
        """More is nearer. The metric comes first, until it is good enough."""
        margin = 0.0
        if self.float_metric is not None and self.max_drop is not None:
            metric = -math.inf if score.metric is None else score.metric
            margin = min(metric - (self.float_metric - self.max_drop), 0.0)
        return score.has_integers, margin, -math.inf if score.sqnr is None else score.sqnr


def _number(name: str, value: object) -> float | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not math.isfinite(value):
        raise ConfigError(f"{name} is {value!r}. Give a finite number.")
    return float(value)
