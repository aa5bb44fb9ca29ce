"""Branches, loops and ``try`` blocks, as markers between the nodes of one flat graph.

Every stage can thus walk a graph in order, and sees each arm. ``prepared/codegen.py`` turns the
markers into Python's own statements:

    begin_if(condition) ... begin_else() ... end()
    begin_loop() ... repeat() ... end()
    begin_try() ... end_try() ... begin_except() ... end()

A value leaves an arm through a ``carry``, and the ``merge`` of such carries is the one that ran.
"""

from collections.abc import Hashable, Iterator
from typing import Any, Generic, NoReturn, TypeVar

from torch import fx

from fxquant.errors import ModelError

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")
Arm = tuple[fx.Node, ...]  # the markers that begin the arms around a node, outermost first


def _not_a_function() -> NoReturn:
    raise ModelError(
        "This graph has branches, loops or starred arguments, which FX cannot run. Call the model "
        "itself, and read prepared.code."
    )


def begin_if(condition: Any) -> None:
    _not_a_function()


def begin_else() -> None:
    _not_a_function()


def begin_loop() -> None:
    """The loop runs once, unless it reaches a ``repeat``."""
    _not_a_function()


def repeat() -> None:
    _not_a_function()


def begin_try() -> None:
    _not_a_function()


def end_try() -> None:
    """Begins the arm that runs if nothing was raised."""
    _not_a_function()


def begin_except() -> BaseException:
    """Begins the other arm, and gives what was raised."""
    _not_a_function()


def end() -> None:
    _not_a_function()


def carry(value: Any, head: Any = None) -> None:
    """``head`` is the merge at the top of a loop, to which the value goes back."""
    _not_a_function()


def merge(*carries: Any) -> Any:
    _not_a_function()


def starred(items: Any) -> Any:
    """Stands for ``*items`` among arguments, or in a list."""
    _not_a_function()


OPENING = (begin_if, begin_loop, begin_try)
_NEXT_ARM = (begin_else, end_try, begin_except)
MARKERS = (*OPENING, *_NEXT_ARM, repeat, end)
PLUMBING = (carry, merge, starred)


def is_starred(value: object) -> bool:
    return isinstance(value, fx.Node) and value.target is starred


def is_one_of(node: fx.Node, targets: tuple[object, ...]) -> bool:
    return node.op == "call_function" and any(node.target is target for target in targets)


def begins_arm(node: fx.Node) -> bool:
    return is_one_of(node, (*OPENING, *_NEXT_ARM))


def ends_arm(node: fx.Node) -> bool:
    return is_one_of(node, (*_NEXT_ARM, end))


def walk(graph: fx.Graph) -> Iterator[tuple[fx.Node, Arm]]:
    """Each node with its arm. A marker belongs to the arm that follows it."""
    arm: Arm = ()
    for node in graph.nodes:
        if ends_arm(node):
            arm = arm[:-1]
        if begins_arm(node):
            arm = (*arm, node)
        yield node, arm


def is_within(inner: Arm, outer: Arm) -> bool:
    return inner[: len(outer)] == outer


def loops_of(arm: Arm) -> Arm:
    return tuple(marker for marker in arm if marker.target is begin_loop)


def runs_alike(first: Arm, second: Arm) -> bool:
    """Whether nothing but branches lies between them: no loop, handler or change of context."""
    return all(marker.target in (begin_if, begin_else) for marker in set(first) ^ set(second))


def are_exclusive(first: Arm, second: Arm) -> bool:
    """Whether they lie in the two arms of one branch, of which a pass runs only one."""
    for one, other in zip(first, second, strict=False):
        if one is not other:
            return one.target is begin_if and other is _next_arm(one)
    return False


def _next_arm(marker: fx.Node) -> fx.Node:
    depth, node = 0, marker.next
    while depth or not ends_arm(node):
        depth += is_one_of(node, OPENING) - (node.target is end)
        node = node.next
    return node


def carried_back(head: fx.Node) -> list[fx.Node]:
    """The carries that give a loop's merge its later values."""
    return [user for user in head.users if user.target is carry and head in user.args[1:]]


class ArmCache(dict[K, V], Generic[K, V]):
    """For the nodes that a pass makes once and uses again. One from an arm ends with that arm."""

    def __init__(self) -> None:
        super().__init__()
        self._sizes: list[int] = []

    def follow(self, node: fx.Node) -> None:
        """Call it for each node of the graph that the pass reads, in order."""
        if ends_arm(node):
            for _ in range(len(self) - self._sizes.pop()):
                self.popitem()
        if begins_arm(node):
            self._sizes.append(len(self))
