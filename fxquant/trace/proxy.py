"""The stand-in for a value while tracing. It refuses whatever it cannot record."""

import operator
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, NoReturn, Protocol

from torch import Tensor, fx

from fxquant.ir.facts import facts
from fxquant.ir.reasons import RefusalCode
from fxquant.ir.value_type import ValueType
from fxquant.trace import primitives

OPERATORS = {
    **{"+": "add", "-": "sub", "*": "mul", "/": "truediv", "//": "floordiv", "%": "mod"},
    **{"**": "pow", "@": "matmul", "&": "and", "|": "or", "^": "xor"},
    **{"<<": "lshift", ">>": "rshift"},
}
COMPARISONS = {"==": "eq", "!=": "ne", "<": "lt", "<=": "le", ">": "gt", ">=": "ge"}


class OuterTensor(NamedTuple):
    tensor: Tensor
    read: int  # the index of the read that gave it
    is_member: bool  # a parameter or buffer, whose shape is no secret


class Recording(Protocol):
    """What a proxy needs of the recorder."""

    def refuse(self, code: RefusalCode, **details: object) -> NoReturn: ...
    def identity_of(self, outer: OuterTensor) -> int: ...
    def function(
        self, target: Callable[..., Any], args: tuple[Any, ...], value_type: ValueType
    ) -> "Traced": ...


class Traced:
    """Its special methods are for Python's own functions, which may meet it inside a container."""

    __slots__ = ("node", "outer", "recorder", "scope")
    __array_ufunc__ = None  # a NumPy scalar then leaves an operator to it

    def __init__(self, recorder: Recording, node: fx.Node, scope: tuple[int, ...]) -> None:
        self.recorder, self.node, self.scope = recorder, node, scope
        self.outer: OuterTensor | None = None

    @property
    def value_type(self) -> ValueType:
        return facts(self.node).value_type

    def __bool__(self) -> NoReturn:
        is_tensor = self.value_type is ValueType.TENSOR
        self.recorder.refuse(
            RefusalCode.BRANCHES_ON_VALUE if is_tensor else RefusalCode.BRANCHES_ON_SHAPE
        )

    def __iter__(self) -> NoReturn:
        self.recorder.refuse(RefusalCode.NEEDS_LENGTH)

    def _as_number(self) -> NoReturn:
        self.recorder.refuse(RefusalCode.NEEDS_NUMBER)

    __len__ = __int__ = __float__ = __index__ = _as_number

    def _as_key(self, *_: Any) -> NoReturn:
        self.recorder.refuse(RefusalCode.NEEDS_KEY)

    __str__ = __repr__ = __format__ = __contains__ = _as_key

    def __hash__(self) -> int:
        return self._as_key() if self.outer is None else self.recorder.identity_of(self.outer)


class Intrinsic(NamedTuple):
    """A function of the machine's own, as a value that the forward may call."""

    run: Callable[..., Any]
    as_value: Callable[[], Traced] | None = None  # for when the forward does not call it


class RunTimeText:
    """A string with a traced value in it. The graph builds it only if something reads it."""

    def __init__(self, function: Callable[..., str], /, *args: Any, **kwargs: Any) -> None:
        self.function, self.args, self.kwargs = function, args, kwargs


class Splice:
    """In a list or a tuple, it stands for a number of items that only a run knows."""

    __slots__ = ("items",)

    def __init__(self, items: Traced) -> None:
        self.items = items  # a tuple


def has_splice(values: Iterable[Any]) -> bool:
    return Splice in map(type, values)


def operator_type(value_types: list[ValueType]) -> ValueType:
    """The type of an arithmetic result, given those of its traced operands."""
    if ValueType.TENSOR in value_types:
        return ValueType.TENSOR
    return ValueType.NUMBER if set(value_types) == {ValueType.NUMBER} else ValueType.SOMETHING


def _operator(function: Callable[..., Any], *lead: str, reflected: bool = False) -> Any:
    def method(self: Traced, *others: Any) -> Traced:
        operands = (*others, self) if reflected else (self, *others)
        value_type = operator_type([o.value_type for o in operands if type(o) is Traced])
        is_sequence = any(isinstance(other, list | tuple | str) for other in others)
        if is_sequence and value_type is ValueType.NUMBER:
            value_type = ValueType.SOMETHING
        return self.recorder.function(function, (*lead, *operands), value_type)

    return method


for _name in OPERATORS.values():
    _function = primitives.power if _name == "pow" else getattr(operator, f"__{_name}__")
    setattr(Traced, f"__{_name}__", _operator(_function))
    setattr(Traced, f"__r{_name}__", _operator(_function, reflected=True))
    setattr(Traced, f"__i{_name}__", _operator(primitives.inplace, f"i{_name}"))
for _name in (*COMPARISONS.values(), "neg", "pos", "invert", "abs"):
    setattr(Traced, f"__{_name}__", _operator(getattr(operator, _name)))
