"""Functions that graphs call where FX has no faithful spelling of its own."""

import logging
import operator
import warnings
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from fxquant.errors import ModelError
from fxquant.ir import reads
from fxquant.stored import Stored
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


def attribute(module: nn.Module, path: str) -> Any:
    """For a path that cannot be written as code, such as one with a layer named ``in``."""
    for name in path.split("."):
        module = getattr(module, name)
    return module


class CheckFailed(ModelError):
    """The user's forward would raise here."""


def unpack(value: Any, length: int | None = None) -> tuple[Any, ...]:
    items = tuple(value)
    if length is not None:
        require_length(items, length)
    return items


def require_length(items: Any, length: int) -> None:
    if len(items) != length:
        raise CheckFailed(f"The model unpacks {length} values, and this input gives {len(items)}.")


def require(condition: Any, expected: bool, source: str) -> None:
    """Stands for a check in the user's forward that raises."""
    if bool(condition) != expected:
        raise CheckFailed(f"The model's own check at {source} rejects this input.")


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


class Whole(Stored):
    """A graph target that calls a user's function as one op."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.__name__ = getattr(function, "__name__", "function").strip("<>")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)
