"""Lets a tool see where each op of a graph begins and ends, while the graph runs."""

from collections.abc import Callable, Container
from typing import Any

from torch import fx

from fxquant.ir.facts import call_facts
from fxquant.prepared.program import Program


def with_op_hooks(
    program: Program,
    nodes: Container[fx.Node],
    before: Callable[[str], None],
    after: Callable[[str, Any], None],
) -> Program:
    """A copy that calls ``before(name)`` and ``after(name, result)`` around each of ``nodes``."""
    return hooked_program(program.graph, nodes, before, after)


def hooked_program(
    source: fx.Graph,
    nodes: Container[fx.Node],
    before: Callable[[str], None],
    after: Callable[[str, Any], None],
) -> Program:
    def begin_op(name: str) -> None:  # FX writes calls of plain functions only
        before(name)

    def end_op(name: str, result: Any) -> None:
        after(name, result)

    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    for node in source.nodes:
        if node in nodes:
            graph.call_function(begin_op, (call_facts(node).name,))
        copies[node] = graph.node_copy(node, copies.__getitem__)
        if node in nodes:
            graph.call_function(end_op, (call_facts(node).name, copies[node]))
    return Program(graph)
