"""The ways in which a forward reads what lies outside it. None of them runs the user's code,
apart from a call of a cached function.
"""

import builtins
import sys
from collections import deque
from collections.abc import Iterator
from itertools import chain
from types import FunctionType, MappingProxyType, MethodType
from typing import Any, Literal, NamedTuple

from torch import Tensor, nn

from fxquant.ir.fingerprints import ABSENT, Fingerprint, fingerprint, is_immutable_class, is_plain
from fxquant.ir.probes import Probes
from fxquant.util import torch_private
from fxquant.util.authors import is_library_code
from fxquant.util.copying import Attachment

Kind = Literal[
    "type",
    "own",  # from the instance's dict
    "inherited",  # from a class and its bases; the key may also name a class to start after
    "slot",  # through a descriptor that is written in C
    "member",  # a module's parameter, buffer or child
    "item",
    "contents",  # all the items, with a dict's keys first
    "import",
    "call",
    "hooks",  # whether a call of the module runs any
    "shape",
    "bytes",
    "identity",  # of a tensor: which other reads give the same one
]
CONTAINERS: tuple[Any, ...] = (list, tuple, dict, set, frozenset, deque, MappingProxyType)


class Read(NamedTuple):
    owner: int  # the index of the read that gave the object; 0 stands for the traced module
    kind: Kind
    key: Any
    expected: Fingerprint


def fetch(owner: Any, kind: Kind, key: Any, probes: Probes | None = None) -> Any:
    """The value that the float model would read, or ``ABSENT``."""
    match kind:
        case "type":
            return type(owner)
        case "own":
            return _own(owner, key, probes)
        case "inherited":
            return inherited(owner, key, probes)
        case "slot":
            return _slot(owner, key, probes)
        case "member":
            tables = (_own(owner, name, probes) for name in torch_private.MEMBER_TABLES)
            found = (_entry(table, key, probes) for table in tables if table is not ABSENT)
            return next((value for value in found if value is not ABSENT), ABSENT)
        case "item" if isinstance(owner, dict):
            return _entry(owner, key, probes)
        case "item":
            return owner[key] if isinstance(owner, tuple) and key < len(owner) else ABSENT
        case "contents":
            return _contents(owner, probes)
        case "import":
            return _entry(sys.modules, key, probes)
        case "identity":
            return owner
        case "hooks":
            return _has_hooks(owner, probes)
    read = {
        "call": lambda: owner(*key[0], **dict(key[1])),
        "shape": lambda: owner.shape,
        "bytes": lambda: (owner.dtype, owner.shape, owner.tobytes()),
    }[kind]
    value = read()
    if probes is not None:
        is_same = (lambda: _is_equal(read(), value)) if is_plain(value) else lambda: read() is value
        probes.others.append(is_same)
    return value


def _is_equal(first: object, second: object) -> bool:
    return type(first) is type(second) and first == second


def _entry(table: dict[Any, Any], key: Any, probes: Probes | None) -> Any:
    value = dict.get(table, key, ABSENT)
    if probes is not None:
        probes.entries[id(table), key] = table, key, value
    return _users(value)


def _users(value: Any) -> Any:
    """What the user has in the place of an attachment of ours, or of an exporter's patch."""
    if type(value) is FunctionType and (own := torch_private.without_fx_patch(value)) is not value:
        return ABSENT if own is vars(builtins).get(own.__name__) else own
    if not isinstance(value, Attachment):
        return value
    return ABSENT if (own := value.detached()) is None else own


def _own(owner: Any, name: str, probes: Probes | None) -> Any:
    if not isinstance(table := _slot(owner, "__dict__", probes), dict):
        return ABSENT
    value = _entry(table, name, probes)
    is_bound = type(value) is MethodType and value.__self__ is owner
    return ABSENT if is_bound and value.__func__ is inherited(type(owner), name) else value


def place_in_bases(cls: type, base: type) -> tuple[str, int]:
    """A base's name, and how many of its namesakes come after it, for a read through ``super``."""
    names = [each.__qualname__ for each in cls.__mro__[cls.__mro__.index(base) + 1 :]]
    return base.__qualname__, names.count(base.__qualname__)


