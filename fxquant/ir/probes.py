"""The fast path of a guard: the table entries that its reads went through, compared by identity.

While those stay the same, so do the reads.
"""

import functools
from collections.abc import Callable, Iterator
from operator import is_
from types import CodeType, FunctionType, MappingProxyType
from typing import Any

from torch import Tensor

from fxquant.ir.fingerprints import ABSENT

# What a changed entry raises: it is gone, a cell was emptied, or a thread resized a dict.
_CHANGED = (KeyError, AttributeError, ValueError, RuntimeError)
_GLOBALS = {"type": type, "ABSENT": ABSENT, "CHANGED": _CHANGED}
_NAMED_SLOTS = ("__dict__", "__code__", "__globals__", "cell_contents")


class Probes:
    def __init__(self) -> None:
        self.entries: dict[tuple[int, Any], tuple[Any, Any, Any]] = {}
        self.attributes: dict[tuple[int, str], tuple[Any, str, Any]] = {}
        self.empty: dict[tuple[int, str], tuple[Any, str]] = {}  # entries that hold an empty table
        self.types: list[tuple[Any, type]] = []
        self.collections: list[Any] = []
        self.others: list[Callable[[], bool]] = []

    def compiled(self) -> Callable[[], bool]:
        """One function without loops, which is three times as fast as any loop over the probes.

        Its source holds only names of ours. The values are its defaults, not its globals: a
        forward leaves the caches cold, and a call fetches all the defaults in one sweep.
        """
        names: dict[int, str] = {}
        defaults: dict[str, Any] = {}

        def name_of(value: object) -> str:
            defaults[name := names.setdefault(id(value), f"v{len(names)}")] = value
            return name

        tests = [test.format(*map(name_of, values)) for test, *values in self._tests()]
        code = _compiled(", ".join(defaults), " and ".join(tests) or "True").replace()
        return FunctionType(code, _GLOBALS, argdefs=tuple(defaults.values()))

    def _tests(self) -> Iterator[tuple[Any, ...]]:
        for table, key, value in self.entries.values():
            if type(table) not in (dict, MappingProxyType):  # it may redefine its methods
                yield "{}({}, {}, ABSENT) is {}", dict.get, table, key, value
            elif value is ABSENT:
                yield "{} not in {}", key, table
            elif isinstance(value, Tensor):  # any will do, since graphs fetch theirs on each call
                yield "type({}[{}]) is {}", table, key, type(value)
            else:
                yield "{}[{}] is {}", table, key, value
        for table, key in self.empty.values():
            yield ("not {}[{}]", table, key) if key in table else ("not {}.get({})", table, key)
        for owner, name, value in self.attributes.values():
            if name in _NAMED_SLOTS:
                yield f"{{}}.{name} is {{}}", owner, value
            else:
                yield "{}({}, {}) is {}", getattr, owner, name, value
        for value, kind in self.types:
            yield "type({}) is {}", value, kind
        for collection in self.collections:
            yield "{}({}, {})", _has_same_items, collection, tuple(collection)
        for check in self.others:
            yield "{}()", check


def _has_same_items(collection: Any, items: tuple[Any, ...]) -> bool:
    return len(collection) == len(items) and all(map(is_, collection, items))


@functools.lru_cache(maxsize=16)
def _compiled(parameters: str, test: str) -> CodeType:
    source = f"def unchanged({parameters}):\n try: return {test}\n except CHANGED: return False"
    constants = compile(source, "<fxquant guard>", "exec").co_consts
    return next(each for each in constants if isinstance(each, CodeType))
