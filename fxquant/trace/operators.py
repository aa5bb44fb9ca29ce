"""The machine's layer for operators, truth, items and text."""

import operator
from collections.abc import Callable, Iterator
from types import GenericAlias, UnionType
from typing import Any

from fxquant.ir.fingerprints import ABSENT, is_immutable_class, is_plain
from fxquant.ir.reasons import RefusalCode
from fxquant.ir.value_type import ValueType
from fxquant.trace import primitives
from fxquant.trace.attributes import Attributes
from fxquant.trace.proxy import (
    COMPARISONS,
    OPERATORS,
    Intrinsic,
    RunTimeText,
    Splice,
    Traced,
    has_splice,
)
from fxquant.trace.type_inference import item_type

_MIRRORED = {"eq": "eq", "ne": "ne", "lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}


def is_annotation(value: object) -> bool:
    """Such as ``list`` or ``typing.Optional``, which ``torch.jit.annotate`` and ``cast`` take."""
    kind = type(value)
    if issubclass(kind, type):
        return not hasattr(kind, "__getitem__")
    return kind.__module__ == "typing" or kind in (GenericAlias, UnionType)


def native_operator(symbol: str) -> Callable[[Any, Any], Any]:
    if symbol in COMPARISONS or symbol in OPERATORS:
        return getattr(operator, f"__{(OPERATORS | COMPARISONS)[symbol]}__")
    return getattr(operator, f"i{OPERATORS[symbol.removesuffix('=')]}")


class IsNone(BaseException):
    """An argument turns out to be None, which no proxy can be: start again with None."""


class Operators(Attributes):
    flags: set[str]  # the parameters whose truth may be asked

    def operate(self, symbol: str, left: Any, right: Any) -> Any:
        is_comparison = symbol in COMPARISONS
        is_in_place = not is_comparison and symbol not in OPERATORS
        name = COMPARISONS[symbol] if is_comparison else OPERATORS[symbol.removesuffix("=")]
        native = native_operator(symbol)
        if is_plain(left) and is_plain(right):
            return native(left, right)
        if name == "or" and all(v is None or is_annotation(v) for v in (left, right)):
            return self.adopted(left | right)
        is_text = isinstance(left, str | RunTimeText) and not is_comparison
        if is_text and self.holds_proxy((left, right)) and name in ("add", "mod"):
            return RunTimeText(getattr(operator, name), left, right)
        if symbol == "+=" and type(left) is list and self.is_open(right):
            self.check_changeable(left)
            self.extend(left, right)
            return left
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
            value = self.seen(value)
            return any(map(self.holds_proxy, value.values() if type(value) is dict else value))
        if type(value) is slice:
            return self.holds_proxy((value.start, value.stop, value.step))
        return type(value) in (Traced, RunTimeText, Splice)

    def check_changeable(self, value: object) -> None:
        if self.is_outer(value):
            self.refuse_change(value)

    def is_same(self, left: Any, right: Any) -> bool:
        if type(right) is Traced:
            left, right = right, left
        if type(left) is not Traced or left is right:
            return left is right
        if right is None:
            is_item = (
                left.value_type is ValueType.SOMETHING and left.node.target is operator.getitem
            )
            if (left.value_type is ValueType.UNKNOWN or (is_item and self.defers)) and self.ask(
                left, "is None"
            ):
                raise IsNone
            return False
        if type(right) is not Traced and left.value_type is ValueType.TENSOR:
            return False
        if type(right) is not Traced or left.outer is None or right.outer is None:
            self.refuse(RefusalCode.TESTS_TYPE)
        return hash(left) == hash(right)

    def truth(self, value: Any) -> bool:
        return bool(self.condition(value))  # a proxy refuses

    def condition(self, value: Any, surviving: Callable[[], bool | None] = lambda: None) -> Any:
        """A bool, or a proxy whose truth only a run knows."""
        if is_plain(value):
            return bool(value)
        if type(value) in (list, tuple) and has_splice(value):
            value = self.builtin(len, ValueType.NUMBER, value)
        if type(value) is Traced:
            if value.node.op == "placeholder" and value.node.target in self.flags:
                return self.ask(value, "is true")
            if (answer := surviving()) is None or (self.defers and self.is_in_try()):
                return value
            self.require(value, answer)
            return answer
        for name in ("__bool__", "__len__"):
            if (method := self.special(value, name)) is not ABSENT:
                return self.condition(self.call(method))
        return True

    def as_bool(self, value: Any, negated: bool = False) -> Any:
        if type(answer := self.condition(value)) is Traced and self.defers:
            return self.builtin(operator.not_ if negated else bool, ValueType.NUMBER, answer)
        return bool(answer) != negated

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
        if type(container) in (list, tuple) and has_splice(container):
            return self._item_near_splice(container, key)
        if is_annotation(container):
            return self.adopted(container[key])
        return self.call_special(container, "__getitem__", key)

    def _item_near_splice(self, container: Any, key: Any) -> Any:
        if len(self.seen(container)) == 1:
            item = self.get_item(container[0].items, key)
            return type(container)([Splice(item)]) if type(key) is slice else item
        if type(key) is not int or has_splice(container[key:] if key < 0 else container[: key + 1]):
            self.refuse(RefusalCode.NEEDS_LENGTH)
        return container[key]

    def set_item(self, container: Any, key: Any, value: Any) -> None:
        if type(container) is Traced:
            if container.value_type is not ValueType.TENSOR and self.defers and not is_plain(value):
                value = self.release(value)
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

    def iterate(self, value: Any) -> Iterator[Any]:
        raise NotImplementedError

    def is_open(self, value: Any) -> bool:
        raise NotImplementedError

    def extend(self, target: list[Any], values: Any) -> None:
        raise NotImplementedError

    # Text

    def text(self, value: Any, conversion: Callable[[Any], str] | None, spec: Any) -> Any:
        """Text that depends on more than plain values is not known until run time."""
        later = RunTimeText(primitives.formatted, value, conversion, spec)
        if type(value) in (list, tuple, dict, set) and not self.holds_proxy(value):
            value = self.looked_at(value)
        elif not is_plain(value) and not isinstance(value, type | str | int | float):
            return later
        if type(spec) is not str:
            return later
        value = self.looked_at(value)
        return primitives.formatted(value, conversion, spec)
