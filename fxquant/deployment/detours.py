"""Replaces library functions that no graph can hold, in the thread that captures a model."""

import contextlib
import threading
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import nn

from fxquant.ir.guards import Guards
from fxquant.prepared.parts import parts_of
from fxquant.util.interrupts import undone_by

Function = Callable[..., Any]
Table = Mapping[Any, Function]


class _Thread(threading.local):
    table: Table = types.MappingProxyType({})


_thread = _Thread()


def _forwarding(*args: Any, fxquant_detour: Function, **kwargs: Any) -> Any:
    return fxquant_detour(*args, **kwargs)


@contextlib.contextmanager
def when_captured(table: Table) -> Iterator[None]:
    """For each capture in this block: the plain functions to replace, and what stands for each."""
    earlier = _thread.table
    with undone_by(lambda: setattr(_thread, "table", earlier)):
        _thread.table = table
        yield


@contextlib.contextmanager
def taken(model: nn.Module) -> Iterator[None]:
    """Changes ``model``, which must be a copy."""
    with contextlib.ExitStack() as stack:
        _settle_guards(model)
        for function, detour in _thread.table.items():
            stack.enter_context(_detoured(function, detour))
        yield


@contextlib.contextmanager
def _detoured(function: types.FunctionType, detour: Function) -> Iterator[None]:
    """The function gets new code, since modules and graphs may hold it by any name."""
    code, keywords, thread = function.__code__, function.__kwdefaults__, threading.get_ident()
    usual = types.FunctionType(code, function.__globals__, None, function.__defaults__)
    usual.__kwdefaults__ = keywords

    def chosen(*args: Any, **kwargs: Any) -> Any:
        return (detour if threading.get_ident() == thread else usual)(*args, **kwargs)

    def undo() -> None:
        function.__code__, function.__kwdefaults__ = code, keywords

    with undone_by(undo):
        function.__kwdefaults__ = (keywords or {}) | {"fxquant_detour": chosen}
        function.__code__ = _forwarding.__code__
        yield


def _settle_guards(model: nn.Module) -> None:
    """Keeps the graphs that fit now, or they would take the capture for an edit of the model."""
    for region in parts_of(model, "export").regions.values():
        region.variants = [variant for variant in region.variants if variant.guards.fit_model()]
        for variant in region.variants:
            variant.guards = Guards(variant.guards.answers)
