"""The machine's layer that leaves to run time each operation which the trace cannot do."""

import builtins
import itertools
import operator
from collections.abc import Callable
from types import BuiltinFunctionType, MethodType
from typing import Any

import numpy
import torch
from torch import fx, nn

from fxquant.ir.facts import facts
from fxquant.ir.fingerprints import PLAIN_TYPES, is_plain
from fxquant.ir.reads import CONTAINERS
from fxquant.ir.reasons import RefusalCode
from fxquant.ir.value_type import ValueType
from fxquant.trace import primitives
from fxquant.trace.bytecode import MUTATORS, Writes, writes_of, writes_of_callable
from fxquant.trace.calls import Args, Calls, Kwargs
from fxquant.trace.containers import home_of
from fxquant.trace.iterators import OpenIterator
from fxquant.trace.lessons import Restart, Site
from fxquant.trace.natives import is_pure_library
from fxquant.trace.operators import native_operator
from fxquant.trace.outer_state import is_changeable, items_of
from fxquant.trace.proxy import Intrinsic, RunTimeText, Splice, Traced
from fxquant.trace.recorder import Untraceable
from fxquant.trace.type_inference import builtin_type
from fxquant.util.authors import Author, author

# Python's own function for each of the machine's operations.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "get_attribute": getattr,
    "get_item": operator.getitem,
    "set_item": operator.setitem,
    "delete_item": operator.delitem,
    "contains": operator.contains,
    "is_same": operator.is_,
}
_BUILTINS = (
    "abs all any bin bool callable chr complex dict divmod enumerate float format getattr hasattr "
    "hex int isinstance issubclass iter len list map max min next oct ord pow range repr reversed "
    "round set slice sorted str sum tuple type zip"
)
_PURE = (
    *(getattr(builtins, name) for name in _BUILTINS.split()),
    *(torch.Size, torch.device, torch.finfo, torch.iinfo),
    *(torch.is_grad_enabled, torch.is_autocast_enabled, torch.is_inference_mode_enabled),
    *(itertools.chain, itertools.combinations, itertools.permutations, itertools.product),
)
_CHANGING = (operator.setitem, operator.delitem)
# A graph could not see such an effect, so no code that has one may run inside it.
_FINAL = {
    *(RefusalCode.KEEPS_STATE, RefusalCode.ASSIGNS_ATTRIBUTE, RefusalCode.ASSIGNS_OUTER),
    *(RefusalCode.CHANGES_OUTER, RefusalCode.CHANGES_AUTOGRAD, RefusalCode.READS_FRAME),
}
_NEEDS_COUNT = (RefusalCode.NEEDS_NUMBER, RefusalCode.NEEDS_KEY)


