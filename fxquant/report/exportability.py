"""Finds out, before any training is spent, whether the result exports, and how it then runs."""

import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from torch import nn

from fxquant.calibration import calibrate
from fxquant.conversion import convert
from fxquant.deployment import registry
from fxquant.deployment.execution import kernels_of
from fxquant.deployment.protocol import Backend, BackendJob, Kernel, Runner
from fxquant.errors import AccuracyWarning, Error, MissingExtraError, NotCalibratedError
from fxquant.util import randomness, warning_filters
from fxquant.util.copying import structural_copy
from fxquant.util.values import Arguments


@dataclass
class Trial:
    problem: str | None = None
    kernels: list[Kernel] | None = None
    notes: list[str] = field(default_factory=list)


def try_export(prepared: nn.Module, example: Arguments, loads_runtime: bool) -> Trial:
    trial = Trial()
    try:
        with randomness.kept(), warning_filters.ignored(AccuracyWarning):
            converted = _converted(prepared, example)
            example = example.map(lambda tensor: tensor.detach().cpu())
            if loads_runtime:
                _load(converted, example, trial)
            else:
                BackendJob(converted, example, {}).capture()
    except Error as error:
        trial.problem = str(error)
    return trial


def _converted(prepared: nn.Module, example: Arguments) -> nn.Module:
    """With the model's own ranges if it has them, since they may decide which kernels fit."""
    try:
        return convert(prepared)
    except NotCalibratedError:
        copy = structural_copy(prepared, clone=True)
    calibrate(copy, [example], lambda model, batch: batch.feed(model))
    return convert(copy)


def _load(converted: nn.Module, example: Arguments, trial: Trial) -> None:
    target = BackendJob(converted, example, {}).target
    installed = registry.by_name(target.runtime)
    backend = installed.backend
    job = BackendJob(converted, example, dict(backend.options))
    try:
        with (
            installed.importing(f"Reading the kernels of {target.name}"),
            tempfile.TemporaryDirectory() as folder,
        ):
            runner: Runner | nn.Module | None = None
            if backend.suffixes:
                runner = backend.write(job, Path(folder, f"model{backend.suffixes[0]}"))
            if runner is None and type(backend).compile is not Backend.compile:
                runner = backend.compile(job)
            trial.kernels = kernels_of(job, backend, runner)
            del runner  # it may hold the file open
    except MissingExtraError as error:
        trial.notes.append(str(error))
        job.capture()
        return
    if trial.kernels is None:
        trial.notes.append(f"The back end {installed.name} does not say which kernels it runs.")
