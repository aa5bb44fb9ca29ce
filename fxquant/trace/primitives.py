"""Functions that graphs call where FX has no faithful spelling of its own."""

import logging
import operator
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterator
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

from torch import Tensor, nn

from fxquant.errors import ModelError
from fxquant.ir import reads
from fxquant.stored import ByName, Stored, name_of
from fxquant.util.torch_private import (
    forward_pre_hooks,
    rebuilt_by,
)


def inplace(name: str, target: Any, operand: Any) -> Any:
    """``target += operand`` and its kin. FX's own code for it rebinds ``target``."""
    return getattr(operator, name)(target, operand)


def keeping_dtype(name: str, target: Tensor, operand: Any) -> Tensor:
    """What ``inplace`` computes, in a new tensor."""
    return getattr(target, name)(operand).to(target.dtype)


def power(base: Any, exponent: Any) -> Any:
    """FX prints a negative base without its parentheses."""
    return base**exponent


def call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def each(function: Callable[[Any], Any], items: Any) -> tuple[Any, ...]:
    return tuple(function(item) for item in items)


def bound(function: Callable[..., Any], owner: Any) -> Callable[..., Any]:
    return MethodType(function, owner)


def inner_codes(code: CodeType, name: str) -> Iterator[CodeType]:
    for inner in (each for each in code.co_consts if isinstance(each, CodeType)):
        yield from [inner] * (inner.co_name == name)
        yield from inner_codes(inner, name)


def closure(
    outer: FunctionType, name: str, place: int, captured: Any, defaults: Any, keywords: Any
) -> FunctionType:
    """A function that ``outer`` defines. Code is found by name, as no pickle can hold it."""
    code = list(inner_codes(outer.__code__, name))[place]
    function = FunctionType(code, outer.__globals__, None, defaults, tuple(map(CellType, captured)))
    function.__kwdefaults__ = keywords
    return function


def attribute(module: nn.Module, path: str) -> Any:
    """For a path that cannot be written as code, such as one with a layer named ``in``."""
    for name in path.split("."):
        module = getattr(module, name)
    return module


class CheckFailed(ModelError):
    """The user's forward would raise here."""


class WrongLength(CheckFailed, ValueError):
    """The forward may catch it as what Python raises."""


def unpack(value: Any, length: int | None = None) -> tuple[Any, ...]:
    items = tuple(value)
    if length is not None:
        require_length(items, length)
    return items


def require_length(items: Any, length: int, or_more: bool = False) -> None:
    if len(items) < length if or_more else len(items) != length:
        raise WrongLength(f"The model unpacks {length} values, and this input gives {len(items)}.")


def require(condition: Any, expected: bool, source: str) -> None:
    """Stands for a check in the user's forward that raises."""
    if bool(condition) != expected:
        raise CheckFailed(f"The model's own check at {source} rejects this input.")


def enter(manager: Any) -> Any:
    return manager.__enter__()


def leave(manager: Any, *error: Any) -> None:
    manager.__exit__(*error)


def throw(error: BaseException) -> None:
    raise error


def formatted(value: Any, conversion: Callable[[Any], str] | None, spec: str) -> str:
    return format(value if conversion is None else conversion(value), spec)


def notify(logger: str | None, method: str, args: Any, kwargs: Any) -> None:
    """A call of a logger's method, or else of ``warnings.warn``."""
    getattr(warnings if logger is None else logging.getLogger(logger), method)(*args, **kwargs)


def assign(module: nn.Module, name: str, value: Tensor) -> None:
    setattr(module, name, value)


def rebuild(cls: Any, attributes: dict[str, Any], items: Any) -> Any:
    """A namedtuple, dataclass or mapping, without running its constructor a second time."""
    if issubclass(cls, tuple):
        return tuple.__new__(cls, items)
    new = cls.__new__(cls)
    for key, item in items:
        (OrderedDict if issubclass(cls, OrderedDict) else dict).__setitem__(new, key, item)
    for name, value in attributes.items():
        object.__setattr__(new, name, value)
    return new


def hooked_weight(module: nn.Module, name: str) -> Tensor:
    """A tensor that a pruning or norm hook rebuilds before each forward."""
    for hook in forward_pre_hooks(module).values():
        if name == rebuilt_by(hook):
            hook(module, ())
    return getattr(module, name)


class Constant(Stored):
    """A graph target that yields an object which has no literal."""

    __name__ = "constant"

    def __init__(self, value: Any) -> None:
        self.value = value

    def __call__(self) -> Any:
        return self.value


class Lookup(Stored):
    """A graph target that reads an outer value on each call, the way the forward reached it."""

    __name__ = "constant"

    def __init__(self, steps: tuple[tuple[reads.Kind, Any], ...]) -> None:
        self.steps = steps

    def __call__(self, value: Any) -> Any:
        for kind, key in self.steps:
            value = reads.fetch(value, kind, key)
        return value


class Builtin(Stored):
    """A graph target that calls a function which runs no layer, such as ``int``, on each call."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.__name__ = function.__name__.strip("_")

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def _to_data(self) -> dict[str, Any]:
        return vars(self) | {"function": _storable(self.function)}

    @property
    def is_setter(self) -> bool:
        """Whether it stores its last argument in its first."""
        return self.__name__ in ("setattr", "setitem")


class Whole(Stored):
    """A graph target that calls a user's function as one op."""

    def __init__(self, function: Callable[..., Any], name: str | None = None) -> None:
        self.function = function
        self.__name__ = name or getattr(function, "__name__", "function").strip("<>")

    @classmethod
    def of_operand(cls, name: str) -> "Whole":
        """Calls its first argument."""
        return cls(Builtin(call), name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


def _storable(function: Callable[..., Any]) -> object:
    return function if name_of(function) is None else ByName(function)
