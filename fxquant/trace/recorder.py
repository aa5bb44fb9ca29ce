"""Turns torch calls on proxies into graph nodes."""

import dataclasses
import enum
import operator
import types
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode

from fxquant.ir.facts import NodeFacts, Origin, facts, set_facts
from fxquant.ir.guards import Question
from fxquant.ir.reasons import Refusal, RefusalCode
from fxquant.ir.value_type import ValueType
from fxquant.stored import keep_version_1_names
from fxquant.trace import branches, bytecode, primitives
from fxquant.trace.proxy import Traced, type_of
from fxquant.trace.type_inference import result_type
from fxquant.util import torch_private
from fxquant.util.authors import source_of, user_frames

_LITERALS = (type(None), bool, int, float, complex, str, type(...), torch.dtype, torch.device)
_TORCH_ENUMS = (torch.memory_format, torch.layout)


class Untraceable(Exception):
    def __init__(self, refusal: Refusal) -> None:
        super().__init__(refusal.reason)
        self.refusal = refusal


class Recorder(TorchFunctionMode):
    """As a mode it also sees calls without a proxy, so ``torch.zeros(8)`` is made on each call."""

    def __init__(self, ask: Callable[[Question], bool]) -> None:
        super().__init__()
        self.graph = fx.Graph()
        self.owner = ""
        self.entry_frame: types.FrameType | None = None
        self.paths: dict[int, str] = {}  # of the model's modules and tensors, by id
        self.shapes_read: set[str] = set()
        self.answers: dict[Question, bool] = {}
        self.flags: set[str] = set()  # the parameters whose truth may be asked
        self.refusal: Refusal | None = None  # kept, in case the forward swallows the exception
        self.on_unknown: Callable[[], None] = lambda: None
        self._ask = ask

    def refuse(self, code: RefusalCode, **details: object) -> NoReturn:
        self.refuse_with(Refusal.of(code, None, **details))

    def refuse_with(self, refusal: Refusal) -> NoReturn:
        source = next(map(source_of, user_frames(self.entry_frame)), None)
        self.refusal = self.refusal or dataclasses.replace(refusal, source=source)
        raise Untraceable(self.refusal)

    def ask(self, question: Question) -> bool:
        if question not in self.answers:
            self.answers[question] = self._ask(question)
        return self.answers[question]

    def truth(self, value: Traced, frame: types.FrameType) -> bool:
        if value._node.op == "placeholder" and value._node.target in self.flags:
            return self.ask(Question(str(value._node.target), "is true"))
        answer = branches.only_surviving_answer(frame, _equality(value._node, frame))
        if answer is None:
            if type_of(value) is ValueType.TENSOR:
                self.refuse(RefusalCode.BRANCHES_ON_VALUE)
            self.refuse(RefusalCode.BRANCHES_ON_SHAPE)
        self.function(primitives.require, (value, answer, source_of(frame)), ValueType.SOMETHING)
        return answer

    def function(
        self,
        target: Callable[..., Any],
        args: tuple[Any, ...],
        value_type: ValueType,
        kwargs: dict[str, Any] | None = None,
    ) -> Traced:
        return self.record("call_function", target, args, kwargs or {}, value_type)

    def attribute(self, path: str, known: Tensor | None) -> Traced:
        value_type = ValueType.SOMETHING if known is None else ValueType.TENSOR
        return Traced(self, self.record("get_attr", path, (), {}, value_type)._node, known)

    def record(
        self,
        op: str,
        target: fx.node.Target,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        value_type: ValueType,
    ) -> Traced:
        if not torch.is_grad_enabled():
            self.refuse(RefusalCode.GRADIENTS_OFF)
        node = self.graph.create_node(op, target, self.argument(args), self.argument(kwargs))
        if _writes_to_constant(node):
            self.refuse(RefusalCode.WRITES_CONSTANT)
        position = source = None
        if frames := user_frames(self.entry_frame):
            position = bytecode.position(frames[0])
            source = source_of(frames[0])
        if any(bytecode.catches_exceptions(frame.f_code) for frame in frames):
            self.refuse(RefusalCode.CATCHES)
        set_facts(node, NodeFacts(value_type, Origin(self.owner, position, source)))
        if value_type is ValueType.UNKNOWN:
            self.on_unknown()
        return Traced(self, node)

    def argument(self, value: Any) -> Any:
        """A value in the form that a node can hold."""
        kind = type(value)
        if kind is Traced:
            return value._node
        if kind in _LITERALS or kind in _TORCH_ENUMS:
            return value
        if kind in (tuple, list):
            return kind(map(self.argument, value))
        if kind is dict and all(type(key) in _LITERALS for key in value):
            return {key: self.argument(item) for key, item in value.items()}
        if kind is slice:
            return slice(*map(self.argument, (value.start, value.stop, value.step)))
        return self._object(value)._node

    def _object(self, value: Any) -> Traced:
        if isinstance(value, Tensor | nn.Module) and id(value) in self.paths:
            return self.attribute(self.paths[id(value)], value if torch.is_tensor(value) else None)
        if isinstance(value, Tensor):
            return self.function(primitives.Constant(value), (), ValueType.TENSOR)
        if _is_immutable(value):
            return self.function(primitives.Constant(value), (), ValueType.SOMETHING)
        if isinstance(value, tuple):
            parts: tuple[Any, Any] = ({}, list(value))
        elif type(value) in (dict, OrderedDict) or _is_record(value):
            items = list(value.items()) if isinstance(value, dict) else []
            parts = (dict(getattr(value, "__dict__", {})), items)
        else:
            self.refuse(RefusalCode.PASSES_OBJECT, kind=type(value).__name__)
        return self.function(primitives.rebuild, (type(value), *parts), ValueType.SOMETHING)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name in (torch_private.SET_GRAD_ENABLED, "backward", "__set__"):
            self.refuse(RefusalCode.CHANGES_AUTOGRAD)
        if not _holds_tensor((args, kwargs)):
            result = func(*args, **kwargs)
            if not _holds_tensor(result):
                return result
            value_type = ValueType.TENSOR if isinstance(result, Tensor) else ValueType.TENSORS
            return self.function(func, args, value_type, kwargs)
        if name == "__get__":
            return getattr(self._proxy(args[0]), func.__self__.__name__)
        if args and isinstance(args[0], Tensor) and _is_method(func, name):
            return getattr(self._proxy(args[0]), name)(*args[1:], **kwargs)
        if _is_method(func, name):
            return getattr(args[0], name)(*args[1:], **kwargs)
        return self.function(func, args, result_type(func, args), kwargs)

    def _proxy(self, value: Any) -> Traced:
        return value if type(value) is Traced else self._object(value)


