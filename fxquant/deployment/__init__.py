"""``export`` and ``lower``: hand a converted model to a back end, and check what comes back."""

from typing import Any

from torch import nn

from fxquant.deployment import registry
from fxquant.deployment.agreement import check_agreement
from fxquant.deployment.capture import check_example
from fxquant.deployment.lowered import Lowered, compile_checked
from fxquant.deployment.protocol import BackendJob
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
    **options: Any,
) -> None:
    """Write a converted model, once the file has been checked on the example.

    Args:
        converted: What ``convert`` returned.
        path: Its suffix picks the format.
        example_inputs: A tensor, a tuple of arguments or a dict of keyword arguments.
        dynamic_batch: Free each input's first axis.
        dynamic_size: Free the axes after an image's channels, and the length of token ids.
        test_vectors: Add each op's result on the example to the integer format.
        options: Any that the back end of another package declares.

    Raises:
        ExportError: The format cannot hold the model, the runtime disagrees with it, or the file
            cannot be written. Earlier files are then as they were.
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
    path = files.user_path(path)
    installed = registry.for_file(path, parts.target)
    flags = {
        "dynamic_batch": dynamic_batch,
        "dynamic_size": dynamic_size,
        "test_vectors": test_vectors,
    }
    options |= {name: value for name, value in flags.items() if value}
    job = BackendJob(parts.root, example, registry.checked_options(installed, options, path))
    try:
        if not path.parent.is_dir() or path.is_dir():
            raise ExportError(f"{path} cannot be written. Name a file in a folder that exists.")
        with (
            installed.importing(f"Writing {path.suffix} files"),
            files.staged(path, lambda companion: installed.backend.owns(companion, path)) as place,
        ):
            run = installed.backend.write(job, place)
            if not place.is_file():
                raise ExportError(f"The back end {installed.name} wrote no {path.name}. Fix it.")
            if run is not None:
                check_agreement(job.model, example, run(job.inputs), path.name)
            del run  # it may hold the file open
    except OSError as error:
        raise ExportError(
            f"{path} cannot be written: {error.strerror or error}. Choose another name or place."
        ) from error


def lower(converted: nn.Module, example_inputs: Any) -> nn.Module:
    """Return a module that is called like the model, and runs on the target's runtime.

    Args:
        converted: What ``convert`` returned.
        example_inputs: A tensor, a tuple of arguments or a dict of keyword arguments. The runtime
            is checked on it.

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
    compiled = compile_checked(parts.root, example)
    return compiled if isinstance(compiled, nn.Module) else Lowered(parts.root, example, compiled)


def _checked(converted: nn.Module, example_inputs: object, caller: str) -> tuple[Parts, Arguments]:
    parts = parts_of(converted, caller)
    if not parts.store.is_converted:
        raise ModelError(f"{caller}() got a prepared model. Pass it fxquant.convert(prepared).")
    example = Arguments.of(example_inputs).map(lambda tensor: tensor.detach().cpu())
    check_example(parts.root, example)
    return parts, example
