"""A forward's parameters, and how a call's arguments map onto them."""

import inspect
import sys
from collections.abc import Callable
from types import MethodType
from typing import Any

from torch import Tensor

from fxquant.ir.guards import OPTIONS, Question
from fxquant.util.torch_private import is_context_decorator

_EXTRAS = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


def signature_of(function: Callable[..., Any], follow_wrapped: bool = True) -> inspect.Signature:
    """``inspect.signature``, also if an annotation names what only a type checker imports."""
    options: dict[str, Any] = {}
    if sys.version_info >= (3, 14):  # where annotations are evaluated when they are read
        import annotationlib

        options["annotation_format"] = annotationlib.Format.FORWARDREF
    return inspect.signature(function, follow_wrapped=follow_wrapped, **options)


def _undecorated(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Without ``no_grad`` and its kin, which pass the arguments on as they are."""
    if not hasattr(forward, "__wrapped__"):
        return forward
    if type(forward) is MethodType:
        return MethodType(_undecorated(forward.__func__), forward.__self__)
    return inspect.unwrap(forward, stop=lambda function: not is_context_decorator(function))


class Signature:
    def __init__(self, forward: Callable[..., Any]) -> None:
        # Any other decorator may do anything with the arguments, so its own signature counts.
        forward = _undecorated(forward)
        everything = signature_of(forward, follow_wrapped=False).parameters.values()
        named = [p for p in everything if p.kind not in _EXTRAS]
        self.names = tuple(p.name for p in named)
        self.has_only_extras = bool(everything) and not named
        # A graph takes ``*args`` as one tuple, if the forward has no other way to get a tensor.
        starred = [p.name for p in everything if p.kind is p.VAR_POSITIONAL]
        is_starred = starred and not named and not hasattr(forward, "__wrapped__")
        self.starred = starred[0] if is_starred else None
        self.placeholders = (self.starred,) if self.starred else self.names
        self.takes_options = any(p.kind is p.VAR_KEYWORD for p in everything)
        self.positional = sum(p.kind is not p.KEYWORD_ONLY for p in named)
        self.defaults = {p.name: p.default for p in named if p.default is not p.empty}
        self.flags = {
            p.name
            for p in named
            if p.default is None or isinstance(p.default, bool) or p.annotation in (bool, "bool")
        }

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any] | None:
        """The arguments by name, or None if they go beyond or fall short of the named ones.

        Flags and names for ``**kwargs`` are under ``OPTIONS``: a graph can be built for each few.
        """
        given = dict(zip(self.names[: self.positional], args, strict=False))
        bound = {**self.defaults, **given, **kwargs}
        options = tuple((name, bound.pop(name)) for name in kwargs if name not in self.names)
        if self.starred:
            bound[self.starred] = args
        elif len(given) < len(args) or len(bound) != len(self.names):
            return None
        if kwargs and any(name in given for name in kwargs):
            return None
        if not options:
            return bound
        are_flags = all(value is None or type(value) in (bool, str) for _, value in options)
        return bound | {OPTIONS: options} if are_flags and self.takes_options else None

    def usual_answer(self, question: Question) -> bool:
        """The answer for a call that gives tensors, and leaves the defaults alone."""
        if question.parameter in self.defaults:
            return question.answer(self.defaults[question.parameter])
        return question.test == "is instance" and issubclass(Tensor, question.classes)
