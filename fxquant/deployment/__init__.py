"""``export`` and ``lower``: hand a converted model to a back end, and check what comes back."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn

from fxquant.analysis.accuracy import warn_if_ruined
from fxquant.deployment import entry, interface, key_values, notes, registry
from fxquant.deployment.agreement import check_agreement, on_tensors
from fxquant.deployment.call import Call
from fxquant.deployment.execution import warn_of_float_layers
from fxquant.deployment.expectation import Expectation
from fxquant.deployment.exporters import alone
from fxquant.deployment.lowered import Lowered, compile_checked
from fxquant.deployment.protocol import BackendJob, Runner
from fxquant.deployment.registry import Installed
from fxquant.deployment.state_axes import with_free_state
from fxquant.errors import ExportError, ModelError
from fxquant.layers.integer import IntegerLayer
from fxquant.prepared.parts import parts_of
from fxquant.util import files
from fxquant.util.copying import structural_copy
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
    dynamic_axes: Mapping[str, Mapping[int, str] | Sequence[int]] | None = None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | Literal["auto"] | None = None,
    opset: int | None = None,
    method: str = "forward",
    integer_io: bool = False,
    channels_last: bool = False,
    **options: Any,
) -> None:
    """Write a converted model, once the file has been run and compared with it.

    Args:
        converted: What ``convert`` returned, or any module inside it.
        path: Its suffix picks the format.
        example_inputs: A tensor, a tuple of arguments or a dict of keyword arguments.
        dynamic_batch: Free each input's first axis.
        dynamic_size: Free the axes after an image's channels, and the lengths of tokens and caches.
        test_vectors: Add each op's result on the example to the integer format.
        metadata: Texts to store by name, such as ONNX's ``metadata_props``.
        dynamic_axes: By an input's name, the axes to free, as in ``{"x": {1: "time"}}``.
        input_names: In place of the parameters' names.
        output_names: In place of ``output``, or ``output_0`` and so on. With "auto", the keys and
            field names of what the model returns.
        opset: ONNX's operator set, from 17 to 23. By default 21.
        method: The method to write in place of the forward.
        integer_io: Take and give codes in place of floats. The file says how they are scaled.
        channels_last: Take and give each float tensor of four axes as NHWC.
        options: Any that the back end of another package declares.

    Raises:
        ExportError: The format cannot hold the model, the runtime disagrees with it, or the file
            cannot be written. Earlier files are then as they were. No graph holds state outside
            buffers, a branch on a free size, or a Python number that the model computes.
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
    flags = {
        "dynamic_batch": dynamic_batch,
        "dynamic_size": dynamic_size,
        "test_vectors": test_vectors,
        "integer_io": integer_io,
        "channels_last": channels_last,
        "metadata": metadata and _checked_metadata(metadata),
    }
    names = {"dynamic_axes": dynamic_axes, "input_names": input_names, "output_names": output_names}
    options |= {name: v for name, v in (names | {"opset": opset}).items() if v is not None}
    write(converted, files.user_path(path), example_inputs, method, options, flags)


def write(
    converted: nn.Module,
    path: Path,
    example_inputs: Any,
    method: str,
    options: Mapping[str, Any],
    flags: Mapping[str, Any],
) -> tuple[Runner | None, Call]:
    """``export``. Returns what runs the file, if anything does, and the example as it takes it."""
    (parts, inner), example = entry.locate(converted, "export"), _call_of(example_inputs)
    installed = registry.for_file(path, parts.target)
    model, declared = parts.root, installed.backend.options
    chosen = {name: v for name, v in flags.items() if v or (v is False and name in declared)}
    options = {**options, **chosen}
    if not installed.backend.holds_model:
        example = Call(*key_values.opened((example.args, example.kwargs))).map(_on_host)
        with alone():
            model = entry.as_model(parts, inner, method, example)
            model, example = _in_float32(model, example, torch.bfloat16)
            if options.get("integer_io"):  # no end is left to be half
                model, example = _in_float32(model, example, torch.float16)
    elif inner or method != "forward":
        raise ExportError(
            f"{path}: a {path.suffix} file holds the whole model, with its methods. Export that, "
            "or write this part to another format, such as .onnx."
        )
    with alone():
        expected = Expectation(model, example)
    options = registry.checked_options(installed, options, path)
    try:
        if not path.parent.is_dir() or path.is_dir():
            raise ExportError(f"{path} cannot be written. Name a file in a folder that exists.")
        with (
            alone(),
            installed.importing(f"Writing {path.suffix} files"),
            files.staged(path, lambda companion: installed.backend.owns(companion, path)) as place,
        ):
            if not installed.backend.holds_model:
                expected.complete()
                expected.follow_state(())
            run = _write_checked(installed, _job(model, expected, options), expected, place)
            warn_if_ruined(model, example, expected.is_stateless)
    except OSError as error:
        raise ExportError(
            f"{path} cannot be written: {error.strerror or error}. Choose another name or place."
        ) from error
    return run, expected.example


