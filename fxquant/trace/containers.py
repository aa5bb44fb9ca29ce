"""The machine's layer for the methods of lists, tuples, dicts and sets."""

import functools
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from typing import Any, NoReturn

from fxquant.ir.fingerprints import ABSENT, is_plain
from fxquant.ir.reads import CONTAINERS
from fxquant.ir.reasons import RefusalCode
from fxquant.ir.value_type import ValueType
from fxquant.trace.bytecode import MUTATORS
from fxquant.trace.proxy import Traced, has_splice
from fxquant.trace.sequences import Sequences

# The roles of each method's arguments: see `prepared`.
_METHODS = {
    **dict.fromkeys(("append", "appendleft", "__add__", "__iter__", "__reversed__"), "v"),
    **dict.fromkeys(("extend", "extendleft", "__iadd__"), "i"),
    **dict.fromkeys(("__getitem__", "__setitem__", "__delitem__", "__contains__", "get"), "kv"),
    **dict.fromkeys(("pop", "setdefault", "insert", "move_to_end", "add", "discard"), "kv"),
    **dict.fromkeys(("keys", "values", "items", "copy", "clear", "reverse", "__len__"), "l"),
    **dict.fromkeys(("popitem", "popleft", "rotate", "__mul__", "__rmul__", "__imul__"), "l"),
    **dict.fromkeys(("update", "__init__", "__or__", "__ior__"), "m"),
}
_FRAME_READERS = ("locals", "globals", "dir", "eval", "exec", "_getframe", "breakpoint")
_BLIND_TO_LENGTH = ("append", "__add__", "copy", "clear")
_COPYING = ("copy", "__copy__", "__add__", "__mul__", "__rmul__", "__or__")


