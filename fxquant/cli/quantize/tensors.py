"""Reads samples that are tensors already, from NumPy's and torch's files."""

import inspect
import math
import pickle
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy
import torch
from torch import Tensor

from fxquant.cli.quantize.reader import Reader, Row, UnreadableError, inputs_of
from fxquant.errors import first_line
from fxquant.util.values import Arguments

_ERRORS = (OSError, EOFError, ValueError, RuntimeError, KeyError, zipfile.BadZipFile)


class Tensors(Reader):
    noun = "tensors"
    extremes = math.inf, -math.inf

    @staticmethod
    def takes(file: Path) -> bool:
        return file.suffix.lower() in (".npy", ".npz", ".pt", ".pth")

    def description(self) -> str:
        return "They are used as they are, with values from {:.4g} to {:.4g}.".format(
            *self.extremes
        )

    def rows(self, file: Path, most: int) -> list[Row]:
        arrays = self._matched(_arrays_in(file))
        if self.example is None:  # then the first axis counts the samples
            like = {name: _tensor(array[:1]) for name, array in arrays.items()}
            like = {k: x.float() if x.is_floating_point() else x for k, x in like.items()}
            is_named = like.keys() <= self._parameters().keys()
            self.example = Arguments((), like) if is_named else Arguments(tuple(like.values()), {})
        inputs = inputs_of(self.example)
        stacks = [_stacked(*pair) for pair in zip(arrays.values(), inputs, strict=True)]
        if len(counts := {len(stack) for stack in stacks}) > 1:
            raise UnreadableError("its arrays hold different numbers of samples")
        picks = numpy.sort(numpy.random.default_rng(0).permutation(counts.pop())[:most])
        columns = [_tensor(s[picks]).to(x.dtype) for s, x in zip(stacks, inputs, strict=True)]
        if not all(column.isfinite().all() for column in columns):
            raise UnreadableError("it holds values that are not finite")
        for column in filter(Tensor.numel, columns):
            low, high = self.extremes
            self.extremes = min(low, column.min().item()), max(high, column.max().item())
        order = torch.randperm(len(picks), generator=torch.Generator().manual_seed(0))
        return [tuple(column[index].clone() for column in columns) for index in order]

    def _parameters(self) -> dict[str, inspect.Parameter]:
        found = inspect.signature(self.model.forward).parameters
        return {k: p for k, p in found.items() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}

    def _matched(self, arrays: dict[str, Any]) -> dict[str, Any]:
        """One for each input: by name, by shape or in order. Any others are labels."""
        parameters, example = self._parameters(), self.example
        if example is None:
            names = [k for k, p in parameters.items() if p.default is p.empty or k in arrays]
        else:
            names = list(example.kwargs) or list(parameters)[: len(example.args)]
        if names and all(name in arrays for name in names):
            return {name: arrays[name] for name in names}
        count = max(len(names), 1) if example is None else len(inputs_of(example))
        if count == 1 < len(arrays):
            shape = example and tuple(inputs_of(example)[0].shape[1:])
            largest = sorted(arrays, key=lambda key: -math.prod(arrays[key].shape))
            fitting = [k for k in largest if shape in (arrays[k].shape, arrays[k].shape[1:])]
            key = (fitting or largest)[0]
            return {key: arrays[key]}
        is_listed = all(key.removeprefix("arr_").isdigit() for key in arrays)
        if len(arrays) < count or not (count == 1 or is_listed):
            raise UnreadableError(f"it needs arrays named {', '.join(names)}, for the inputs")
        return dict(list(arrays.items())[:count])


def _arrays_in(file: Path) -> dict[str, Any]:
    """A large file is mapped, not read."""
    try:
        if file.suffix.lower().startswith(".np"):
            content = numpy.load(file, mmap_mode="r", allow_pickle=False)
            content = dict(content) if isinstance(content, Mapping) else content
        else:
            content = torch.load(file, "cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    except pickle.UnpicklingError as error:
        raise UnreadableError("it holds other things than tensors") from error
    except _ERRORS as error:
        raise UnreadableError(first_line(error)) from error
    if isinstance(content, list) and content and all(isinstance(x, Tensor) for x in content):
        is_one_input = len({x.shape for x in content}) == 1
        content = torch.stack(content) if is_one_input else content
    if not isinstance(content, Mapping):
        content = dict(enumerate(content if isinstance(content, Sequence) else [content]))
    arrays = {str(key): x for key, x in content.items() if _holds_numbers(x)}
    if not arrays:
        raise UnreadableError("it holds no array of numbers")
    return arrays


def _holds_numbers(x: object) -> bool:
    if isinstance(x, numpy.ndarray):
        return x.dtype.kind in "biuf" and x.ndim > 0 and x.size > 0
    return isinstance(x, Tensor) and x.dim() > 0 and x.numel() > 0


def _tensor(array: Any) -> Tensor:
    if isinstance(array, Tensor):
        return array.detach().clone()
    return torch.from_numpy(numpy.array(array, array.dtype.newbyteorder("=")))


def _stacked(array: Any, like: Tensor) -> Any:
    """With samples along its first axis."""
    shape, extra = tuple(like.shape[1:]), array.ndim - like.dim() + 1
    if extra < 0 or tuple(array.shape[extra:]) != shape:
        raise UnreadableError(
            f"its shape is {tuple(array.shape)}, and a sample's is {shape}; check --input"
        )
    if _tensor(array[:0]).is_floating_point() and not like.is_floating_point():
        raise UnreadableError(f"it holds floats, and the input is {like.dtype}; check --input")
    return array.reshape(-1, *shape)
