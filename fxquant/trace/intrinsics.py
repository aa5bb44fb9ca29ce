"""The machine's own versions of the built-in functions that would run or reveal too much."""

import builtins
import functools
import importlib
import inspect
import itertools
import logging
import operator
import warnings
from collections.abc import Callable
from types import UnionType
from typing import Any

import torch
from torch import Tensor, nn

from fxquant.ir.fingerprints import ABSENT, is_plain
from fxquant.ir.reasons import RefusalCode
from fxquant.ir.value_type import ValueType
from fxquant.trace.attributes import Super
from fxquant.trace.iterators import OpenIterator
from fxquant.trace.natives import Natives
from fxquant.trace.proxy import COMPARISONS, OPERATORS, Intrinsic, RunTimeText, Traced, has_splice
from fxquant.trace.type_inference import builtin_type
from fxquant.util.authors import is_library_code

Machine = Natives
_PYTHON_TYPES: dict[ValueType, list[type]] = {
    ValueType.SHAPE: [torch.Size],
    ValueType.NUMBER: [int, float, bool],
}
_SAMPLE_TENSOR = torch.empty(0)


def _isinstance(machine: Machine, value: Any, classes: Any) -> bool:
    classes = _classes(machine, classes)
    if type(value) is RunTimeText:
        return issubclass(str, classes)
    if type(value) is Traced and value.outer is not None:
        machine.type_of(value)  # for its guard. nn.Buffer goes by an attribute, not by the class.
        return isinstance(value.outer.tensor, classes)
    if type(value) is not Traced:
        return issubclass(machine.type_of(value), classes)
    kinds = _PYTHON_TYPES.get(value.value_type, [])
    if len(answers := {issubclass(kind, classes) for kind in kinds}) == 1:
        return answers.pop()
    if value.value_type is not ValueType.TENSOR:
        return machine.ask(value, "is instance", classes)
    each = classes if type(classes) is tuple else (classes,)
    if not issubclass(Tensor, classes) and any(map(_has_some_tensors, each)):
        machine.refuse(RefusalCode.TESTS_TYPE)
    return isinstance(_SAMPLE_TENSOR, classes)


def _issubclass(machine: Machine, cls: Any, classes: Any) -> bool:
    if type(cls) is Traced:
        machine.refuse(RefusalCode.TESTS_TYPE)
    return issubclass(machine.looked_at(cls), _classes(machine, classes))


def _has_some_tensors(cls: Any) -> bool:
    """Such as ``torch.FloatTensor``, or a user's subclass."""
    is_subclass = issubclass(cls, Tensor) and not cls.__module__.startswith("torch.")
    return is_subclass or type(cls) is type(torch.FloatTensor)


def _classes(machine: Machine, classes: Any) -> Any:
    """One class, or a flat tuple of them. A union, or ``typing.List``, gives its classes."""
    if type(classes) is Traced:
        machine.refuse(RefusalCode.TESTS_TYPE)
    if not isinstance(classes, type):
        members = machine.view(classes) if type(classes) is tuple else None
        origin = getattr(classes, "__origin__", None)  # from 3.14 on, a union has a class there
        if members is None and isinstance(origin, type) and origin is not UnionType:
            return origin
        each = [_classes(machine, m) for m in (classes.__args__ if members is None else members)]
        return tuple(c for found in each for c in (found if type(found) is tuple else [found]))
    check = inspect.getattr_static(type(classes), "__instancecheck__")
    if inspect.isfunction(check) and not is_library_code(check):
        machine.refuse(RefusalCode.TESTS_TYPE)
    return classes


def _getattr(machine: Machine, owner: Any, name: Any, default: Any = ABSENT) -> Any:
    if default is not ABSENT and machine.is_state_of(owner, _name(machine, name)):
        return machine.read_state(getattr, owner, name, default)
    if default is not ABSENT and type(owner) is Traced:
        _hasattr(machine, owner, name)
    try:
        return machine.get_attribute(owner, _name(machine, name))
    except AttributeError:
        if default is ABSENT:
            raise
        return default


def _hasattr(machine: Machine, owner: Any, name: Any) -> Any:
    if machine.is_state_of(owner, _name(machine, name)):
        return machine.read_state(hasattr, owner, name)
    if type(owner) is not Traced:
        return _getattr(machine, owner, name, missing := object()) is not missing
    if owner.value_type is not ValueType.TENSOR or not hasattr(Tensor, _name(machine, name)):
        machine.refuse(RefusalCode.ASKS_OF_VALUE, question=f"has .{_name(machine, name)}")
    return True


def _name(machine: Machine, name: Any) -> str:
    return name if type(name) is str else machine.refuse(RefusalCode.NEEDS_KEY)


def _callable(machine: Machine, value: Any) -> bool:
    if type(value) is Traced and value.value_type in (ValueType.UNKNOWN, ValueType.SOMETHING):
        machine.refuse(RefusalCode.ASKS_OF_VALUE, question="is callable")
    if type(value) in (Traced, Intrinsic):
        return type(value) is Intrinsic
    return machine.read(machine.type_of(value), "inherited", "__call__") is not ABSENT


def _id(machine: Machine, value: Any) -> int:
    return hash(value) if type(value) is Traced else id(value)


def _next(machine: Machine, iterator: Any, *default: Any) -> Any:
    if isinstance(iterator, OpenIterator):
        return machine.builtin(next, ValueType.UNKNOWN, iterator, *default)
    return next(machine.iterate(iterator), *default)


def _reversed(machine: Machine, values: Any) -> Any:
    method = ABSENT if type(values) is Traced else machine.special(values, "__reversed__")
    return reversed(list(machine.iterate(values))) if method is ABSENT else machine.call(method)


