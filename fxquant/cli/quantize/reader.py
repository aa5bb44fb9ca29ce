"""What the readers of images, tensors and text have in common."""

import abc
import argparse
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import torch
from torch import Tensor, nn

from fxquant.util.values import Arguments, tensors_in

Row = tuple[Tensor, ...]  # one sample: a tensor for each input, without the batch axis


class UnreadableError(Exception):
    """One file gives no samples. The message says why."""


class Reader(abc.ABC):
    noun: ClassVar[str]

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


def inputs_of(example: Arguments) -> list[Tensor]:
    return tensors_in((example.args, example.kwargs))


@dataclass
class Samples:
    example: Arguments  # of the file's shapes
    rows: list[Row]

    def batches(self, size: int, is_exact: bool = False) -> Iterator[Arguments]:
        """With ``is_exact``, the first rows fill up the last batch."""
        rows = itertools.cycle(self.rows) if is_exact else iter(self.rows)
        for _ in range(0, len(self.rows), size):
            columns = map(torch.stack, zip(*itertools.islice(rows, size), strict=True))
            yield self.example.map(lambda _, columns=columns: next(columns))  # type: ignore[misc]

    def like_the_example(self) -> Iterator[Arguments]:
        return self.batches(len(inputs_of(self.example)[0]), is_exact=True)
