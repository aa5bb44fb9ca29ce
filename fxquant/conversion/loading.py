"""``load``: reads a converted model's checkpoint, without running any code from the file."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, BinaryIO

import torch
from torch import Tensor, fx, nn

from fxquant.conversion import convert, pt_file
from fxquant.conversion.architecture import architecture_of, first_difference
from fxquant.errors import (
    CheckpointError,
    ConfigError,
    FallbackWarning,
    NotCalibratedError,
    first_line,
)
from fxquant.layers.integer import IntegerLayer
from fxquant.match.patterns import Pattern
from fxquant.match.registry import Library
from fxquant.normalize.names import NameBook
from fxquant.plan.data import ExampleOutput
from fxquant.plan.records import Decisions
from fxquant.preparation.prepare import Job, usable
from fxquant.preparation.pretrained import load_state
from fxquant.preparation.recipes import KindOfCall, build_calls
from fxquant.preparation.upkeep import keep_up
from fxquant.prepared import header, state_v1
from fxquant.prepared.checkpoints import Mismatch
from fxquant.prepared.parts import parts_of
from fxquant.spec.config import Config
from fxquant.spec.selection import Selection
from fxquant.spec.targets import Target
from fxquant.util import warning_filters
from fxquant.util.copying import structural_copy
from fxquant.util.modes import set_mode


def load(
    path: str | os.PathLike[str] | BinaryIO, model: nn.Module, patterns: Iterable[Pattern] = ()
) -> fx.GraphModule:
    """Return the converted model that ``export`` wrote to a ``.pt`` file. No code in it runs.

    Args:
        path: The file.
        model: The float architecture, with any weights. It is not changed.
        patterns: Those that ``auto_prepare`` was given.

    Raises:
        CheckpointError: The file is missing, damaged, from a later release or for another model.
        ModelError: ``model`` is no float model.

    Example:
        >>> import pathlib, tempfile, torch, fxquant
        >>> model, x = torch.nn.Sequential(torch.nn.Linear(4, 2)), torch.randn(8, 4)
        >>> prepared = fxquant.auto_prepare(model)
        >>> fxquant.calibrate(prepared, [x])
        >>> folder = pathlib.Path(tempfile.mkdtemp())
        >>> fxquant.export(converted := fxquant.convert(prepared), folder / "model.pt", x)
        >>> torch.equal(fxquant.load(folder / "model.pt", model)(x), converted(x))
        True
    """
    stored, model = pt_file.read(path), structural_copy(usable(model), clone=True)
    if not all(isinstance(stored.get(key), dict) for key in ("recipe", "state_dict")):
        raise CheckpointError(f"{path} is damaged: a part of it is missing. Export it again.")
    converted = rebuilt(path, model, stored["recipe"], stored["state_dict"], patterns)
    own, architecture = architecture_of(parts_of(converted, "load")), stored.get("architecture")
    try:
        difference = architecture and first_difference(architecture, own)
    except (AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
        raise _damaged(path, error) from error
    if difference:
        raise _another_model(path, difference)
    return converted


def rebuilt(
    path: object,
    model: nn.Module,
    data: dict[str, Any],
    converted_state: dict[str, Tensor] | None,
    patterns: Iterable[Pattern],
) -> fx.GraphModule:
    """Prepare ``model`` in place by a file's recipe; and convert it, if the file's model was."""
    library = Library(patterns)
    try:
        recipe = _Recipe.of(data)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise _damaged(path, error) from error
    except ConfigError as error:
        raise CheckpointError(f"{path} cannot be used here: {error}") from error
    try:
        job = Job(model, recipe.target, Selection(recipe.config, model), library, False)
        keep_up(job.assemble(model, recipe.example_outputs, {}, None, NameBook(), recipe.decisions))
        load_state(model, recipe.state)
        if converted_state is not None:
            set_mode(model, False)
            build_calls(parts_of(model, "load"), recipe.calls)
            with warning_filters.ignored(FallbackWarning):  # it warned when it was converted
                model = convert(model)
            _untie_codes(model)
            model.load_state_dict(dict(converted_state))
    except Mismatch as error:
        raise _another_model(path, error.problem) from error
    except (ConfigError, NotCalibratedError, RuntimeError) as error:
        raise _another_model(path, " ".join(str(error).split())[:300].rstrip(".")) from error
    return model  # type: ignore[return-value]


@dataclass
class _Recipe:
    target: Target
    config: Config
    example_outputs: dict[str, ExampleOutput]
    decisions: Decisions
    state: dict[str, Tensor]
    calls: list[KindOfCall]

    @classmethod
    def of(cls, data: dict[str, Any]) -> "_Recipe":
        outputs = {
            name: ExampleOutput((1,) * rank, torch.float32 if is_float else torch.int64)
            for name, (rank, is_float) in data["ranks"].items()
        }
        if state_v1.HEADER_KEY in (state := dict(data["state"])):
            decisions: Decisions | None = Decisions(1, list(data["python"]), list(data["called"]))
        elif (decisions := header.unpack(state["header"]).decisions) is None:
            raise ValueError("it holds no decisions")
        assert decisions is not None
        calls = [
            (str(p), dict(flags), dict(answers)) for p, flags, answers in data.get("calls", ())
        ]
        target, config = Target(**data["target"]), Config(**data["config"])
        return cls(target, config, outputs, decisions, state, calls)


def _damaged(path: object, error: Exception) -> CheckpointError:
    return CheckpointError(f"{path} is damaged ({first_line(error)}). Export it again.")


def _another_model(path: object, problem: str) -> CheckpointError:
    return CheckpointError(
        f"{path} was made from another model. {problem}. Pass the float model, and the patterns, "
        "that it was made from."
    )


def _untie_codes(converted: nn.Module) -> None:
    """Codes that are equal for these weights may differ in the file."""
    for layer in parts_of(converted, "load").store.all_of(IntegerLayer):
        layer.codes = layer.codes.clone()