def _sum(machine: Machine, values: Any, start: Any = 0) -> Any:
    machine.extend(items := list[Any](), values)
    if has_splice(items):
        return machine.builtin(sum, builtin_type(sum, (items,)), items, start)
    if is_plain((*items, start)):  # from 3.12 it adds floats more exactly than + does
        return sum(items, start)
    return functools.reduce(functools.partial(machine.operate, "+"), items, start)


def _any_or_all(function: Callable[..., bool], machine: Machine, values: Any) -> Any:
    if machine.is_open(values):
        before, items = machine.last_node(), machine.as_tuple(values)
        if machine.has_effects_after(before):  # Python would stop at the decisive item
            machine.refuse(RefusalCode.NEEDS_LENGTH)
        return machine.builtin(function, ValueType.NUMBER, items)
    return _first_decisive(function, machine, values)


def _first_decisive(function: Callable[..., bool], machine: Machine, values: Any) -> Any:
    items, decisive = machine.iterate(values), function is any
    for item in items:
        if type(answer := machine.condition(item)) is Traced and machine.defers:
            return machine.call(machine.adopted(_first_or_later), answer, items, decisive)
        if bool(answer) == decisive:
            return decisive
    return not decisive


def _first_or_later(first: Any, rest: Any, decisive: bool) -> bool:
    """The machine traces this, so that an item is computed only if it is needed."""
    if (not first) != decisive:
        return decisive
    for item in rest:
        if (not item) != decisive:
            return decisive
    return not decisive


def _filter(machine: Machine, test: Any, values: Any) -> Any:
    keeps = (lambda value: value) if test is None else machine.callback(test)
    return filter(lambda value: machine.truth(keeps(value)), machine.iterate(values))


def _accumulate(machine: Machine, values: Any, func: Any = None, **options: Any) -> Any:
    function = machine.callback(func or operator.add)
    return itertools.accumulate(machine.iterate(values), function, **options)


def _partial(machine: Machine, /, *held: Any, **named: Any) -> Intrinsic:
    return Intrinsic(functools.partial(machine.call, *held, **named))


def _str(machine: Machine, value: Any = "", *encoding: Any) -> Any:
    return str(*machine.looked_at((value, *encoding))) if encoding else machine.text(value, str, "")


def _operator(symbol: str) -> Callable[..., Any]:
    return lambda machine, left, right: machine.operate(symbol, left, right)


def _get_logger(machine: Machine, name: Any = None) -> Any:
    module = machine.imported("logging")
    return machine.read(machine.get_attribute(module, "getLogger"), "call", ((name,), ()))


def _import(machine: Machine, name: str, package: str | None = None) -> Any:
    return machine.imported(importlib.util.resolve_name(name, package))


def _set_on_module(machine: Machine, module: nn.Module, name: str, value: Any) -> Any:
    return machine.assign_to_layer(module, name, value) if machine.is_outer(module) else ABSENT


# Each takes the machine first. One that gives ABSENT leaves the call to the function itself.
INTRINSICS: dict[Any, Callable[..., Any]] = {
    isinstance: _isinstance,
    issubclass: _issubclass,
    type: lambda m, value: m.type_of(value),
    super: lambda m, cls, instance: Super(cls, instance),
    getattr: _getattr,
    hasattr: _hasattr,
    setattr: lambda m, owner, name, value: m.set_attribute(owner, _name(m, name), value),
    vars: lambda m, owner: m.get_attribute(owner, "__dict__"),
    callable: _callable,
    id: _id,
    len: lambda m, value: m.length(value),
    bool: lambda m, value=False: m.as_bool(value),
    iter: lambda m, values: m.iterate_any(values),
    next: _next,
    reversed: _reversed,
    filter: _filter,
    sum: _sum,
    any: functools.partial(_any_or_all, any),
    all: functools.partial(_any_or_all, all),
    sorted: lambda m, values, **options: m.sorted(values, **options),
    min: lambda m, *args, **options: m.extreme(builtins.min, *args, **options),
    max: lambda m, *args, **options: m.extreme(builtins.max, *args, **options),
    set: lambda m, values=(): set(map(m.compared, m.iterate(values))),
    frozenset: lambda m, values=(): frozenset(map(m.compared, m.iterate(values))),
    str: _str,
    repr: lambda m, value: m.text(value, repr, ""),
    format: lambda m, value, spec="": m.text(value, None, spec),
    print: lambda m, *_, **__: m.refuse(RefusalCode.PRINTS),
    operator.getitem: lambda m, container, key: m.get_item(container, key),
    operator.neg: lambda m, value: m.operate_on_one("neg", value),
    operator.itemgetter: lambda m, key: Intrinsic(lambda container: m.get_item(container, key)),
    **{getattr(operator, f"__{n}__"): _operator(s) for s, n in (OPERATORS | COMPARISONS).items()},
    **{getattr(operator, f"i{n}"): _operator(f"{s}=") for s, n in OPERATORS.items()},
    functools.partial: _partial,
    itertools.accumulate: _accumulate,
    vars(itertools.chain)["from_iterable"]: lambda m, cls, parts: cls.from_iterable(
        map(m.iterate, m.iterate(parts))
    ),
    vars(dict)["fromkeys"]: lambda m, cls, keys, value=None: m.call(
        cls, [(key, value) for key in m.iterate(keys)]
    ),
    inspect.signature: lambda m, function, **options: m.signature(function, **options),
    importlib.import_module: _import,
    logging.getLogger: _get_logger,
    warnings.warn: lambda m, *args, **options: m.notify(None, "warn", *args, **options),
    nn.Module.__setattr__: _set_on_module,
}
