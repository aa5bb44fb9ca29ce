"""Traces one forward, and through every child whose forward is faithful to a graph."""

import contextlib
import functools
import sys
import threading
import traceback
import types
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn

from fxquant.errors import FallbackWarning, first_line
from fxquant.ir.guards import Guards, Question, has_hooks, is_class_data
from fxquant.ir.reasons import Refusal, RefusalCode
from fxquant.ir.value_type import ValueType
from fxquant.stored import keep_version_1_names
from fxquant.trace import leaves, primitives
from fxquant.trace.attributes import Attributes, join
from fxquant.trace.exclusions import TraceExclusions
from fxquant.trace.instructions import NEWEST_PYTHON, OLDEST_PYTHON, unknown_python
from fxquant.trace.proxy import NeedsNumber, Traced
from fxquant.trace.recorder import Recorder, Untraceable
from fxquant.trace.signature import Signature
from fxquant.trace.watcher import IsNone, Watcher
from fxquant.util import randomness
from fxquant.util.authors import Author, author, user_frames
from fxquant.util.copying import structural_copy
from fxquant.util.torch_private import (
    child_table,
)

_PATCH_LOCK = threading.RLock()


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
) -> Trace | Refusal:
    """Trace ``module`` as it is now. ``ask`` answers questions about the arguments.

    The guards watch ``guarded``, if ``module`` is only a copy of it in another mode.
    """
    # We could overlook an ``is None`` or a write to outer state there, and make a wrong graph.
    if version := unknown_python():
        warn_of_unknown_python(version)
        refusal = Refusal.of(RefusalCode.UNKNOWN_BYTECODE, version=version)
        return exclusions.python.setdefault(path, refusal)
    none_arguments: set[str] = set()
    while path not in exclusions.python:
        known = exclusions.count()
        attempt = _Attempt(module, path, exclusions, ask)
        try:
            with torch.enable_grad():
                attempt.run(none_arguments)
        except IsNone:
            answers = attempt.recorder.answers
            none_arguments |= {q.parameter for q in answers if q.test == "is None" and answers[q]}
            continue
        # A forward that failed has left half its nodes behind.
        if known == exclusions.count():
            return attempt.result(module if guarded is None else guarded)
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