def _equality(node: fx.Node, frame: types.FrameType) -> branches.Equality | None:
    if node.target is not operator.eq:
        return None
    positions = filter(None, (facts(operand).origin.position for operand in node.all_input_nodes))
    here = frame.f_code.co_qualname
    return branches.Equality(frozenset(offset for name, offset in positions if name == here))


def _writes_to_constant(node: fx.Node) -> bool:
    """A graph would keep such a tensor, and its changes, from call to call."""
    name = node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")
    if not (name.endswith("_") or name in ("inplace", "setitem") or node.kwargs.get("inplace")):
        return False
    while node.all_input_nodes:
        node = node.all_input_nodes[0]
        if node.op != "call_method" and node.target not in (operator.getitem, getattr):
            break
    return isinstance(node.target, primitives.Constant)


def _is_method(func: object, name: str) -> bool:
    return getattr(func, "__qualname__", "").startswith(("TensorBase.", "Tensor.")) or (
        func is getattr(Tensor, name, None)
    )


def _is_record(value: object) -> bool:
    is_record = dataclasses.is_dataclass(value) or isinstance(value, types.SimpleNamespace)
    return is_record and hasattr(value, "__dict__")


def _is_immutable(value: Any) -> bool:
    if isinstance(value, types.FunctionType):
        return not value.__closure__  # a closure may hold proxies
    kinds = (type, enum.Enum, torch.Size, range, bytes, types.BuiltinFunctionType)
    return isinstance(value, kinds) or (type(value).__module__ == "numpy" and not value.shape)


def _holds_tensor(value: object) -> bool:
    if isinstance(value, dict):
        value = tuple(value.values())
    if isinstance(value, list | tuple):
        return any(map(_holds_tensor, value))
    return isinstance(value, Traced | Tensor)


keep_version_1_names(globals())
