"""The stand-in for a value while tracing. It refuses whatever it cannot record."""

import functools
import operator
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NoReturn, Protocol

from torch import Tensor, fx

from fxquant.ir.facts import facts
from fxquant.ir.reasons import RefusalCode
from fxquant.ir.value_type import ValueType
from fxquant.trace import bytecode, primitives
from fxquant.trace.type_inference import ATTRIBUTE_TYPES, item_type, operator_type, result_type
from fxquant.util import torch_private

_CONTAINER_METHODS = {"values", "index", "sort"}  # that tensors have too


class NeedsNumber(TypeError):
    """Python wanted a whole number, and got a proxy."""


class Recording(Protocol):
    """What a proxy needs of the recorder."""

    shapes_read: set[str]

    def refuse(self, code: RefusalCode, **details: object) -> NoReturn: ...
    def truth(self, value: "Traced", frame: FrameType) -> bool: ...
    def function(
        self,
        target: Callable[..., Any],
        args: tuple[Any, ...],
        value_type: ValueType,
        kwargs: dict[str, Any] | None = None,
    ) -> "Traced": ...
    def record(
        self,
        op: str,
        target: fx.node.Target,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        value_type: ValueType,
    ) -> "Traced": ...


class Traced:
    __slots__ = ("_known", "_node", "_recorder")
    _known: Tensor | None  # a parameter or buffer, whose shape is no secret
    _node: fx.Node
    _recorder: Recording

    def __init__(self, recorder: Recording, node: fx.Node, known: Tensor | None = None) -> None:
        for name, value in (("_recorder", recorder), ("_node", node), ("_known", known)):
            object.__setattr__(self, name, value)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return NotImplemented  # the recorder, a torch function mode, answers first

    def __getattr__(self, name: str) -> Any:
        value_type = type_of(self)
        is_tensor_name = hasattr(Tensor, name)
        if name.startswith("__") or (value_type is ValueType.TENSOR and not is_tensor_name):
            raise AttributeError(name)
        if self._known is not None and name in ("shape", "ndim", "size", "dim", "numel"):
            self._recorder.shapes_read.add(str(self._node.target))
            return getattr(self._known, name)
        is_device = self._node.target is getattr and self._node.args[1] == "device"
        if callable(getattr(Tensor, name, None)) and (
            value_type is ValueType.TENSOR or not (name in _CONTAINER_METHODS or is_device)
        ):
            return functools.partial(_call_method, self, name)
        value_type = ATTRIBUTE_TYPES.get(name, ValueType.UNKNOWN)
        return self._recorder.function(getattr, (self, name), value_type)

    def __setattr__(self, name: str, value: Any) -> None:
        self._recorder.refuse(RefusalCode.ASSIGNS_TENSOR_ATTRIBUTE, name=name)

    def __call__(self, *args: Any, **kwargs: Any) -> "Traced":
        return self._recorder.function(primitives.call, (self, *args), ValueType.UNKNOWN, kwargs)

    def __getitem__(self, index: Any) -> "Traced":
        value_type = item_type(type_of(self), index)
        if value_type is ValueType.UNKNOWN and _indexes_a_tensor(index):
            value_type = ValueType.TENSOR
        return self._recorder.function(operator.getitem, (self, index), value_type)

    def __setitem__(self, index: Any, value: Any) -> None:
        self._recorder.function(operator.setitem, (self, index, value), ValueType.SOMETHING)

    def __iter__(self) -> Iterator["Traced"]:
        length = bytecode.unpacked_length(sys._getframe(1))
        if length is None:
            self._recorder.refuse(RefusalCode.NEEDS_LENGTH)
        items = self
        if type_of(self) is ValueType.UNKNOWN:
            items = self._recorder.function(primitives.unpack, (self,), ValueType.UNKNOWN)
        return iter([items[index] for index in range(length)])

    def __bool__(self) -> bool:
        return self._recorder.truth(self, sys._getframe(1))

    def _as_number(self) -> NoReturn:
        self._recorder.refuse(RefusalCode.NEEDS_NUMBER)

    __len__ = __int__ = __float__ = _as_number

    def __index__(self) -> NoReturn:
        raise NeedsNumber  # no refusal: torch asks while it parses sizes, and then goes on

    def _as_key(self, *_: Any) -> NoReturn:
        self._recorder.refuse(RefusalCode.NEEDS_KEY)

    __hash__ = __str__ = __contains__ = _as_key

    def __format__(self, spec: str) -> str:
        if torch_private.ASSERT not in sys._getframe(1).f_code.co_names:
            self._as_key()
        return "<traced>"  # harmless in the message of a check that passes

    def __repr__(self) -> str:
        return f"Traced({self._node.name})"


def type_of(value: Traced) -> ValueType:
    return facts(value._node).value_type


def _indexes_a_tensor(index: Any) -> bool:
    return isinstance(index, tuple) and any(i is ... or isinstance(i, slice) for i in index)


def _call_method(value: Traced, name: str, /, *args: Any, **kwargs: Any) -> Traced:
    value_type = result_type(name, (value, *args, *kwargs.values()))
    return value._recorder.record("call_method", name, (value, *args), kwargs, value_type)


def _operator(function: Callable[..., Any], *lead: str, reflected: bool = False) -> Any:
    def method(self: Traced, *others: Any) -> Traced:
        operands = (*others, self) if reflected else (self, *others)
        value_type = operator_type([type_of(o) for o in operands if type(o) is Traced])
        if (
            any(isinstance(other, list | tuple) for other in others)
            and value_type is ValueType.NUMBER
        ):
            value_type = ValueType.SOMETHING
        return self._recorder.function(function, (*lead, *operands), value_type)

    return method


for _name in "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift".split():  # noqa: SIM905
    _function = primitives.power if _name == "pow" else getattr(operator, f"__{_name}__")
    setattr(Traced, f"__{_name}__", _operator(_function))
    setattr(Traced, f"__r{_name}__", _operator(_function, reflected=True))
    setattr(Traced, f"__i{_name}__", _operator(primitives.inplace, f"i{_name}"))
for _name in ("eq", "ne", "lt", "le", "gt", "ge", "neg", "pos", "invert", "abs"):
    setattr(Traced, f"__{_name}__", _operator(getattr(operator, _name)))
