"""The machine's iterators: over items that the trace knows, and over those of a run."""

import itertools
import operator
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, Protocol

from fxquant.ir.reasons import RefusalCode
from fxquant.ir.value_type import ValueType
from fxquant.trace.proxy import Traced
from fxquant.trace.type_inference import item_type

_MOST_KNOWN = 4096


class Host(Protocol):
    """What an iterator needs of the machine."""

    def refuse(self, code: RefusalCode, **details: object) -> NoReturn: ...
    def handed_over(self, value: Any) -> Any: ...
    def note_advance(self, iterator: object) -> None: ...
    def builtin(
        self, function: Callable[..., Any], value_type: ValueType, /, *args: Any
    ) -> Traced: ...


class Cursor:
    """An iterator cannot be set back for a second arm, so the machine hears of each step."""

    def __init__(self, machine: Host, iterator: Iterator[Any]) -> None:
        self.machine, self.iterator = machine, iterator

    def __iter__(self) -> "Cursor":
        return self

    def __next__(self) -> Any:
        self.machine.note_advance(self.iterator)
        return next(self.iterator)


class OpenIterator:
    """Only a run knows how many items it gives."""

    is_bounded = False  # by something that the trace knows
    counts = False  # its items are known if it is unrolled
    passes = 0

    def __init__(self, machine: Host) -> None:
        self.machine = machine

    def advance(self) -> tuple[Traced | bool, Any]:
        """Whether there is a next item, and that item."""
        self.passes += 1
        return self._next()

    def _next(self) -> tuple[Traced | bool, Any]:
        raise NotImplementedError

    def rolled(self) -> "OpenIterator":
        """An iterator over the rest, which keeps its place at run time alone."""
        raise NotImplementedError

    def at_run_time(self) -> Traced:
        raise NotImplementedError


class Items(OpenIterator):
    def __init__(self, machine: Host, iterator: Traced, value_type: ValueType) -> None:
        super().__init__(machine)
        self.iterator, self.value_type = iterator, value_type

    @classmethod
    def of(cls, machine: Host, values: Traced) -> "Items":
        value_type = item_type(values.value_type, 0)
        value_type = ValueType.UNKNOWN if value_type is ValueType.SOMETHING else value_type
        return cls(machine, machine.builtin(iter, ValueType.SOMETHING, values), value_type)

    def _next(self) -> tuple[Traced | bool, Any]:
        # The iterator itself stands for its end, as no item can be that.
        item = self.machine.builtin(next, self.value_type, self.iterator, self.iterator)
        return self.machine.builtin(operator.is_not, ValueType.NUMBER, item, self.iterator), item

    def rolled(self) -> "Items":
        return Items(self.machine, self.iterator, self.value_type)

    def at_run_time(self) -> Traced:
        return self.iterator


class Count(OpenIterator):
    """From a known start, without an end or for as long as ``limit`` has items."""

    counts = True

    def __init__(self, machine: Host, start: int, step: int, limit: Items | None = None) -> None:
        super().__init__(machine)
        self.next, self.step, self.limit = start, step, limit

    def _next(self) -> tuple[Traced | bool, Any]:
        self.machine.note_advance(self)
        self.next += self.step
        return self.limit is None or self.limit.advance()[0], self.next - self.step

    def rolled(self) -> Items:
        return Items(self.machine, self.at_run_time(), ValueType.NUMBER)

    def at_run_time(self) -> Traced:
        self.machine.note_advance(self)
        if self.limit is not None:
            return self.limit.iterator
        return self.machine.builtin(itertools.count, ValueType.SOMETHING, self.next, self.step)


class Known(OpenIterator):
    """A part of a zip whose items the trace knows."""

    is_bounded = True

    def __init__(self, machine: Host, cursor: Iterator[Any]) -> None:
        super().__init__(machine)
        self.cursor = cursor

    def _next(self) -> tuple[Traced | bool, Any]:
        item = next(self.cursor, self)
        return item is not self, item

    def rolled(self) -> Items:
        return Items(self.machine, self.at_run_time(), ValueType.UNKNOWN)

    def at_run_time(self) -> Traced:
        if len(items := tuple(itertools.islice(self.cursor, _MOST_KNOWN))) == _MOST_KNOWN:
            self.machine.refuse(RefusalCode.NEEDS_LENGTH)  # it may have no end
        return self.machine.builtin(iter, ValueType.SOMETHING, self.machine.handed_over(items))


class Zip(OpenIterator):
    def __init__(self, machine: Host, parts: list[OpenIterator]) -> None:
        super().__init__(machine)
        self.parts = parts
        self.is_bounded = any(part.is_bounded for part in parts)
        self.counts = any(part.counts for part in parts)

    def _next(self) -> tuple[Traced | bool, Any]:
        conditions, items = zip(*(part.advance() for part in self.parts), strict=True)
        if any(condition is False for condition in conditions):
            return False, None
        unknown = [condition for condition in conditions if condition is not True]
        is_one = len(unknown) == 1
        return unknown[0] if is_one else self.machine.builtin(all, ValueType.NUMBER, unknown), items

    def rolled(self) -> "Zip":
        return Zip(self.machine, [part.rolled() for part in self.parts])

    def at_run_time(self) -> Traced:
        parts = (part.at_run_time() for part in self.parts)
        return self.machine.builtin(zip, ValueType.SOMETHING, *parts)
