"""Says, as plain data, what a value is, so that it can be compared in a copy or another process."""

import enum
import functools
import hashlib
import re
from types import CodeType, FunctionType, ModuleType
from typing import Any
from weakref import WeakKeyDictionary

import numpy
import torch
from torch import Tensor
from torch.torch_version import TorchVersion

# A kind, a name, and a detail that may differ between versions of Python and of torch.
Fingerprint = tuple[str, Any, Any]
ABSENT: Any = object()

# They never change, and their methods have no effects.
PLAIN_TYPES = frozenset(
    {type(None), type(...), type(NotImplemented), bool, int, float, complex, str, bytes, range}
    | {torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size, TorchVersion}
    | {torch.finfo, torch.iinfo, re.Pattern}
    | {kind for kind in numpy.sctypeDict.values() if kind not in (numpy.void, numpy.object_)}
)
_class_names = WeakKeyDictionary[type, tuple[str, tuple[str, ...]]]()


def is_plain(value: Any) -> bool:
    kind = type(value)
    if kind in (tuple, frozenset):
        return all(map(is_plain, value))
    if kind is slice:
        return is_plain((value.start, value.stop, value.step))
    return kind in PLAIN_TYPES or issubclass(kind, numpy.dtype)


def fingerprint(value: Any) -> Fingerprint:
    """All of a plain value. Of any other, what it is, and not what it holds."""
    kind = type(value)
    if value is ABSENT:
        return "absent", None, None
    if is_plain(value):
        return "value", _text(value), None
    if issubclass(kind, Tensor):
        return "tensor", None, None
    if kind is FunctionType:
        return "function", _name(value), _digest(value.__code__)
    if issubclass(kind, type):
        return "class", *_lineage(value)
    if issubclass(kind, ModuleType):
        return "module", vars(value).get("__name__"), None
    name, bases = _lineage(kind)
    if issubclass(kind, enum.Enum):
        name = f"{name}.{value.name}"
    elif (
        base := next((b for b in (int, float, str, bytes) if issubclass(kind, b)), None)
    ) is not None:
        name = f"{name}({base.__repr__(value)})"
    elif not _is_written_in_python(kind) or kind.__module__.startswith("torch._ops"):
        name = f"{name} {_name(value)}"  # of a function that is written in C
    return "object", name, bases


def _text(value: Any) -> str:
    if type(value) is frozenset:
        return f"{{{', '.join(sorted(map(_text, value)))}}}"
    if type(value) is re.Pattern:  # its repr is cut short
        return f"re.compile({value.pattern!r}, {value.flags})"
    if isinstance(value, numpy.generic):  # NumPy 1 leaves the type out
        return f"{value.dtype}({value.item()!r})"
    return hex(value) if type(value) is int and abs(value) >> 256 else repr(value)


def _is_written_in_python(kind: type) -> bool:
    return bool(kind.__flags__ & 1 << 9) and not is_immutable_class(kind)


def is_immutable_class(kind: type) -> bool:
    return bool(kind.__flags__ & 1 << 8)


def _name(value: object) -> str:
    name = getattr(value, "__qualname__", None) or getattr(value, "__name__", "")
    return f"{getattr(value, '__module__', '')}.{name}"


def _lineage(kind: type) -> tuple[str, tuple[str, ...]]:
    if kind not in _class_names:
        _class_names[kind] = _name(kind), tuple(map(_name, kind.__mro__[1:]))
    return _class_names[kind]


def _digest(code: CodeType) -> str:
    return _digest_of(code, id(code))


@functools.lru_cache(maxsize=4096)
def _digest_of(code: CodeType, identity: int) -> str:
    constants = [_digest(c) if isinstance(c, CodeType) else _text(c) for c in code.co_consts]
    parts = code.co_code, code.co_names, code.co_varnames, code.co_freevars, constants
    return hashlib.sha1(repr((parts, code.co_argcount)).encode()).hexdigest()[:12]
