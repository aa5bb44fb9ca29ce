"""The machine's layer that lets outer values in, under a guard, and values out, into nodes."""

import enum
import functools
import operator
from collections import OrderedDict, defaultdict, deque
from types import (
    BuiltinFunctionType,
    CellType,
    FunctionType,
    MappingProxyType,
    MethodType,
    ModuleType,
)
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from fxquant.ir import blocks, reads
from fxquant.ir.fingerprints import ABSENT, is_immutable_class, is_plain
from fxquant.ir.reads import CONTAINERS, Kind
from fxquant.ir.reasons import RefusalCode
from fxquant.ir.value_type import ValueType
from fxquant.trace import primitives
from fxquant.trace.bytecode import writes_of_callable
from fxquant.trace.iterators import OpenIterator
from fxquant.trace.proxy import Intrinsic, OuterTensor, RunTimeText, Splice, Traced, has_splice
from fxquant.trace.recorder import Recorder
from fxquant.trace.type_inference import type_of_value
from fxquant.util.torch_private import CHILDREN

_LITERALS = frozenset(
    {type(None), bool, int, float, complex, str, type(...)}
    | {torch.dtype, torch.device, torch.memory_format, torch.layout}
)
Escaped = dict[int, tuple[object, str]]  # objects by their id, with the Python code that has them
_LARGEST_ARRAY = 1 << 16  # bytes; they are compared on each call