def lower(converted: nn.Module, example_inputs: Any, *, method: str = "forward") -> nn.Module:
    """Return a module that is called like the model, and runs on the target's runtime.

    It has its own copy of the model's state, and any thread may call it. That of a Hugging Face
    model can ``generate``.

    Args:
        converted: What ``convert`` returned, or any module inside it.
        example_inputs: A tensor, a tuple of arguments or a dict of keyword arguments. The runtime
            is checked on it, and on inputs of its shapes from the calibrated ranges.
        method: The method to lower in place of the forward.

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
    (parts, inner), example = entry.locate(converted, "lower"), _call_of(example_inputs)
    if not registry.by_name(parts.target.runtime).backend.holds_model:
        example = Call(*key_values.opened((example.args, example.kwargs))).map(_on_host)
    example = dataclasses.replace(example, opens_objects=True)
    with alone():
        model = entry.as_model(parts, inner, method, example)
        compilation = compile_checked(model, Expectation(model, example))
        warn_of_float_layers(compilation.job, compilation.installed.backend, compilation.run)
        warn_if_ruined(model, example, compilation.expected.is_stateless)
        if isinstance(compilation.run, nn.Module):
            return compilation.run
        return Lowered.of(model, example, compilation)


def _call_of(example_inputs: object) -> Call:
    given = Arguments.of(example_inputs)
    return Call(given.args, given.kwargs).map(_on_host)


def _on_host(tensor: Tensor) -> Tensor:
    return tensor.detach().cpu()


def _in_float32(model: nn.Module, example: Call, half: torch.dtype) -> tuple[nn.Module, Call]:
    """A file holds it as float32, and can be checked more closely against a model that does too."""
    dtypes = {layer.dtype for layer in parts_of(model, "export").store.all_of(IntegerLayer)}
    if half not in dtypes | {t.dtype for t in (*model.parameters(), *model.buffers())}:
        return model, example
    wide = structural_copy(model, clone=True).float()
    for layer in parts_of(wide, "export").store.all_of(IntegerLayer):
        layer.dtype = torch.float32
    call = example.map(lambda x: x.float() if x.dtype is half else x)
    try:
        Expectation(wide, call)
    except (ExportError, ModelError):  # its code names the dtype, so the back end widens its graph
        return model, example
    return wide, call


def _job(model: nn.Module, expected: Expectation, options: dict[str, Any]) -> BackendJob:
    """A back end that takes ``output_names`` gets one for each output."""
    example, given = expected.example, options.get("output_names")
    names = interface.input_names(model, example, options.get("input_names"))
    if "output_names" in options:
        outputs = interface.output_names(expected.first.value, example, given)
        options = options | {"output_names": outputs}
        if given is not None or options.get("input_names") is not None:
            interface.refuse_namesakes([*names, *outputs])
    axes = interface.free_axes(model, example, options)
    expected.example = with_free_state(expected.simulation, example, axes)
    return BackendJob(model, expected.example, options)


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
) -> Runner | None:
    try:
        run = installed.backend.write(job, place)
    except ExportError:
        if expected.example.captures:  # state may be what the back end has stumbled over
            expected.refuse_what_no_graph_holds(is_file=True)
        raise
    if not place.is_file():
        raise ExportError(f"The back end {installed.name} wrote no {place.name}. Fix it.")
    if run is None and not expected.example.captures:
        return None  # it holds the model itself, not a graph of it
    expected.refuse_what_no_graph_holds(is_file=True)
    if run is None:
        gaps = [f"the back end {installed.name} cannot run it here, so nothing was compared"]
    else:
        gaps = check_agreement(expected, on_tensors(run), place.name, run)
    notes.warn_of_gaps(place.name, gaps)
    if job.options.get("dynamic_size") and not any(set(free) - {0} for free in job.dynamic_axes):
        notes.warn_of_idle_dynamic_size(place.name)
    warn_of_float_layers(job, installed.backend, run)
    notes.warn_of_left_out(place.name, expected.left_out())
    notes.warn_of_lost_writes(place.name, expected.written_arguments())
    return run
