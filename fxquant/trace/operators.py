"""The machine's layer for operators, truth, items, loops and text."""

import itertools
import operator
from collections.abc import Callable, Iterator
from types import GeneratorType, GenericAlias, UnionType
from typing import Any

from fxquant.ir.fingerprints import ABSENT, is_immutable_class, is_plain
from fxquant.ir.reads import CONTAINERS
from fxquant.ir.reasons import RefusalCode
from fxquant.ir.value_type import ValueType
from fxquant.trace import primitives
from fxquant.trace.attributes import Attributes, Intrinsic
from fxquant.trace.frame import Generator
from fxquant.trace.proxy import COMPARISONS, OPERATORS, RunTimeText, Traced
from fxquant.trace.type_inference import item_type

_MIRRORED = {"eq": "eq", "ne": "ne", "lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}
_MOST_ITEMS = 1_000_000  # a longer loop would be no use as a graph


def is_annotation(value: object) -> bool:
    """Such as ``list`` or ``typing.Optional``, which ``torch.jit.annotate`` and ``cast`` take."""
    kind = type(value)
    if issubclass(kind, type):
        return not hasattr(kind, "__getitem__")
    return kind.__module__ == "typing" or kind in (GenericAlias, UnionType)


class IsNone(BaseException):
    """An argument turns out to be None, which no proxy can be: start again with None."""


class Operators(Attributes):
    flags: set[str]  # the parameters whose truth may be asked

    def operate(self, symbol: str, left: Any, right: Any) -> Any:
        is_comparison = symbol in COMPARISONS
        is_in_place = not is_comparison and symbol not in OPERATORS
        name = COMPARISONS[symbol] if is_comparison else OPERATORS[symbol.removesuffix("=")]
        native = getattr(operator, f"__{'i' * is_in_place}{name}__")
        if is_plain(left) and is_plain(right):
            return native(left, right)
        if name == "or" and all(v is None or is_annotation(v) for v in (left, right)):
            return self.adopted(left | right)
        is_text = isinstance(left, str | RunTimeText) and not is_comparison
        if is_text and self.holds_proxy((left, right)) and name in ("add", "mod"):
            return RunTimeText()
        if type(left) is Traced:
            return native(left, right)
        if type(right) is Traced and is_immutable_class(type(left)):
            result = getattr(operator, f"__{name}__")(self.view(left), right)
            if is_in_place and type(left) is list:  # the graph makes a new list instead
                self.check_changeable(left)
                self.escape(left, "a tensor's shape")
            return result
        mirrored = f"__{_MIRRORED[name]}__" if is_comparison else f"__r{name}__"
        attempts = [(left, f"__{name}__", right), (right, mirrored, left)]
        if type(right) is not type(left) and issubclass(type(right), type(left)):
            attempts = attempts[::-1] if self._overrides(right, left, mirrored) else attempts
        for first, method, second in [(left, f"__i{name}__", right)] * is_in_place + attempts:
            bound = (
                Intrinsic(getattr(first, method))
                if type(first) is Traced
                else self.special(first, method)
            )
            if bound is not ABSENT and (result := self.call(bound, second)) is not NotImplemented:
                return result
        if name in ("eq", "ne"):
            return (left is right) == (name == "eq")
        raise TypeError(f"{symbol} is not defined for these operands")

    def _overrides(self, child: Any, parent: Any, name: str) -> bool:
        first, second = (self.read(self.type_of(v), "inherited", name) for v in (child, parent))
        return first is not second

    def operate_on_one(self, name: str, value: Any) -> Any:
        if type(value) is Traced or is_plain(value):
            return getattr(operator, name)(value)
        return self.call_special(value, f"__{name}__")

    def call_special(self, value: Any, name: str, *args: Any) -> Any:
        if (method := self.special(value, name)) is ABSENT or method is None:
            raise TypeError(f"a '{type(value).__name__}' has no {name}")
        return self.call(method, *args)

    def holds_proxy(self, value: Any) -> bool:
        if type(value) in (list, tuple, dict) and not is_plain(value):
            value = self.view(value)
            return any(map(self.holds_proxy, value.values() if type(value) is dict else value))
        if type(value) is slice:
            return self.holds_proxy((value.start, value.stop, value.step))
        return type(value) in (Traced, RunTimeText)

    def check_changeable(self, value: object) -> None:
        if self.is_outer(value):
            self.refuse_change(value)

    def is_same(self, left: Any, right: Any) -> bool:
        if type(right) is Traced:
            left, right = right, left
        if type(left) is not Traced or left is right:
            return left is right
        if right is None:
            if left.value_type is ValueType.UNKNOWN and self.ask(left, "is None"):
                raise IsNone
            return False
        if type(right) is not Traced and left.value_type is ValueType.TENSOR:
            return False
        if type(right) is not Traced or left.outer is None or right.outer is None:
            self.refuse(RefusalCode.TESTS_TYPE)
        return hash(left) == hash(right)

    def truth(self, value: Any, surviving: Callable[[], bool | None] = lambda: None) -> bool:
        if is_plain(value):
            return bool(value)
        if type(value) is Traced:
            if value.node.op == "placeholder" and value.node.target in self.flags:
                return self.ask(value, "is true")
            if (answer := surviving()) is None:
                return bool(value)  # which refuses
            self.require(value, answer)
            return answer
        for name in ("__bool__", "__len__"):
            if (method := self.special(value, name)) is not ABSENT:
                return self.truth(self.call(method))
        return True

    # Items

    def get_item(self, container: Any, key: Any) -> Any:
        if type(container) is Traced:
            value_type = item_type(container.value_type, key)
            is_axes = type(key) is tuple and any(k is ... or type(k) is slice for k in key)
            if value_type is ValueType.UNKNOWN and is_axes:
                value_type = ValueType.TENSOR
            return self.function(operator.getitem, (container, key), value_type)
        if is_plain(container) and is_plain(key):
            return container[key]
        if is_annotation(container):
            return self.adopted(container[key])
        return self.call_special(container, "__getitem__", key)

    def set_item(self, container: Any, key: Any, value: Any) -> None:
        if type(container) is Traced:
            self.function(operator.setitem, (container, key, value), ValueType.SOMETHING)
        else:
            self.call_special(container, "__setitem__", key, value)

    def delete_item(self, container: Any, key: Any) -> None:
        self.call_special(container, "__delitem__", key)

    def contains(self, container: Any, item: Any) -> Any:
        if type(container) is Traced:
            self.refuse(RefusalCode.NEEDS_KEY)
        if (method := self.special(container, "__contains__")) is not ABSENT:
            return self.call(method, item)
        pairs = ((each, item) for each in self.iterate(container))
        return any(a is b or self.truth(self.operate("==", a, b)) for a, b in pairs)

    def length(self, value: Any) -> Any:
        if type(value) is not Traced:
            return self.call_special(value, "__len__")
        shape = self.known_shape(value)
        return self.function(len, (value,), ValueType.NUMBER) if shape is None else shape[0]

    # Loops

    def iterate(self, value: Any) -> Iterator[Any]:
        """An iterator that Python's own functions may drive."""
        kind = type(value)
        if kind is Traced or kind in CONTAINERS or is_plain(value):
            return iter(self.view(value))
        if kind in (Generator, GeneratorType) and not self.is_outer(value):
            return value
        if (method := self.special(value, "__iter__")) is ABSENT:
            self.call_special(value, "__len__")  # so that a loop over just anything fails at once
            return self._until(IndexError, lambda index: self.get_item(value, index))
        iterator = self.call(method)
        is_native = is_immutable_class(type(iterator)) and not self.is_outer(iterator)
        if is_native or type(iterator) is Generator:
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

    # Text

    def text(self, value: Any, conversion: Callable[[Any], str] | None, spec: Any) -> Any:
        """Text that depends on more than plain values is not known until run time."""
        if type(value) in (list, tuple, dict, set) and not self.holds_proxy(value):
            value = self.looked_at(value)
        elif not is_plain(value) and not isinstance(value, type | str | int | float):
            return RunTimeText()
        if type(spec) is not str:
            return RunTimeText()
        value = self.looked_at(value)
        return format(value if conversion is None else conversion(value), spec)
