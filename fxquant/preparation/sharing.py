"""Keeps a prepared model and its float source on the same buffers when one of them is moved.

``to()`` changes a parameter in place, but puts a new tensor in a buffer's place.
"""

from typing import Any, NamedTuple

from torch import Tensor, nn

from fxquant.util.torch_private import buffer_table, parameter_table


class _Buffer(NamedTuple):
    tables: tuple[dict[str, Any], dict[str, Any]]
    name: str
    shared: Tensor


class SharedBuffers:
    """It holds for ``prepared`` alone: a copy of that follows no source."""

    def __init__(self, source: nn.Module, prepared: nn.Module) -> None:
        self.prepared, self.buffers, self.parameters = prepared, list[_Buffer](), []
        own = dict(prepared.named_modules())
        for path, module in source.named_modules():
            if (twin := own.get(path)) is None or twin is module:
                continue
            tables = buffer_table(module), buffer_table(twin)
            self.buffers += [_Buffer(tables, *item) for item in _common(*tables)]
            tables = parameter_table(module), parameter_table(twin)
            self.parameters += [tables] if _common(*tables) else []

    def follow(self) -> None:
        for index, (tables, name, shared) in enumerate(self.buffers):
            first, second = (table.get(name) for table in tables)
            if (first is shared) == (second is shared):
                continue
            new: Any = second if first is shared else first
            is_moved = new is not None and (new.dtype, new.device) != (shared.dtype, shared.device)
            # A move to "meta" replaces the parameters too, and so parts the two models.
            if is_moved and any(_common(*each) for each in self.parameters):
                tables[0][name] = tables[1][name] = new
                self.buffers[index] = _Buffer(tables, name, new)


def _common(first: dict[str, Any], second: dict[str, Any]) -> list[tuple[str, Any]]:
    return [(name, t) for name, t in first.items() if t is not None and second.get(name) is t]
