"""``export``: hands a converted model to the back end for a file format."""

import importlib
import os
import tempfile
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from fxquant.errors import ExportError, MissingExtraError, ModelError, suggest
from fxquant.runtime.prepared import root_of, store_of
from fxquant.values import Arguments

_FORMATS = {".onnx": ("onnx", "onnx")}  # by suffix: the back end, and the extra that it needs


def export(
    converted: nn.Module,
    path: str | os.PathLike[str],
    example_inputs: Any,
    *,
    dynamic_batch: bool = False,
    dynamic_size: bool = False,
) -> None:
    """Write a converted model. The suffix picks the format.

    ``dynamic_batch`` frees each input's first axis. ``dynamic_size`` frees the axes after an
    image's channels, and the length of a batch of token ids.
    """
    store, path = store_of(converted, "export"), Path(path)
    if not store.is_converted:
        raise ModelError("export() got a prepared model. Pass it fxquant.convert(prepared).")
    if path.suffix.lower() not in _FORMATS:
        raise ExportError(
            f"{path}: no format has the suffix '{path.suffix}'. {suggest(path.suffix, _FORMATS)}"
        )
    if not path.parent.is_dir() or path.is_dir():
        raise ExportError(f"{path} cannot be written. Name a file in a folder that exists.")
    backend = load_backend(*_FORMATS[path.suffix.lower()], f"Writing {path.suffix} files")
    example = Arguments.of(example_inputs).map(lambda tensor: tensor.detach().cpu())
    try:
        # Written aside and then moved, so that a failure leaves an earlier file as it was.
        with tempfile.TemporaryDirectory(prefix=".fxquant-", dir=path.parent) as folder:
            backend.write(
                root_of(store), Path(folder, path.name), example, dynamic_batch, dynamic_size
            )
            for written in sorted(Path(folder).iterdir(), key=lambda file: file.name == path.name):
                written.replace(path.with_name(written.name))
    except OSError as error:
        raise ExportError(
            f"{path} cannot be written: {error.strerror}. Choose another place."
        ) from error


def load_backend(name: str, extra: str, purpose: str) -> ModuleType:
    try:
        return importlib.import_module(f"fxquant.backends.{name}")
    except ImportError as error:
        raise MissingExtraError.of(extra, purpose, error) from error
