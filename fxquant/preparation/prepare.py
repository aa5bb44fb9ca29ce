"""``auto_prepare``: from an unedited model to one that is ready for QAT."""

import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx, nn

from fxquant.errors import ConfigError, Error, ModelError, PatternWarning, first_line
from fxquant.ir.reasons import Refusal, RefusalCode
from fxquant.match.patterns import Pattern
from fxquant.match.registry import Library
from fxquant.normalize.names import NameBook
from fxquant.plan.context import Context
from fxquant.plan.data import ExampleOutput
from fxquant.plan.records import Decisions
from fxquant.preparation import assembly, wrappers
from fxquant.preparation.compiler import Compiler
from fxquant.preparation.example_run import run_example
from fxquant.preparation.findings import ExampleRun
from fxquant.preparation.inheritance import Inheritance
from fxquant.preparation.sharing import SharedBuffers
from fxquant.preparation.structure import modules_of
from fxquant.preparation.upkeep import keep_up, upkeep_of
from fxquant.preparation.verification import Verifier
from fxquant.prepared.detaching import detach, float_copy
from fxquant.prepared.parts import own_parts
from fxquant.prepared.root import Root
from fxquant.prepared.store import STORE
from fxquant.spec import kernels, targets
from fxquant.spec.config import Config
from fxquant.spec.selection import Selection
from fxquant.spec.targets import Target
from fxquant.trace.attributes import join
from fxquant.trace.exclusions import TraceExclusions
from fxquant.util import interrupts
from fxquant.util.authors import source_of, user_frames
from fxquant.util.copying import structural_copy
from fxquant.util.memory import free_copies_of
from fxquant.util.torch_private import (
    buffer_table,
    child_table,
    parameter_table,
)
from fxquant.util.values import Arguments

_MAX_FAULTS = 16


class _Default(str):
    """Tells a default from the same text given on purpose."""


_DEFAULT_TARGET = _Default("onnxruntime")


def auto_prepare(
    model: nn.Module,
    example_inputs: Any = None,
    target: str | os.PathLike[str] | Target = _DEFAULT_TARGET,
    config: Config | str | os.PathLike[str] | None = None,
    patterns: Iterable[Pattern] = (),
    copy: bool = False,
    *,
    inplace: bool = False,
) -> fx.GraphModule:
    """Return a model that simulates ``target``'s integers, ready to calibrate or train.

    Args:
        model: Any float model. It is not changed, unless ``inplace``. A prepared model that has
            been edited, or a part of a prepared one, will do too. It keeps its ranges, and its
            target, config and patterns unless others are given.
        example_inputs: A tensor, a tuple of arguments or a dict of keyword arguments. With it,
            the result is checked against ``model`` with quantization off.
        target: A built-in name, a TOML file or a ``Target``.
        config: A ``Config`` or a TOML file. By default, 8 bits throughout.
        patterns: Fusions, rewrites and rules, which take priority over all others.
        copy: Give the result its own parameters and buffers. By default it shares them.
        inplace: Make ``model`` itself the result, for a trainer that already holds it.

    Raises:
        ModelError: ``model`` is no float model, or it rejects the example.
        ConfigError: The config or the target is malformed, or they do not suit each other.
        PatternError: A pattern is malformed, or changes the result.

    Example:
        >>> import torch, fxquant
        >>> model, x = torch.nn.Sequential(torch.nn.Linear(4, 2)), torch.randn(8, 4)
        >>> prepared = fxquant.auto_prepare(model, x)
        >>> prepared(x).sum().backward()
        >>> model[0].weight.grad.shape
        torch.Size([2, 4])
    """
    if copy and inplace:
        raise ConfigError("copy and inplace exclude each other. Give one of them.")
    earlier = _earlier_state(model)
    given, model = model, usable(model if earlier is None else float_copy(model), inplace)
    patterns_kept: Iterable[Pattern] = ()
    if earlier is not None and (before := upkeep_of(given)) is not None:
        context = before.compiler.context
        target = context.target if target is _DEFAULT_TARGET else target
        config = config or context.selection.config_for(model, earlier.renamed)
        patterns_kept = context.library.given
    config = (
        Config.from_toml(config) if isinstance(config, str | os.PathLike) else config or Config()
    )
    if not isinstance(config, Config):
        raise ConfigError(
            f"config is a {type(config).__name__}. Give a fxquant.Config or a TOML file."
        )
    library = Library(patterns or patterns_kept)
    job = Job(model, targets.resolve(target), Selection(config, model), library, copy)
    _check_formats(job.selection, job.target)
    python = dict.fromkeys(job.selection.python_paths(), Refusal.of(RefusalCode.KEEP_PYTHON))
    if example_inputs is None:
        compiler = job.build(python, None)
    else:
        compiler = _build_verified(job, python, Arguments.of(example_inputs))
    regions = compiler.parts.regions.values()
    job.selection.check_names({row.name for r in regions for v in r.variants for row in v.rows})
    for pattern in library.given if patterns else ():
        if pattern.name not in compiler.used_patterns:
            warnings.warn(
                f"The pattern {pattern.name} ({pattern.source}) matched nothing. "
                "fxquant.inspect(model, patterns=...) shows near misses.",
                PatternWarning,
                stacklevel=2,
            )
    if example_inputs is not None:
        free_copies_of(model)
    compiler.call_site = next(map(source_of, user_frames()), None)
    if inplace:  # only now that all has gone well on a copy
        if earlier is not None:
            job.model = given
            for module in modules_of(given).values():
                detach(module)
        compiler = job.repeat_in_place(compiler)
    upkeep = keep_up(compiler)
    if not (copy or inplace):
        upkeep.shared = SharedBuffers(given, compiler.parts.root)
    if earlier is not None:
        upkeep.inherit(earlier)
    return compiler.parts.root  # type: ignore[return-value]


