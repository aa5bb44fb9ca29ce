"""Traces one forward, and through every child whose forward is faithful to a graph."""

import functools
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import fx, nn

from fxquant.errors import FallbackWarning, first_line
from fxquant.ir import reads
from fxquant.ir.fingerprints import ABSENT
from fxquant.ir.guards import OPTIONS, Guards, Question
from fxquant.ir.reasons import Refusal, RefusalCode
from fxquant.ir.value_type import ValueType
from fxquant.stored import keep_version_1_names
from fxquant.trace import leaves, primitives
from fxquant.trace.bytecode import Writes, writes_of, writes_of_callable
from fxquant.trace.calls import Args, Kwargs
from fxquant.trace.control_flow import ControlFlow, DeadEnd
from fxquant.trace.exclusions import TraceExclusions
from fxquant.trace.instructions import NEWEST_PYTHON, OLDEST_PYTHON, unknown_python
from fxquant.trace.lessons import Restart
from fxquant.trace.operators import IsNone
from fxquant.trace.proxy import Splice, has_splice
from fxquant.trace.recorder import Untraceable
from fxquant.trace.signature import Signature
from fxquant.trace.values import join
from fxquant.util.copying import Attachment
from fxquant.util.torch_private import MODULE_PROTOCOL

Options = tuple[tuple[str, object], ...]  # constants for ``**kwargs``


@dataclass
class Trace:
    graph: fx.Graph
    guards: Guards


def trace(
    module: nn.Module,
    path: str,
    exclusions: TraceExclusions,
    ask: Callable[[Question], bool],
    guarded: nn.Module | None = None,
    options: Options = (),
    defers: bool = False,
) -> Trace | Refusal:
    """Trace ``module`` as it is now. ``ask`` answers questions about the arguments.

    The guards watch ``guarded``, of which ``module`` may be a copy in another mode. Without it,
    the graph holds the outer tensors that it uses, and so fits into any model. Unless it
    ``defers``, a forward stays Python if only a run can decide any part of it.
    """
    if version := unknown_python():
        warn_of_unknown_python(version)
        refusal = Refusal.of(RefusalCode.UNKNOWN_BYTECODE, version=version)
        return exclusions.python.setdefault(path, refusal)
    none_arguments: set[str] = set()
    was_unsteady = False
    while path not in exclusions.python:
        known = exclusions.count()
        attempt = _Attempt(module, path, exclusions, ask, defers)
        attempt.is_template = guarded is None
        try:
            attempt.run(none_arguments, options)
        except Restart:
            continue
        except IsNone:
            answers = attempt.answers
            none_arguments |= {q.parameter for q in answers if q.test == "is None" and answers[q]}
            continue
        if known != exclusions.count():  # a forward that failed has left half its nodes behind
            continue
        if (name := attempt.guards(module).first_change()) is None:
            attempt.drop_unused()
            return Trace(attempt.graph, attempt.guards(module if guarded is None else guarded))
        if was_unsteady:  # once may be an import
            exclusions.python[path] = Refusal.of(RefusalCode.UNSTEADY, name=name)
        was_unsteady = True
    return exclusions.python[path]


@functools.cache
def warn_of_unknown_python(version: str) -> None:
    """Warn, once in a process."""
    oldest, newest = (f"{major}.{minor}" for major, minor in (OLDEST_PYTHON, NEWEST_PYTHON))
    warnings.warn(
        f"fxquant does not know the bytecode of Python {version}, so every forward stays Python. "
        "Layers are quantized one by one, and nothing is fused or folded. "
        f"Use CPython {oldest} to {newest}, or a newer fxquant.",
        FallbackWarning,
        stacklevel=2,
    )


