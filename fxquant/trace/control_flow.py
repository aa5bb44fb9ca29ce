"""The machine's layer for the branches, loops and handlers that only a run can decide.

Each arm is traced from the same state, up to where the arms meet again.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

from torch import fx

from fxquant.errors import first_line
from fxquant.ir import blocks
from fxquant.ir.facts import facts
from fxquant.ir.fingerprints import is_plain
from fxquant.ir.reasons import Refusal, RefusalCode
from fxquant.ir.value_type import ValueType
from fxquant.trace import primitives
from fxquant.trace.frame import LOST, NULL, Frame
from fxquant.trace.instructions import Instruction
from fxquant.trace.iterators import OpenIterator
from fxquant.trace.lessons import Restart
from fxquant.trace.merging import Exit, Merging, slot_type
from fxquant.trace.paths import end_of_try, is_guarded, is_loop_test, post_dominator
from fxquant.trace.proxy import Splice, Traced
from fxquant.trace.recorder import Scope, Untraceable
from fxquant.trace.snapshots import LAYOUT, Heap, Slot, State, is_same
from fxquant.trace.type_inference import common_type

# Python compiles 20 nested loops and handlers, and 100 levels in all.
_DEEPEST, _DEEPEST_LOOP = 48, 16
_MOST_UNROLLED = 24
_MOST_BLOCKS = 4000  # arms that never meet again double at each branch
# Any other error may be the tracer's own.
_PLAIN_ERRORS = (NameError, LookupError, AttributeError)
Start = Callable[[], object]


class DeadEnd(BaseException):
    """No run gets past this point of an arm."""


@dataclass
class _Loop:
    heap: Heap
    top: int
    repeats: list[Exit] = field(default_factory=list)


@dataclass
class _Body:
    """Of a ``try`` or a ``with``."""

    frame: Frame
    handler: int
    marker: fx.Node
    scope: Scope
    stops: int  # how many the frame has outside any inner arm
    flag: Traced | None = None  # a list with an item once the handler no longer applies
    left_in: list[Scope] = field(default_factory=list)


def _refusing_errors(method: Callable[..., None]) -> Callable[..., None]:
    """The forward's exceptions end with their arm. One of ours must not reach its handlers."""

    @functools.wraps(method)
    def guarded(machine: "ControlFlow", *args: Any) -> None:
        try:
            method(machine, *args)
        except RecursionError:
            machine.refuse(RefusalCode.TOO_MANY_BRANCHES)
        except Exception as error:  # noqa: BLE001 - the report shows it
            machine.refuse(RefusalCode.RAISES, error=first_line(error))

    return guarded


