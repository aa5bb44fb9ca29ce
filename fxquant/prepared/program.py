"""A graph, compiled to a function, that can be stored without being traced again."""

import hashlib
import linecache
import operator
from collections.abc import Callable
from dataclasses import astuple, dataclass
from typing import Any

import torch
from torch import fx

from fxquant.ir.facts import CallFacts, call_facts, set_call_facts
from fxquant.prepared.codegen import python_code
from fxquant.stored import ByName, Stored, name_of
from fxquant.util.torch_private import OPERATOR_TYPES

_sources: dict[str, list[str | None]] = {}  # of each line, by the name of a graph's code


@dataclass(frozen=True)
class NodeIndex(Stored):
    """Stands for an earlier node in a stored graph."""

    index: int


@dataclass(frozen=True)
class _TorchName:
    """Pickles as something of torch's that pickle cannot find by itself."""

    path: str

    def __reduce__(self) -> tuple[object, ...]:
        return ByName(torch_attribute), (self.path,)


def torch_attribute(path: str) -> Any:
    return operator.attrgetter(path)(torch) if path else torch


def is_graph_code(filename: str) -> bool:
    return filename in _sources


def traced_from(filename: str, line: int) -> str | None:
    """The user's line that a line of a graph's code stands for."""
    return _sources[filename][line - 1] if filename in _sources else None


class Program(Stored):
    run: Callable[..., Any]  # takes the module, then the arguments in order

    def __init__(self, graph: fx.Graph) -> None:
        self.graph = graph
        self.compile()

    def compile(self) -> None:
        self.code, scope, sources = python_code(self.graph)
        digest = hashlib.sha1(ascii((self.code, sources)).encode()).hexdigest()
        filename = f"<fxquant graph {digest[:8]}>"
        _sources[filename] = sources
        linecache.cache[filename] = (len(self.code), None, self.code.splitlines(True), filename)
        exec(compile(self.code, filename, "exec"), scope)
        self.run = scope["forward"]

    def _to_data(self) -> dict[str, Any]:
        """A flat list: nodes link to each other, which would exhaust pickle's recursion."""
        index: dict[fx.Node, Any] = {node: NodeIndex(i) for i, node in enumerate(self.graph.nodes)}
        records = []
        for node in self.graph.nodes:
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), index.__getitem__)
            known = astuple(call_facts(node))
            records.append((node.op, _storable(node.target), args, kwargs, node.name, known))
        return {"nodes": records}

    def _from_data(self, data: dict[str, Any]) -> None:
        self.graph, nodes = fx.Graph(), list[fx.Node]()
        for op, target, args, kwargs, name, known in data["nodes"]:
            args, kwargs = fx.node.map_aggregate(
                (args, kwargs), lambda v: nodes[v.index] if isinstance(v, NodeIndex) else v
            )
            nodes.append(self.graph.create_node(op, target, args, kwargs, name))
            set_call_facts(nodes[-1], CallFacts(*known))
        self.compile()


def _storable(target: fx.node.Target) -> object:
    if isinstance(target, OPERATOR_TYPES):
        return _TorchName(f"ops.{target}")
    if name_of(target) is not None:
        return ByName(target)
    name = getattr(target, "__name__", "")
    for home in ("nn.functional.", "functional.", ""):
        if name and getattr(torch_attribute(home[:-1]), name, None) is target:
            return _TorchName(home + name)
    return target
