"""The machine's layer for the outer variables that change while the forward runs.

No guard can watch one, so the graph reads and writes it where the forward does.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any, NoReturn

from torch import nn

from fxquant.ir.reads import CONTAINERS
from fxquant.ir.reasons import RefusalCode
from fxquant.ir.value_type import ValueType
from fxquant.trace.lessons import Restart, StateName
from fxquant.trace.proxy import Traced
from fxquant.trace.values import Values

CAPTURED = "<closure>"
MODULE_INTERNALS = frozenset(vars(nn.Module())) | {"__dict__"}


def state_name(owner: object, name: str) -> StateName:
    if isinstance(owner, ModuleType):
        return owner.__name__, name
    return (owner if isinstance(owner, type) else type(owner)).__qualname__, name


class OuterState(Values):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._names: dict[int, StateName] = {}  # of the outer containers, by their id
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
        return self.builtin(getter, ValueType.UNKNOWN, self.by_reference(owner), *key)

    def write_state(self, setter: Callable[..., Any], owner: Any, key: Any, value: Any) -> None:
        self.outside.python_has_run = True
        held = self.release(value)
        self.builtin(setter, ValueType.SOMETHING, *self.by_reference((owner, key, held)))
        self.escape(held, f"the variable {key}")

    def found_as(self, key: StateName, value: Any) -> Any:
        if isinstance(value, CONTAINERS):
            self._names[id(value)] = key
        return value

    def refuse_change(self, value: object) -> NoReturn:
        """Of an outer container, by the name under which the forward found it."""
        route = self.outside.route(self.outside.index_of(value) or 0)
        names = [read.key for read in route if type(read.key) is str]
        is_variable = "__globals__" in names or "__closure__" in names
        code = RefusalCode.CHANGES_OUTER if is_variable else RefusalCode.KEEPS_STATE
        for holder in (value, *(self.outside.values[read.owner] for read in reversed(route))):
            if self.defers and id(holder) in self._names:
                self.learn_state(self._names[id(holder)], code)
            if not isinstance(holder, CONTAINERS):
                break
        if is_variable and "__globals__" not in names:
            self.refuse(code, name="that it captured")
        self.refuse(code, name=names[-1] if names else type(value).__name__)
