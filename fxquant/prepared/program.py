"""A graph, compiled to a function, that can be stored without being traced again."""

import hashlib
import keyword
import linecache
import operator
from collections.abc import Callable
from dataclasses import astuple, dataclass
from typing import Any

import torch
from torch import fx

from fxquant.ir.facts import CallFacts, call_facts, set_call_facts
from fxquant.stored import ByName, Stored, name_of
from fxquant.trace import primitives
from fxquant.util.torch_private import OPERATOR_TYPES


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


class Program(Stored):
    run: Callable[..., Any]  # takes the module, then the arguments in order

    def __init__(self, graph: fx.Graph) -> None:
        self.graph = graph
        self.compile()

    def compile(self) -> None:
        generated = _printable(self.graph).python_code("self")
        self.code = generated.src
        filename = f"<fxquant graph {hashlib.sha1(self.code.encode()).hexdigest()[:8]}>"
        linecache.cache[filename] = (len(self.code), None, self.code.splitlines(True), filename)
        scope = dict(generated.globals)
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


def _printable(graph: fx.Graph) -> fx.Graph:
    """The graph, or an equal one for which FX writes valid code whatever the user's names are."""
    if not any(_has_odd_path(node) or node.name == "self" for node in graph.nodes):
        return graph
    new, values = fx.Graph(), dict[fx.Node, fx.Node]()
    root = new.create_node("placeholder", "self", name="root")
    for node in graph.nodes:
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
        if not _has_odd_path(node):
            name = "self_" if node.name == "self" else node.name
            values[node] = new.create_node(node.op, node.target, args, dict(kwargs), name)
            continue
        values[node] = new.call_function(primitives.attribute, (root, node.target))
        if node.op == "call_module":
            values[node] = new.call_function(primitives.call, (values[node], *args), dict(kwargs))
    return new


def _has_odd_path(node: fx.Node) -> bool:
    """FX pastes paths into code. Python would reject, misread or normalize these."""
    return node.op in ("get_attr", "call_module") and not all(
        part.isascii() and (part.isalnum() or part.isidentifier()) and not keyword.iskeyword(part)
        for part in str(node.target).split(".")
    )
