"""Everything outside the forward that a graph has read. It is checked before each call."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import starmap
from types import ModuleType
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from fxquant.ir import reads
from fxquant.ir.fingerprints import ABSENT, Fingerprint, fingerprint, is_immutable_class, is_plain
from fxquant.ir.probes import Probes
from fxquant.ir.reads import Read
from fxquant.stored import Stored
from fxquant.util import authors, torch_private
from fxquant.util.ownership import Owned

Test = Literal["is None", "is true", "is instance", "equals"]
OPTIONS = "**"  # among a call's arguments: the flags and names that ``**kwargs`` has taken
_UNWATCHED: Fingerprint = ("unwatched", None, None)  # and so is whatever is read from it
_CHANGED = object()
_ANY = "any"  # in place of a fingerprint's detail


@dataclass(frozen=True)
class Question:
    """Something that a forward asks about one of its arguments."""

    parameter: str
    test: Test
    classes: Any = None  # as the user gave them to isinstance; or what it must equal

    def answer(self, value: object) -> bool:
        if self.test == "is None":
            return value is None
        if self.test == "equals":
            return value == self.classes
        return bool(value) if self.test == "is true" else isinstance(value, self.classes)


class _Verified(NamedTuple):
    """What held when the reads were last made again, and found the same."""

    module: nn.Module | None
    are_unchanged: Callable[[], bool]
    for_compiler: tuple[tuple[dict[Any, Any], Any, Any], ...]


class _Shared:
    """Holds what a structural copy of the model must not look into."""

    def __init__(self, all_reads: Iterable[Read], late: Iterable[int]) -> None:
        self.reads, self.late = tuple(all_reads), frozenset(late)


class Guards(Owned, Stored):
    """Reads count from 1, since 0 is the module.

    ``late`` are those that the trace used after it had called Python code, which it did not run.
    """

    def __init__(
        self,
        answers: dict[Question, bool],
        module: nn.Module | None = None,
        all_reads: Iterable[Read] = (),
        late: Iterable[int] = (),
    ) -> None:
        self.answers, self.module = answers, module
        self.is_final = False  # no other graph can be built in place of this one
        self.has_news = False  # they fit, but on other objects than before, such as a new layer
        self._shared = _Shared(all_reads, late)
        self._verified: _Verified | None = None
        self._last_miss = 0  # the read that differed when they were last made

    @classmethod
    def on_mode(cls, answers: dict[Question, bool], module: nn.Module, training: bool) -> "Guards":
        return cls(answers, module, [Read(0, "own", "training", fingerprint(training))])

    @property
    def reads(self) -> tuple[Read, ...]:
        return self._shared.reads

    def modes(self) -> set[bool]:
        """The values of ``training`` that were read."""
        found = (r.expected for r in self.reads if r.kind == "own" and r.key == "training")
        return {expected == fingerprint(True) for expected in found}

    def are_for_training(self) -> bool:
        return True in self.modes()

    def fit_arguments(self, arguments: dict[str, Any]) -> bool:
        for question, answer in self.answers.items():
            if question.answer(arguments.get(question.parameter)) != answer:
                return False
        return OPTIONS not in arguments or any(q.parameter == OPTIONS for q in self.answers)

    def fit_model(self) -> bool:
        if not torch.compiler.is_dynamo_compiling():
            return self._fit()
        if not self._fit():
            return False
        # The compiler took that for a constant. This makes it guard on the same entries.
        for table, key, value in self._verified.for_compiler:  # type: ignore[union-attr]
            now = table.get(key)
            # Torch 2.9 cannot trace "is" on a tuple whose numbers it has made dynamic.
            is_same = not isinstance(value, tuple) and now is value
            if not is_same and (isinstance(value, nn.Module) or now != value):
                return False
        return True

    @torch_private.constant_for_compiler
    def _fit(self) -> bool:
        if self._last_miss and self._value_of(self._last_miss) is _CHANGED:
            return False
        verified = self._verified
        if verified is not None and verified.module is self.module and verified.are_unchanged():
            self._last_miss = 0
            return True
        self._last_miss = miss = next(self._changed(), 0)
        return not miss

    def _value_of(self, index: int) -> Any:
        """Of one read, made again; or ``_CHANGED``. A graph for the other mode fails here."""
        if not index:
            return self.module
        owner, kind, key, expected = self.reads[index - 1]
        if (value := self._value_of(owner)) is _CHANGED:
            return value
        value = reads.fetch(value, kind, key)
        if expected[0] == "same as":
            return value if value is self._value_of(expected[1]) else _CHANGED
        return value if _matches(reads.describe(value, kind, {}, index), expected) else _CHANGED

    def changed_during_call(self) -> str | None:
        """The name of something that Python code has changed before the graph relied on it."""
        if not self._shared.late or torch.compiler.is_compiling():
            return None
        if self._verified is not None and self._verified.are_unchanged():
            return None
        return self._name_of(next((i for i in self._changed() if i in self._shared.late), None))

    def first_change(self) -> str | None:
        """The name of something that is not as it was read."""
        return self._name_of(next(self._changed(keep=False), None))

    def _name_of(self, index: int | None) -> str | None:
        if index is None:
            return None
        while index:
            index, kind, key, _ = self.reads[index - 1]
            if kind == "hooks" or (isinstance(key, str) and not key.startswith("__")):
                return "a layer's hooks" if kind == "hooks" else f"'{key}'"
        return "the model"

    def _changed(self, keep: bool = True) -> Iterator[int]:
        """Make the reads again, and yield those that differ. If none does, ``keep`` the probes."""
        values: list[Any] = [self.module]
        probes, known, is_changed = Probes(), {id(self.module): 0}, False
        for index, (owner, kind, key, expected) in enumerate(self.reads, 1):
            if values[owner] is ABSENT or expected == _UNWATCHED:
                values.append(ABSENT)
                continue
            if kind in ("shape", "identity"):  # so it must stay this very tensor
                probes.others.append(_stays(values, self.reads[owner - 1], owner))
            values.append(value := reads.fetch(values[owner], kind, key, probes))
            found = reads.describe(value, kind, known, index)
            if not _matches(found, expected):
                values[-1], is_changed = ABSENT, True
                yield index
            elif found[0] == "function":
                reads.fetch(value, "slot", "__code__", probes)
            elif found[0] == "object" and not is_immutable_class(type(value)):
                probes.types.append((value, type(value)))
        if not is_changed and keep:
            probes.types.append((self.module, type(self.module)))
            self._verified = _Verified(self.module, probes.compiled(), _for_compiler(probes))
            self.has_news = True

    def make_final(self) -> None:
        """Take the model as it is now for right: conversion has removed weights and layers."""
        values: list[Any] = [self.module]
        known, again = {id(self.module): 0}, []
        for index, read in enumerate(self.reads, 1):
            owner = values[read.owner]
            is_watched = owner is not ABSENT and (read.kind != "shape" or isinstance(owner, Tensor))
            value = reads.fetch(owner, read.kind, read.key) if is_watched else ABSENT
            # Another release of torch has other code, and the graph cannot be built again.
            if read.kind == "inherited" and authors.is_library_code(value):
                is_watched, value = False, ABSENT
            expected = reads.describe(value, read.kind, known, index) if is_watched else _UNWATCHED
            # A closure in a deep copy still holds the first model's layer, which is equal.
            if expected[0] == "same as" and isinstance(value, nn.Module):
                expected = _UNWATCHED
            values.append(ABSENT if _is_part_of_a_library(value) else value)
            again.append(Read(*read[:3], expected))
        self._shared, self._verified, self._last_miss = _Shared(again, self._shared.late), None, 0
        self.is_final = True

    def _to_data(self) -> dict[str, Any]:
        def stored(read: Read) -> tuple[Any, ...]:
            is_loose = self.is_final and read.expected[2] is not None
            return *read[:3], (*read.expected[:2], _ANY) if is_loose else read.expected

        return {
            "answers": [(q.parameter, q.test, q.classes, a) for q, a in self.answers.items()],
            "module": self.module,
            "reads": list(map(stored, self.reads)),
            "late": sorted(self._shared.late),
            "is_final": self.is_final,
        }

    def _from_data(self, data: dict[str, Any]) -> None:
        answers = {Question(*question): answer for *question, answer in data["answers"]}
        Guards.__init__(self, answers, data["module"], starmap(Read, data["reads"]), data["late"])
        self.is_final = data["is_final"]


def _is_part_of_a_library(value: object) -> bool:
    is_torch = isinstance(value, ModuleType) and value.__name__.partition(".")[0] == "torch"
    return is_torch or authors.is_library_code(value)


def _matches(found: Fingerprint, expected: Fingerprint) -> bool:
    return found == expected or (*found[:2], _ANY) == expected


def _stays(values: list[Any], read: Read, index: int) -> Callable[[], bool]:
    owner, value = values[read.owner], values[index]
    return lambda: reads.fetch(owner, read.kind, read.key) is value


def _for_compiler(probes: Probes) -> tuple[tuple[dict[Any, Any], Any, Any], ...]:
    entries = [(table, key, dict.get(table, key)) for table, key in probes.empty.values()]
    entries += [(t, k, None if v is ABSENT else v) for t, k, v in probes.entries.values()]
    return tuple(
        entry
        for entry in entries
        if type(entry[0]) is dict
        and (is_plain(entry[2]) or isinstance(entry[2], nn.Module) or "hooks" in str(entry[1]))
    )
