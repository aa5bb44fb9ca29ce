"""The machine's layer for calls: it follows Python, records torch's ops, and refuses the rest."""

import contextlib
import functools
import inspect
import weakref
from collections import OrderedDict
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any, cast

import torch
from torch import Tensor, fx, nn

from fxquant.ir.facts import facts
from fxquant.ir.fingerprints import ABSENT, is_immutable_class, is_plain
from fxquant.ir.reasons import Refusal, RefusalCode
from fxquant.ir.value_type import ValueType
from fxquant.trace import primitives
from fxquant.trace.bytecode import Writes, writes_of_callable
from fxquant.trace.containers import home_of
from fxquant.trace.frame import NULL, Frame, Machine, bind
from fxquant.trace.intrinsics import INTRINSICS
from fxquant.trace.natives import Natives, is_pure_library
from fxquant.trace.proxy import Intrinsic, Splice, Traced, has_splice
from fxquant.trace.type_inference import factory_type, result_type
from fxquant.trace.values import method_behind
from fxquant.util import torch_private
from fxquant.util.authors import Author, author, is_bystander

Args = tuple[Any, ...]
Kwargs = dict[str, Any]

# Torch code whose effect a graph would lose, by file and function.
_LOST_EFFECTS = {
    torch_private.CONTEXT_DECORATOR_FRAME: RefusalCode.CONTEXT_DECORATOR,
    torch_private.AUTOCAST_DECORATOR_FRAME: RefusalCode.AUTOCAST,
    torch_private.COMPILER_DISABLED_FRAME: RefusalCode.CHECKPOINTS_OR_UNCOMPILED,
    torch_private.COMPILED_FRAME: RefusalCode.CALLS_COMPILED,
    ("checkpoint.py", "checkpoint"): RefusalCode.CHECKPOINTS,
    ("grad_mode.py", "__init__"): RefusalCode.WITH_BLOCK,
    ("autocast_mode.py", "__init__"): RefusalCode.WITH_BLOCK,
}
_DECORATORS = (RefusalCode.CONTEXT_DECORATOR, RefusalCode.AUTOCAST)  # each is a `with` block
_ENTERING = ("BEFORE_WITH", "LOAD_SPECIAL")
_DATA_METHODS = frozenset(name for cls in (list, dict, set, str, int, float) for name in dir(cls))
# A graph is the eager forward, whoever runs it.
_EAGER_ANSWERS = torch_private.TRACING_QUERIES | {
    torch.compiler.is_compiling: False,
    torch.compiler.is_exporting: False,
    torch_private.log_api_usage: None,
}
_PER_CALL_STATE = ("grad", "autocast", "inference", "rng")  # too fleeting to build a graph for
_DEVICE_QUERIES = ("is_available", "device_count", "current_device", "get_default_device")
_OVERRIDE_TESTS = (
    torch.overrides.has_torch_function,
    torch.overrides.has_torch_function_unary,
    torch.overrides.has_torch_function_variadic,
)
_CACHED = type(functools.cache(len))
_PLAIN_NEW = (object.__new__, dict.__new__, OrderedDict.__new__, list.__new__, tuple.__new__)
_DEEPEST = 150  # frames; each takes several of Python's own


