"""The facts that a graph took for granted. They are checked before each call."""

import enum
import sys
from argparse import Namespace
from collections import deque
from dataclasses import dataclass, field, is_dataclass
from types import SimpleNamespace
from typing import Any, Literal

import torch
from torch import Tensor, nn

from fxquant.stored import Stored
from fxquant.util import torch_private
from fxquant.util.copying import Owned
from fxquant.util.torch_private import buffer_table, child_table, parameter_table

Test = Literal["is None", "is true", "is instance"]
PLAIN = (type(None), bool, int, float, str, enum.Enum, torch.dtype, torch.device)
# What a snapshot holds in place of a value that a graph does not bake in.
_ABSENT, _TENSOR, _MODULE, _OBJECT = "<absent>", "<tensor>", "<module>", "<object>"
_NO_DATA = object()
_LARGEST_SETTINGS = 128  # each is compared on each call


@dataclass(frozen=True)
class Question:
    """Something that a forward asks about one of its arguments."""

    parameter: str
    test: Test
    classes: Any = None  # as the user gave them to isinstance

    def answer(self, value: object) -> bool:
        if self.test == "is None":
            return value is None
        return bool(value) if self.test == "is true" else isinstance(value, self.classes)


def snapshot(value: object, depth: int = 0) -> object:
    """A comparable picture of what a trace can have learnt from an attribute."""
    if isinstance(value, PLAIN):
        return value
    if isinstance(value, (Tensor, nn.Module)):  # torch 2.9 cannot compile a union of types
        return _TENSOR if isinstance(value, Tensor) else _MODULE
    if isinstance(value, (list, tuple, deque)):
        return tuple([snapshot(item, depth) for item in value])
    if isinstance(value, set):
        return frozenset(value)
    if isinstance(value, dict):
        return {key: snapshot(item, depth) for key, item in value.items()}
    if depth == 0 and not callable(value) and hasattr(value, "__dict__"):
        return snapshot(vars(value), depth + 1)
    return getattr(value, "__qualname__", _OBJECT)


def holds_tensor(value: object, depth: int = 0) -> bool:
    """Whether there is a tensor in what ``snapshot`` looks at."""
    if isinstance(value, (*PLAIN, Tensor)):
        return isinstance(value, Tensor)
    if isinstance(value, (list, tuple, deque, dict)):
        items = value.values() if isinstance(value, dict) else value
        return any(holds_tensor(item, depth) for item in items)
    is_record = depth == 0 and not callable(value) and hasattr(value, "__dict__")
    return is_record and holds_tensor(vars(value), depth + 1)


def attribute_snapshot(module: nn.Module, name: str) -> object:
    tables = module.__dict__, parameter_table(module), buffer_table(module), child_table(module)
    for table in tables:
        if name in table:
            return snapshot(table[name])
    return snapshot(getattr(type(module), name)) if is_class_data(module, name) else _ABSENT


def is_class_data(module: nn.Module, name: str) -> bool:
    """Such as a flag with its default in the class body, which an instance may override later."""
    if name.startswith("__") or hasattr(nn.Module, name):
        return False
    return isinstance(getattr(type(module), name, _NO_DATA), (*PLAIN, list, tuple, dict, Tensor))


def has_hooks(module: nn.Module) -> bool:
    """Whether it has hooks that only a real call runs. Those that rebuild a weight become nodes."""
    if torch_private.has_hooks_after_input(module):
        return True
    hooks = torch_private.forward_pre_hooks(module)
    return bool(hooks) and not all(torch_private.rebuilt_by(hook) for hook in hooks.values())


def is_setting(value: object) -> bool:
    """Whether it is a plain value, or a small record of them, such as parsed arguments."""
    if isinstance(value, SimpleNamespace | Namespace) or is_dataclass(type(value)):
        value = getattr(value, "__dict__", None)
    if type(value) is dict:
        return len(value) <= _LARGEST_SETTINGS and any(isinstance(v, PLAIN) for v in value.values())
    return isinstance(value, PLAIN)


class GlobalSetting(Stored):
    """A global variable that a trace has read."""

    def __init__(self, scope: dict[str, Any], name: str) -> None:
        self.scope, self.name, self.expected = scope, name, snapshot(scope[name])

    def is_unchanged(self) -> bool:
        value = self.scope.get(self.name, self.expected)
        return value is self.expected or snapshot(value) == self.expected

    def __deepcopy__(self, memo: dict[int, object]) -> "GlobalSetting":
        return self

    def _to_data(self) -> dict[str, Any]:
        return {"module": self.scope.get("__name__"), "name": self.name, "value": self.expected}

    def _from_data(self, data: dict[str, Any]) -> None:
        self.name, self.expected = data["name"], data["value"]
        self.scope = getattr(sys.modules.get(data["module"]), "__dict__", {})


@dataclass(eq=False)
class Guards(Owned, Stored):
    answers: dict[Question, bool] = field(default_factory=dict)
    attributes: list[tuple[nn.Module, str, object]] = field(default_factory=list)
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
            if tuple(child_table(module).values()) != children:
                return False
        for module, name, shape in self.shapes:
            if getattr(module, name).shape != shape:
                return False
        for setting in self.settings:
            if not setting.is_unchanged():
                return False
        return not any(map(has_hooks, self.unhooked))

    def _to_data(self) -> dict[str, Any]:
        answers = [(q.parameter, q.test, q.classes, answer) for q, answer in self.answers.items()]
        return vars(self) | {"answers": answers}

    def _from_data(self, data: dict[str, Any]) -> None:
        answers = {Question(*question): answer for *question, answer in data["answers"]}
        vars(self).update(data, answers=answers)
