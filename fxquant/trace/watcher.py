"""Follows the user's frames while tracing, for what happens behind the proxies' backs."""

import builtins
import gc
import math
import os
import sys
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx

from fxquant.ir.guards import GlobalSetting, Question, Test, is_setting
from fxquant.ir.reasons import RefusalCode
from fxquant.ir.value_type import ValueType
from fxquant.trace import bytecode
from fxquant.trace.instructions import index_at, instructions
from fxquant.trace.proxy import Traced, type_of
from fxquant.trace.recorder import Recorder
from fxquant.util import torch_private
from fxquant.util.authors import Author, author, user_frames

# Torch code whose effect a graph would lose, by file and function.
_LOST_EFFECTS = {
    torch_private.CONTEXT_DECORATOR_FRAME: RefusalCode.CONTEXT_DECORATOR,
    torch_private.AUTOCAST_DECORATOR_FRAME: RefusalCode.AUTOCAST,
    torch_private.COMPILER_DISABLED_FRAME: RefusalCode.CHECKPOINTS_OR_UNCOMPILED,
    torch_private.COMPILED_FRAME: RefusalCode.CALLS_COMPILED,
    ("checkpoint.py", "checkpoint"): RefusalCode.CHECKPOINTS,
}
_UNSET = object()


class IsNone(Exception):
    """An argument turns out to be None, which no proxy can be: start again with None."""


