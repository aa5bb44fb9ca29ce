"""The state of a frame, and of the objects which the trace has made and the frame can reach."""

import gc
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Iterator
from types import CellType, CodeType, FrameType, FunctionType
from typing import Any

import numpy

from fxquant.ir import reads
from fxquant.ir.fingerprints import ABSENT, is_plain
from fxquant.trace.frame import NULL, Frame
from fxquant.trace.proxy import Splice, Traced
from fxquant.trace.recorder import Recorder

# A slot's kind, its owner's id or its index, and its place in that owner.
# "items" holds a list's items. "fixed" holds what no arm may change.
Slot = tuple[str, int, Any]
State = dict[Slot, Any]
LAYOUT = ("keys", "names", "fixed")  # the slots in which arms must agree
_OPAQUE = (Traced, Splice, Recorder, CodeType, FrameType, type)


class Heap:
    """What an arm that starts now could change."""

    def __init__(self, frame: Frame, is_outer: Callable[[object], bool]) -> None:
        self.frame = frame
        self.objects: dict[int, Any] = {id(each): each for each in _reachable(frame, is_outer)}

    def capture(self) -> State:
        frame = self.frame
        state: State = {("handled", 0, None): frame.handled}
        state |= {("local", i, None): value for i, value in enumerate(frame.locals)}
        state |= {("stack", i, None): value for i, value in enumerate(frame.stack)}
        for identity, each in self.objects.items():
            state |= {(kind, identity, place): value for kind, place, value in _slots(each)}
        return state

    def restore(self, state: State) -> None:
        frame = self.frame
        frame.stack, frame.handled = [], state["handled", 0, None]
        for (kind, owner, place), value in state.items():
            if kind == "local":
                frame.locals[owner] = value
            elif kind == "stack":
                frame.stack.append(value)
            elif kind == "items":
                list.__setitem__(self.objects[owner], slice(None), value)
            elif kind == "cell":
                self.objects[owner].cell_contents = value
                if value is NULL:
                    del self.objects[owner].cell_contents
            elif kind == "entry":
                table = self.objects[owner]
                _base(table).__setitem__(table, state["keys", owner, None][place], value)
            elif kind == "keys":
                _base(self.objects[owner]).clear(self.objects[owner])
            elif kind == "names":
                vars(self.objects[owner]).clear()
            elif kind == "attribute":
                vars(self.objects[owner])[place] = value


def is_same(first: Any, second: Any) -> bool:
    """Whether the trace can go on with one for the other."""
    if first is second or type(first) is not type(second):
        return first is second
    if type(first) is tuple:
        return len(first) == len(second) and all(map(is_same, first, second))
    return is_plain(first) and repr(first) == repr(second)


def _slots(value: Any) -> Iterator[tuple[str, Hashable, Any]]:
    if isinstance(value, CellType):
        contents = reads.fetch(value, "slot", "cell_contents")
        yield "cell", None, NULL if contents is ABSENT else contents
    elif isinstance(value, list):
        yield "items", None, tuple(list.__iter__(value))
    elif isinstance(value, dict):
        items = list(_base(value).items(value))
        yield "keys", None, tuple(key for key, _ in items)
        yield from (("entry", place, item) for place, (_, item) in enumerate(items))
    elif isinstance(value, numpy.ndarray | bytearray):
        yield "fixed", None, bytes(value) if isinstance(value, bytearray) else value.tobytes()
    elif isinstance(value, set | deque) or hasattr(type(value), "__slots__"):
        yield "fixed", None, tuple(gc.get_referents(value))
    if _has_attributes(value):
        yield "names", None, tuple(vars(value))
        yield from (("attribute", name, item) for name, item in vars(value).items())


def _base(table: dict[Any, Any]) -> Any:
    return OrderedDict if isinstance(table, OrderedDict) else dict


def _has_attributes(value: object) -> bool:
    """The machine's own objects do not count: its iterators watch over themselves."""
    kind = type(value)
    return bool(kind.__dictoffset__) and not kind.__module__.startswith("fxquant.")


def _reachable(frame: Frame, is_outer: Callable[[object], bool]) -> Iterator[object]:
    seen: dict[int, object] = {}
    pending: list[Any] = [frame]
    while pending:
        value = pending.pop()
        if id(value) in seen or is_plain(value) or isinstance(value, _OPAQUE) or is_outer(value):
            continue
        seen[id(value)] = value
        if isinstance(value, Frame):
            pending += (*value.locals, *value.stack, value.sink, value.function)
        elif isinstance(value, FunctionType):
            pending += (value.__closure__, value.__defaults__, value.__kwdefaults__)
        elif type(value).__module__.startswith("fxquant.") and not isinstance(value, tuple):
            pending += getattr(value, "__dict__", {}).values()
        else:
            if _has_attributes(value):
                seen[id(vars(value))] = vars(value)
                pending += vars(value).values()
            pending += gc.get_referents(value)
            yield value
