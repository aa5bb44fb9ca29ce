"""``load``: reads a converted model's checkpoint, without running any code from the file."""

import os
import pickle
import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch import fx, nn

from fxquant.conversion import convert
from fxquant.errors import CheckpointError, ConfigError, FallbackWarning, first_line
from fxquant.match.patterns import Pattern
from fxquant.match.registry import Library
from fxquant.normalize.names import NameBook
from fxquant.plan.data import ExampleOutput
from fxquant.preparation.example_run import ExampleRun
from fxquant.preparation.prepare import Job, usable
from fxquant.prepared import header
from fxquant.prepared.root import root_of
from fxquant.prepared.store import STORE
from fxquant.spec.config import Config, Selection
from fxquant.spec.targets import Target
from fxquant.trace.recorder import Refusal
from fxquant.util.copying import structural_copy


def load(
    path: str | os.PathLike[str], model: nn.Module, patterns: Iterable[Pattern] = ()
) -> fx.GraphModule:
    """Return the converted model that ``export`` wrote to a ``.pt`` file.

    ``model`` is the float architecture, with any weights; it is not changed. ``patterns`` are
    those that ``auto_prepare`` was given.
    """
    stored = _read(path)
    recipe, model = stored["recipe"], structural_copy(usable(model), clone=True)
    job = Job(
        model,
        Target(**recipe["target"]),
        Selection(Config(**recipe["config"]), model),
        Library(patterns),
        False,
    )
    facts = {
        name: ExampleOutput((1,) * rank, torch.float32 if is_float else torch.int64)
        for name, (rank, is_float) in recipe["ranks"].items()
    }
    python = {name: Refusal(reason) for name, reason in recipe["python"].items()}
    try:
        store = job.assemble(model, facts, python, ExampleRun(recipe["called"]), NameBook()).store
        state = {f"{STORE}.{key}": value for key, value in recipe["state"].items()}
        own = {
            k: v for k, v in root_of(store).state_dict().items() if not k.startswith(f"{STORE}.")
        }
        root_of(store).load_state_dict(own | state)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FallbackWarning)  # it warned when it was converted
            converted = convert(root_of(store))
        _untie_codes(converted)
        converted.load_state_dict(stored["state_dict"])
    except (CheckpointError, ConfigError, RuntimeError) as error:
        raise CheckpointError(
            f"{path} was made from another model. {str(error).partition('. Prepare')[0]}."
        ) from error
    return converted


def _untie_codes(converted: nn.Module) -> None:
    """Codes that are equal for these weights may differ in the file."""
    for module in converted.get_submodule(STORE).children():
        if "codes" in module._buffers:
            module.codes = module.get_buffer("codes").clone()


def _read(path: str | os.PathLike[str]) -> dict[str, Any]:
    try:
        stored = torch.load(path, map_location="cpu", weights_only=True)
    except (OSError, RuntimeError, EOFError, KeyError, IndexError, pickle.UnpicklingError) as error:
        raise CheckpointError(
            f"{path} cannot be read ({first_line(error)}). Is it whole?"
        ) from error
    if not isinstance(stored, dict) or "fxquant_format" not in stored:
        raise CheckpointError(
            f"{path} was not written by fxquant.export. For a state_dict, use load_state_dict."
        )
    header.check_version(stored["fxquant_format"], str(path))
    return stored