class Deferral(Calls):
    """Python's own functions on data become nodes, at no cost. Any other operation is a break."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.counted_loops: list[Site | None] = []  # the rolled ones, if they have a counter
        self._broken = {code for (code, _), _ in self.lessons.breaks}

    def attempt(self, operation: str, /, *operands: Any, **keywords: Any) -> Any:
        """One of the machine's operations, for the running instruction."""
        frame = self.frames[-1]
        site = frame.code, frame.next - 1
        if frame.code in self._broken and self.defers:
            function, args = _as_call(operation, operands)
            if refusal := self.lessons.breaks.get((site, _callee_name(function, args))):
                result = self._call_at_run_time(function, args, keywords)
                facts(result.node).fallback = refusal
                return result
        try:
            return getattr(self, operation)(*operands, **keywords)
        except Untraceable as stop:
            if not self.defers or stop.refusal.code in _FINAL:
                raise
            function, args = _as_call(operation, operands)
            if _tells_tensors_apart(function, args):
                raise
            if (deferred := self._without_break(function, args, keywords)) is not None:
                return deferred
            if stop.refusal.code in _NEEDS_COUNT:
                self._try_unrolling()
            if author(frame.code.co_filename) is not Author.USER:
                raise
            self.lessons.breaks[site, _callee_name(function, args)] = stop.refusal
            raise Restart from None

    def _try_unrolling(self) -> None:
        """The loop's counter may pick a layer."""
        for site in reversed(self.counted_loops):
            if site is not None and site not in self.lessons.unrolled:
                self.lessons.unrolled.add(site)
                raise Restart

    def _without_break(self, function: Any, args: Args, kwargs: Kwargs) -> Traced | None:
        if type(function) is MethodType and hasattr(function.__func__, "__objclass__"):
            function, args = function.__func__, (function.__self__, *args)
        elif type(function) is BuiltinFunctionType and _is_plain_owner(function.__self__):
            owner = function.__self__
            function, args = getattr(type(owner), function.__name__), (owner, *args)
        if not self._is_data((args, kwargs)):
            return None
        name, home = getattr(function, "__name__", ""), getattr(function, "__objclass__", None)
        is_method = home in PLAIN_TYPES or home in CONTAINERS
        if function in _CHANGING or (is_method and name in MUTATORS) or _is_in_place(function):
            return self._call_at_run_time(function, args, kwargs, name="call")
        is_numpy = self._is_numpy_on_sizes(function, args, kwargs)
        if not (is_method or _is_pure(function) or is_numpy):
            return None
        value_type = builtin_type(function, args)
        # The result may be an item that the forward then changes, and NumPy may write at once.
        args = tuple(
            self.handed_over(arg)
            if type(arg) is numpy.ndarray or any(map(is_changeable, items_of(arg)))
            else arg
            for arg in args
        )
        return self.builtin(function, value_type, *args, **kwargs)

    def _is_data(self, value: Any) -> bool:
        kind = type(value)
        if kind in (Traced, Splice, RunTimeText, numpy.ndarray) or isinstance(value, OpenIterator):
            return True
        if kind is slice:
            return self._is_data((value.start, value.stop, value.step))
        if kind in (list, tuple, dict):
            return all(map(self._is_data, value.values() if kind is dict else value))
        is_class = isinstance(value, type) or kind.__module__ in ("typing", "types")
        return is_plain(value) or is_class or _is_pure(value)

    def _is_numpy_on_sizes(self, function: Any, args: Args, kwargs: Kwargs) -> bool:
        name = getattr(function, "__name__", "")
        if not (isinstance(function, numpy.ufunc) or is_pure_library(home_of(function), name)):
            return False
        return not (self._holds_values((args, kwargs)) or "out" in kwargs)

    def _holds_values(self, value: Any) -> bool:
        """Whether any of it comes from a tensor's values."""
        if type(value) is Splice:
            value = value.items
        if type(value) is Traced:
            return value.node in self.from_values
        return any(map(self._holds_values, items_of(value)))

    def _call_at_run_time(
        self, function: Any, args: Args, kwargs: Kwargs, name: str = ""
    ) -> Traced:
        if function in _CHANGING or getattr(function, "__name__", "") in MUTATORS:
            self.check_changeable(
                args[0] if type(function) is not MethodType else function.__self__
            )
        args = tuple(self.handed_over(a) if self.belongs(a) else a for a in args)
        writes = Writes()
        for each in (function, *args, *kwargs.values()):  # it may call what it is given
            if isinstance(each, nn.Module):
                for inner in each.modules():
                    writes.add(writes_of(inner))
            elif callable(each) and type(each) is not Intrinsic:
                writes.add(writes_of_callable(each))
        name = name or _callee_name(function, ())
        target = primitives.Whole.of_operand(name)
        return self.call_python(name, writes, target, (function, *args), kwargs)


def _as_call(operation: str, operands: Args) -> tuple[Any, Args]:
    if operation == "call":
        return operands[0], operands[1:]
    if operation == "operate":
        return native_operator(operands[0]), operands[1:]
    if operation == "operate_on_one":
        return getattr(operator, operands[0]), operands[1:]
    return _FUNCTIONS[operation], operands


def _callee_name(function: Any, args: Args) -> str:
    """With the type of the first of ``args``: one line may be hard for some callees alone."""
    if type(function) is MethodType:
        function = function.__func__
    name = getattr(function, "__name__", None) if type(function) is not Traced else "callable"
    name = name if isinstance(name, str) else type(function).__name__
    is_operator = bool(args) and (function is getattr or home_of(function) == "_operator")
    return f"{name} {type(args[0]).__name__}" if is_operator else name.strip("<>_") or "function"


def _tells_tensors_apart(function: Any, args: Args) -> bool:
    """A rewritten graph may have two tensors where the forward has one."""
    if not (function is operator.is_ or function is id) or any(type(a) is not Traced for a in args):
        return False
    return any(
        arg.value_type not in (ValueType.NUMBER, ValueType.SHAPE) and not _is_given(arg.node)
        for arg in args
    )


def _is_given(node: fx.Node) -> bool:
    """Whether it is an argument, or is read from the model."""
    is_read = getattr(node.target, "function", None) in (getattr, type)
    return is_read or node.op in ("placeholder", "get_attr") or not node.all_input_nodes


def _is_plain_owner(owner: object) -> bool:
    return owner is not None and is_plain(owner)


def _is_in_place(function: Any) -> bool:
    name = getattr(function, "__name__", "")
    is_operator = type(function) is BuiltinFunctionType and home_of(function) == "_operator"
    return is_operator and name.startswith("i") and hasattr(operator, f"__{name[1:]}__")


def _is_pure(function: Any) -> bool:
    if any(function is each for each in _PURE):
        return True
    is_native = type(function) is BuiltinFunctionType
    return (
        is_native and home_of(function) in ("math", "_operator") and function is not operator.call
    )
