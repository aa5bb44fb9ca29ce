"""The facts that a graph took for granted. They are checked before each call."""

import enum
import sys
from argparse import Namespace
from collections import deque
from dataclasses import dataclass, field, is_dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from fxquant.util.copying import Owned
from fxquant.util.torch_private import rebuilt_by

PLAIN = (type(None), bool, int, float, str, enum.Enum, torch.dtype, torch.device)
_ABSENT = "<absent>"
_NO_DATA = object()
_LARGEST_SETTINGS = 128  # each is compared on each call


@dataclass(frozen=True)
class Question:
    """Something that a forward asks about one of its arguments."""

    parameter: str
    test: str  # "is None", "is true" or "is instance"
    classes: Any = None

    def answer(self, value: Any) -> bool:
        if self.test == "is None":
            return value is None
        return bool(value) if self.test == "is true" else isinstance(value, self.classes)


def snapshot(value: Any, depth: int = 0) -> Any:
    """A comparable picture of what a trace can have learnt from an attribute."""
    if isinstance(value, PLAIN):
        return value
    if isinstance(value, (Tensor, nn.Module)):  # torch 2.9 cannot compile a union of types
        return "<tensor>" if isinstance(value, Tensor) else "<module>"
    if isinstance(value, (list, tuple, deque)):
        return tuple([snapshot(item, depth) for item in value])
    if isinstance(value, set):
        return frozenset(value)
    if isinstance(value, dict):
        return {key: snapshot(item, depth) for key, item in value.items()}
    if depth == 0 and not callable(value) and hasattr(value, "__dict__"):
        return snapshot(vars(value), depth + 1)
    return getattr(value, "__qualname__", "<object>")


def attribute_snapshot(module: nn.Module, name: str) -> Any:
    for table in (module.__dict__, module._parameters, module._buffers, module._modules):
        if name in table:
            return snapshot(table[name])
    return snapshot(getattr(type(module), name)) if is_class_data(module, name) else _ABSENT


def is_class_data(module: nn.Module, name: str) -> bool:
    """Such as a flag with its default in the class body, which an instance may override later."""
    if name.startswith("__") or hasattr(nn.Module, name):
        return False
    return isinstance(getattr(type(module), name, _NO_DATA), (*PLAIN, list, tuple, dict, Tensor))


def has_hooks(module: nn.Module) -> bool:
    """Hooks that only a real call runs. Those that rebuild a weight become graph nodes."""
    if module._forward_hooks or module._backward_hooks or module._backward_pre_hooks:
        return True
    hooks = module._forward_pre_hooks
    return bool(hooks) and not all(rebuilt_by(hook) for hook in hooks.values())


def is_setting(value: Any) -> bool:
    """A plain value, or a small record of them, such as a script's parsed arguments."""
    if isinstance(value, SimpleNamespace | Namespace) or is_dataclass(type(value)):
        value = getattr(value, "__dict__", None)
    if type(value) is dict:
        return len(value) <= _LARGEST_SETTINGS and any(isinstance(v, PLAIN) for v in value.values())
    return isinstance(value, PLAIN)


class GlobalSetting:
    """A global variable that a trace has read."""

    def __init__(self, scope: dict[str, Any], name: str) -> None:
        self.scope, self.name, self.expected = scope, name, snapshot(scope[name])

    def is_unchanged(self) -> bool:
        value = self.scope.get(self.name, self.expected)
        return value is self.expected or snapshot(value) == self.expected

    def __deepcopy__(self, memo: dict[int, Any]) -> "GlobalSetting":
        return self

    def __getstate__(self) -> tuple[Any, ...]:
        return self.scope.get("__name__"), self.name, self.expected

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        home, self.name, self.expected = state
        self.scope = getattr(sys.modules.get(home), "__dict__", {})


@dataclass(eq=False)
class Guards(Owned):
    answers: dict[Question, bool] = field(default_factory=dict)
    attributes: list[tuple[nn.Module, str, Any]] = field(default_factory=list)
    shapes: list[tuple[nn.Module, str, torch.Size]] = field(default_factory=list)
    children: list[tuple[nn.Module, tuple[nn.Module | None, ...]]] = field(default_factory=list)
    unhooked: list[nn.Module] = field(default_factory=list)
    settings: list[GlobalSetting] = field(default_factory=list)

    def are_for_training(self) -> bool:
        return any(name == "training" and value for _, name, value in self.attributes)

    def fit_arguments(self, arguments: dict[str, Any]) -> bool:
        for question, answer in self.answers.items():
            if question.answer(arguments[question.parameter]) != answer:
                return False
        return True

    def fit_model(self) -> bool:
        for module, name, expected in self.attributes:
            is_same = module.__dict__.get(name, _ABSENT) is expected is not _ABSENT
            if not is_same and attribute_snapshot(module, name) != expected:
                return False
        for module, children in self.children:
            if tuple(module._modules.values()) != children:
                return False
        for module, name, shape in self.shapes:
            if getattr(module, name).shape != shape:
                return False
        for setting in self.settings:
            if not setting.is_unchanged():
                return False
        return not any(map(has_hooks, self.unhooked))
