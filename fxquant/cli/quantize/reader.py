"""What the readers of images, tensors and text have in common."""

import abc
import argparse
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar

import torch
from torch import Tensor, nn

from fxquant.errors import first_line
from fxquant.util.copying import structural_copy
from fxquant.util.values import Arguments, tensors_in

Row = tuple[Tensor, ...]  # one sample: a tensor for each input, without the batch axis


class UnreadableError(Exception):
    """One file gives no samples. The message says why."""


class Reader(abc.ABC):
    noun: ClassVar[str]
    advice: ClassVar[str] = ""  # if there are too few samples
    is_whole = False  # a row has all axes of each input

    def __init__(
        self, options: argparse.Namespace, model: nn.Module, example: Arguments | None
    ) -> None:
        """Without --input there is no example, and the reader makes one by its first row."""
        self.options, self.model, self.example = options, model, example

    @staticmethod
    @abc.abstractmethod
    def takes(file: Path) -> bool:
        """By its name."""

    @abc.abstractmethod
    def rows(self, file: Path, most: int) -> list[Row]:
        """Raises ``UnreadableError``."""

    @abc.abstractmethod
    def description(self) -> str:
        """What was done to the data, in a sentence."""


def _stacked(rows: Iterator[Row]) -> Iterator[Tensor]:
    return map(torch.stack, zip(*rows, strict=True))


def inputs_of(example: Arguments) -> list[Tensor]:
    return tensors_in((example.args, example.kwargs))


def shapes_of(example: Arguments) -> str:
    return ", ".join("x".join(map(str, x.shape)) for x in inputs_of(example))


def rejection(model: nn.Module, call: Arguments) -> str | None:
    """The model's error on a call, if any. Its own state stays as it is."""
    try:
        with torch.no_grad():
            call.feed(structural_copy(model, clone=True))
    except Exception as error:  # noqa: BLE001 - the model may raise anything
        return first_line(error)
    return None


@dataclass
class Samples:
    example: Arguments  # of the file's shapes
    rows: list[Row]
    is_whole: bool = False  # each row is a batch by itself

    def split(self, count: int) -> tuple["Samples", "Samples"]:
        return replace(self, rows=self.rows[:count]), replace(self, rows=self.rows[count:])

    def batches(self, size: int, is_exact: bool = False) -> Iterator[Arguments]:
        """With ``is_exact``, the first rows fill up the last batch."""
        rows = itertools.cycle(self.rows) if is_exact else iter(self.rows)
        for _ in range(0, len(self.rows), 1 if self.is_whole else size):
            columns = iter(next(rows)) if self.is_whole else _stacked(itertools.islice(rows, size))
            yield self.example.map(lambda _, columns=columns: next(columns))  # type: ignore[misc]

    def like_the_example(self) -> Iterator[Arguments]:
        return self.batches(len(inputs_of(self.example)[0]), is_exact=True)