class Containers(Sequences):
    def refuse_call(self, function: Any, args: tuple[Any, ...] = ()) -> NoReturn:
        homes = (home_of(function), *(home_of(type(arg)) for arg in args[:1]))
        if any("random" in home for home in homes):
            self.refuse(RefusalCode.DRAWS_RANDOM)
        name = getattr(function, "__name__", type(function).__name__)
        if name in _FRAME_READERS:
            self.refuse(RefusalCode.READS_FRAME, name=name)
        self.refuse(RefusalCode.AMBIENT_STATE, name=name)

    def prepared(
        self, roles: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[list[Any], dict[str, Any]]:
        """Arguments that code in C may have. A letter says what it does with each positional one.

        It is (i)terated, a (f)unction to call, (l)ooked into, a (k)ey, a (m)apping or pairs, or a
        (v)alue that is only held. The last letter repeats.
        """
        prepare: dict[str, Callable[[Any], Any]] = {
            "i": self.iterate,
            "f": self.callback,
            "l": self.looked_through,
            "k": self.compared,
            "m": self.pairs,
            "v": lambda value: value,
        }
        values = [prepare[roles[min(i, len(roles) - 1)]](arg) for i, arg in enumerate(args)]
        keyword = prepare["l" if roles == "l" else "v"]
        return values, {name: keyword(value) for name, value in kwargs.items()}

    def looked_through(self, value: Any) -> Any:
        is_iterator = hasattr(type(value), "__next__") or type(value).__name__ == "dict_values"
        return self.looked_at(list(self.iterate(value)) if is_iterator else value)

    def callback(self, function: Any) -> Any:
        return None if function is None else functools.partial(self.call, function)

    def pairs(self, value: Any) -> list[tuple[Any, Any]]:
        """The items of a mapping, or of a sequence of pairs."""
        if type(value) in (dict, OrderedDict):
            return list(self.view(value).items())
        if type(value) is Traced:
            self.refuse(RefusalCode.NEEDS_LENGTH)
        if (keys := self.special(value, "keys")) is ABSENT:
            items = [self.unpack(pair, 2) for pair in self.iterate(value)]
        else:
            items = [[key, self.get_item(value, key)] for key in self.iterate(self.call(keys))]
        return [(self.compared(key), item) for key, item in items]

    def run_native(self, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        try:
            return function(*args, **kwargs)
        except (TypeError, ValueError, AttributeError):
            # With real values it might not raise, so the forward must not catch this.
            if self.holds_proxy((args, kwargs)):
                self.refuse(RefusalCode.NEEDS_NUMBER)
            raise

    def call_container_method(
        self, method: Any, owner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        cls, name = method.__objclass__, method.__name__
        is_mapping = issubclass(cls, dict | types.MappingProxyType)
        if name in MUTATORS:
            self.check_changeable(owner)
        if type(owner) in (list, tuple) and not self.is_outer(owner):
            if name in ("extend", "__iadd__"):
                self.extend(owner, *args)
                return owner if name == "__iadd__" else None
            if name in _BLIND_TO_LENGTH and has_splice(owner):
                return method(owner, *(map(self.seen, args) if name == "__add__" else args))
        if name == "__add__" and type(args[0]) is cls and has_splice(args[0]):
            return method(self.view(owner), args[0])
        if isinstance(owner, dict) and name in ("__getitem__", "get", "__contains__"):
            return self._look_up(owner, name, *args)
        if isinstance(owner, OrderedDict) and type(owner) is not OrderedDict:
            if name in ("__init__", "update"):  # they go through the subclass's own methods
                for key, item in [*(self.pairs(*args) if args else ()), *kwargs.items()]:
                    self.set_item(owner, key, item)
                return None
            if name in ("pop", "popitem", "setdefault", "copy", "__or__", "__ior__"):
                self.refuse_call(method)
        if (seen := self.view(owner)) is not owner:
            if isinstance(owner, deque | defaultdict) and name in _COPYING:
                self.refuse_call(method)  # the view lacks its limit or its factory
            method = getattr(type(seen), name)
        roles = _METHODS.get(name, "")
        if name == "sort":
            seen[:] = self.sorted(seen, **kwargs)
            return None
        if not is_mapping and roles == "m":
            roles = "i" if name == "__init__" else ""
        if not roles or (name == "__contains__" and not issubclass(cls, set | frozenset)):
            return self._compare_items(method, seen, args)
        if name == "__add__":
            return method(seen, self.view(*args)) if isinstance(args[0], cls) else NotImplemented
        if name == "__or__":
            return method(seen, dict(self.pairs(*args)))
        if name == "__setitem__" and type(args[0]) is slice:
            roles = "ki"
        values, keywords = self.prepared(roles, args, kwargs)
        return self.run_native(method, [seen, *values], keywords)

    def _compare_items(self, method: Any, owner: Any, args: tuple[Any, ...]) -> Any:
        """A method that hashes or compares the items, such as ``index`` or a set's ``union``."""
        name, cls = method.__name__, method.__objclass__
        if name in ("__eq__", "__ne__") and not isinstance(args[0], CONTAINERS):
            return NotImplemented
        is_set = issubclass(cls, set | frozenset)
        takes_iterables = is_set and not name.startswith(("_", "remove"))
        values = [self.compared(list(self.iterate(a)) if takes_iterables else a) for a in args]
        if name == "remove" and not is_set:
            return owner.__delitem__(self.compared(owner).index(*values))
        seen = owner if is_set else self.compared(owner)
        return self.run_native(method if is_set else getattr(type(seen), name), [seen, *values], {})

    def _look_up(self, table: dict[Any, Any], name: str, key: Any, default: Any = None) -> Any:
        key = self.compared(key)
        if self.is_outer(table) and is_plain(key):
            value = self.read(table, "item", key)
        else:
            value = dict.get(self.view(table), key, ABSENT)
        if name == "__contains__":
            return value is not ABSENT
        if value is not ABSENT or name == "get":
            return default if value is ABSENT else value
        if (missing := self.special(table, "__missing__")) is ABSENT:
            raise KeyError(key)
        if type(table) is not defaultdict:
            return self.call(missing, key)
        self.check_changeable(table)
        return table[key]

    def sorted(self, values: Any, key: Any = None, reverse: Any = False) -> list[Any]:
        items = list(self.iterate(values))
        return sorted(items, key=self._ranking(key), reverse=self.truth(reverse))

    def _ranking(self, key: Any) -> Callable[[Any], Any]:
        return lambda item: self.looked_at(item if key is None else self.call(key, item))

    def extreme(self, function: Any, *args: Any, key: Any = None, **options: Any) -> Any:
        """``min`` or ``max``."""
        if len(args) == 1 and key is None and self.is_open(args[0]):
            return self.builtin(function, ValueType.UNKNOWN, self.as_tuple(args[0]), **options)
        if proxies := [arg for arg in args if type(arg) is Traced]:
            is_number = {proxy.value_type for proxy in proxies} == {ValueType.NUMBER}
            options |= {} if key is None else {"key": key}
            value_type = ValueType.NUMBER if is_number else ValueType.SOMETHING
            return self.function(function, args, value_type, options)
        items = self.iterate(args[0] if len(args) == 1 else args)
        return function(items, key=self._ranking(key), **options)


def home_of(function: object) -> str:
    """The name of the module that has defined it."""
    return getattr(getattr(function, "__objclass__", function), "__module__", None) or ""
