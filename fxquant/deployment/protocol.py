"""The public protocol between ``export`` and ``lower`` and a runtime."""

import abc
import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from fxquant.deployment import capture, detours, interface, labels, sizes
from fxquant.deployment.call import Call
from fxquant.errors import ExportError
from fxquant.prepared.parts import parts_of
from fxquant.spec.targets import Target
from fxquant.util import files
from fxquant.util.copying import structural_copy
from fxquant.util.values import Arguments

# Takes the input tensors in order, and returns the output tensors in order.
Runner = Callable[[Sequence[Tensor]], Sequence[Tensor]]


class Kernel(NamedTuple):
    """One step of what a runtime executes."""

    type: str | None  # the runtime's name for it; None for work that it has merged into others
    is_integer: bool
    ops: Sequence[str] = ()  # which of the plan's integer ops it computes


@dataclass(frozen=True)
class KnownRunner:
    """A ``Runner`` of a built-in back end, which knows its kernels."""

    run: Runner
    kernels: Sequence[Kernel] | None
    # For each output that the file gives as codes, their scale. The model may not round it.
    output_steps: Sequence[float] = ()
    # If its float ops are rough, the share of an output by which it may be off, with a warning.
    float_error: float = 0.0
    # From inputs on which it is wrong, which op is to blame and what to do. Empty if unknown.
    advice: Callable[[Sequence[Tensor]], str] | None = None

    def __call__(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        return self.run(inputs)


@dataclass(frozen=True)
class BackendJob:
    """One model to deploy. ``export`` and ``lower`` make it, and pass it to a ``Backend``.

    Attributes:
        model: The user's converted model, which a back end must not change.
        options: A value for each option that the back end declares.
        resources: What is added here lives as long as the lowered model, as a folder may need to.
        target: What the model was prepared for.
        inputs: Fresh copies of the example's tensors, in order.
        input_names: A name for each of them.
        dynamic_axes: For each of them, the axes to leave free, with their names.

    Example:
        >>> import fxquant
        >>> def op_names(job: fxquant.BackendJob) -> list[str]:
        ...     return [str(node.target) for node in job.capture().graph.nodes]
    """

    model: nn.Module
    _example: Arguments
    options: Mapping[str, Any]
    resources: list[object] = field(default_factory=list)

    @property
    def target(self) -> Target:
        return parts_of(self.model, "export").target

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return capture.flat_inputs(self._example)

    @property
    def input_names(self) -> list[str]:
        return interface.input_names(
            self.model, Call.like(self._example), self.options.get("input_names")
        )

    @property
    def dynamic_axes(self) -> list[dict[int, str]]:
        return interface.free_axes(self.model, Call.like(self._example), self.options)

    def capture(
        self,
        dynamic_axes: Sequence[Mapping[int, str]] = (),
        edit: Callable[[nn.Module], None] | None = None,
    ) -> "torch.export.ExportedProgram":
        """Return the model as one graph of ATen ops, with its Python forwards traced through.

        Rounding is the op ``fxquant::requantize``, and an integer weight is read through
        ``fxquant::dequantize``. Each node of an op that the plan runs in integers has that op's
        name in ``node.meta["custom"]["fxquant_op"]``.

        Args:
            dynamic_axes: For each input, the axes to leave free, with their names.
            edit: Changes a private copy of the model before it is captured.

        Raises:
            ExportError: The model cannot be one graph, such as if it branches on a tensor's value.
        """

        def capture_on(example: Call) -> "torch.export.ExportedProgram":
            with detours.taken(model := _edited_copy(self.model, edit)):
                return capture.capture(model, example, dynamic_axes)

        example = Call.like(self._example)
        if (wider := sizes.without_ones(example, dynamic_axes)) is not example:
            with contextlib.suppress(ExportError):  # the model may need a 1, to broadcast it
                return capture_on(wider)
        return capture_on(example)


def follow_call(
    job: BackendJob, edit: Callable[[nn.Module], None], follower: capture.Follower[capture.Graph]
) -> capture.Graph | None:
    """For a built-in back end that makes its graph from a call on the example's own tensors."""
    return capture.follow(_edited_copy(job.model, edit), Call.like(job._example), follower)


def _edited_copy(model: nn.Module, edit: Callable[[nn.Module], None] | None) -> nn.Module:
    model = structural_copy(model, clone=True)
    if edit is not None:
        edit(model)
    labels.label_when_captured(model)
    return model


class Backend(abc.ABC):
    """A runtime and its file formats. A subclass must define ``write``.

    A package offers its subclass in the entry point group ``fxquant.backends``, under the name
    that targets give as their ``runtime``. It imports its runtime inside its methods, and raises
    ``ExportError`` for a model that it cannot handle.

    Attributes:
        suffixes: Of the files that it writes, in lower case.
        portable_suffixes: Those of them that it also writes for other runtimes' targets.
        options: The keyword arguments of ``export`` that it takes, with their defaults.
        extra: The extra of its package that installs its runtime.
        rounding_modes: Those that its targets may have.
        holds_model: Its files store ``job.model`` itself, not a graph. It then gets the model and
            the example as they are: in bfloat16, with a cache, and with state in any place.
        is_emulated: What runs its files here has the device's numbers but not its speed, so
            nothing times it.

    Example:
        >>> import torch, fxquant
        >>> class Exported(fxquant.Backend):
        ...     suffixes = (".pt2",)
        ...     def write(self, job, path):
        ...         torch.export.save(job.capture(), path)
        ...         module = torch.export.load(path).module()
        ...         return lambda inputs: module(*inputs)
    """

    suffixes: ClassVar[tuple[str, ...]] = ()
    portable_suffixes: ClassVar[tuple[str, ...]] = ()
    options: ClassVar[Mapping[str, Any]] = MappingProxyType({})
    extra: ClassVar[str | None] = None
    rounding_modes: ClassVar[tuple[str, ...]] = ("half_even",)
    holds_model: ClassVar[bool] = False
    is_emulated: ClassVar[bool] = False

    @abc.abstractmethod
    def write(self, job: BackendJob, path: Path) -> Runner | None:
        """Write a model's file, and any others beside it.

        Args:
            job: The model, the example and the options.
            path: In an empty folder, from which all files are moved once the check has passed.

        Returns:
            A function from the input tensors to the output tensors that runs the file, for that
            check. None if it cannot be run here.
        """

    def compile(self, job: BackendJob) -> Runner | nn.Module:
        """Make a model runnable, for ``lower``. By default it writes a temporary file.

        Args:
            job: The model, and an example of the shapes to compile for.

        Returns:
            A function like that of ``write``; or a module that is called like the model, at any
            shape, which ``lower`` returns as it is.

        Raises:
            ExportError: ``write`` gives nothing that runs.
        """
        job.resources.append(folder := files.TemporaryFolder())
        run = self.write(job, folder.path / f"model{self.suffixes[0]}")
        if isinstance(run, KnownRunner):  # ours have read all of it by now
            folder.remove()
        if run is None:
            raise ExportError(
                f"The back end of {job.target.name} writes files, and cannot run them. Use export."
            )
        return run

    def kernels(
        self, job: BackendJob, runner: Runner | nn.Module
    ) -> Iterable[tuple[str | None, bool, Sequence[str]]] | None:
        """Say what the runtime executes, so that the user hears of ops that it leaves in float.

        Args:
            job: The model, the example and the options.
            runner: What ``write`` or ``compile`` has returned for that job.

        Returns:
            For each kernel: the runtime's name for its type, whether it computes in integers, and
            the ops that it computes, as ``job.capture`` labels them. None if that is unknown, as
            it is by default.
        """
        return runner.kernels if isinstance(runner, KnownRunner) else None

    def owns(self, companion: Path, named: Path) -> bool:
        """Whether ``export`` may replace a file that the user has not named. By default it may not.

        Args:
            companion: An existing file with the name of one that ``write`` has made.
            named: The file that the user named, as it was before this export. It may not exist.
        """
        return False
