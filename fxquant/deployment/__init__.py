"""``export`` and ``lower``: hand a converted model to a back end, and check what comes back."""

import importlib
import os
import tempfile
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from fxquant.deployment.agreement import check_agreement
from fxquant.deployment.capture import ExportOptions, check_example, flat_inputs
from fxquant.deployment.lowered import Lowered
from fxquant.errors import ExportError, MissingExtraError, ModelError, suggest
from fxquant.prepared.root import root_of, store_of
from fxquant.util.values import Arguments, tensors_in

# By runtime: the back end, and the extra that installs what it needs.
_BACKENDS = {
    "onnxruntime": ("onnx", "onnx"),
    "openvino": ("openvino", "openvino"),
    "xnnpack": ("xnnpack", "xnnpack"),
    "x86": ("x86", ""),
    "reference": ("reference", "reference"),
}
# By suffix: the runtime that writes it, and whether it is for that runtime's targets alone.
_FORMATS = {
    ".onnx": ("onnxruntime", False),
    ".xml": ("openvino", True),
    ".pte": ("xnnpack", True),
    ".json": ("reference", False),
    ".safetensors": ("reference", False),
    ".pt": ("x86", False),
}


def export(
    converted: nn.Module,
    path: str | os.PathLike[str],
    example_inputs: Any,
    *,
    dynamic_batch: bool = False,
    dynamic_size: bool = False,
    test_vectors: bool = False,
) -> None:
    """Write a converted model, once the file has been checked on the example.

    The suffix picks the format. ``dynamic_batch`` frees each input's first axis. ``dynamic_size``
    frees the axes after an image's channels, and the length of a batch of token ids.
    ``test_vectors`` adds each op's result on the example to the integer format.
    """
    model, example = _checked(converted, example_inputs, "export")
    path, options = Path(path), ExportOptions(dynamic_batch, dynamic_size, test_vectors)
    runtime = _runtime_for(path, store_of(model, "export").target, options)
    backend = _backend(runtime, f"Writing {path.suffix} files")
    try:
        # Written aside and then moved, so that a failure leaves an earlier file as it was.
        with tempfile.TemporaryDirectory(prefix=".fxquant-", dir=path.parent) as folder:
            run = backend.write(model, Path(folder, path.name), example, options)
            if run is not None:
                check_agreement(model, example, run(flat_inputs(example)), path.name)
            del run  # it may hold the file open
            for written in sorted(Path(folder).iterdir(), key=lambda file: file.name == path.name):
                written.replace(path.with_name(written.name))
    except OSError as error:
        raise ExportError(
            f"{path} cannot be written: {error.strerror}. Choose another place."
        ) from error


def lower(converted: nn.Module, example_inputs: Any) -> nn.Module:
    """Return a module that is called like the model, and runs on the target's runtime."""
    model, example = _checked(converted, example_inputs, "lower")
    target = store_of(model, "lower").target
    backend = _backend(target.runtime, f"Running on {target.name}")
    if not hasattr(backend, "lower_in_process"):
        return Lowered(model, backend.compile_model, example)
    lowered = backend.lower_in_process(model)
    check_agreement(model, example, tensors_in(example.feed(lowered)), target.name)
    return lowered


def _checked(converted: nn.Module, example_inputs: Any, caller: str) -> tuple[nn.Module, Arguments]:
    store = store_of(converted, caller)
    if not store.is_converted:
        raise ModelError(f"{caller}() got a prepared model. Pass it fxquant.convert(prepared).")
    example = Arguments.of(example_inputs).map(lambda tensor: tensor.detach().cpu())
    check_example(root_of(store), example)
    return root_of(store), example


def _runtime_for(path: Path, target: Any, options: ExportOptions) -> str:
    suffix = path.suffix.lower()
    if suffix not in _FORMATS:
        raise ExportError(
            f"{path}: no format has the suffix '{path.suffix}'. {suggest(suffix, _FORMATS)}"
        )
    if not path.parent.is_dir() or path.is_dir():
        raise ExportError(f"{path} cannot be written. Name a file in a folder that exists.")
    runtime, is_exclusive = _FORMATS[suffix]
    if is_exclusive and runtime != target.runtime:
        raise ExportError(
            f"{path}: the model simulates {target.name}. Prepare it with target='{runtime}'."
        )
    if suffix == ".onnx" and target.rounding != "half_even":
        raise ExportError(f"{path}: ONNX cannot round '{target.rounding}'. Export to .json.")
    if (options.dynamic_batch or options.dynamic_size) and suffix not in (".onnx", ".xml", ".pt"):
        raise ExportError(f"{path}: {suffix} files have fixed shapes. Export one for each shape.")
    if options.test_vectors and runtime != "reference":
        raise ExportError(f"{path}: only the integer format holds test vectors. Export to .json.")
    return "openvino" if (suffix, target.runtime) == (".onnx", "openvino") else runtime


def _backend(runtime: str, purpose: str) -> ModuleType:
    name, extra = _BACKENDS[runtime]
    try:
        return importlib.import_module(f"fxquant.backends.{name}")
    except ImportError as error:
        raise MissingExtraError.of(extra, purpose, error) from error
