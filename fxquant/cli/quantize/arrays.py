"""Opens NumPy's and torch's files, whatever their arrays are nested in."""

import pickle
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy
import torch
from torch import Tensor

from fxquant.cli.quantize.reader import UnreadableError
from fxquant.errors import first_line

Record = dict[str, Any]  # arrays that belong together, by name or by position
_ERRORS = (OSError, EOFError, ValueError, RuntimeError, KeyError, zipfile.BadZipFile)


def records_in(file: Path, inputs: int) -> list[Record]:
    """``inputs`` counts the model's. A list with no more arrays than that is one record."""
    content = _content_of(file)
    items = list(content) if isinstance(content, list | tuple) else [content]
    if items and all(map(_holds_numbers, items)):
        are_alike = len({(x.shape[1:], x.dtype) for x in items}) == 1
        items = items if are_alike and len(items) > inputs else [items]
    records = []
    for item in items:
        if not isinstance(item, Mapping):
            item = dict(enumerate(item if isinstance(item, list | tuple) else [item]))
        records.append({str(key): x for key, x in item.items() if _holds_numbers(x)})
    if not (records and all(records)):
        raise UnreadableError("it holds neither arrays of numbers nor lists or dicts of them")
    return records


def _content_of(file: Path) -> Any:
    """A large file is mapped, not read."""
    try:
        if file.suffix.lower().startswith(".np"):
            content = numpy.load(file, mmap_mode="r", allow_pickle=False)
            return dict(content) if isinstance(content, Mapping) else content
        return torch.load(file, "cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    except pickle.UnpicklingError as error:
        raise UnreadableError("it holds other things than tensors") from error
    except _ERRORS as error:
        raise UnreadableError(first_line(error)) from error


def _holds_numbers(x: object) -> bool:
    if isinstance(x, numpy.ndarray):
        return x.dtype.kind in "biuf" and x.ndim > 0 and x.size > 0
    return isinstance(x, Tensor) and x.dim() > 0 and x.numel() > 0


def as_tensor(array: Any) -> Tensor:
    """A copy. Torch has few ops for wide unsigned types, in which token ids are often stored."""
    if not isinstance(array, Tensor):
        array = torch.from_numpy(numpy.array(array, array.dtype.newbyteorder("=")))
    is_wide = array.dtype in (torch.uint16, torch.uint32, torch.uint64)
    return array.long() if is_wide else array.detach().clone()
