"""Takes samples that are tensors already, and matches them to the model's inputs."""

import inspect
import math
import random
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fxquant.cli.quantize.arrays import Record, as_tensor, records_in
from fxquant.cli.quantize.reader import (
    Reader,
    Row,
    UnreadableError,
    inputs_of,
    rejection,
    shapes_of,
)
from fxquant.util.values import Arguments


class Tensors(Reader):
    noun = "tensors"
    extremes = math.inf, -math.inf
    has_rows = False

    @staticmethod
    def takes(file: Path) -> bool:
        return file.suffix.lower() in (".npy", ".npz", ".pt", ".pth")

    def description(self) -> str:
        low, high = self.extremes
        assert self.example is not None
        return (
            f"They are used as they are, with values from {low:.4g} to {high:.4g}, for an input "
            f"of {shapes_of(self.example)}."
        )

    def rows(self, file: Path, most: int) -> list[Row]:
        count = max(len(self._names({})), 1)
        records = [self._matched(record) for record in records_in(file, count)]
        self.example = self.example or self._example_for(records[0])
        inputs = inputs_of(self.example)
        if not self.has_rows:  # the first axis of an input may be time, which must stay in order
            pairs = list(zip(records[0].values(), inputs, strict=True))
            are_whole = all(tuple(a.shape[-x.dim() :]) == x.shape for a, x in pairs)
            self.is_whole = are_whole and any(len(x) > 1 and a.ndim > x.dim() for a, x in pairs)
        stacks = [self._stacks(record, inputs) for record in records]
        ends = torch.tensor([len(each[0]) for each in stacks]).cumsum(0)
        rows = []
        for pick in random.Random(0).sample(range(int(ends[-1])), min(most, int(ends[-1]))):
            record = int(torch.searchsorted(ends, pick, right=True))
            index = pick - int(ends[record])  # from its end
            parts = zip(stacks[record], inputs, strict=True)
            rows.append(tuple(as_tensor(a[index, ...]).to(x.dtype) for a, x in parts))
        values = [x for row in rows for x in row]
        if not all(x.isfinite().all() for x in values):
            raise UnreadableError("it holds values that are not finite")
        ends_seen = [end.item() for x in values for end in x.aminmax()]
        self.extremes = min(self.extremes[0], *ends_seen), max(self.extremes[1], *ends_seen)
        self.has_rows = True
        return rows

    def _parameters(self) -> dict[str, inspect.Parameter]:
        found = inspect.signature(self.model.forward).parameters
        return {k: p for k, p in found.items() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}

    def _names(self, record: Record) -> list[str]:
        """Of the inputs."""
        parameters = self._parameters()
        if self.example is None:
            return [k for k, p in parameters.items() if p.default is p.empty or k in record]
        positional = [*parameters, *map(str, range(len(self.example.args)))]
        return list(self.example.kwargs) or positional[: len(self.example.args)]

    def _matched(self, record: Record) -> Record:
        """An array for each input: by name, by shape or in order. Any others are labels."""
        if (names := self._names(record)) and all(name in record for name in names):
            return {name: record[name] for name in names}
        if len(names) <= 1:
            shape = self.example and tuple(inputs_of(self.example)[0].shape[1:])
            largest = sorted(record, key=lambda key: -math.prod(record[key].shape))
            fitting = [k for k in largest if shape in (record[k].shape, record[k].shape[1:])]
            key = (fitting or largest)[0]
            return {key: record[key]}
        if len(record) < len(names) or not all(k.removeprefix("arr_").isdigit() for k in record):
            raise UnreadableError(f"it needs arrays named {', '.join(names)}, for the inputs")
        return dict(list(record.items())[: len(names)])

    def _example_for(self, record: Record) -> Arguments:
        """The arrays are stacks of samples, or else one sample. The model decides."""
        weights = (each.dtype for each in self.model.parameters() if each.is_floating_point())
        dtype, errors = next(weights, torch.float32), []
        # A vector of integers is a sequence of tokens, though a model may take each alone too.
        are_tokens = all(
            a.ndim == 1 and not as_tensor(a[:0]).is_floating_point() for a in record.values()
        )
        for cut in (None, slice(1)) if are_tokens else (slice(1), None):
            like = {name: as_tensor(array[cut]) for name, array in record.items()}
            like = {k: x.to(dtype) if x.is_floating_point() else x for k, x in like.items()}
            is_named = like.keys() <= self._parameters().keys()
            example = Arguments((), like) if is_named else Arguments(tuple(like.values()), {})
            if (error := rejection(self.model, example)) is None:
                return example
            errors.append(error)
        shapes = ", ".join(str(tuple(array.shape)) for array in record.values())
        raise UnreadableError(
            f"the model takes {shapes} neither as samples nor as one ({errors[0]}); give --input"
        )

    def _stacks(self, record: Record, inputs: list[Tensor]) -> list[Any]:
        """Each array, with samples along its first axis."""
        stacks = []
        for array, like in zip(record.values(), inputs, strict=True):
            shape = tuple(like.shape[0 if self.is_whole else 1 :])
            if array.ndim < len(shape) or tuple(array.shape[array.ndim - len(shape) :]) != shape:
                raise UnreadableError(
                    f"its shape is {tuple(array.shape)}, and a sample's is {shape}; check --input"
                )
            if as_tensor(array[:0]).is_floating_point() and not like.is_floating_point():
                raise UnreadableError(
                    f"it holds floats, and the input is {like.dtype}; check --input"
                )
            stacks.append(array.reshape(-1, *shape))
        if len({len(stack) for stack in stacks}) > 1:
            raise UnreadableError("its arrays hold different numbers of samples")
        return stacks
