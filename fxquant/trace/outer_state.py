"""The machine's layer for the outer variables that change while the forward runs.

No guard can watch one, so the graph reads and writes it where the forward does.
"""

import inspect
from collections.abc import Callable, Iterable
from types import CellType, ModuleType
from typing import Any, NoReturn

import numpy
from torch import nn

from fxquant.ir import reads
from fxquant.ir.reads import CONTAINERS
from fxquant.ir.reasons import RefusalCode
from fxquant.ir.value_type import ValueType
from fxquant.trace.bytecode import MUTABLE
from fxquant.trace.lessons import Restart, StateName
from fxquant.trace.proxy import Traced
from fxquant.trace.values import Values

CHANGEABLE = (*MUTABLE, numpy.ndarray)
CAPTURED = "<closure>"
MODULE_INTERNALS = frozenset(vars(nn.Module())) | {"__dict__"}


def state_name(owner: object, name: str) -> StateName:
    if isinstance(owner, ModuleType):
        return owner.__name__, name
    return (owner if isinstance(owner, type) else type(owner)).__qualname__, name


def items_of(value: Any) -> Iterable[Any]:
    return value.values() if type(value) is dict else value if type(value) in (list, tuple) else ()


def is_changeable(value: object) -> bool:
    is_tuple = type(value) is tuple
    return any(map(is_changeable, items_of(value))) if is_tuple else isinstance(value, CHANGEABLE)


def _present_value(owner: Any, key: Any) -> Any:
    if isinstance(owner, dict | CellType):
        return reads.fetch(owner, "item" if isinstance(owner, dict) else "slot", key)
    return inspect.getattr_static(owner, key, None)


class OuterState(Values):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._names: dict[int, StateName] = {}  # of the outer containers, by their id
        self._changing: dict[int, object] = {}  # the containers that state holds, by their id
        self._state = {name for _, name in self.lessons.state}

    def is_state(self, key: StateName) -> bool:
        return key in self.lessons.state and self.defers

    def is_state_of(self, owner: object, name: str) -> bool:
        if name not in self._state or not self.is_outer(owner):
            return False
        classes = (owner if isinstance(owner, type) else type(owner)).__mro__
        return any(self.is_state(state_name(each, name)) for each in (owner, *classes))

    def learn_state(self, key: StateName, code: RefusalCode) -> NoReturn:
        """Start again. The plan rests on what a module holds of torch's, so that is refused."""
        if not self.defers or key[1] in MODULE_INTERNALS or key in self.lessons.state:
            self.refuse(code, name=key[1])
        self.lessons.state.add(key)
        raise Restart

    def require_state(self, key: StateName, code: RefusalCode, value: object) -> None:
        """Before a write of ``value``."""
        if isinstance(value, nn.Module | nn.Parameter):
            self.refuse(code, name=key[1])
        if not self.is_state(key):
            self.learn_state(key, code)

    def read_state(self, getter: Callable[..., Any], owner: Any, *key: Any) -> Traced:
        self.outside.python_has_run = True  # the graph may change a list that has another name too
        self._note_changing(_present_value(owner, key[0]))
        return self.builtin(getter, ValueType.UNKNOWN, self.by_reference(owner), *key)

    def write_state(self, setter: Callable[..., Any], owner: Any, key: Any, value: Any) -> None:
        self.outside.python_has_run = True
        held = self.release(value)
        self.builtin(setter, ValueType.SOMETHING, *self.by_reference((owner, key, held)))
        self.escape(held, f"the variable {key}")

    def found_as(self, key: StateName, value: Any) -> Any:
        if isinstance(value, (*CONTAINERS, numpy.ndarray)):
            self._names[id(value)] = key
        if id(value) in self._changing and not self.is_state(key):  # another name for it
            self.learn_state(key, RefusalCode.READS_CHANGED)
        return value

    def _note_changing(self, value: Any) -> None:
        if isinstance(value, CHANGEABLE) and id(value) not in self._changing:
            self._changing[id(value)] = value
            for item in items_of(value):
                self._note_changing(item)

    def handed_over(self, value: Any) -> Any:
        """For run-time code that may change it. A copy would not do, nor an earlier look at it."""
        if type(value) is tuple and not self.belongs(value):
            return tuple(map(self.handed_over, value))
        if not self.belongs(value):
            return self.release(value)
        if is_changeable(value):
            if (key := self._name_of(value)) and key[1] not in MODULE_INTERNALS:
                self.learn_state(key, RefusalCode.READS_CHANGED)
            self.outside.python_has_run = True
        return self.by_reference(value)

    def _name_of(self, value: object) -> StateName | None:
        """Of the variable that holds an outer container, if only through other containers."""
        route = self.outside.route(self.outside.index_of(value) or 0)
        for holder in (value, *(self.outside.values[read.owner] for read in reversed(route))):
            if id(holder) in self._names:
                return self._names[id(holder)]
            if not isinstance(holder, (*CONTAINERS, numpy.ndarray)):
                break
        return None

    def refuse_change(self, value: object) -> NoReturn:
        """Of an outer container, by the name under which the forward found it."""
        route = self.outside.route(self.outside.index_of(value) or 0)
        names = [read.key for read in route if type(read.key) is str]
        is_variable = "__globals__" in names or "__closure__" in names
        code = RefusalCode.CHANGES_OUTER if is_variable else RefusalCode.KEEPS_STATE
        if self.defers and (key := self._name_of(value)):
            self.learn_state(key, code)
        if is_variable and "__globals__" not in names:
            self.refuse(code, name="that it captured")
        self.refuse(code, name=names[-1] if names else type(value).__name__)
