"""The machine's layer for iteration, also over a number of items that only a run knows."""

import itertools
import operator
from collections.abc import Callable, Iterator
from types import GeneratorType
from typing import Any

from fxquant.ir import blocks
from fxquant.ir.fingerprints import ABSENT, is_immutable_class, is_plain
from fxquant.ir.reads import CONTAINERS
from fxquant.ir.reasons import RefusalCode
from fxquant.ir.value_type import ValueType
from fxquant.trace import primitives
from fxquant.trace.frame import Generator
from fxquant.trace.iterators import Count, Cursor, Items, Known, OpenIterator, Zip
from fxquant.trace.operators import Operators
from fxquant.trace.proxy import Splice, Traced, has_splice
from fxquant.trace.type_inference import type_of_value

_MOST_ITEMS = 1_000_000  # a longer loop would be no use as a graph


class Sequences(Operators):
    def iterate(self, value: Any) -> Iterator[Any]:
        """An iterator that Python's own functions may drive."""
        if isinstance(value, OpenIterator):
            self.refuse(RefusalCode.NEEDS_LENGTH)
        return value if type(value) is Cursor else Cursor(self, self._iterator(value))

    def _iterator(self, value: Any) -> Iterator[Any]:
        kind = type(value)
        if kind is Traced or kind in CONTAINERS or is_plain(value):
            return iter(self.view(value))
        if kind in (Generator, GeneratorType) and not self.is_outer(value):
            return value
        if (method := self.special(value, "__iter__")) is ABSENT:
            self.call_special(value, "__len__")  # so that a loop over just anything fails at once
            return self._until(IndexError, lambda index: self.get_item(value, index))
        if isinstance(iterator := self.call(method), OpenIterator | Traced):
            self.refuse(RefusalCode.NEEDS_LENGTH)
        is_native = is_immutable_class(type(iterator)) and not self.is_outer(iterator)
        if is_native or type(iterator) in (Generator, Cursor):
            return iterator
        return self._until(StopIteration, lambda _: self.call_special(iterator, "__next__"))

    def _until(self, end: type[Exception], item: Callable[[int], Any]) -> Iterator[Any]:
        for index in range(_MOST_ITEMS):
            try:
                value = item(index)
            except end:
                return
            yield value
        self.refuse(RefusalCode.NEEDS_LENGTH)

    def unpack(self, value: Any, length: int) -> list[Any]:
        if type(value) is not Traced and self.is_open(value):
            value = self.as_tuple(value)
        if type(value) is not Traced:
            items = list(itertools.islice(self.iterate(value), length + 1))
            if len(items) != length:
                raise ValueError(f"expected {length} values to unpack")
            return items
        if value.value_type is ValueType.UNKNOWN:
            value = self.function(primitives.unpack, (value, length), ValueType.UNKNOWN)
        else:
            self.function(primitives.require_length, (value, length), ValueType.SOMETHING)
        return [self.get_item(value, index) for index in range(length)]

    def unpack_around(self, value: Any, before: int, after: int) -> list[Any]:
        """As ``first, *rest, last = value``."""
        self.extend(items := list[Any](), value)
        if not has_splice(items):
            if (end := len(items) - after) < before:
                raise ValueError("not enough values to unpack")
            return [*items[:before], items[before:end], *items[end:]]
        whole = self.as_tuple(items)
        self.function(primitives.require_length, (whole, before + after, True), ValueType.SOMETHING)
        rest = [Splice(self.get_item(whole, slice(before, -after or None)))]
        ends = [self.get_item(whole, index) for index in (*range(before), *range(-after, 0))]
        return [*ends[:before], rest, *ends[before:]]

    # Of a length that only a run knows

    def is_open(self, value: Any) -> bool:
        kind = type(value)
        if kind is Generator:
            return value.is_open
        is_spliced = kind in (list, tuple) and has_splice(value)
        return (kind is Traced or is_spliced or isinstance(value, OpenIterator)) and self.defers

    def iterate_any(self, value: Any) -> Iterator[Any] | OpenIterator:
        if isinstance(value, OpenIterator):
            return value
        if type(value) is Generator or not self.is_open(value):
            return self.iterate(value)
        if (count := self._known_length(value)) is not None:
            return self.iterate([self.get_item(value, index) for index in range(count)])
        items = Items.of(self, value if type(value) is Traced else self.as_tuple(value))
        if type(value) is Traced and getattr(value.node.target, "function", None) is range:
            items.value_type, args = ValueType.NUMBER, value.node.args
            start, step = args[0] if args[1:] else 0, args[2] if args[2:] else 1
            if type(start) is int and type(step) is int:
                return Count(self, start, step, items)
        return items

    def _known_length(self, value: Any) -> int | None:
        if type(value) is not Traced:
            return None
        if (shape := self.known_shape(value)) is not None:
            return shape[0] if shape else None
        node = value.node
        name = node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")
        sizes = node.args[1] if node.args[1:] else None
        if name not in ("split", "split_with_sizes") or not isinstance(sizes, list | tuple):
            return None
        return None if any(map(blocks.is_starred, sizes)) else len(sizes)

    def zipped(self, *sources: Any) -> Iterator[Any] | OpenIterator:
        parts = [each if isinstance(each, Count) else self.iterate_any(each) for each in sources]
        if not any(isinstance(part, OpenIterator) and not _is_endless(part) for part in parts):
            counts = (itertools.count(p.next) if isinstance(p, Count) else p for p in parts)
            return zip(*counts, strict=False)
        return Zip(self, [p if isinstance(p, OpenIterator) else Known(self, p) for p in parts])

    def extend(self, target: list[Any], values: Any) -> None:
        if not self.is_open(values):
            target.extend(self.iterate(values))
        elif type(values) is Generator:
            values.frame.sink = target
            next(self.iterate(values), None)
        elif type(values) in (list, tuple):
            target.extend(self.seen(values))
        elif self._known_length(values) is not None:
            target.extend(self.iterate_any(values))  # type: ignore[arg-type]
        else:
            target.append(Splice(self.as_tuple(values)))

    def as_tuple(self, values: Any) -> Traced:
        """The items as they are now."""
        if type(values) is Generator:
            self.extend(items := list[Any](), values)
            values = items
        if type(values) in (list, tuple):
            if len(self.seen(values)) == 1 and has_splice(values):
                return values[0].items
            for item in values:  # the graph would hold a copy
                self.escape(item, "a sequence of unknown length")
        value_type = type_of_value(values)
        if value_type is ValueType.SHAPE or (value_type is ValueType.TENSORS and _is_op(values)):
            return values
        is_tensors = value_type in (ValueType.TENSOR, ValueType.TENSORS)
        return self.builtin(tuple, ValueType.TENSORS if is_tensors else ValueType.UNKNOWN, values)


def _is_endless(iterator: OpenIterator) -> bool:
    return isinstance(iterator, Count) and iterator.limit is None


def _is_op(values: Any) -> bool:
    """Torch gives tuples, which nothing can change."""
    if type(values) is not Traced:
        return False
    target = values.node.target
    return not isinstance(target, primitives.Builtin) and target not in (
        blocks.merge,
        operator.getitem,
    )
