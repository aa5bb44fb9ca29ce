"""The machine's layer that makes one state of the states in which several arms have ended."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import fx

from fxquant.ir import blocks
from fxquant.ir.fingerprints import is_plain
from fxquant.ir.reasons import RefusalCode
from fxquant.ir.value_type import ValueType
from fxquant.trace.deferral import Deferral
from fxquant.trace.frame import LOST, NULL
from fxquant.trace.proxy import Splice, Traced, has_splice
from fxquant.trace.recorder import Scope, Untraceable
from fxquant.trace.snapshots import LAYOUT, Heap, Slot, State, is_same
from fxquant.trace.type_inference import common_type, type_of_value
from fxquant.trace.values import Escaped


@dataclass
class Exit:
    """How an arm has ended."""

    state: State
    scope: Scope
    escaped: Escaped
    marker: fx.Node | None = None  # the next node after the arm
    made: dict[int, Any] = field(default_factory=dict)


class Merging(Deferral):
    def exit_of(self, heap: Heap) -> Exit:
        return Exit(heap.capture(), self.scope, dict(self.escaped))

    def resume(self, heap: Heap, at: Exit) -> None:
        self.require_same(heap.capture(), at.state, ("fixed",))
        heap.restore(at.state)
        self.scope, self.escaped = at.scope, dict(at.escaped)

    def require_same(self, first: State, second: State, kinds: tuple[str, ...]) -> None:
        if not all(is_same(first[slot], second[slot]) for slot in first if slot[0] in kinds):
            self.refuse(RefusalCode.ARMS_DIFFER)

    def merge(self, heap: Heap, exits: Sequence[Exit]) -> None:
        """Go on after the arms, with a merge for each value that depends on which of them ran."""
        if len(exits) == 1:
            return self.resume(heap, exits[0])
        self.scope = tuple(arm for arm in exits[0].scope if all(arm in e.scope for e in exits))
        self.escaped = {key: v for each in exits for key, v in each.escaped.items()}
        merger = _Merger(self, heap, exits)
        for each in exits:
            self.require_same(exits[0].state, each.state, LAYOUT)
        heap.restore({slot: merger.slot(slot) for slot in exits[0].state})

    @contextlib.contextmanager
    def back_at(self, heap: Heap, at: Exit) -> Iterator[None]:
        """Record at the end of an arm."""
        scope, escaped, watchers, self.watchers = self.scope, self.escaped, self.watchers, []
        self.resume(heap, at)
        try:
            with self.graph.inserting_before(at.marker):
                yield
        finally:
            self.scope, self.escaped, self.watchers = scope, self.escaped | escaped, watchers

    def carry(self, value: Any, made: dict[int, Any], *head: Traced) -> Traced:
        """Variables that share a list get one that they share at run time, through ``made``."""
        if value is LOST:
            self.refuse(RefusalCode.ARMS_DIFFER)
        if id(value) not in made:
            held = self.handed_over(value) if self.belongs(value) else value
            made[id(value)] = value, None if value is NULL else self.at_run_time(held)
        _, value = made[id(value)]
        return self.function(blocks.carry, (value, *head), type_of_value(value))


def slot_type(slot: Slot, values: Sequence[Any]) -> ValueType | None:
    """None if the variable has no value in any of them."""
    types = [type_of_value(v) for v in values if v is not NULL and (slot[0] != "items" or v)]
    return common_type(types) if types else None


class _Merger:
    def __init__(self, machine: Merging, heap: Heap, exits: Sequence[Exit]) -> None:
        self.machine, self.heap, self.exits = machine, heap, exits
        self.merged: dict[tuple[int, ...], Any] = {}  # by the ids of what each arm had made
        self.taken: set[int] = set()

    def slot(self, slot: Slot) -> Any:
        values = [each.state[slot] for each in self.exits]
        if slot[0] in LAYOUT:
            return values[0]
        if slot[0] == "items":
            return tuple(self.items(values))
        try:
            return self.value(values)
        except Untraceable:
            if slot[0] not in ("local", "cell"):
                raise
            return LOST  # the forward may well not read it again

    def value(self, values: list[Any]) -> Any:
        """``NULL`` matches anything: the float model fails if it reads an unbound variable."""
        first, *others = given = [value for value in values if value is not NULL] or [NULL]
        if all(is_same(first, other) for other in others) and (
            len(given) == len(values) or first is NULL or self._is_older(first)
        ):
            return first
        kind = type(first)
        if any(type(other) is not kind for other in others) or any(map(self._is_older, given)):
            is_tuples = all(type(value) is tuple for value in given)
            return tuple(self.items(values)) if is_tuples else self.variable(values)
        if kind is tuple:
            return tuple(self.items(values))
        if issubclass(kind, tuple) and hasattr(kind, "_fields"):
            return tuple.__new__(kind, self.items(values))
        if kind is list or (kind is dict and all(list(o) == list(first) for o in others)):
            return self._container(values, first)
        return self.variable(values)

    def _is_older(self, value: Any) -> bool:
        """Whether it was there before the arms."""
        if isinstance(value, tuple | Traced) and not is_plain(value):
            return False
        return is_plain(value) or id(value) in self.heap.objects or self.machine.belongs(value)

    def _container(self, values: list[Any], first: Any) -> Any:
        """Each arm has made one. Variables that shared it must share the merged one."""
        key = tuple(map(id, values))
        if key not in self.merged:
            made = {id(value) for value in values if value is not NULL}
            if made & self.taken or made & self.machine.escaped.keys():
                self.machine.refuse(RefusalCode.ARMS_DIFFER)
            self.taken |= made
            if type(first) is list:
                self.merged[key] = self.items(values)
            else:
                self.merged[key] = {name: self.value(_at(values, name)) for name in first}
        return self.merged[key]

    def items(self, sequences: list[Any]) -> list[Any]:
        """The first items match one by one. The rest is a splice, if its length can differ."""
        given = [self._contents(each) for each in sequences if each is not NULL]
        count = 0
        for column in zip(*given, strict=False):
            if has_splice(column) and not all(item is column[0] for item in column):
                break
            if has_splice(column) and len(given) < len(sequences):
                break
            count += 1
        sequences = [each if each is NULL else self._contents(each) for each in sequences]
        items = [self.value(_at(sequences, place)) for place in range(count)]
        if all(len(each) == count for each in given):
            return items
        rests = [each if each is NULL else tuple(each[count:]) for each in sequences]
        return [*items, Splice(self.variable(rests, ("items", 0, None)))]

    def _contents(self, sequence: Any) -> Any:
        return self.machine.view(sequence) if self.machine.belongs(sequence) else sequence

    def variable(self, values: list[Any], slot: Slot = ("local", 0, None)) -> Traced:
        machine, carries = self.machine, []
        for value, at in zip(values, self.exits, strict=True):
            if id(value) in self.taken:
                machine.refuse(RefusalCode.ARMS_DIFFER)
            with machine.back_at(self.heap, at):
                carries.append(machine.carry(value, at.made))
        merged = machine.function(blocks.merge, (), slot_type(slot, values) or ValueType.UNKNOWN)
        merged.node.args = tuple(each.node for each in carries)  # which are out of scope
        machine.note_values(merged.node)
        return merged


def _at(containers: list[Any], key: Any) -> list[Any]:
    return [each if each is NULL else each[key] for each in containers]
