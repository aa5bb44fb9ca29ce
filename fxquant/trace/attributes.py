"""The machine's layer for variables and attributes: Python's own rules, one guarded read a step."""

import builtins
import functools
import importlib.util
import logging
import math
import operator
from collections import namedtuple
from types import (
    CellType,
    ClassMethodDescriptorType,
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    WrapperDescriptorType,
)
from typing import Any, NamedTuple

import numpy
from torch import Tensor, nn

from fxquant.ir import reads
from fxquant.ir.fingerprints import ABSENT, is_immutable_class, is_plain
from fxquant.ir.reasons import RefusalCode
from fxquant.ir.value_type import ValueType
from fxquant.trace import primitives
from fxquant.trace.bytecode import MUTABLE, Writes
from fxquant.trace.lessons import StateName
from fxquant.trace.outer_state import CAPTURED, MODULE_INTERNALS, OuterState, state_name
from fxquant.trace.proxy import Intrinsic, RunTimeText, Traced
from fxquant.trace.type_inference import ATTRIBUTE_TYPES
from fxquant.trace.values import join
from fxquant.util import torch_private

# Torch's exporter replaces some of these while it runs, so a guard on them would fail there.
_BUILTINS = {name: value for name, value in vars(builtins).items() if callable(value)}
_MATH = dict(vars(math))
_SLOTS = (GetSetDescriptorType, MemberDescriptorType, type(namedtuple("Pair", "a").a))  # type: ignore[attr-defined]
_CONTAINER_METHODS = {"values", "index", "sort"}  # that tensors have too
_SIZES = ("shape", "ndim", "size", "dim", "numel")
_LOGGING = {"debug", "info", "warning", "warn", "error", "critical", "exception", "log"}
_USUAL_LOOKUPS = {"builtins", "collections", "functools", "itertools", "types", "numpy", "re"}


class Super(NamedTuple):
    start_after: type
    instance: Any