class _Attempt:
    def __init__(
        self,
        module: nn.Module,
        path: str,
        exclusions: TraceExclusions,
        ask: Callable[[Question], bool],
    ) -> None:
        self.path, self.exclusions = path, exclusions
        self.root = structural_copy(module, bare=True)
        self.recorder = Recorder(ask)
        self.attributes = Attributes(self.recorder)
        self.watcher = Watcher(self.recorder, self._wrap_function)
        self.thread = threading.get_ident()
        self.entered: set[str] = set()
        self.tensor_ops: set[int] = set()
        for name, inner in self.root.named_modules():
            self.recorder.paths[id(inner)] = name
            if isinstance(inner, exclusions.leaf_types) or leaves.is_tensor_op(inner):
                self.tensor_ops.add(id(inner))
        for name, tensor in (*self.root.named_parameters(), *self.root.named_buffers()):
            self.recorder.paths[id(tensor)] = name

    def run(self, none_arguments: set[str]) -> None:
        recorder, forward = self.recorder, self.root.forward
        signature = Signature(forward)
        recorder.flags, recorder.entry_frame = signature.flags, sys._getframe()
        values: list[Any] = []
        for name in signature.names:
            proxy = recorder.record("placeholder", name, (), {}, ValueType.UNKNOWN)
            if name in none_arguments:
                recorder.ask(Question(name, "is None"))
            values.append(None if name in none_arguments else proxy)
        keywords = dict(list(zip(signature.names, values, strict=True))[signature.positional :])

        def whole_forward() -> None:
            output = forward(*values[: signature.positional], **keywords)
            recorder.record("output", "output", (output,), {}, ValueType.SOMETHING)

        with _PATCH_LOCK, randomness.kept(), self._patched_modules(), recorder, self.watcher:
            for function in self.exclusions.leaf_functions:
                if getattr(function, "__globals__", {}).get(function.__name__) is function:
                    whole = self._wrap_function(function, False)
                    self.watcher.shadow(function.__globals__, function.__name__, whole)
            outcome = self._follow("", whole_forward)
        if isinstance(outcome, Refusal):
            self.exclusions.python[self.path] = outcome

    def result(self, live: nn.Module) -> Trace:
        modules = dict(live.named_modules())
        guards = Guards(self.recorder.answers, settings=list(self.watcher.settings.values()))
        for (path, name), picture in self.attributes.read.items():
            guards.attributes.append((modules[path], name, picture))
        for target in self.recorder.shapes_read:
            path, _, name = target.rpartition(".")
            guards.shapes.append((modules[path], name, getattr(modules[path], name).shape))
        parents = {path.rpartition(".")[0] for path in self.entered} | self.entered
        for path in sorted(parents):
            if child_table(modules[path]):
                guards.children.append((modules[path], tuple(child_table(modules[path]).values())))
        guards.unhooked = [modules[path] for path in sorted(self.entered) if path]
        return Trace(self.recorder.graph, guards)

    def _follow(self, owner: str, run: Callable[[], Any]) -> Any:
        """The result of running some of the user's code on proxies, or why it cannot be."""
        recorder = self.recorder
        outer, recorder.owner = recorder.owner, owner
        mark, dice = self.attributes.mark(), randomness.outside_torch()
        self.entered.add(owner)
        try:
            result = run()
            self.attributes.check_containers(mark)
            if dice != randomness.outside_torch():
                recorder.refuse(RefusalCode.DRAWS_RANDOM)
        except IsNone:
            raise
        except Exception as error:  # noqa: BLE001 - the forward stays Python, and the report says why
            result = recorder.refusal or _refusal_from(error)
        finally:
            recorder.owner = outer
            self.watcher.resume()
        result, recorder.refusal = recorder.refusal or result, None
        return result

    def _call_module(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        recorder = self.recorder
        path = recorder.paths.get(id(module))
        if recorder.refusal:
            raise Untraceable(recorder.refusal)
        if not path:
            if path == "" or [*module.parameters(), *module.buffers()] or has_hooks(module):
                recorder.refuse(RefusalCode.CALLS_STRANGER, kind=type(module).__name__)
            return module.forward(*args, **kwargs)
        if id(module) in self.tensor_ops and not has_hooks(module):
            self.entered.add(path)
            return recorder.record("call_module", path, args, kwargs, ValueType.TENSOR)
        full_path = join(self.path, path)
        is_opaque = has_hooks(module) or isinstance(module, torch.jit.ScriptModule)
        if not is_opaque and full_path not in self.exclusions.python:
            outcome = self._follow(path, lambda: module.forward(*args, **kwargs))
            if not isinstance(outcome, Refusal):
                return outcome
            self.exclusions.python[full_path] = outcome
        if type(module).__call__ is not nn.Module.__call__:
            recorder.refuse(RefusalCode.OVERRIDES_CALL, path=full_path)
        self._check_not_shared(args, kwargs, full_path)
        self.attributes.note_python_call(module)
        return recorder.record("call_module", path, args, kwargs, ValueType.UNKNOWN)

    def _check_not_shared(self, args: tuple[Any, ...], kwargs: dict[str, Any], callee: str) -> None:
        """A graph builds lists and dicts anew, so it would miss what the callee does to them."""
        passed = {id(c) for value in (*args, *kwargs.values()) for c in _mutables_in(value)}
        for frame in user_frames(self.recorder.entry_frame) if passed else ():
            if any(id(c) in passed for v in frame.f_locals.values() for c in _mutables_in(v)):
                self.recorder.refuse(RefusalCode.SHARES_OBJECT, path=callee)

    def _wrap_function(self, function: Any, is_wrapped: bool) -> Any:
        """A function behind ``torch.fx.wrap`` is traced through, or else kept whole."""
        is_leaf = any(function is leaf for leaf in self.exclusions.leaf_functions)
        if not (is_leaf or is_wrapped) or not isinstance(function, types.FunctionType):
            return function
        name = f"{function.__module__}.{function.__qualname__}"

        def shadow(*args: Any, **kwargs: Any) -> Any:
            if not is_leaf and name not in self.exclusions.whole_functions:
                outcome = self._follow(self.recorder.owner, lambda: function(*args, **kwargs))
                if not isinstance(outcome, Refusal):
                    return outcome
                self.exclusions.whole_functions.add(name)
            value_type = ValueType.TENSOR if is_leaf else ValueType.UNKNOWN
            return self.recorder.function(primitives.Whole(function), args, value_type, kwargs)

        return shadow

    @contextlib.contextmanager
    def _patched_modules(self) -> Iterator[None]:
        paths, attributes = self.recorder.paths, self.attributes
        real = {n: vars(nn.Module).get(n) for n in ("__call__", "__getattr__", "__setattr__")}
        real_call, real_getattr, real_setattr = (getattr(nn.Module, name) for name in real)

        def seen_path(module: nn.Module) -> str | None:
            """The module's path, if it is ours and the forward's own code is asking."""
            path = paths.get(id(module))
            caller = sys._getframe(2).f_code.co_filename
            return None if path is None or author(caller) is Author.LIBRARY else path

        def call(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() != self.thread:
                return real_call(module, *args, **kwargs)
            return self._call_module(module, args, kwargs)

        def getattribute(module: nn.Module, name: str) -> Any:
            value = object.__getattribute__(module, name)
            is_own = name in object.__getattribute__(module, "__dict__")
            path = seen_path(module) if is_own or is_class_data(module, name) else None
            return value if path is None else attributes.get(module, path, name, value)

        def getattr_(module: nn.Module, name: str) -> Any:
            path = paths.get(id(module))
            try:
                value = real_getattr(module, name)
            except AttributeError:
                if path is not None:
                    attributes.missing(module, path, name)
                raise
            return value if path is None else attributes.get(module, path, name, value)

        def setattr_(module: nn.Module, name: str, value: Any) -> None:
            if (path := paths.get(id(module))) is None:
                real_setattr(module, name, value)
            else:
                attributes.set(module, path, name, value)

        patches = dict(zip(real, (call, getattr_, setattr_), strict=True))
        for name, patch in {**patches, "__getattribute__": getattribute}.items():
            setattr(nn.Module, name, patch)
        try:
            yield
        finally:
            del nn.Module.__getattribute__
            for name, method in real.items():
                setattr(nn.Module, name, method)


def _mutables_in(value: object) -> list[object]:
    if isinstance(value, dict):
        return [value, *_mutables_in(tuple(value.values()))]
    if isinstance(value, list | tuple):
        inner = [found for item in value for found in _mutables_in(item)]
        return [value, *inner] if isinstance(value, list) else inner
    is_object = not isinstance(value, Traced | Tensor | nn.Module) and not callable(value)
    return [value] if is_object and hasattr(value, "__dict__") else []


def _refusal_from(error: Exception) -> Refusal:
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if author(frame.filename) is Author.USER]
    source = f"{own[-1].filename}:{own[-1].lineno}" if own else None
    if isinstance(error, NeedsNumber):
        return Refusal.of(RefusalCode.NEEDS_NUMBER, source)
    return Refusal.of(RefusalCode.RAISES, source, error=first_line(error))


keep_version_1_names(globals())
