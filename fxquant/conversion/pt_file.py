"""The ``.pt`` file of a converted model: plain data and tensors, from which no code runs."""

import io
import os
import zipfile
from pathlib import Path
from typing import Any, BinaryIO

import torch

from fxquant.conversion.architecture import architecture_of
from fxquant.errors import CheckpointError, first_line
from fxquant.prepared.parts import Parts
from fxquant.stored import FORMAT_VERSION, check_version
from fxquant.util.files import FilePath, user_path

_VERSION_KEY = "fxquant_format"
_FOLDER = 0x10


def write(converted: Parts, path: Path) -> None:
    contents = {
        _VERSION_KEY: FORMAT_VERSION,
        "recipe": converted.recipe,
        "architecture": architecture_of(converted),
        "state_dict": dict(converted.root.state_dict()),
    }
    with path.open("wb") as file:
        try:
            torch.save(contents, file)
        except RuntimeError as error:  # torch's writer buries the cause, such as a full disk
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None


def read(path: FilePath | BinaryIO) -> dict[str, Any]:
    source = user_path(path) if isinstance(path, str | os.PathLike) else path.read()

    def opened() -> Path | BinaryIO:
        return source if isinstance(source, Path) else io.BytesIO(source)

    _check_whole(opened(), path)
    try:
        stored = torch.load(opened(), map_location="cpu", weights_only=True)
    except Exception as error:  # an unpickler raises nearly anything on bytes that it cannot read
        raise CheckpointError(
            f"{path} holds more than data and tensors, so it was not written by fxquant.export. "
            "Open a pickled model with torch.load."
        ) from error
    if not isinstance(stored, dict) or _VERSION_KEY not in stored:
        raise CheckpointError(
            f"{path} was not written by fxquant.export. For a state_dict, use load_state_dict."
        )
    check_version(stored[_VERSION_KEY], str(path))
    return stored


def _check_whole(file: Path | BinaryIO, path: object) -> None:
    """Torch writes a checksum for each part, unless it is told not to, and never reads it."""
    try:
        with zipfile.ZipFile(file) as archive:
            for entry in archive.infolist():
                if entry.external_attr & _FOLDER:  # torch would leave its tensor uninitialized
                    raise zipfile.BadZipFile(f"{entry.filename} is marked as a folder")
                if entry.CRC:
                    with archive.open(entry) as part:
                        while part.read(1 << 24):
                            pass
    except FileNotFoundError as error:
        raise CheckpointError(
            f"{path} cannot be read: it does not exist. Check the path."
        ) from error
    except Exception as error:  # so does zipfile
        raise CheckpointError(
            f"{path} cannot be read ({first_line(error)}). It is damaged, or was not written by "
            "fxquant.export."
        ) from error