def _earlier_state(model: object) -> Inheritance | None:
    """If it is a prepared model that has been edited, or a part of a prepared one."""
    if not isinstance(model, nn.Module) or (upkeep := upkeep_of(model)) is None:
        return None
    upkeep.follow_changes()
    is_edited = upkeep.compiler.parts.root is model and upkeep.was_edited
    is_part = not any(map(own_parts, model.modules()))
    return upkeep.inheritance_for(model) if is_edited or is_part else None


@dataclass
class Job:
    model: nn.Module
    target: Target
    selection: Selection
    library: Library
    copy: bool

    def _exclusions(self, python: dict[str, Refusal]) -> TraceExclusions:
        return TraceExclusions(
            dict(python), set(), self.library.leaf_types, self.library.leaf_functions
        )

    def build(self, python: dict[str, Refusal], example: Arguments | None) -> Compiler:
        context = Context(self.target, self.selection, self.library)
        names = NameBook()
        example_run = None
        exclusions = self._exclusions(python)
        if example is not None:
            with interrupts.restoring():
                example_run = run_example(self.model, example, context, exclusions, names)
        prepared = structural_copy(self.model, clone=self.copy)
        return self.assemble(
            prepared, context.example_outputs, exclusions.python, example_run, names
        )

    def repeat_in_place(self, trial: Compiler) -> Compiler:
        outputs, python = trial.context.example_outputs, trial.exclusions.python
        undo = assembly.detacher(self.model)
        try:
            compiler = self.assemble(self.model, outputs, python, trial.example_run, trial.names)
        except BaseException:  # such as Ctrl-C
            undo()
            raise
        compiler.notes, compiler.call_site = trial.notes, trial.call_site
        return compiler

    def assemble(
        self,
        model: nn.Module,
        example_outputs: dict[str, ExampleOutput],
        python: dict[str, Refusal],
        example_run: ExampleRun | None,
        names: NameBook,
        decisions: Decisions | None = None,
    ) -> Compiler:
        context = Context(self.target, self.selection, self.library, example_outputs)
        compiler = assembly.attach(model, Compiler, context, self._exclusions(python), names)
        compiler.example_run = example_run
        if decisions is not None:
            compiler.follow(decisions)
        with interrupts.restoring():
            compiler.complete((decisions or example_run or ExampleRun()).called)
        return compiler