class Values(Recorder):
    """No real tensor gets past this layer: each becomes a proxy that is read on every call."""

    def __init__(self, module: nn.Module, *args: Any) -> None:
        super().__init__(module, *args)
        self.root = module
        self.paths = {id(inner): path for path, inner in module.named_modules()}
        self.is_template = False  # the graph goes into other models, so it holds its constants
        self._first_proxies: dict[int, Traced] = {}  # so that one tensor is one key
        self.escaped: Escaped = {}
        self.lent_cells: dict[int, CellType] = {}  # a closure in the graph has their values

    @functools.cached_property
    def _tensor_paths(self) -> dict[int, str]:
        named = (*self.root.named_parameters(), *self.root.named_buffers())
        return {id(tensor): path for path, tensor in named}

    def is_outer(self, value: object) -> bool:
        """Each use of an object's state asks this first."""
        if id(value) in self.escaped:
            self.refuse(RefusalCode.SHARES_OBJECT, path=self.escaped[id(value)][1])
        for other, holder in self.escaped.values() if type(value) is numpy.ndarray else ():
            if type(other) is numpy.ndarray and numpy.may_share_memory(value, other):
                self.refuse(RefusalCode.SHARES_OBJECT, path=holder)
        return self.belongs(value)

    def belongs(self, value: object) -> bool:
        """To the outside."""
        return self.outside.holds(value) or issubclass(type(value), (type, ModuleType))

    def read(self, owner: Any, kind: Kind, key: Any = None) -> Any:
        is_outer = self.is_outer(owner)
        is_fixed = is_immutable_class(owner if kind == "inherited" else type(owner))
        index = None if is_fixed and kind in ("type", "inherited") else self.outside.index_of(owner)
        if index is not None:
            return self.value_at(self.outside.read(index, kind, key))
        value = reads.fetch(owner, kind, key)
        return self.adopted(value) if is_outer or kind == "type" else value

    def adopted(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self.function(primitives.Constant(value), (), ValueType.TENSOR)
        if reads.has_identity(value):
            self.outside.adopt(value)
        return value

    def value_at(self, index: int) -> Any:
        outside = self.outside
        kind = type(value := outside.values[index])
        if issubclass(kind, Tensor):
            return self._tensor_at(index)
        if kind is MethodType:
            function = self.value_at(outside.read(index, "slot", "__func__"))
        elif kind is BuiltinFunctionType and (function := method_behind(value)):
            outside.adopt(function)
        else:
            return value
        return MethodType(function, self.value_at(outside.read(index, "slot", "__self__")))

    def _tensor_at(self, index: int) -> Traced:
        tensor, read = self.outside.values[index], self.outside.reads[index - 1]
        owner = self.outside.values[read.owner]
        path = self.path_of(owner) if read.kind in ("own", "member") else None
        is_member = read.kind == "member"
        if path is not None:
            path = join(path, read.key)
        elif path := self._tensor_paths.get(id(tensor)):  # a member, reached in another way
            inner, _, name = path.rpartition(".")
            holder = self._follow_path(inner)
            self.outside.read(self.outside.read(holder, "member", name), "identity")
            self.outside.read(index, "identity")
            is_member = True
        proxy = self.looked_up(index, ValueType.TENSOR) if path is None else self.at_path(path)
        proxy.outer = OuterTensor(tensor, index, is_member)
        return proxy

    def at_path(self, path: str, value_type: ValueType = ValueType.TENSOR) -> Traced:
        return self.record("get_attr", path, (), {}, value_type)

    def path_of(self, module: object) -> str | None:
        """A layer's path from the traced module. From now on a guard checks that it leads there."""
        if (path := self.paths.get(id(module))) is not None:
            self._follow_path(path)
        return path

    def _follow_path(self, path: str) -> int:
        index = 0
        for name in path.split(".") if path else ():
            index = self.outside.read(self.outside.read(index, "own", CHILDREN), "item", name)
            index = self.outside.index_of(self.outside.values[index]) or index
        return index

    def looked_up(self, index: int, value_type: ValueType) -> Traced:
        """The value of a read, as a node that makes the read again on each call."""
        value, route = self.outside.values[index], self.outside.route(index)
        if self.is_template:
            return self.function(primitives.Constant(value), (), value_type)
        # Items of a layer's own list or dict are spelled as the user has spelled them.
        keys: list[Any] = []
        for read in reversed(route):
            owner = self.outside.values[read.owner]
            if read.kind == "own" and (path := self.path_of(owner)) is not None:
                proxy = self.at_path(join(path, read.key), ValueType.SOMETHING)
                for left, key in reversed(list(enumerate(keys))):
                    item_type = ValueType.SOMETHING if left else value_type
                    proxy = self.function(operator.getitem, (proxy, key), item_type)
                return proxy
            if read.kind not in ("item", "contents") or type(owner) not in (list, tuple, dict):
                break
            if read.kind == "item":
                keys.append(read.key)
            elif type(owner) is dict and is_plain(tuple(owner)):
                keys[-1] = list(owner)[keys[-1] - len(owner)]
            elif type(owner) is dict:
                break
        lookup = primitives.Lookup(tuple((read.kind, read.key) for read in route))
        return self.function(lookup, (self.root,), value_type)

    def view(self, value: Any) -> Any:
        """An outer container or array, as a copy that is guarded. Any other value as it is."""
        if not self.is_outer(value):
            if type(value) in (list, tuple) and has_splice(value):
                self.refuse(RefusalCode.NEEDS_LENGTH)
            return value
        kind, index = type(value), self.outside.index_of(value)
        if kind is numpy.ndarray:
            if index is None or value.dtype.hasobject or value.nbytes > _LARGEST_ARRAY:
                self.refuse(RefusalCode.READS_CONTAINER, kind="large NumPy array")
            self.outside.read(index, "bytes")
            copy = value.copy()
            copy.flags.writeable = False  # a write to the copy would be lost
            return copy
        if issubclass(kind, numpy.ndarray):
            self.refuse(RefusalCode.READS_CONTAINER, kind=kind.__name__)
        if not issubclass(kind, CONTAINERS):
            return value
        if index is None:
            items = list(map(self.adopted, reads.fetch(value, "contents", None)))
        else:
            index = self.outside.read(index, "contents")
            items = [
                item if is_plain(item) else self.value_at(self.outside.read(index, "item", place))
                for place, item in enumerate(self.outside.values[index])
            ]
        if issubclass(kind, dict | MappingProxyType):
            keys, values = items[: len(items) // 2], items[len(items) // 2 :]
            pairs = zip(map(self.compared, keys), values, strict=True)
            return OrderedDict(pairs) if issubclass(kind, OrderedDict) else dict(pairs)
        base = next(base for base in CONTAINERS if issubclass(kind, base))
        return base(map(self.compared, items) if base in (set, frozenset) else items)

    def looked_at(self, value: Any, by_identity: bool = False) -> Any:
        """A value that code written in C may look into: it can reach no unguarded state."""
        if (kind := type(value)) is Traced and by_identity and value.outer is not None:
            return self._first_proxies.setdefault(hash(value), value)
        if kind is Traced or is_plain(value):
            return value
        if kind is RunTimeText:
            self.refuse(RefusalCode.NEEDS_KEY)
        inside = functools.partial(self.looked_at, by_identity=by_identity)
        if kind is slice:
            return slice(*map(inside, (value.start, value.stop, value.step)))
        if issubclass(kind, type | enum.Enum) or kind in (FunctionType, BuiltinFunctionType):
            if by_identity or not callable(value) or isinstance(value, type):
                return value
        elif issubclass(kind, (*CONTAINERS, numpy.ndarray)) and self._compares_natively(value):
            value = self.view(value)
            if isinstance(value, dict | MappingProxyType):
                pairs = dict.items(value) if isinstance(value, dict) else value.items()
                return {key: inside(item) for key, item in pairs}
            base = next((base for base in CONTAINERS if isinstance(value, base)), None)
            return value if base is None else base(map(inside, base.__iter__(value)))
        elif kind is MethodType and by_identity:
            return MethodType(value.__func__, inside(value.__self__))
        elif kind.__name__.endswith(("dict_keys", "dict_items")) and not self.is_outer(value):
            return set(map(inside, value))
        elif (by_identity or issubclass(kind, int | float | str)) and self._compares_natively(
            value
        ):
            compare = reads.inherited(kind, "__eq__")
            is_native = by_identity or not _overrides_operators(kind)
            if is_native and compare.__objclass__ in (object, int, float, str):
                return value
        self.refuse(RefusalCode.PASSES_OBJECT, kind=kind.__name__)

    def compared(self, value: Any) -> Any:
        """As ``looked_at``, for code that only hashes it or tests it for equality."""
        return self.looked_at(value, by_identity=True)

    def _compares_natively(self, value: object) -> bool:
        kind = self.read(value, "type")
        methods = (self.read(kind, "inherited", name) for name in ("__eq__", "__hash__"))
        return not any(type(method) is FunctionType for method in methods)

    def escape(self, value: Any, callee: str) -> None:
        """A graph builds lists and objects anew, so it would miss what the callee does to them."""
        if (
            type(value) in (Traced, RunTimeText, Splice, Intrinsic)
            or is_plain(value)
            or self.outside.holds(value)
        ):
            return
        if id(value) in self.escaped or callable(value):
            return
        if not isinstance(value, tuple | slice):
            self.escaped[id(value)] = value, callee
        items = reads.fetch(value, "contents", None)
        state = reads.fetch(value, "slot", "__dict__")
        for item in (
            *(() if items is ABSENT else items),
            *(() if state is ABSENT else state.values()),
        ):
            self.escape(item, callee)

    def seen(self, value: Any) -> Any:
        """As ``view``, for code that knows what a splice is."""
        return self.view(value) if self.is_outer(value) else value

    def at_run_time(self, value: Any) -> Any:
        """A literal or a proxy. An object that the trace has made now belongs to the graph."""
        held = self.by_reference(value)
        if type(held) in (list, tuple, dict) and not is_plain(held):
            held = self.builtin(type(held), type_of_value(held), held)
        elif type(held) not in _LITERALS and type(held) is not Traced:
            held = (
                self._object(held)
                if type(held) is not tuple
                else self.builtin(tuple, ValueType.SOMETHING, held)
            )
        self.escape(value, "a branch or a loop")
        return held

    def release(self, value: Any) -> Any:
        """Hand a list or an object over to the graph, and so to each variable that holds it."""
        is_changeable = type(value) in (list, dict, numpy.ndarray) or _can_be_rebuilt(
            value, self.defers
        )
        if not is_changeable or isinstance(value, tuple) or self.is_outer(value):
            return value
        return self._standing_for(value, self.at_run_time(value))

    def _standing_for(self, value: Any, proxy: Traced) -> Traced:
        for frame in self.frames[-1 if self.depth else 0 :]:  # an arm changes its own frame alone
            for slots in (frame.locals, frame.stack):
                slots[:] = [proxy if each is value else each for each in slots]
            for cell in (each for each in frame.locals if type(each) is CellType):
                if not self.belongs(cell) and reads.fetch(cell, "slot", "cell_contents") is value:
                    cell.cell_contents = proxy
        return proxy

    def argument(self, value: Any) -> Any:
        kind = type(value)
        if kind is Traced:
            if value.scope and not self.is_visible(value.scope):
                if value.outer is None:
                    self.refuse(RefusalCode.ARMS_DIFFER)
                return self._tensor_at(value.outer.read).node
            return value.node
        if kind is Splice:
            return self.function(blocks.starred, (value.items,), value.items.value_type).node
        if kind in _LITERALS:
            return value
        if kind is slice:
            return slice(*map(self.argument, (value.start, value.stop, value.step)))
        if kind in (tuple, list):
            return kind(map(self.argument, self.seen(value)))
        if kind is dict and all(type(key) in _LITERALS for key in value):
            return {key: self.argument(item) for key, item in self.view(value).items()}
        return self._object(value).node

    def by_reference(self, value: Any) -> Any:
        """For Python code, and for the caller: they must get an outer list itself, not a copy."""
        if type(value) not in (list, tuple, dict) or is_plain(value):
            return value
        if type(value) is not tuple and (index := self.outside.index_of(value)):
            return self.looked_up(index, ValueType.SOMETHING)
        if type(value := self.seen(value)) is dict:
            return {key: self.by_reference(item) for key, item in value.items()}
        return type(value)(map(self.by_reference, value))

    def _object(self, value: Any) -> Traced:
        kind = type(value)
        if (path := self.path_of(value)) is not None:
            return self.at_path(path, ValueType.SOMETHING)
        is_fixed = is_plain(value) or issubclass(kind, type | enum.Enum | BuiltinFunctionType)
        index = self.outside.index_of(value)
        is_inner = index is None and kind is FunctionType and not self.belongs(value)
        if is_inner and self.defers and (proxy := self._closure(value)) is not None:
            return proxy
        if is_fixed or (index is None and kind is FunctionType and _holds_nothing(value)):
            return self.function(primitives.Constant(value), (), ValueType.SOMETHING)
        if index is not None and kind is not numpy.ndarray:
            return self.looked_up(index, ValueType.SOMETHING)
        if self.defers and (proxy := self._made_at_run_time(value)) is not None:
            return proxy
        if kind is RunTimeText:
            self.refuse(RefusalCode.NEEDS_KEY)
        if self.is_outer(value) or not _can_be_rebuilt(value, self.defers):
            self.refuse(RefusalCode.PASSES_OBJECT, kind=kind.__name__)
        items = list(tuple.__iter__(value)) if isinstance(value, tuple) else []
        if isinstance(value, dict):
            items = list((OrderedDict if isinstance(value, OrderedDict) else dict).items(value))
        state = {} if (state := reads.fetch(value, "slot", "__dict__")) is ABSENT else dict(state)
        parts = self.by_reference((state, items))
        return self.function(primitives.rebuild, (kind, *parts), ValueType.SOMETHING)

    def _closure(self, function: FunctionType) -> Traced | None:
        """A function that the forward has defined. It gets copies of the variables it captures."""
        code, cells = function.__code__, function.__closure__ or ()
        if writes_of_callable(function).variables & set(code.co_freevars) or vars(function):
            return None
        for index, outer in enumerate(self.outside.values):
            is_function = type(outer) is FunctionType
            codes = (
                list(primitives.inner_codes(outer.__code__, code.co_name)) if is_function else []
            )
            if places := [place for place, each in enumerate(codes) if each is code]:
                captured = tuple(self.read(cell, "slot", "cell_contents") for cell in cells)
                if any(each is ABSENT or each is function for each in captured):
                    return None
                self.lent_cells |= {id(cell): cell for cell in cells}
                parts = self.by_reference(
                    (captured, function.__defaults__, function.__kwdefaults__)
                )
                source = self.looked_up(index, ValueType.SOMETHING), code.co_name, places[0]
                proxy = self.builtin(primitives.closure, ValueType.SOMETHING, *source, *parts)
                self.escape(captured, code.co_name)
                return proxy
        return None

    def _made_at_run_time(self, value: Any) -> Traced | None:
        kind, something = type(value), ValueType.SOMETHING
        if kind is RunTimeText:
            return self.builtin(value.function, something, *value.args, **value.kwargs)
        if kind is Intrinsic and value.as_value is not None:
            return value.as_value()
        if isinstance(value, OpenIterator):
            return value.at_run_time()
        if kind is MethodType:
            function, owner = value.__func__, self.by_reference(value.__self__)
            if type(function) is FunctionType:
                return self.builtin(primitives.bound, something, function, owner)
            return self.builtin(getattr, something, owner, function.__name__)
        if kind is numpy.ndarray and not value.dtype.hasobject:
            if (index := self.outside.index_of(value)) is not None:
                return self.looked_up(index, something)
            self.is_outer(value)  # which refuses if the graph has a view of it
            array = self.function(primitives.Constant(value.copy()), (), something)
            self.escape(value, "NumPy at run time")  # an op may write to it, or share its memory
            return self._standing_for(value, self.builtin(numpy.copy, something, array))
        if hasattr(value, "__objclass__") or isinstance(value, numpy.ufunc):
            return self.function(primitives.Constant(value), (), something)
        return None


def _overrides_operators(kind: type) -> bool:
    """Of a subclass of a number or a string. Code in C would run those methods unwatched."""
    methods = (item for base in kind.__mro__ for item in vars(base).items())
    special = {name for name, m in methods if type(m) is FunctionType and name.endswith("__")}
    return bool(special - {"__init__", "__repr__", "__reduce__", "__reduce_ex__"})


def _holds_nothing(function: FunctionType) -> bool:
    """Its closure or its defaults may hold proxies."""
    return not (function.__closure__ or function.__kwdefaults__) and is_plain(function.__defaults__)


def _can_be_rebuilt(value: object, any_class: bool) -> bool:
    if isinstance(value, defaultdict | deque):
        return False
    kind = type(value)
    is_record = hasattr(kind, "__dataclass_fields__") or kind.__name__ == "SimpleNamespace"
    if any_class and kind.__new__ is object.__new__ and not callable(value):
        has_slots = any(vars(base).get("__slots__") for base in kind.__mro__)
        is_record |= not (has_slots or kind.__module__.startswith("fxquant."))
    return isinstance(value, tuple | dict) or (is_record and bool(kind.__dictoffset__))


def method_behind(function: Any) -> Any:
    """The unbound form of a bound method that is written in C. None for a plain function."""
    owner = function.__self__
    if owner is None or isinstance(owner, ModuleType | type):
        return None
    return None if (found := reads.inherited(type(owner), function.__name__)) is ABSENT else found


def join(path: str, name: str) -> str:
    return f"{path}.{name}" if path and name else path or name
