"""Finds out what kind of data --data names, and reads samples of it in a fixed random order."""

import argparse
import glob
import itertools
import random
from collections.abc import Callable, Iterator
from pathlib import Path

from torch import nn

from fxquant.analysis.batches import with_progress
from fxquant.cli.inputs import example_from
from fxquant.cli.quantize import images, tensors, texts
from fxquant.cli.quantize.reader import Reader, Row, Samples, UnreadableError
from fxquant.errors import CalibrationError
from fxquant.util.files import user_path
from fxquant.util.lists import some
from fxquant.util.values import Arguments

MOST_FILES, MOST_BYTES = 2_000_000, 1 << 30
# Text counts only without the others, as labels often lie beside data.
_KINDS: tuple[type[Reader], ...] = (images.Images, tensors.Tensors, texts.Texts)
_NAMED = 5  # stray files


def read(options: argparse.Namespace, model: nn.Module, say: Callable[[str], None]) -> Samples:
    files = _files_in(root := user_path(options.data))
    by_kind = {kind: [file for file in files if kind.takes(file)] for kind in _KINDS}
    kind = max(_KINDS[:2], key=lambda each: len(by_kind[each]))
    kind = kind if by_kind[kind] else _KINDS[2]
    if not (files_of_kind := by_kind[kind]):
        raise CalibrationError(
            f"{root} {'holds no' if root.is_dir() else 'is none of these:'} images, .npy, .npz or "
            f".pt tensors, or .txt text{'' if files else ': it is empty'}. Check --data."
        )
    if stray := sorted(set(files) - set(files_of_kind)):
        names = [str(file.relative_to(root)) for file in stray]
        say(f"Skipped, as no {kind.noun}: {some(names, _NAMED)}.")
    written = {user_path(name).resolve() for name in (options.out, options.html) if name}
    if lost := [file for file in files_of_kind if file.resolve() in written]:
        raise CalibrationError(
            f"{lost[0]} is part of --data, and would be overwritten. Write elsewhere."
        )
    if kind is not images.Images and (options.mean or options.std or options.bgr or options.resize):
        raise CalibrationError(
            f"--mean, --std, --bgr and --resize are for images, and --data holds {kind.noun}. "
            "Leave them out."
        )
    given = example_from(options.input, model)
    reader = kind(options, model, None if given is None else Arguments.of(given))
    random.Random(0).shuffle(files_of_kind)  # a folder is often sorted by class
    if reader.example is None:  # the first file then sets the shapes, so it should not be labels
        files_of_kind.remove(largest := max(files_of_kind, key=lambda file: file.stat().st_size))
        files_of_kind.insert(0, largest)
    rows, size, found = [], 0, _rows(reader, files_of_kind, options.samples, say)
    for row in with_progress(itertools.islice(found, options.samples), "Reading", options.samples):
        rows.append(row)
        if (size := size + sum(tensor.nbytes for tensor in row)) >= MOST_BYTES:
            break
    if len(rows) < 2:
        raise CalibrationError(
            f"{root} gives {'only one sample' if rows else 'no sample that can be read'}. It takes "
            "one to calibrate on and one to judge on, and a hundred or so to do that well."
            f"{kind.advice}"
        )
    assert reader.example is not None
    say(f"Read {len(rows)} samples of {kind.noun}. {reader.description()}")
    random.Random(0).shuffle(rows)
    return Samples(reader.example, rows, reader.is_whole)


def _files_in(root: Path) -> list[Path]:
    """Without hidden ones, and each once, however many links lead to it."""
    if not root.exists():
        raise CalibrationError(f"--data {root} does not exist. Check the path.")
    if not root.is_dir():
        return [root]
    names = list(itertools.islice(glob.iglob("**", root_dir=root, recursive=True), MOST_FILES + 1))
    if len(names) > MOST_FILES:
        raise CalibrationError(f"{root} has over {MOST_FILES:,} entries. Name a folder inside it.")
    paths = (root / name for name in sorted(names, reverse=True))
    files = {path.resolve(): path for path in paths if path.is_file()}
    return sorted(files.values())


def _rows(
    reader: Reader, files: list[Path], wanted: int, say: Callable[[str], None]
) -> Iterator[Row]:
    """Each file gives its share first, so that a large one does not crowd out the others."""
    share, unfinished = -(-wanted // len(files)), list[Row]()
    for file in files:
        try:
            rows = reader.rows(file, wanted)
        except UnreadableError as error:
            say(f"Skipped {file}: {error}.")
            continue
        yield from rows[:share]
        unfinished += rows[share : share + wanted - len(unfinished)]
    yield from unfinished