def _build_verified(job: Job, python: dict[str, Refusal], example: Arguments) -> Compiler:
    verifier = Verifier(job.model, example)

    def attempt(extra: Iterable[str]) -> tuple[Compiler | None, str | None]:
        try:
            compiler = job.build(
                python | dict.fromkeys(extra, Refusal.of(RefusalCode.UNDER_TEST)), example
            )
        except Exception as error:
            if isinstance(error, Error) and not isinstance(error, ModelError):
                raise
            return None, f"raises {first_line(error)}"
        return compiler, verifier.mismatch(compiler.parts.root)

    for _ in range(_MAX_FAULTS):
        compiler, problem = attempt(())
        if compiler is not None and problem is None:
            compiler.notes = verifier.notes
            return compiler
        culprit = _culprit(job.model, lambda paths: attempt(paths)[1] is None, python)
        if culprit is None:
            break
        python[culprit] = Refusal.of(RefusalCode.WRONG_AS_GRAPH, problem=problem)
    raise ModelError(
        f"With quantization off, the prepared model {problem}, and keeping forwards in Python does "
        "not mend that. Does the model keep state outside its modules? Please report this."
    )


def _culprit(
    model: nn.Module, is_mended_by: Callable[[list[str]], bool], python: Mapping[str, Refusal]
) -> str | None:
    """A module whose graph is wrong: the last of the shortest list that must stay Python."""
    paths = [path for path in _children_first(model, "") if path not in python]
    if not is_mended_by(paths):
        return None
    low, high = 0, len(paths)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if is_mended_by(paths[:middle]) else (middle, high)
    return paths[low] if paths else None


def _children_first(module: nn.Module, path: str) -> list[str]:
    children = module.named_children()
    return [
        *(p for name, child in children for p in _children_first(child, join(path, name))),
        path,
    ]


def usable(model: object, inplace: bool = False) -> nn.Module:
    if isinstance(model, Mapping):
        raise ModelError(
            "auto_prepare() got a state_dict. Build the model, call model.load_state_dict(...), "
            "and pass the model."
        )
    if not isinstance(model, nn.Module):
        hint = (
            "Create an instance of it first."
            if isinstance(model, type)
            else "Pass a torch.nn.Module."
        )
        raise ModelError(f"auto_prepare() got a {type(model).__name__}, not a model. {hint}")
    model = wrappers.innermost(model) if inplace else wrappers.disarmed(model)
    if isinstance(wrappers.innermost(model), torch.jit.ScriptModule):
        raise ModelError(
            "auto_prepare() got a TorchScript module. Pass the model from before scripting."
        )
    for path, module in model.named_modules():
        if isinstance(module, Root):
            raise ModelError(
                f"{path or 'The model'} is already prepared. Use it as it is, or prepare the float "
                "model."
            )
        if any(map(nn.parameter.is_lazy, module.parameters(recurse=False))):
            raise ModelError(
                f"{path} is a lazy layer without weights yet. Call the model once first."
            )
        if _is_quantized_by_torch(module):
            raise ModelError(f"{path} is already quantized by torch.ao. Pass the float model.")
        if any(STORE in table(module) for table in (child_table, parameter_table, buffer_table)):
            raise ModelError(f"{join(path, STORE)} has a name that fxquant needs. Rename it.")
    if hasattr(model, STORE):
        raise ModelError(f"The model has an attribute '{STORE}', which fxquant needs. Rename it.")
    return model


def _is_quantized_by_torch(module: nn.Module) -> bool:
    home = type(module).__module__
    is_integer = home.startswith("torch.ao.") and ".quantized." in home
    return hasattr(module, "weight_fake_quant") or (
        is_integer and "FloatFunctional" not in type(module).__name__
    )


def _check_formats(selection: Selection, target: Target) -> None:
    for precision in selection.precisions():
        kernels.check(precision, target, selection.config.file or "config")
