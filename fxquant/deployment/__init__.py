"""``export`` and ``lower``: hand a converted model to a back end, and check what comes back."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from fxquant.analysis.accuracy import warn_if_ruined
from fxquant.deployment import notes, registry
from fxquant.deployment.agreement import check_agreement, on_tensors
from fxquant.deployment.call import Call
from fxquant.deployment.execution import warn_of_float_layers
from fxquant.deployment.expectation import Expectation
from fxquant.deployment.exporters import ONE_AT_A_TIME
from fxquant.deployment.lowered import Lowered, compile_checked
from fxquant.deployment.protocol import BackendJob
from fxquant.deployment.registry import Installed
from fxquant.errors import ExportError, ModelError
from fxquant.prepared.parts import Parts, parts_of
from fxquant.util import files
from fxquant.util.files import FilePath
from fxquant.util.values import Arguments


def export(
    converted: nn.Module,
    path: FilePath,
    example_inputs: Any,
    *,
    dynamic_batch: bool = False,
    dynamic_size: bool = False,
    test_vectors: bool = False,
    metadata: Mapping[str, str] | None = None,
    **options: Any,
) -> None:
    """Write a converted model, once the file has been run and compared with it.

    Args:
        converted: What ``convert`` returned.
        path: Its suffix picks the format.
        example_inputs: A tensor, a tuple of arguments or a dict of keyword arguments.
        dynamic_batch: Free each input's first axis.
        dynamic_size: Free the axes after an image's channels, and the length of token ids.
        test_vectors: Add each op's result on the example to the integer format.
        metadata: Texts to store by name: ONNX's ``metadata_props``, or OpenVINO's ``rt_info``.
        options: Any that the back end of another package declares.

    Raises:
        ExportError: The format cannot hold the model, the runtime disagrees with it, or the file
            cannot be written. Earlier files are then as they were. No graph holds state, a branch
            on a free size, or a Python number that the model computes and returns.
        MissingExtraError: The runtime is not installed.
        ModelError: The model is not a converted one, or it rejects the example.

    Example:
        >>> import pathlib, tempfile, torch, fxquant
        >>> model, x = torch.nn.Sequential(torch.nn.Linear(4, 2)), torch.randn(8, 4)
        >>> prepared = fxquant.auto_prepare(model)
        >>> fxquant.calibrate(prepared, [x])
        >>> folder = pathlib.Path(tempfile.mkdtemp())
        >>> fxquant.export(fxquant.convert(prepared), folder / "model.onnx", x, dynamic_batch=True)
    """
    parts, example = _checked(converted, example_inputs, "export")
    with ONE_AT_A_TIME:
        expected = Expectation(parts.root, example)
    path = files.user_path(path)
    installed = registry.for_file(path, parts.target)
    flags = {
        "dynamic_batch": dynamic_batch,
        "dynamic_size": dynamic_size,
        "test_vectors": test_vectors,
        "metadata": metadata and _checked_metadata(metadata),
    }
    declared = installed.backend.options
    options |= {name: v for name, v in flags.items() if v or (v is False and name in declared)}
    job = BackendJob(parts.root, example, registry.checked_options(installed, options, path))
    try:
        if not path.parent.is_dir() or path.is_dir():
            raise ExportError(f"{path} cannot be written. Name a file in a folder that exists.")
        with (
            ONE_AT_A_TIME,
            installed.importing(f"Writing {path.suffix} files"),
            files.staged(path, lambda companion: installed.backend.owns(companion, path)) as place,
        ):
            _write_checked(installed, job, expected, place)
            warn_if_ruined(parts.root, example)
    except OSError as error:
        raise ExportError(
            f"{path} cannot be written: {error.strerror or error}. Choose another name or place."
        ) from error


def lower(converted: nn.Module, example_inputs: Any) -> nn.Module:
    """Return a module that is called like the model, and runs on the target's runtime.

    It has its own copy of the model's state, and any thread may call it.

    Args:
        converted: What ``convert`` returned.
        example_inputs: A tensor, a tuple of arguments or a dict of keyword arguments. The runtime
            is checked on it, and on inputs of its shapes from the calibrated ranges.

    Raises:
        ExportError: The runtime cannot run the model, or disagrees with it.
        MissingExtraError: The runtime is not installed.
        ModelError: The model is not a converted one, or it rejects the example.

    Example:
        >>> import torch, fxquant
        >>> model, x = torch.nn.Sequential(torch.nn.Linear(4, 2)), torch.randn(8, 4)
        >>> prepared = fxquant.auto_prepare(model)
        >>> fxquant.calibrate(prepared, [x])
        >>> fxquant.lower(fxquant.convert(prepared), x)(x).shape
        torch.Size([8, 2])
    """
    parts, example = _checked(converted, example_inputs, "lower")
    example = dataclasses.replace(example, opens_objects=True)
    with ONE_AT_A_TIME:
        compilation = compile_checked(parts.root, Expectation(parts.root, example))
        warn_of_float_layers(compilation.job, compilation.installed.backend, compilation.run)
        warn_if_ruined(parts.root, example)
        if isinstance(compilation.run, nn.Module):
            return compilation.run
        return Lowered(parts.root, example, compilation)


def _checked(converted: nn.Module, example_inputs: object, caller: str) -> tuple[Parts, Call]:
    parts = parts_of(converted, caller)
    if not parts.store.is_converted:
        raise ModelError(f"{caller}() got a prepared model. Pass it fxquant.convert(prepared).")
    given = Arguments.of(example_inputs)
    return parts, Call(given.args, given.kwargs).map(lambda tensor: tensor.detach().cpu())


def _checked_metadata(metadata: object) -> dict[str, str]:
    if not isinstance(metadata, Mapping):
        raise ExportError(f"metadata is a {type(metadata).__name__}. Give a dict of strings.")
    for key, value in metadata.items():
        if not (isinstance(key, str) and isinstance(value, str)):
            raise ExportError(
                f"metadata holds only strings. Pass {key!r} and its value through str."
            )
    return dict(metadata)


def _write_checked(
    installed: Installed, job: BackendJob, expected: Expectation, place: Path
) -> None:
    try:
        run = installed.backend.write(job, place)
    except ExportError:
        if expected.example.captures:  # state may be what the back end has stumbled over
            expected.complete()
            expected.refuse_what_no_graph_holds(is_file=True)
        raise
    if not place.is_file():
        raise ExportError(f"The back end {installed.name} wrote no {place.name}. Fix it.")
    if run is None and not expected.example.captures:
        return  # it holds the model itself, not a graph of it
    expected.complete()
    expected.refuse_what_no_graph_holds(is_file=True)
    if run is None:
        gaps = [f"the back end {installed.name} cannot run it here, so nothing was compared"]
    else:
        gaps = check_agreement(expected, on_tensors(run), place.name)
    notes.warn_of_gaps(place.name, gaps)
    warn_of_float_layers(job, installed.backend, run)
    notes.warn_of_left_out(place.name, expected.left_out())
    notes.warn_of_lost_writes(place.name, expected.written_arguments())
