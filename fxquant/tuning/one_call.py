"""``quantize``: from a float model and some data to a converted model that meets a goal."""

import os
from collections.abc import Iterable
from typing import Any

from torch import fx, nn

from fxquant.analysis import accuracy, batches
from fxquant.analysis.size import count_weights
from fxquant.conversion import convert
from fxquant.errors import AccuracyWarning, ConfigError, ModelError, warn
from fxquant.match.patterns import Pattern
from fxquant.preparation.prepare import usable
from fxquant.prepared import distributed
from fxquant.spec import targets
from fxquant.spec.config import Config
from fxquant.spec.targets import Target
from fxquant.tuning import data
from fxquant.tuning.candidates import Candidates, Job
from fxquant.tuning.goal import Goal, Metric
from fxquant.tuning.outcome import Outcome, attach, figures, shares
from fxquant.tuning.repair import Repair
from fxquant.util import interrupts, randomness


def quantize(
    model: nn.Module,
    loader: Iterable[Any],
    forward: batches.Forward | None = None,
    *,
    target: str | os.PathLike[str] | Target = "onnxruntime",
    config: Config | str | os.PathLike[str] | None = None,
    min_sqnr: float | None = None,
    metric: Metric | None = None,
    max_drop: float | None = None,
    max_batches: int = 100,
    example_inputs: Any = None,
    patterns: Iterable[Pattern] = (),
) -> fx.GraphModule:
    """Prepare, calibrate and convert a model. Given a goal, repair it until it meets that.

    The remedies are other ranges, ``refine``, more bits and float, in that order. Part of the
    data is held out to judge on. ``Outcome.of(result)`` says what was done, and has the config
    that does it again. An ``AccuracyWarning`` says if the goal was not met, or, without a goal,
    if the outputs are ruined.

    Args:
        model: The float model. It is not changed.
        loader: Yields batches: tensors, ``(x, y)`` pairs or dicts. It is read once.
        forward: For any other kind of batch, a function that takes the model and a batch.
        target: A built-in name, a TOML file or a ``Target``.
        config: The settings to start from, as a ``Config`` or a TOML file.
        min_sqnr: The least SQNR, in dB, that each float output must keep.
        metric: Takes a model in eval mode and returns its score; more is better.
        max_drop: How far that score may fall below the float model's.
        max_batches: Read no more than this many. Reading also ends at 1 GiB.
        example_inputs: As for ``auto_prepare``. By default they are taken from the first batch.
        patterns: As for ``auto_prepare``.

    Raises:
        ModelError: ``model`` is no float model.
        ConfigError: The goal, the config or the target is malformed.
        CalibrationError: There is no batch, the model rejects one, or it has no float output for
            ``min_sqnr`` to judge.

    Example:
        >>> import torch, fxquant
        >>> model, x = torch.nn.Sequential(torch.nn.Linear(16, 8)), torch.randn(256, 16)
        >>> config = fxquant.Config(weight_bits=4)
        >>> converted = fxquant.quantize(model, [x], config=config, min_sqnr=30)
        >>> fxquant.Outcome.of(converted).config.overrides
        {'0': {'weight_bits': 8}}
    """
    goal = Goal(min_sqnr, metric, max_drop)
    _check_arguments(model, forward, max_batches, goal)
    float_model, target, config = usable(model), targets.resolve(target), _resolved(config)
    with interrupts.restoring():
        with randomness.kept():  # so a shuffling loader gives the same batches each time
            kept = data.read(float_model, loader, forward, max_batches)
        goal.score_float_model(float_model)
        example = kept.example if example_inputs is None else example_inputs
        candidates = Candidates(Job(model, kept, example, target, tuple(patterns)), goal)
        repair = Repair(candidates, config)
        if goal.is_given and not kept.is_blank:
            repair.run()
        outcome = _outcome(repair)
        attach(outcome, converted := convert(candidates.built(repair.config).prepared))
        _warn(outcome, candidates)
    return converted


def _check_arguments(model: object, forward: object, max_batches: object, goal: Goal) -> None:
    if not isinstance(model, nn.Module):
        raise ModelError(
            f"quantize() got a {type(model).__name__}, not a model. Pass the float "
            "torch.nn.Module first, and then the loader."
        )
    if forward is not None and not callable(forward):
        raise ConfigError(
            f"forward is {forward!r}. Give a function that takes the model and a batch; the "
            "target, the config and the goal go by keyword."
        )
    if type(max_batches) is not int or max_batches < 1:
        raise ConfigError(f"max_batches is {max_batches!r}. Give a whole number, 1 or more.")
    if goal.is_given and distributed.is_running():
        raise ConfigError(
            "quantize() cannot pursue a goal under torch.distributed, since each rank would choose "
            "other remedies. Do that in one process, and give all ranks the config that it finds."
        )


def _resolved(config: object) -> Config:
    if isinstance(config, str | os.PathLike):
        return Config.from_toml(config)
    if not isinstance(config, Config | None):
        raise ConfigError(
            f"config is a {type(config).__name__}. Give a fxquant.Config or a TOML file."
        )
    return config or Config()


def _outcome(repair: Repair) -> Outcome:
    candidates, goal, config = repair.candidates, repair.goal, repair.config
    score, candidate = candidates.score(config), candidates.built(config)
    layers = [row for row in candidate.listing.rows if row.weight]
    macs = sum(row.macs or 0 for row in layers)
    integer_macs = sum(row.macs or 0 for row in layers if row.integer_kernel)
    weights, integer_weights = count_weights(candidate.parts, candidate.listing)
    return Outcome(
        config=config,
        sqnr=score.sqnr,
        metric=score.metric,
        float_metric=goal.float_metric,
        min_sqnr=goal.min_sqnr,
        max_drop=goal.max_drop,
        goal_met=goal.is_met(score) if goal.is_given else None,
        integer_mac_share=integer_macs / macs if macs else None,
        integer_weight_share=integer_weights / weights if weights else 0.0,
        fitted_samples=candidate.data.fitted.samples,
        held_out_samples=candidate.data.held_out.samples,
        candidates=len(candidates.scores),
        steps=repair.steps,
    )


def _warn(outcome: Outcome, candidates: Candidates) -> None:
    where = "the held-out data" if outcome.held_out_samples else "the calibration data"
    if candidates.job.data.is_blank:
        text = "The data is all zeros, so it tells nothing of real inputs. Give quantize() those."
    elif outcome.goal_met is False and not candidates.score(outcome.config).has_integers:
        text = "No layer of the model is quantized. fxquant.inspect(model, config=...) says why."
    elif outcome.goal_met is False:
        text = (
            f"quantize() could not meet its goal with any layer left in integers. The model that "
            f"it returns came nearest: {figures(outcome)}, with {shares(outcome)} in integers. "
            "print(fxquant.Outcome.of(converted)) shows what each remedy gained: lower the goal "
            "to one of those figures, or train the prepared model."
        )
    elif outcome.min_sqnr is not None and not outcome.held_out_samples:
        text = (
            "quantize() could hold none of the data out, so it has judged min_sqnr on the data "
            "that it calibrated on. Give it two batches or more."
        )
    else:
        if outcome.goal_met is None and candidates.incomparable:
            accuracy.warn_unchecked(f"on {where}", candidates.incomparable)
        elif outcome.goal_met is None:
            accuracy.warn_if_trials_show_ruin(candidates.built(outcome.config).trials, where)
        return
    warn(AccuracyWarning(text))