class Attributes(OuterState):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.fx_wrapped: set[int] = set()
        self.python_writes = Writes()  # by the Python code that the graph has called so far
        self.assigned: dict[tuple[int, str], Traced | None] = {}  # None if Python has run since
        self._baked: set[tuple[int, str]] = set()  # attributes whose value the graph relies on

    def call_method(self, value: Traced, name: str, /, *args: Any, **kwargs: Any) -> Traced:
        raise NotImplementedError

    # Variables

    def load_global(self, function: FunctionType, name: str) -> Any:
        scope = self.read(function, "slot", "__globals__")
        key = scope.get("__name__", ""), name
        if self.is_state(key):
            return self.read_state(operator.getitem, scope, name)
        if (value := self.read(scope, "item", name)) is not ABSENT:
            if torch_private.is_fx_wrapped(scope, name):
                self.fx_wrapped.add(id(value))
            return self._unless_changed(
                self.found_as(key, value), key, self.python_writes.variables
            )
        if name in _BUILTINS:
            return self.adopted(_BUILTINS[name])
        value = self.read(self.value_at(self.outside.read(0, "import", "builtins")), "own", name)
        if value is ABSENT:
            raise NameError(f"name '{name}' is not defined")
        return value

    def store_global(self, function: FunctionType, name: str, value: Any) -> None:
        scope = self.read(function, "slot", "__globals__")
        self.require_state((scope.get("__name__", ""), name), RefusalCode.ASSIGNS_OUTER, value)
        self.write_state(operator.setitem, scope, name, value)

    def load_cell(self, cell: CellType, name: str) -> Any:
        key = CAPTURED, name
        if self.is_state(key) and self.is_outer(cell):
            return self.read_state(getattr, cell, "cell_contents")
        if (value := self.read(cell, "slot", "cell_contents")) is ABSENT:
            raise NameError(f"the variable '{name}' has no value")
        if not self.is_outer(cell):
            return value
        return self._unless_changed(self.found_as(key, value), key, self.python_writes.variables)

    def store_cell(self, cell: CellType, name: str, value: Any) -> None:
        if self.is_outer(cell):
            self.require_state((CAPTURED, name), RefusalCode.ASSIGNS_OUTER, value)
            self.write_state(setattr, cell, "cell_contents", value)
        elif id(cell) in self.lent_cells:
            self.refuse(RefusalCode.ASSIGNS_OUTER, name=name)
        else:
            cell.cell_contents = value

    def import_module(self, function: FunctionType, name: str, names: Any, level: int) -> Any:
        name = importlib.util.resolve_name(
            "." * level + name, function.__globals__.get("__package__")
        )
        self.imported(name, names)
        return self.imported(name if names else name.partition(".")[0])

    def imported(self, name: str, names: Any = None) -> ModuleType:
        try:
            __import__(name, fromlist=names)
        except ImportError:
            self.outside.read(0, "import", name)
            raise
        return self.value_at(self.outside.read(0, "import", name))

    def _unless_changed(self, value: Any, key: StateName, assigned: set[str]) -> Any:
        """Python code that the graph has called was not run, so the trace may see an old value."""
        if type(value) is not Traced and not isinstance(value, nn.Module):
            name = key[1]
            is_mutated = isinstance(value, MUTABLE) and name in self.python_writes.containers
            if is_mutated or (name in assigned and name != "training"):
                self.learn_state(key, RefusalCode.READS_CHANGED)
        return value

    # Reading attributes

    def type_of(self, value: Any) -> type:
        if type(value) is Traced and value.outer is not None:
            return self.value_at(self.outside.read(value.outer.read, "type"))
        if type(value) is RunTimeText:
            self.refuse(RefusalCode.NEEDS_KEY)
        if type(value) in (Traced, Intrinsic, Super):
            self.refuse(RefusalCode.TESTS_TYPE)
        return self.read(value, "type")

    def special(self, value: Any, name: str) -> Any:
        """A special method, bound; or ``ABSENT``."""
        kind = self.type_of(value)
        found = self.read(kind, "inherited", name)
        return found if found is ABSENT or found is None else self._bound(found, value, kind, name)

    def get_attribute(self, owner: Any, name: str) -> Any:
        kind = type(owner)
        if kind is Traced:
            return self._of_proxy(owner, name)
        if kind is Super:
            return self._of_super(owner, name)
        if issubclass(kind, BaseException):  # it was made without its __init__
            self.refuse(RefusalCode.CATCHES)
        if issubclass(kind, numpy.ndarray) or is_plain(owner):
            return getattr(self.view(owner), name)
        if owner is math and name in _MATH:
            return self.adopted(_MATH[name])
        if issubclass(kind, torch_private.OPERATOR_NAMESPACES):
            return self.adopted(getattr(owner, name))
        if issubclass(kind, logging.Logger) and name.partition("_")[0] in _LOGGING:
            return Intrinsic(functools.partial(self.notify, self.read(owner, "own", "name"), name))
        if self.is_state_of(owner, name):
            return self.read_state(getattr, owner, name)
        if (id(owner), name) in self.assigned:
            known = self.assigned[id(owner), name]
            return self.at_path(join(self.paths[id(owner)], name)) if known is None else known
        try:
            value = self._by_protocol(owner, name)
        except AttributeError:
            self._note_use(owner, name, None)
            raise
        return self._note_use(owner, name, value)

    def _note_use(self, owner: Any, name: str, value: Any) -> Any:
        if type(value) is Traced or not self.outside.holds(owner):
            return self._rebuilt_by_hook(owner, name, value)
        self._baked.add((id(owner), name))
        self.found_as(key := state_name(owner, name), value)
        if not self.outside.python_has_run or name in MODULE_INTERNALS:
            return value
        if isinstance(owner, nn.Module) and isinstance(value, MUTABLE) and _may_be_a_store(value):
            self.learn_state(key, RefusalCode.READS_CHANGED)
        return self._unless_changed(value, key, self.python_writes.attributes)

    def _rebuilt_by_hook(self, owner: Any, name: str, value: Any) -> Any:
        if id(owner) in self.paths and name in vars(owner):
            hooks = torch_private.forward_pre_hooks(owner).values()
            if name in map(torch_private.rebuilt_by, hooks):
                self.read(owner, "hooks")
                return self.function(primitives.hooked_weight, (owner, name), ValueType.TENSOR)
        return value

    def _by_protocol(self, owner: Any, name: str) -> Any:
        kind = self.type_of(owner)
        try:
            if type(getter := self.read(kind, "inherited", "__getattribute__")) is FunctionType:
                return self.call(getter, owner, name)
            return self.stored_attribute(owner, name)
        except AttributeError:
            if (fallback := self.special(owner, "__getattr__")) is ABSENT:
                raise
        return self.call(fallback, name)

    def stored_attribute(self, owner: Any, name: str) -> Any:
        """As ``object.__getattribute__``, or that of ``type`` or of a module."""
        kind = self.type_of(owner)
        if name == "__class__":
            return kind
        if _has_its_own_lookup(kind):
            self.refuse(RefusalCode.READS_CONTAINER, kind=kind.__name__)
        shared = self.read(kind, "inherited", name)
        if shared is not ABSENT and self._is_data_descriptor(shared):
            return self._bound(shared, owner, kind, name)
        if issubclass(kind, type):
            if (own := self.read(owner, "inherited", name)) is not ABSENT:
                return self._bound(own, ABSENT, owner, name)
        elif (own := self.read(owner, "own", name)) is not ABSENT:
            return own
        if shared is not ABSENT:
            return self._bound(shared, owner, kind, name)
        if kind is MethodType:
            return self.get_attribute(owner.__func__, name)
        is_module = issubclass(kind, ModuleType)
        if is_module and (fallback := self.read(owner, "own", "__getattr__")) is not ABSENT:
            return self.call(fallback, name)
        raise AttributeError(f"'{kind.__name__}' object has no attribute '{name}'")

    def member(self, module: nn.Module, name: str) -> Any:
        """As ``nn.Module.__getattr__``."""
        if (value := self.read(module, "member", name)) is ABSENT:
            raise AttributeError(f"'{type(module).__name__}' object has no attribute '{name}'")
        return value

    def _is_data_descriptor(self, value: Any) -> bool:
        if type(value) is Traced or is_plain(value):
            return False
        kind = self.type_of(value)
        return any(self.read(kind, "inherited", n) is not ABSENT for n in ("__set__", "__delete__"))

    def _bound(self, found: Any, instance: Any, cls: type, name: str) -> Any:
        """What a class's attribute gives for an instance, which is ``ABSENT`` for the class."""
        kind = type(found)
        if kind in (Traced, MethodType) or is_plain(found):
            return found
        if kind in (staticmethod, classmethod):
            function = self.read(found, "slot", "__func__")
            return function if kind is staticmethod else MethodType(function, cls)
        if kind is ClassMethodDescriptorType:
            return MethodType(found, cls)
        getter = self.read(self.type_of(found), "inherited", "__get__")
        if type(getter) is FunctionType:
            return self.call(getter, found, None if instance is ABSENT else instance, cls)
        if getter is ABSENT or instance is ABSENT:
            return found
        if issubclass(kind, property):
            return self.call(self.read(found, "slot", "fget"), instance)
        if kind not in _SLOTS:
            return (
                Intrinsic(functools.partial(self.call, found, None))
                if instance is None
                else MethodType(found, instance)
            )
        if (value := self.read(instance, "slot", name)) is ABSENT:
            raise AttributeError(name)
        return value

    def _of_super(self, owner: Super, name: str) -> Any:
        cls, instance = owner
        is_class = isinstance(instance, type) and issubclass(instance, cls)
        kind = instance if is_class else self.type_of(instance)
        found = self.read(kind, "inherited", (name, reads.place_in_bases(kind, cls)))
        if found is ABSENT:
            raise AttributeError(f"'super' object has no attribute '{name}'")
        return self._bound(found, ABSENT if is_class else instance, kind, name)

    def _of_proxy(self, value: Traced, name: str) -> Any:
        is_tensor, node = value.value_type is ValueType.TENSOR, value.node
        if name == "__class__":
            return self.type_of(value)
        if name == "__enter__":  # outside a `with`, the plan would not know where the block ends
            self.refuse(RefusalCode.CHANGES_AUTOGRAD)
        if is_tensor and not hasattr(Tensor, name):
            self.refuse(RefusalCode.ASKS_OF_VALUE, question=f"has .{name}")
        if name in _SIZES and (shape := self.known_shape(value)) is not None:
            sizes = {"shape": shape, "ndim": len(shape), "numel": shape.numel}
            methods: dict[str, Any] = {"size": lambda dim=slice(None): shape[dim]}
            methods["dim"] = lambda: len(shape)
            return sizes[name] if name in sizes else Intrinsic(methods[name])
        is_device = node.target is getattr and node.args[1] == "device"
        if callable(getattr(Tensor, name, None)) and (
            is_tensor or not (name in _CONTAINER_METHODS or is_device)
        ):
            as_value = functools.partial(self.builtin, getattr, ValueType.UNKNOWN, value, name)
            return Intrinsic(functools.partial(self.call_method, value, name), as_value)
        return self.function(getattr, (value, name), ATTRIBUTE_TYPES.get(name, ValueType.UNKNOWN))

    def known_shape(self, value: Traced) -> Any:
        if value.outer is None or not value.outer.is_member:
            return None
        return self.value_at(self.outside.read(value.outer.read, "shape"))

    def notify(self, logger: str | None, method: str, /, *args: Any, **kwargs: Any) -> None:
        """A warning or a log line is given on each call. Torch's own are left out."""
        if self.user_frame() is self.frames[-1]:
            self.function(primitives.notify, (logger, method, args, kwargs), ValueType.SOMETHING)

    # Writing attributes

    def set_attribute(self, owner: Any, name: str, value: Any) -> None:
        if type(owner) is not Traced:
            self.call(self.special(owner, "__setattr__"), name, value)
        elif self.defers:
            if owner.value_type is not ValueType.TENSOR:  # it may be any object of the model
                self.python_writes.attributes.add(name)
            self.write_state(setattr, owner, name, value)
        else:
            self.refuse(RefusalCode.ASSIGNS_TENSOR_ATTRIBUTE, name=name)

    def store_attribute(self, owner: Any, name: str, value: Any) -> None:
        """As ``object.__setattr__``."""
        kind = self.type_of(owner)
        shared = self.read(kind, "inherited", name)
        if isinstance(shared, property) and shared.fset is not None:
            self.call(self.read(shared, "slot", "fset"), owner, value)
        elif not is_immutable_class(type(shared)) and self._is_data_descriptor(shared):
            self.call(self.special(shared, "__set__"), owner, value)
        elif name in ("__class__", "__dict__"):
            self.refuse(RefusalCode.ASSIGNS_ATTRIBUTE, name=name)
        elif self.is_outer(owner):
            self.require_state(state_name(owner, name), RefusalCode.ASSIGNS_ATTRIBUTE, value)
            # Python's own `setattr` would run an overriding `__setattr__` a second time.
            is_overridden = type(self.read(kind, "inherited", "__setattr__")) is FunctionType
            self.write_state(object.__setattr__ if is_overridden else setattr, owner, name, value)
        else:
            object.__setattr__(owner, name, value)

    def assign_to_layer(self, module: nn.Module, name: str, value: Any) -> None:
        """A tensor is known to the reads that follow. Any other value is read at run time."""
        if self.defers and self._is_data_descriptor(self.read(type(module), "inherited", name)):
            return self.store_attribute(module, name, value)
        is_tensor = type(value) is Traced and value.value_type is ValueType.TENSOR
        is_parameter = name in torch_private.parameter_table(module)
        is_baked = (id(module), name) in self._baked
        if is_parameter or name in torch_private.child_table(module):
            self.refuse(RefusalCode.KEEPS_STATE, name=name)
        is_unknown = self.depth or self.is_state_of(module, name)
        if not is_tensor or is_baked or is_unknown or id(module) not in self.paths:
            self.require_state(state_name(module, name), RefusalCode.KEEPS_STATE, value)
            return self.write_state(nn.Module.__setattr__, module, name, value)
        self.function(primitives.assign, (module, name, value), ValueType.SOMETHING)
        self.assigned[id(module), name] = value


def _has_its_own_lookup(cls: type) -> bool:
    """Whether code in C, as in ``threading.local`` or a weak proxy, finds its attributes."""
    getters = (vars(base).get("__getattribute__") for base in cls.__mro__)
    native = next(getter for getter in getters if isinstance(getter, WrapperDescriptorType))
    return native.__objclass__.__module__.partition(".")[0] not in _USUAL_LOOKUPS


def _may_be_a_store(container: Any) -> bool:
    """Whether it looks like a place where a hook leaves its results."""
    items = reads.fetch(container, "contents", None)
    return not items or any(
        isinstance(item, Tensor) or (isinstance(item, MUTABLE) and _may_be_a_store(item))
        for item in items
        if item is not container
    )