class _Attempt(ControlFlow):
    """The machine's top layer: it follows layers' forwards, or else keeps them whole."""

    def __init__(
        self,
        module: nn.Module,
        path: str,
        exclusions: TraceExclusions,
        ask: Callable[[Question], bool],
        defers: bool,
    ) -> None:
        super().__init__(module, ask, exclusions.lessons if defers else None)
        self.path, self.exclusions = path, exclusions

    def run(self, none_arguments: set[str], options: Options) -> None:
        def whole_forward() -> None:
            forward = self.get_attribute(self.root, "forward")
            signature = Signature(users_forward(self.root))
            if signature.has_only_extras and not (signature.starred and self.defers):
                self.refuse(RefusalCode.EXTRA_ARGUMENTS)
            self.flags, values = signature.flags, list[Any]()
            for name in signature.names:
                proxy = self.record("placeholder", name, (), {}, ValueType.UNKNOWN)
                is_none = name in none_arguments and self.ask(proxy, "is None")
                values.append(None if is_none else proxy)
            keywords = dict(list(zip(signature.names, values, strict=True))[signature.positional :])
            if options:
                self.answers[Question(OPTIONS, "equals", options)] = True
            keywords |= dict(options)
            values = values[: signature.positional]
            if signature.starred:
                items = self.record("placeholder", signature.starred, (), {}, ValueType.UNKNOWN)
                values = [Splice(self.as_tuple(items))]
            output = self.call(forward, *values, **keywords)
            self.record("output", "output", (self.by_reference(output),), {}, ValueType.SOMETHING)

        if isinstance(outcome := self._follow("", whole_forward), Refusal):
            self.exclusions.python[self.path] = outcome

    def guards(self, module: nn.Module) -> Guards:
        return Guards(self.answers, module, self.outside.reads, self.outside.late)

    def _follow(self, owner: str, run: Callable[[], Any]) -> Any:
        """The result of running some of the user's code on proxies, or why it cannot be."""
        outer, self.owner, scope = self.owner, owner, self.scope
        try:
            return run()
        except Untraceable as stop:
            self.scope = scope
            return stop.refusal
        except DeadEnd:
            if self.depth:
                raise
            self.scope = scope
            return Refusal.of(
                RefusalCode.RAISES, self.source(), error="each of its branches raises"
            )
        except Exception as error:  # noqa: BLE001 - the forward stays Python, and the report says why
            self.note_failure(error)
            source = self.failure[1] if self.failure else None
            return Refusal.of(RefusalCode.RAISES, source, error=first_line(error))
        finally:
            self.owner = outer

    def call_layer(self, module: nn.Module, args: Args, kwargs: Kwargs) -> Any:
        def forward() -> Any:
            return self.call(self.get_attribute(module, "forward"), *args, **kwargs)

        path, is_hooked = self.path_of(module), self.read(module, "hooks")
        if not path:
            has_state = self.is_outer(module) and [*module.parameters(), *module.buffers()]
            if path == "" or has_state or is_hooked:
                self.refuse(RefusalCode.CALLS_STRANGER, kind=type(module).__name__)
            return forward()
        if self.defers and has_splice(args) and not is_hooked:
            args = self._spread_for(module, args, kwargs)
        if not is_hooked and self._is_one_op(module):
            return self.record("call_module", path, args, kwargs, ValueType.TENSOR)
        full_path = join(self.path, path)
        is_opaque = is_hooked or isinstance(module, torch.jit.ScriptModule)
        # Such a layer's own graph gets the arguments one by one.
        is_opaque |= self.defers and has_splice(args) and not self._takes_splice(module, args)
        if not is_opaque and full_path not in self.exclusions.python:
            if not isinstance(outcome := self._follow(path, forward), Refusal):
                return outcome
            self.exclusions.python[full_path] = outcome
        if reads.inherited(type(module), "__call__") is not MODULE_PROTOCOL["__call__"]:
            self.refuse(RefusalCode.OVERRIDES_CALL, path=full_path)
        writes = Writes()
        for inner in module.modules():
            writes.add(writes_of(inner))
        return self.call_python(full_path, writes, path, args, kwargs)

    def _takes_splice(self, module: nn.Module, args: Args) -> bool:
        forward = self.get_attribute(module, "forward")
        if type(forward) is not MethodType or type(forward.__func__) is not FunctionType:
            return False
        return self.takes_splice(forward.__func__, (module, *args))

    def _spread_for(self, module: nn.Module, args: Args, kwargs: Kwargs) -> Args:
        if not self._takes_splice(module, args):
            return args
        forward = self.get_attribute(module, "forward").__func__
        return self.spread(forward, (module, *args), kwargs)[1:]

    def _is_one_op(self, module: nn.Module) -> bool:
        if not (isinstance(module, self.exclusions.leaf_types) or leaves.is_tensor_op(module)):
            return False
        self.read(self.type_of(module), "inherited", "forward")
        return self.read(module, "own", "forward") is ABSENT

    def call_function(self, function: FunctionType, args: Args, kwargs: Kwargs) -> Any:
        """A function behind ``torch.fx.wrap`` is traced through, or else kept whole."""
        if any(function is leaf for leaf in self.exclusions.leaf_functions):
            return self.function(primitives.Whole(function), args, ValueType.TENSOR, kwargs)
        is_whole = self.defers and leaves.is_box_function(function)
        if id(function) not in self.fx_wrapped and not is_whole:
            return self.follow_function(function, args, kwargs)
        name = f"{function.__module__}.{function.__qualname__}"
        if name not in self.exclusions.whole_functions and not is_whole:
            outcome = self._follow(self.owner, lambda: self.follow_function(function, args, kwargs))
            if not isinstance(outcome, Refusal):
                return outcome
            self.exclusions.whole_functions.add(name)
        writes = writes_of_callable(function)
        return self.call_python(name, writes, primitives.Whole(function), args, kwargs)


def users_forward(module: nn.Module) -> Callable[..., Any]:
    forward = module.forward
    return forward.detached() if isinstance(forward, Attachment) else forward


keep_version_1_names(globals())