class Calls(Natives):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._contexts: set[fx.Node] = set()  # torch's context managers

    def call_layer(self, module: nn.Module, args: Args, kwargs: Kwargs) -> Any:
        raise NotImplementedError

    def call_function(self, function: FunctionType, args: Args, kwargs: Kwargs) -> Any:
        return self.follow_function(function, args, kwargs)

    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        kind = type(function)
        if has_splice(args):
            args = self.spread(function, args, kwargs)
        if kind is Intrinsic:
            return function.run(*args, **kwargs)
        if kind in (MethodType, BuiltinFunctionType) and _is_custom_function(function.__self__):
            return self._call_custom(function, args, kwargs)
        if kind is MethodType:
            return self.call(function.__func__, function.__self__, *args, **kwargs)
        if kind is BuiltinFunctionType and (method := method_behind(function)):
            return self.call(method, function.__self__, *args, **kwargs)
        if kind is Traced:
            return self._call_proxy(function, args, kwargs)
        if self.defers_context(function):
            return self._make_context(function, args, kwargs)
        if issubclass(kind, torch_private.OPERATOR_TYPES):
            return self._record_op(function, args, kwargs)
        is_hashed_by_id = kind is type or is_immutable_class(kind)
        if is_hashed_by_id and (result := self._call_known(function, args, kwargs)) is not ABSENT:
            return result
        if kind is FunctionType:
            return self.call_function(function, args, kwargs)
        if kind is functools.partial:
            inner, held, named = (
                self.read(function, "slot", n) for n in ("func", "args", "keywords")
            )
            return self.call(inner, *self.view(held), *args, **(self.view(named) | kwargs))
        if kind in (_CACHED, weakref.ref):
            return self._guarded_call(function, args, kwargs)
        if torch_private.is_compiled_wrapper(function):  # a copy of it only passes calls on
            return self.call_layer(function, args, kwargs)
        method = self.read(self.type_of(function), "inherited", "__call__")
        if type(method) is FunctionType:
            return self.call(method, function, *args, **kwargs)
        if isinstance(function, type):
            return self._construct(function, args, kwargs)
        if home_of(function).partition(".")[0] == "torch" or torch_private.is_operator_function(
            function
        ):
            return self._call_torch(function, args, kwargs)
        if method is ABSENT:
            raise TypeError(f"a '{kind.__name__}' is not callable")
        return self.call_native(function, args, kwargs)

    def spread(self, function: Any, args: Args, kwargs: Kwargs) -> Args:
        """An op takes starred arguments as they come. Other code needs them one by one."""
        kind = type(function)
        if kind in (Traced, MethodType) or (kind is Intrinsic and function.as_value):
            return args
        if kind is not FunctionType:
            is_op = issubclass(kind, torch_private.OPERATOR_TYPES) or (
                kind is BuiltinFunctionType and torch_private.is_operator_function(function)
            )
            if is_op or isinstance(function, nn.Module) or hasattr(function, "__objclass__"):
                return args
            self.refuse(RefusalCode.NEEDS_LENGTH)
        if not self.takes_splice(function, args):
            self.refuse(RefusalCode.NEEDS_LENGTH)
        code, place = function.__code__, [type(arg) for arg in args].index(Splice)
        if code.co_flags & inspect.CO_VARARGS:
            return args
        named = set(kwargs) & set(code.co_varnames[: code.co_argcount])
        count = code.co_argcount - len(named) - place
        return (*args[:place], *self.unpack(args[place:], count))

    def takes_splice(self, function: FunctionType, args: Args) -> bool:
        """Whether the starred arguments go to its own ``*args``, or else their count is fixed."""
        code = function.__code__
        if code.co_flags & inspect.CO_VARARGS:
            return not has_splice(args[: code.co_argcount])
        return not self.read(function, "slot", "__defaults__")

    def _call_custom(self, method: Any, args: Args, kwargs: Kwargs) -> Any:
        """A custom autograd function is one op."""
        cls, name = method.__self__, method.__name__
        if not self.defers or name != "apply":
            self.refuse(RefusalCode.CUSTOM_FUNCTION)
        apply = self.builtin(getattr, ValueType.SOMETHING, self._found_at_run_time(cls), name)
        writes = writes_of_callable(inspect.getattr_static(cls, "forward").__get__(None, cls))
        target = primitives.Whole.of_operand(cls.__name__)
        return self.call_python(cls.__name__, writes, target, (apply, *args), kwargs)

    def _call_scripted(self, function: Any, args: Args, kwargs: Kwargs) -> Traced:
        """It is one op, as a scripted layer is."""
        if not self.defers:
            self.refuse(RefusalCode.CALLS_COMPILED)
        name, found = function.name, self._found_at_run_time(function)
        target = primitives.Whole.of_operand(name)
        return self.call_python(name, Writes(), target, (found, *args), kwargs)

    def _found_at_run_time(self, value: object) -> Any:
        index = self.outside.index_of(value)
        return value if index is None else self.looked_up(index, ValueType.SOMETHING)

    def _call_proxy(self, function: Traced, args: Args, kwargs: Kwargs) -> Traced:
        node, target = function.node, primitives.call
        is_method = node.target is getattr and node.args[1] in _DATA_METHODS
        if self.defers and not is_method:  # it may be a layer, or use one's weights
            target = primitives.Whole.of_operand("callable")
        result = self.call_python("a callable", Writes(), target, (function, *args), kwargs)
        is_after_break = any(facts(value).fallback for value in node.all_input_nodes)
        if self.defers and not (is_method or is_after_break):
            facts(result.node).fallback = Refusal.of(RefusalCode.CALLS_VALUE, self.source())
        return result

    # Context managers

    def defers_context(self, function: Any) -> bool:
        """Whether it makes one of torch's, which change nothing that a guard watches."""
        kind = type(function)
        is_maker = kind is FunctionType and _is_torch_context_function(function)
        return (
            is_maker or (issubclass(kind, type) and _is_torch_context(function))
        ) and self.defers

    def _make_context(self, function: Any, args: Args, kwargs: Kwargs) -> Traced:
        if function is torch.set_grad_enabled:  # it acts at once
            callers = (f for f in reversed(self.frames) if f.code.co_name != "clone")
            frame = next(callers)
            if not any(step.name in _ENTERING for step in frame.steps[frame.next : frame.next + 2]):
                self.refuse(RefusalCode.CHANGES_AUTOGRAD)
        manager = self.builtin(function, ValueType.SOMETHING, *args, **kwargs)
        self._contexts.add(manager.node)
        return manager

    def context_method(self, manager: Any, name: str) -> Any:
        """``__enter__`` or ``__exit__``."""
        if not self.defers:
            self.refuse(RefusalCode.WITH_BLOCK)
        if type(manager) is not Traced and not _is_torch_context(self.type_of(manager)):
            if (method := self.special(manager, name)) is ABSENT:
                raise TypeError(f"a '{type(manager).__name__}' has no {name}")
            return method
        if type(manager) is Traced and manager.node not in self._contexts:
            self.refuse(RefusalCode.WITH_BLOCK)
        if name == "__enter__":
            return Intrinsic(lambda: self.builtin(primitives.enter, ValueType.UNKNOWN, manager))

        def leave(kind: Any, error: Any, traceback: Any) -> None:
            details = (kind, error, traceback) if type(error) is Traced else (None, None, None)
            self.builtin(primitives.leave, ValueType.SOMETHING, manager, *details)

        return Intrinsic(leave)

    def _call_known(self, function: Any, args: Args, kwargs: Kwargs) -> Any:
        """``ABSENT`` if the machine has no way of its own to make this call."""
        if function in INTRINSICS:
            return INTRINSICS[function](self, *args, **kwargs)
        if function in _EAGER_ANSWERS:
            return _EAGER_ANSWERS[function]
        if function is torch_private.MODULE_PROTOCOL["__call__"]:
            return self.call_layer(args[0], args[1:], kwargs)
        if function is torch_private.MODULE_PROTOCOL["__getattr__"]:
            return self.member(*args)
        # Torch's functions in Python hand themselves over here, with their arguments in order.
        if function in _OVERRIDE_TESTS:
            return author(self.frames[-1].code.co_filename) is Author.TORCH
        if function is torch.overrides.handle_torch_function:
            return self._record_op(args[0], args[2:], kwargs)
        if function is torch_private.check_that and type(args[0]) is Traced:
            return self.require(args[0], True)
        if function is type.__call__:
            return self._construct(args[0], args[1:], kwargs)
        if function in _PLAIN_NEW:
            rest = [self.iterate(args[1])] if function is tuple.__new__ and args[1:] else []
            return function(args[0], *rest)
        return ABSENT

    def follow_function(self, function: FunctionType, args: Args, kwargs: Kwargs) -> Any:
        code, home = function.__code__, function.__module__ or ""
        if author(code.co_filename) is Author.TORCH:
            frame = torch_private.frame_of(code)
            if home == "torch.random" and self.defers:
                self.refuse(RefusalCode.AMBIENT_STATE, name=f"torch.{function.__name__}")
            if (reason := _LOST_EFFECTS.get(frame)) and not (reason in _DECORATORS and self.defers):
                self.refuse(reason)
            if frame == torch_private.COMPILER_TAG_FRAME:
                return None
            if function.__name__ == "is_in_onnx_export":
                return False
            if function.__name__ in _DEVICE_QUERIES:
                return self._guarded_call(function, args, kwargs)
        if is_bystander(function):
            return None
        if function.__globals__.get("__name__") == "random":
            self.refuse(RefusalCode.DRAWS_RANDOM)
        if is_pure_library(home, function.__name__):
            return self.call_native(function, args, kwargs)
        if len(self.frames) > _DEEPEST or code.co_flags & 0x280:  # async
            self.refuse(RefusalCode.UNKNOWN_INSTRUCTION, name="deep recursion or async")
        self.read(function, "slot", "__globals__")  # the functions that it makes share them
        cells = self.view(self.read(function, "slot", "__closure__")) if code.co_freevars else ()
        values = bind(function, args, kwargs, functools.partial(self._default, function))
        return Frame(cast(Machine, self), function, values, list(cells)).run()

    def _default(self, function: FunctionType, place: int | str) -> Any:
        if isinstance(place, str):
            return self.view(self.read(function, "slot", "__kwdefaults__") or {}).get(place, NULL)
        defaults = self.view(self.read(function, "slot", "__defaults__") or ())
        return defaults[place] if -place <= len(defaults) else NULL

    def _construct(self, cls: type, args: Args, kwargs: Kwargs) -> Any:
        if cls in (Tensor, torch.autograd.Variable) or type(cls) is type(torch.FloatTensor):
            return self.function(cls, args, ValueType.TENSOR, kwargs)
        if issubclass(cls, BaseException):  # its arguments may hold proxies
            return cls.__new__(cls, *(arg for arg in args if is_plain(arg)))
        if is_immutable_class(cls) or cls in (torch.Size, torch.device):
            if cls is torch.Size and self.holds_proxy(args):
                return self.function(cls, args, ValueType.SHAPE)
            return self.call_native(cls, args, kwargs)
        if issubclass(cls, Tensor) or self.read(cls, "inherited", "__del__") is not ABSENT:
            self.refuse_call(cls)
        new = self.call(self.get_attribute(cls, "__new__"), cls, *args, **kwargs)
        if isinstance(new, cls):
            self.call(self.special(new, "__init__"), *args, **kwargs)
        return new

    def _call_torch(self, function: Any, args: Args, kwargs: Kwargs) -> Any:
        name = getattr(function, "__name__", "")
        if hasattr(function, "__objclass__") and not (args and type(args[0]) is Traced):
            return self.call_native(function, args, kwargs)
        if isinstance(function, torch.jit.ScriptFunction):
            return self._call_scripted(function, args, kwargs)
        if name == torch_private.SET_GRAD_ENABLED:
            self.refuse(RefusalCode.CHANGES_AUTOGRAD)
        is_op = torch_private.is_operator_function(function) or hasattr(function, "__objclass__")
        if is_op and (self.holds_proxy((args, kwargs)) or factory_type(name)):
            return self._record_op(function, args, kwargs)
        is_query = any(f"_{verb}_" in f"_{name}" for verb in ("is", "get", "has"))
        if not (is_op or is_query) or any(word in name for word in _PER_CALL_STATE):
            self.refuse_call(function)
        return self._guarded_call(function, args, kwargs)

    def _guarded_call(self, function: Any, args: Args, kwargs: Kwargs) -> Any:
        """A query or a cached function: its guard calls it again."""
        key = args, tuple(kwargs.items())
        if not is_plain(key) or self.outside.index_of(function) is None:
            self.refuse_call(function)
        return self.read(function, "call", key)

    def _record_op(self, function: Callable[..., Any], args: Args, kwargs: Kwargs) -> Traced:
        name = getattr(function, "__name__", "")
        is_method = getattr(function, "__qualname__", "").startswith(("TensorBase.", "Tensor."))
        if is_method and args and type(args[0]) is Traced:
            return self.call_method(args[0], name, *args[1:], **kwargs)
        has_proxy = self.holds_proxy((args, kwargs))
        value_type = result_type(function, args) if has_proxy else factory_type(name)
        return self.function(function, args, value_type or result_type(function, args), kwargs)

    def call_method(self, value: Traced, name: str, /, *args: Any, **kwargs: Any) -> Traced:
        if name == "backward":
            self.refuse(RefusalCode.CHANGES_AUTOGRAD)
        value_type = result_type(name, (value, *args, *kwargs.values()))
        return self.record("call_method", name, (value, *args), kwargs, value_type)

    def call_python(
        self, callee: str, writes: Writes, target: Any, args: Args, kwargs: Kwargs
    ) -> Traced:
        """Record a call of code that the trace does not run: a layer by its path, or a function."""
        op = "call_module" if isinstance(target, str) else "call_function"
        if self.defers:
            released = {id(value): value for value in (*args, *kwargs.values())}
            released = {key: self.release(value) for key, value in released.items()}
            args = tuple(released[id(value)] for value in args)
            kwargs = {name: released[id(value)] for name, value in kwargs.items()}
        result = self.record(op, target, *self.by_reference((args, kwargs)), ValueType.UNKNOWN)  # type: ignore[call-arg]
        self.escape((*args, *kwargs.values()), callee)
        self.outside.python_has_run = True
        self.python_writes.add(writes)
        self.assigned = dict.fromkeys(self.assigned)
        return result


def _is_torch_context(cls: type) -> bool:
    return cls.__module__.startswith("torch.") and hasattr(cls, "__enter__")


def _is_torch_context_function(function: FunctionType) -> bool:
    """One that ``contextlib.contextmanager`` has wrapped."""
    inner = vars(function).get("__wrapped__")
    is_wrapped = (
        function.__code__.co_filename == contextlib.__file__ and type(inner) is FunctionType
    )
    return is_wrapped and author(inner.__code__.co_filename) is Author.TORCH  # type: ignore[union-attr]


def _is_custom_function(owner: object) -> bool:
    return issubclass(type(owner), type) and issubclass(owner, torch.autograd.Function)  # type: ignore[arg-type]
