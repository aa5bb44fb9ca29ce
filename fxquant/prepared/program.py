"""A graph, compiled to a function, that can be stored without being traced again."""

import hashlib
import linecache
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

_KEPT_META = ("name", "kind", "grids")


@dataclass(frozen=True)
class _Reference:
    index: int


@dataclass(frozen=True)
class _ByName:
    """Something of torch's that pickle cannot find by itself."""

    path: str

    @classmethod
    def if_needed(cls, target: Any) -> Any:
        if isinstance(target, torch._ops.OpOverloadPacket | torch._ops.OpOverload):
            return cls(f"ops.{target}")
        name = getattr(target, "__name__", "")
        for home in ("nn.functional.", "functional.", ""):
            if name and getattr(cls(home[:-1]).resolve(), name, None) is target:
                return cls(home + name)
        return target

    def resolve(self) -> Any:
        return operator.attrgetter(self.path)(torch) if self.path else torch


class Program:
    run: Callable[..., Any]  # takes the module, then the arguments in order

    def __init__(self, graph: fx.Graph) -> None:
        self.graph = graph
        self.compile()

    def compile(self) -> None:
        generated = self.graph.python_code("self")
        self.code = generated.src
        filename = f"<fxquant graph {hashlib.sha1(self.code.encode()).hexdigest()[:8]}>"
        linecache.cache[filename] = (len(self.code), None, self.code.splitlines(True), filename)
        scope = dict(generated.globals)
        exec(compile(self.code, filename, "exec"), scope)
        self.run = scope["forward"]

    def __getstate__(self) -> list[Any]:
        """A flat list: nodes link to each other, which would exhaust pickle's recursion."""
        index: dict[fx.Node, Any] = {node: _Reference(i) for i, node in enumerate(self.graph.nodes)}
        records = []
        for node in self.graph.nodes:
            target = _ByName.if_needed(node.target)
            meta = {key: node.meta[key] for key in _KEPT_META if key in node.meta}
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), index.__getitem__)
            records.append((node.op, target, args, kwargs, node.name, meta))
        return records

    def __setstate__(self, records: list[Any]) -> None:
        self.graph, nodes = fx.Graph(), list[fx.Node]()
        for op, target, args, kwargs, name, meta in records:
            args, kwargs = fx.node.map_aggregate(
                (args, kwargs), lambda v: nodes[v.index] if isinstance(v, _Reference) else v
            )
            target = target.resolve() if isinstance(target, _ByName) else target
            nodes.append(self.graph.create_node(op, target, args, kwargs, name))
            nodes[-1].meta.update(meta)
        self.compile()
