"""The machine's layer for calls: it follows Python, records torch's ops, and refuses the rest."""

import functools
import os
import weakref
from collections import OrderedDict
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from fxquant.ir.fingerprints import ABSENT, is_immutable_class, is_plain
from fxquant.ir.reasons import RefusalCode
from fxquant.ir.value_type import ValueType
from fxquant.trace import primitives
from fxquant.trace.attributes import Intrinsic
from fxquant.trace.bytecode import Writes
from fxquant.trace.containers import home_of
from fxquant.trace.frame import NULL, Frame, bind
from fxquant.trace.intrinsics import INTRINSICS
from fxquant.trace.natives import Natives, is_pure_library
from fxquant.trace.proxy import Traced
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
    def call_layer(self, module: nn.Module, args: Args, kwargs: Kwargs) -> Any:
        raise NotImplementedError

    def call_function(self, function: FunctionType, args: Args, kwargs: Kwargs) -> Any:
        return self.follow_function(function, args, kwargs)

    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        kind = type(function)
        if kind is Intrinsic:
            return function.run(*args, **kwargs)
        if kind in (MethodType, BuiltinFunctionType) and _is_custom_function(function.__self__):
            self.refuse(RefusalCode.CUSTOM_FUNCTION)
        if kind is MethodType:
            return self.call(function.__func__, function.__self__, *args, **kwargs)
        if kind is BuiltinFunctionType and (method := method_behind(function)):
            return self.call(method, function.__self__, *args, **kwargs)
        if kind is Traced:
            return self.call_python(
                "a callable", Writes(), primitives.call, (function, *args), kwargs
            )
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
            frame = os.path.basename(code.co_filename), code.co_name
            if reason := _LOST_EFFECTS.get(frame):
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
        return Frame(self, function, values, list(cells)).run()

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
            self.refuse(RefusalCode.CALLS_COMPILED)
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
        result = self.record(op, target, *self.by_reference((args, kwargs)), ValueType.UNKNOWN)  # type: ignore[call-arg]
        self.escape((*args, *kwargs.values()), callee)
        self.outside.python_has_run = True
        self.python_writes.add(writes)
        self.assigned = dict.fromkeys(self.assigned)
        return result


def _is_custom_function(owner: object) -> bool:
    return issubclass(type(owner), type) and issubclass(owner, torch.autograd.Function)  # type: ignore[arg-type]