def inherited(cls: type, key: str | tuple[str, Any], probes: Probes | None = None) -> Any:
    name, after = (key, None) if isinstance(key, str) else key
    bases = cls.__mro__
    if after is not None:
        places = (i for i, base in enumerate(bases) if place_in_bases(cls, base) == after)
        bases = bases[next(places, len(bases)) + 1 :]
    for base in bases:
        # Torch's exporter patches these two while it runs.
        if base is nn.Module and name in torch_private.MODULE_PROTOCOL:
            return torch_private.MODULE_PROTOCOL[name]
        value = vars(base).get(name, ABSENT)
        if probes is not None and not is_immutable_class(base):
            probes.entries[id(base), name] = vars(base), name, value
        if value is not ABSENT:
            return value
    return ABSENT


def _slot(owner: Any, name: str, probes: Probes | None) -> Any:
    def read() -> Any:
        try:
            return (type if isinstance(owner, type) else object).__getattribute__(owner, name)
        except (AttributeError, ValueError):
            return ABSENT

    value = read()
    if probes is not None and (id(owner), name) not in probes.attributes:
        is_native = not hasattr(type(owner).__getattribute__, "__code__")
        if is_native and value is not ABSENT and read() is value:
            probes.attributes[id(owner), name] = owner, name, value
        elif is_plain(value):
            probes.others.append(lambda: _is_equal(read(), value))
        elif name != "__dict__" or (value is not ABSENT and not isinstance(owner, type)):
            probes.others.append(lambda: read() is value)
    return _users(value)


def _contents(container: Any, probes: Probes | None) -> Any:
    base: Any = next((kind for kind in CONTAINERS if isinstance(container, kind)), None)
    if base is None:
        return ABSENT
    views: list[Any] = [container]
    if base in (dict, MappingProxyType):
        # An OrderedDict has an order of its own, and a subclass may redefine its methods.
        base = next(
            b for b in type(container).__mro__ if is_immutable_class(b) and "keys" in vars(b)
        )
        views = [base.keys(container), base.values(container)]
    elif type(container) is not base:
        views = [_Items(base, container)]
    if probes is not None and base not in (tuple, frozenset):
        probes.collections += views
    if len(views) == 2:
        pairs = [(k, _users(v)) for k, v in zip(*views, strict=True) if _users(v) is not ABSENT]
        return tuple(chain.from_iterable(zip(*pairs, strict=True)))
    items = tuple(map(_users, views[0]))
    is_set = base in (set, frozenset)
    return tuple(sorted(items, key=lambda item: repr(fingerprint(item)))) if is_set else items


class _Items(NamedTuple):
    """The items of a subclass of a container, without its own methods."""

    base: Any
    container: Any

    def __len__(self) -> int:
        return self[0].__len__(self[1])

    def __iter__(self) -> Iterator[Any]:
        return self[0].__iter__(self[1])


def has_hooks(module: nn.Module) -> bool:
    """Whether it has hooks that only a real call runs. Those that rebuild a weight become nodes."""
    return _has_hooks(module, None)


def _has_hooks(module: nn.Module, probes: Probes | None) -> bool:
    own, shared = torch_private.hook_tables(module), torch_private.global_hook_tables()
    for table, name in own + shared if probes is not None else ():
        if table.get(name):
            _contents(_entry(table, name, probes), probes)
        elif probes is not None:
            probes.empty[id(table), name] = table, name
    return has_global_hooks() or not all(map(torch_private.rebuilt_by, _hooks_in(own)))


def has_global_hooks() -> bool:
    """Torch's own, such as its FLOP counter's, only look on, and do not count."""
    hooks = _hooks_in(torch_private.global_hook_tables())
    return not all(is_library_code(getattr(hook, "__func__", hook)) for hook in hooks)


def _hooks_in(tables: list[tuple[dict[str, Any], str]]) -> list[Any]:
    return [hook for table, name in tables for hook in (table.get(name) or {}).values()]


def describe(value: Any, kind: Kind, known: dict[int, int], index: int) -> Fingerprint:
    """The fingerprint of read ``index``. ``known`` notes by id which read first gave an object."""
    if kind == "contents" and value is not ABSENT:
        return "contents", tuple(fingerprint(item)[:2] for item in value), None
    is_tracked = kind == "identity" or has_identity(value)
    if is_tracked and (first := known.setdefault(id(value), index)) != index:
        return "same as", first, None
    return fingerprint(value)


def has_identity(value: object) -> bool:
    """Whether it can matter that two reads give the very same object."""
    return not (value is ABSENT or isinstance(value, (Tensor, MethodType)) or is_plain(value))
