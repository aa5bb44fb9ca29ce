"""The objects that were there before the trace, and each read that reached one.

Any object that is not noted here was made by the trace itself, so only the trace can change it.
"""

from typing import Any

from torch import nn

from fxquant.ir import reads
from fxquant.ir.reads import Kind, Read


class Outside:
    """Reads count from 1. Index 0 is the traced module."""

    def __init__(self, module: nn.Module) -> None:
        self.values: list[Any] = [module]
        self.reads: list[Read] = []
        self.late: set[int] = set()
        self.python_has_run = False  # the graph so far calls code that the trace has not seen
        self._first = {id(module): 0}
        self._made: dict[tuple[int, Kind, Any], int] = {}
        self._unwatched: dict[int, object] = {}

    def index_of(self, value: object) -> int | None:
        return self._first.get(id(value))

    def holds(self, value: object) -> bool:
        return id(value) in self._first or id(value) in self._unwatched

    def adopt(self, value: object) -> None:
        """Note a fixed part of Python or torch, such as a method of ``list``. It needs no guard."""
        self._unwatched[id(value)] = value

    def read(self, owner: int, kind: Kind, key: Any = None) -> int:
        if (index := self._made.get((owner, kind, key))) is None:
            value = reads.fetch(self.values[owner], kind, key)
            index = self._made[owner, kind, key] = len(self.values)
            self.values.append(value)
            self.reads.append(
                Read(owner, kind, key, reads.describe(value, kind, self._first, index))
            )
        if self.python_has_run:
            self.late.add(index)
        return index

    def route(self, index: int) -> list[Read]:
        """The reads that lead from the module to a value."""
        route = []
        while index:
            route.append(self.reads[index - 1])
            index = route[-1].owner
        return route[::-1]