class Watcher:
    """It is the thread's trace function, and shadows builtins in the frames that it sees."""

    def __init__(self, recorder: Recorder, wrap: Callable[[Any, bool], Any]) -> None:
        self._recorder, self._wrap = recorder, wrap
        self._shadowed: list[tuple[dict[str, Any], str, Any]] = []
        self.settings: dict[tuple[int, str], GlobalSetting] = {}
        self._seen: set[types.CodeType] = set()
        self._builtins = {
            "isinstance": self._isinstance,
            "hasattr": self._hasattr,
            "getattr": self._getattr,
            "print": lambda *_, **__: recorder.refuse(RefusalCode.PRINTS),
            **{f.__name__: self._on_numbers(f) for f in (len, min, max, round)},
        }
        recorder.on_unknown = self._check_unnamed_value

    def __enter__(self) -> None:
        # A collection would run other people's finalizers, which look like the forward's code.
        self._previous, self._was_collecting = sys.gettrace(), gc.isenabled()
        gc.disable()
        if sys.version_info[:2] == (3, 12):  # it has opcode events only if asked before settrace
            sys._getframe().f_trace_opcodes = True
        self.resume()

    def resume(self) -> None:
        """Python drops a trace function that raises."""
        sys.settrace(self._on_call)

    def __exit__(self, *_: object) -> None:
        sys.settrace(self._previous)
        if self._was_collecting:
            gc.enable()
        for scope, name, original in reversed(self._shadowed):
            if original is _UNSET:
                del scope[name]
            else:
                scope[name] = original

    def _on_call(self, frame: types.FrameType, event: str, arg: object) -> Any:
        code = frame.f_code
        who = author(code.co_filename)
        if who is Author.LIBRARY or code.co_name in ("<module>", "__del__"):
            return None
        if who is Author.TORCH and code.co_name != "is_tensor":
            if reason := _LOST_EFFECTS.get((os.path.basename(code.co_filename), code.co_name)):
                self._recorder.refuse(reason)
            return None
        if code.co_name in ("forward", "setup_context") and any(
            isinstance(value, FunctionCtx) for value in frame.f_locals.values()
        ):
            self._recorder.refuse(RefusalCode.CUSTOM_FUNCTION)
        # A helper that is given nothing, such as a check of torch's version, can reach no proxy.
        if who is Author.USER and frame.f_locals and bytecode.catches_exceptions(code):
            self._recorder.refuse(RefusalCode.CATCHES)
        if code not in self._seen:
            self._seen.add(code)
            if who is Author.USER:
                self._note_settings(frame)
            self._shadow_globals(frame)
        lines = bytecode.notable_lines(code)
        if not lines:
            return None
        frame.f_trace = self._on_line  # from 3.13, only such a frame can ask for opcode events
        frame.f_trace_opcodes = any(line.tests_own_result for line in lines.values())
        return self._on_line

    def _on_line(self, frame: types.FrameType, event: str, arg: object) -> Any:
        lines, steps = bytecode.notable_lines(frame.f_code), instructions(frame.f_code)
        index = index_at(steps, frame.f_lasti)
        if event == "opcode":
            for test in (t for line in lines.values() for t in line.identity_tests):
                if test.start == index:
                    for name in test.names:
                        self._check_identity(frame.f_locals.get(name), test)
        line = lines.get(frame.f_lineno)
        if event != "line" or line is None:
            return self._on_line
        scope = frame.f_locals
        if line.refusal:
            self._recorder.refuse_with(line.refusal)
        for local, attribute in line.assigned:
            if not isinstance(scope.get(local or ""), nn.Module):
                self._recorder.refuse(RefusalCode.ASSIGNS_ATTRIBUTE, name=attribute)
        for name in line.mutated_outer:
            if isinstance(bytecode.outer_value(frame, name), list | dict | set):
                self._recorder.refuse(RefusalCode.CHANGES_OUTER, name=name)
        for test in line.identity_tests:
            # Inside an inlined comprehension and outside it, one name may be two variables.
            if test.comprehension == steps[index].comprehension:
                for name in test.names:
                    self._check_identity(scope.get(name), test)
        return self._on_line

    def _check_identity(self, value: Any, test: bytecode.IdentityTest) -> None:
        if not test.is_plain_none_test:
            if any(type_of(v) is ValueType.UNKNOWN or v is value for v in _proxies_in(value)):
                self._recorder.refuse(RefusalCode.TESTS_TYPE)
            return
        is_unknown = type(value) is Traced and type_of(value) is ValueType.UNKNOWN
        if is_unknown and self._ask_of_argument(value, "is None"):
            raise IsNone

    def _check_unnamed_value(self) -> None:
        for frame in user_frames(self._recorder.entry_frame)[:1]:
            for line in bytecode.notable_lines(frame.f_code).values():
                if any(frame.f_lasti in test.offsets for test in line.identity_tests):
                    self._recorder.refuse(RefusalCode.TESTS_IDENTITY)

    def _ask_of_argument(self, value: Traced, test: Test, classes: Any = None) -> bool:
        if value._node.op != "placeholder":
            self._recorder.refuse(
                RefusalCode.ASKS_OF_VALUE,
                question="is an instance" if test == "is instance" else test,
            )
        return self._recorder.ask(Question(str(value._node.target), test, classes))

    def _note_settings(self, frame: types.FrameType) -> None:
        scope = frame.f_globals
        for step in instructions(frame.f_code):
            name = step.value
            if step.name == "LOAD_GLOBAL" and name in scope and is_setting(scope[name]):
                self.settings.setdefault((id(scope), name), GlobalSetting(scope, name))

    def _shadow_globals(self, frame: types.FrameType) -> None:
        scope = frame.f_globals
        done = {name for known, name, _ in self._shadowed if known is scope}
        for name in set(frame.f_code.co_names) - done:
            original = scope.get(name, _UNSET)
            if original is _UNSET:
                shadow = self._builtins.get(name, _UNSET)
            elif original is math:
                shadow = types.SimpleNamespace(
                    **{k: self._on_numbers(v) if callable(v) else v for k, v in vars(math).items()}
                )
            elif isinstance(original, types.BuiltinFunctionType) and original.__module__ == "math":
                shadow = self._on_numbers(original)
            else:
                is_wrapped = torch_private.is_fx_wrapped(scope, name)
                shadow = self._wrap(original, is_wrapped)
            if shadow is not original:
                self.shadow(scope, name, shadow)

    def shadow(self, scope: dict[str, Any], name: str, value: Any) -> None:
        self._shadowed.append((scope, name, scope.get(name, _UNSET)))
        scope[name] = value

    def _on_numbers(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def shadow(*args: Any, **kwargs: Any) -> Any:
            proxies = [arg for arg in args if type(arg) is Traced]
            if not proxies:
                return function(*args, **kwargs)
            if function is len and proxies[0]._known is not None:
                return proxies[0].shape[0]
            is_number = function not in (min, max) or {*map(type_of, proxies)} == {ValueType.NUMBER}
            value_type = ValueType.NUMBER if is_number else ValueType.SOMETHING
            return self._recorder.function(function, args, value_type, kwargs)

        return shadow

    def _isinstance(self, value: Any, classes: Any) -> bool:
        if type(value) is not Traced:
            return isinstance(value, classes)
        value_type = type_of(value)
        if value_type is ValueType.TENSOR:
            return isinstance(_SAMPLE_TENSOR if value._known is None else value._known, classes)
        if value_type is ValueType.SHAPE:
            return issubclass(torch.Size, classes)
        if value_type is ValueType.NUMBER and issubclass(int, classes) == issubclass(
            float, classes
        ):
            return issubclass(int, classes)
        return self._ask_of_argument(value, "is instance", classes)

    def _hasattr(self, value: Any, name: str) -> bool:
        if type(value) is not Traced:
            return hasattr(value, name)
        if type_of(value) is not ValueType.TENSOR or not hasattr(Tensor, name):
            self._recorder.refuse(RefusalCode.ASKS_OF_VALUE, question=f"has .{name}")
        return True

    def _getattr(self, value: Any, name: str, *default: Any) -> Any:
        if default and type(value) is Traced:
            self._hasattr(value, name)
        return builtins.getattr(value, name, *default)


_SAMPLE_TENSOR = torch.empty(0)


def _proxies_in(value: object) -> list[Traced]:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [proxy for item in value for proxy in _proxies_in(item)]
    return [value] if type(value) is Traced else []
