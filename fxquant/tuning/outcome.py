"""``Outcome``: what ``quantize`` did, and what came of it."""

import copy
import dataclasses
import math
from dataclasses import dataclass
from typing import Any, TypedDict

from torch import nn

from fxquant.errors import ModelError
from fxquant.prepared.parts import own_parts, parts_of
from fxquant.spec.config import Config
from fxquant.util import terminal

_KEY = "outcome"  # in a converted model's recipe, which is plain data
_MOST_NAMES = 4
_REMEDIES = {
    "start": "as configured",
    "mse": "mse ranges",
    "minmax": "minmax ranges",
    "percentile": "percentile ranges",
    "refine": "refine",
    "bits": "more bits",
    "wide_activations": "wide activations",
    "float": "float",
    "give_back": "given back",
}


class Step(TypedDict):
    """docs/quantize.md says what each field means."""

    remedy: str
    layers: list[str]
    settings: list[str]
    sqnr: float | None
    metric: float | None
    kept: bool


@dataclass(frozen=True, repr=False)
class Outcome:
    """What ``quantize`` did to one model. It prints as a table, and raises nothing.

    Args:
        config: With it, ``quantize`` makes the same model from the same data.
        sqnr: Of the worst output on the held-out data, in dB. None if none can be compared.
        metric: The result's score, if a metric was given.
        float_metric: The float model's.
        min_sqnr: The goal, as it was given.
        max_drop: Likewise.
        goal_met: None if there was no goal.
        integer_mac_share: Of the weighted layers' multiply-accumulates, those in integer kernels.
            None if the data gave no example to count on.
        integer_weight_share: Of the weights, those stored as integers.
        fitted_samples: How many it calibrated on.
        held_out_samples: How many it judged on. With none, it judged on the others.
        candidates: How many configs it tried.
        steps: The remedies, in the order in which it tried them, each with its figures.

    Example:
        >>> import torch, fxquant
        >>> converted = fxquant.quantize(torch.nn.Linear(4, 2), [torch.randn(64, 4)], min_sqnr=10)
        >>> fxquant.Outcome.of(converted).goal_met
        True
    """

    config: Config
    sqnr: float | None
    metric: float | None
    float_metric: float | None
    min_sqnr: float | None
    max_drop: float | None
    goal_met: bool | None
    integer_mac_share: float | None
    integer_weight_share: float
    fitted_samples: int
    held_out_samples: int
    candidates: int
    steps: list[Step]

    @classmethod
    def of(cls, converted: nn.Module) -> "Outcome":
        """Return the record that a model carries.

        Args:
            converted: What ``quantize`` returned, or a copy or a pickle of that.

        Raises:
            ModelError: The model does not come from ``quantize``.
        """
        modules = converted.modules() if isinstance(converted, nn.Module) else ()
        parts = next(filter(None, map(own_parts, modules)), None)
        if parts is None or _KEY not in parts.recipe:
            raise ModelError(
                f"This {type(converted).__name__} has no record of a call of quantize(). Pass "
                "what fxquant.quantize(model, loader) returns."
            )
        data: Any = copy.deepcopy(parts.recipe[_KEY])
        return cls(**data | {"config": Config(**data["config"])})

    def to_dict(self) -> dict[str, Any]:
        """The same as plain data, fit for JSON."""
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return copy.deepcopy(fields | {"config": self.config.to_dict()})

    def __repr__(self) -> str:
        verdict = {None: "", True: "Goal met. ", False: "Goal not met. "}[self.goal_met]
        samples = f"judged on {self.held_out_samples} others"
        if not self.held_out_samples:
            samples = "and judged on the same"
        lines = [
            f"{verdict}{figures(self)}.",
            f"In integers: {shares(self)}.",
            f"Calibrated on {self.fitted_samples} samples, {samples}.",
        ]
        if len(self.steps) > 1:
            header = ("step", "SQNR (dB)", "" if self.max_drop is None else "metric", "")
            lines.append(terminal.as_text(terminal.table(header, map(step_cells, self.steps))))
        return "\n".join(lines)


def attach(outcome: Outcome, converted: nn.Module) -> None:
    parts_of(converted, "quantize").recipe[_KEY] = outcome.to_dict()


def figures(outcome: Outcome) -> str:
    text = "SQNR unknown" if outcome.sqnr is None else f"SQNR {outcome.sqnr:.1f} dB"
    if outcome.min_sqnr is not None:
        text += f" (goal: {outcome.min_sqnr:g})"
    if outcome.float_metric is not None and outcome.max_drop is not None:
        metric = "not finite" if outcome.metric is None else f"{outcome.metric:.5g}"
        least = outcome.float_metric - outcome.max_drop
        text += f"; metric {metric} (float: {outcome.float_metric:.5g}, goal: {least:.5g})"
    return text


def shares(outcome: Outcome) -> str:
    text = f"{_percent(outcome.integer_weight_share)} of the weights"
    if outcome.integer_mac_share is not None:
        text += f", {_percent(outcome.integer_mac_share)} of the layers' multiply-accumulates"
    return text


def _percent(share: float) -> str:
    """Rounded down, so that only all is 100%."""
    return f"{math.floor(share * 1000) / 10:g}%"


def step_cells(step: Step) -> tuple[str, ...]:
    names = [*step["settings"], *(layer or "(the model)" for layer in step["layers"])]
    note = ", ".join(names[:_MOST_NAMES])
    if len(names) > _MOST_NAMES:
        note += f" and {len(names) - _MOST_NAMES} more"
    return (
        _REMEDIES[step["remedy"]],
        "" if step["sqnr"] is None else f"{step['sqnr']:.1f}",
        "" if step["metric"] is None else f"{step['metric']:.5g}",
        note if step["kept"] else "no gain, not kept",
    )
