"""The guards of version 1 pickles. They watch what they watched then, and no more."""

import enum
import sys
from collections import deque
from typing import Any

import torch
from torch import Tensor, nn

from fxquant.ir import guards
from fxquant.ir.reads import has_hooks
from fxquant.stored import Stored
from fxquant.util.torch_private import buffer_table, child_table, parameter_table

PLAIN = (type(None), bool, int, float, str, enum.Enum, torch.dtype, torch.device)
# What a snapshot holds in place of a value that a graph does not bake in.
_ABSENT, _TENSOR, _MODULE, _OBJECT = "<absent>", "<tensor>", "<module>", "<object>"
_NO_DATA = object()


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


class GlobalSetting(Stored):
    """A global variable that a trace has read."""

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


class Guards(guards.Guards):
    attributes: list[tuple[nn.Module, str, object]]
    shapes: list[tuple[nn.Module, str, torch.Size]]
    children: list[tuple[nn.Module, tuple[nn.Module | None, ...]]]
    unhooked: list[nn.Module]
    settings: list[GlobalSetting]

    def modes(self) -> set[bool]:
        return {bool(value) for _, name, value in self.attributes if name == "training"}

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

    def first_change(self) -> str | None:
        return None if self.fit_model() else "an attribute, a hook or a global"

    def make_final(self) -> None:
        self.children, self.shapes = [], []
        self.attributes = [each for each in self.attributes if each[1] != "bias"]

    def _to_data(self) -> dict[str, Any]:
        fields = ("attributes", "shapes", "children", "unhooked", "settings")
        return {"answers": super()._to_data()["answers"]} | {n: vars(self)[n] for n in fields}

    def _from_data(self, data: dict[str, Any]) -> None:
        answers = {guards.Question(*question): answer for *question, answer in data["answers"]}
        self.fill(data | {"answers": answers})

    def fill(self, fields: dict[str, Any]) -> None:
        super().__init__({})
        vars(self).update(fields)