class ControlFlow(Merging):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._loops: list[_Loop] = []
        self._scopes = itertools.count()
        self._raised: Exception | None = None  # the last, by a `raise`

    # Branches

    @_refusing_errors
    def branch(self, frame: Frame, condition: Traced, if_true: Start, if_false: Start) -> None:
        if not self.defers:
            bool(condition)  # which refuses
        tops = tuple(loop.top for loop in self._loops if loop.heap.frame is frame)
        if not is_loop_test(frame.code, frame.next - 1, tops):
            return self._fork(frame, condition, if_true, if_false)
        frame.stack.append(condition)  # each pass brings its own
        self._loop(frame, lambda: self._fork(frame, frame.stack.pop(), if_true, if_false))

    def _fork(self, frame: Frame, condition: Traced, if_true: Start, if_false: Start) -> None:
        step, after = frame.step, frame.next
        join = post_dominator(frame.code, after - 1)
        with self._block(frame) as heap:
            marker, entry = self._mark(blocks.begin_if, condition), self.exit_of(heap)
            if condition.node in self.from_values:
                facts(marker).fallback = Refusal.of(RefusalCode.BRANCHES_ON_VALUE, self.source())
            exits = []
            for start, ending in ((if_true, blocks.begin_else), (if_false, blocks.end)):
                self.resume(heap, entry)
                frame.step, frame.next = step, after
                exits += self._ended(self._arm(heap, start, join), ending)
        self._go_on(heap, exits, step, join)

    @contextlib.contextmanager
    def _block(self, frame: Frame) -> Iterator[Heap]:
        if self.depth > _DEEPEST or next(self._scopes) > _MOST_BLOCKS:
            self.refuse(RefusalCode.TOO_MANY_BRANCHES)
        self.assigned = dict.fromkeys(self.assigned)
        self.depth += 1
        try:
            yield Heap(frame, self.belongs)
        finally:
            self.depth -= 1

    def _mark(self, marker: Callable[..., Any], *args: Any) -> fx.Node:
        return self.function(marker, args, ValueType.SOMETHING).node

    def _ended(self, arm: Exit | None, marker: Callable[..., Any]) -> list[Exit]:
        node = self._mark(marker)
        if arm is not None:
            arm.marker = node
        return [] if arm is None else [arm]

    def _go_on(self, heap: Heap, exits: list[Exit], step: Instruction, join: int) -> None:
        if not exits:
            raise DeadEnd
        heap.frame.step, heap.frame.next = step, join
        self.merge(heap, exits)

    def _arm(self, heap: Heap, start: Start, join: int) -> Exit | None:
        """None if it never gets to ``join``."""
        frame = heap.frame
        if not self._runs_until(frame, start, lambda index: index == join):
            return None
        if frame.next == join:
            return self.exit_of(heap)
        loop = self._loops[-1] if self._loops else None
        if loop is None or loop.heap.frame is not frame or frame.next != loop.top:
            self.refuse(RefusalCode.ARMS_DIFFER)
        loop.repeats += self._ended(self.exit_of(loop.heap), blocks.repeat)
        return None

    def _runs_until(self, frame: Frame, start: Start, stop: Callable[[int], bool]) -> bool:
        """False if it can only raise."""
        self.scope = (*self.scope, next(self._scopes))
        frame.stops.append(stop)
        try:
            start()
            frame.advance()
        except DeadEnd:
            return False
        except RecursionError:
            self.refuse(RefusalCode.TOO_MANY_BRANCHES)
        except Exception as error:  # noqa: BLE001 - the model raises it, if this arm ever runs
            if error is not self._raised and not isinstance(error, _PLAIN_ERRORS):
                self.refuse(RefusalCode.RAISES, error=first_line(error))
            self.require(False, True)
            return False
        finally:
            frame.stops.pop()
        return True

    # Loops

    @_refusing_errors
    def loop_over(self, frame: Frame, iterator: OpenIterator, leave: Start) -> None:
        site = frame.code, frame.next - 1

        def one_pass() -> None:
            has_item, item = frame.stack[-1].advance()
            if has_item is False:
                leave()
            else:
                self._fork(frame, has_item, lambda: frame.stack.append(item), leave)

        is_unrolled = iterator.is_bounded or site in self.lessons.unrolled
        if is_unrolled and site not in self.lessons.endless:
            if iterator.passes >= _MOST_UNROLLED:
                self.lessons.endless.add(site)
                raise Restart
            return one_pass()
        frame.stack[-1] = iterator.rolled()
        self.counted_loops.append(site if iterator.counts else None)
        try:
            self._loop(frame, one_pass)
        finally:
            self.counted_loops.pop()

    def _loop(self, frame: Frame, one_pass: Start) -> None:
        """Trace a pass, again and again, until it is known which variables differ between two."""
        step, top, types = frame.step, frame.next - 1, dict[Slot, ValueType | None]()
        if len(self._loops) + len(self.watchers) > _DEEPEST_LOOP:
            self.refuse(RefusalCode.TOO_MANY_BRANCHES)
        with self._block(frame) as heap:
            entry, last = self.exit_of(heap), self.last_node()
            escaped, lost = dict(entry.escaped), set[Slot]()
            # An iterator from outside the loop gives itself away on the second attempt.
            for attempt in itertools.count():
                self.resume(heap, entry)
                heads = self._begin_loop(heap, entry.state, types, lost)
                self.escaped |= escaped
                before, loop = heap.capture(), _Loop(heap, top)
                frame.step, frame.next = step, top + 1
                self._loops.append(loop)
                frame.stops.append(lambda index: index == top)
                try:
                    one_pass()
                finally:
                    self._loops.pop()
                    frame.stops.pop()
                known = dict(types), set(lost)
                for each in loop.repeats:
                    self._widen(types, before, entry.state, each.state)
                    escaped |= {k: v for k, v in each.escaped.items() if k in heap.objects}
                after = self.exit_of(heap)
                if known == (types, lost):
                    self._carry_back(heap, loop, heads, lost)
                if attempt and known == (types, lost):
                    break
                self.erase_after(last)
            self.resume(heap, after)
            self._mark(blocks.end)

    def _begin_loop(
        self, heap: Heap, entry: State, types: dict[Slot, ValueType | None], lost: set[Slot]
    ) -> dict[Slot, Traced]:
        carries, state, made = {}, dict(entry), dict[int, Any]()
        for slot in types:
            with self._or_lost(slot, lost):
                carries[slot] = self.carry(LOST if slot in lost else entry[slot], made)
        self._mark(blocks.begin_loop)
        self.scope = (*self.scope, next(self._scopes))
        heads = {
            slot: self.function(blocks.merge, (each,), types[slot] or ValueType.UNKNOWN)
            for slot, each in carries.items()
        }
        state |= {slot: (Splice(h),) if slot[0] == "items" else h for slot, h in heads.items()}
        heap.restore(state | dict.fromkeys(lost, LOST))
        return heads

    def _widen(
        self, types: dict[Slot, ValueType | None], before: State, entry: State, after: State
    ) -> None:
        self.require_same(before, after, LAYOUT)
        for slot, value in after.items():
            if slot in types or not is_same(before[slot], value):
                found = (types.get(slot), slot_type(slot, [entry[slot], value]))
                known = [each for each in found if each is not None]
                types[slot] = common_type(known) if known else None

    def _carry_back(
        self, heap: Heap, loop: _Loop, heads: dict[Slot, Traced], lost: set[Slot]
    ) -> None:
        for each, (slot, head) in itertools.product(loop.repeats, heads.items()):
            with self._or_lost(slot, lost), self.back_at(heap, each):
                self.carry(each.state[slot], each.made, head)

    @contextlib.contextmanager
    def _or_lost(self, slot: Slot, lost: set[Slot]) -> Iterator[None]:
        """A variable that cannot be carried does no harm if each pass assigns it first."""
        try:
            yield
        except Untraceable:
            if slot[0] not in ("local", "cell"):
                raise
            lost.add(slot)

    # Exceptions

    def guards_ops(self, frame: Frame, handler: int) -> bool:
        return (frame.code, handler) in self.lessons.handlers and self.defers

    @_refusing_errors
    def protect(self, frame: Frame, handler: int) -> None:
        """Trace the body of a ``try`` or a ``with``, and then both ways in which it can end."""
        step, points = replace(frame.steps[frame.next], catchers=()), list[tuple[fx.Node, Exit]]()
        join = end_of_try(frame.code, frame.next, handler)
        _, depth, keeps_position = next(
            s.handler for s in frame.steps if s.handler and s.handler.index == handler
        )

        def note_point() -> None:
            if not self._has_left(body):
                self._note_point(heap, entry, points)

        with self._block(frame) as heap:
            first, entry = self._mark(blocks.begin_try), self.exit_of(heap)
            body = _Body(frame, handler, first, entry.scope, len(frame.stops) + 1)
            frame.protected.add(handler)
            self.watchers.append(note_point)
            try:
                ends = self._runs_until(frame, lambda: None, functools.partial(self._ends, body))
            finally:
                self.watchers.pop()
                frame.protected.discard(handler)
            if not points and ends:
                return self.graph.erase_node(first)
            self._mark(blocks.end_try)
            usual = self._arm(heap, lambda: None, join) if ends else None
            self.scope = entry.scope
            exits = self._ended(usual, blocks.begin_except)
            error = Traced(self, self.last_node(), entry.scope)
            if body.flag is not None:
                self._pass_on(error, body.flag)
            entry.marker, frame.step, nodes = first, step, set(self.graph.nodes)
            raising = [replace(at, marker=node.next) for node, at in points if node in nodes]
            self.merge(heap, [entry, *raising])
            del frame.stack[depth:]
            frame.stack += [None, error] if keeps_position else [error]
            frame.next = handler
            exits += self._ended(self._arm(heap, lambda: None, join), blocks.end)
        self._go_on(heap, exits, step, join)

    def _ends(self, body: _Body, index: int) -> bool:
        """An inner arm that leaves the body, as by ``return``, goes on there and sets its flag."""
        frame, has_left = body.frame, self._has_left(body)
        is_outside = has_left or not is_guarded(frame.steps, index, body.handler)
        if len(frame.stops) == body.stops or any(stop(index) for stop in frame.stops[body.stops :]):
            return is_outside and len(frame.stops) == body.stops
        if is_outside and not has_left:
            with self._unwatched():
                if body.flag is None:
                    with self.graph.inserting_before(body.marker):
                        made = self.builtin(list, ValueType.SOMETHING, ())
                    body.flag = Traced(self, made.node, body.scope)
                self.builtin(list.append, ValueType.SOMETHING, body.flag, True)
            body.left_in.append(self.scope)
        (frame.protected.discard if is_outside else frame.protected.add)(body.handler)
        return False

    def _has_left(self, body: _Body) -> bool:
        return any(map(self.is_visible, body.left_in))

    def _pass_on(self, error: Traced, flag: Traced) -> None:
        with self._unwatched():
            self._mark(blocks.begin_if, flag)
            self.function(primitives.throw, (error,), ValueType.SOMETHING)
            self._mark(blocks.begin_else)
            self._mark(blocks.end)

    @contextlib.contextmanager
    def _unwatched(self) -> Iterator[None]:
        """For nodes that are none of the forward's ops, and so of no concern to its handlers."""
        self.is_watching = False
        try:
            yield
        finally:
            self.is_watching = True

    def _note_point(self, heap: Heap, entry: Exit, points: list[tuple[fx.Node, Exit]]) -> None:
        """Note the state that a handler would find if the next op raised."""
        now, state = self.exit_of(heap), dict(entry.state)
        changed = {s for s in state if s[0] in LAYOUT and not is_same(state[s], now.state[s])}
        now.escaped |= {owner: (heap.objects[owner], "a try block") for _, owner, _ in changed}
        for slot in state:
            if slot[0] not in ("stack", "handled") and slot[1] not in now.escaped:
                if is_same(value := now.state[slot], state[slot]):
                    continue
                state[slot] = value if self._stays(heap, value) else LOST
                if state[slot] is LOST and slot[0] not in ("local", "cell"):
                    now.escaped[slot[1]] = heap.objects[slot[1]], "a try block"
                    state[slot] = entry.state[slot]
        now.state = state
        last = points[-1][1] if points else None
        if not (last and last.scope == now.scope and is_same(*map(_values, (last, now)))):
            points.append((self.last_node(), now))

    def _stays(self, heap: Heap, value: Any) -> bool:
        """An object that the body has made may be changed later, and no state records that."""
        if type(value) is tuple:
            return all(self._stays(heap, item) for item in value)
        is_older = id(value) in heap.objects or self.belongs(value)
        return is_older or is_plain(value) or value is NULL or type(value) in (Traced, Splice)

    def throw(self, error: Any) -> NoReturn:
        if type(error) is not Traced:
            self._raised = error
            raise error
        self.function(primitives.throw, (error,), ValueType.SOMETHING)
        raise DeadEnd


def _values(at: Exit) -> tuple[Any, ...]:
    return tuple(at.state.values())
