"""Writes a graph as Python. FX writes the ops, and we the statements around them."""

import keyword
import re
from collections import defaultdict
from typing import Any, NamedTuple

from torch import fx

from fxquant.ir import blocks
from fxquant.ir.facts import CallFacts, call_facts, set_call_facts
from fxquant.prepared.symbolic import symbolic_form
from fxquant.trace import primitives

_INDENT = "    "
# FX's line for a marker: its result, its name, its arguments, and the values that are then freed.
_MARKER = re.compile(r" +(\w+) = fxquant_ir_blocks_(\w+)\((.*?)\)(?:;  ([\w =]+ = None))?")


class Code(NamedTuple):
    text: str  # of a function ``forward``
    scope: dict[str, Any]
    sources: list[str | None]  # for each line, the user's line that it comes from


def python_code(graph: fx.Graph) -> Code:
    has_statements = any(blocks.is_one_of(n, (blocks.end, blocks.starred)) for n in graph.nodes)
    graph = _with_plain_paths(graph)
    graph = _with_variables(graph) if has_statements else graph
    generated, by_name = graph.python_code("self"), {n.name: call_facts(n) for n in graph.nodes}
    lines = generated.src.split("\n")
    names = [line.strip().partition(" ")[0] for line in lines]
    if has_statements:
        lines, names = _with_statements(lines, names)
    scope = {name: _as_called(value) for name, value in generated.globals.items()}
    return Code("\n".join(lines), scope, [by_name.get(n, CallFacts()).source for n in names])


def _as_called(value: Any) -> Any:
    """Without our wrapper, in which a stack would end: exporters name its last line."""
    return symbolic_form(value.function if isinstance(value, primitives.Builtin) else value)


class _Star:
    def __init__(self, items: fx.Node) -> None:
        self.items = items

    def __repr__(self) -> str:
        return f"*{self.items!r}"


def _with_variables(graph: fx.Graph) -> fx.Graph:
    """Each merge gets a numbered variable, which its carries assign.

    FX frees a value after its last use. So a value gets a later use if it is starred, which FX
    does not see, or if a loop needs it again.
    """
    new, values, arms = fx.Graph(), dict[fx.Node, Any](), dict(blocks.walk(graph))
    numbers = {node: i for i, node in enumerate(n for n in arms if n.target is blocks.merge)}
    needed_by = defaultdict[fx.Node, list[fx.Node]](list)  # a loop, from outside it
    for node, arm in arms.items():
        inputs = [v.all_input_nodes[0] if blocks.is_starred(v) else v for v in node.all_input_nodes]
        for value in inputs if arm else ():
            if loop := next((m for m in blocks.loops_of(arm) if m not in arms[value]), None):
                needed_by[loop].append(values[value])
        if node.target is blocks.starred:
            values[node] = _Star(values[node.all_input_nodes[0]])
        elif node.target is blocks.carry:
            merge: Any = node.args[1] if node.args[1:] else next(iter(node.users))
            carried = fx.node.map_arg(node.args[0], values.__getitem__)
            values[node] = new.call_function(blocks.carry, (numbers[merge], carried))
        elif node.target is blocks.merge:
            values[node] = new.create_node(node.op, node.target, (numbers[node],), {}, node.name)
        elif node.target is blocks.end:
            kept = needed_by[arms[node.prev][-1]]
            new.call_function(blocks.end, tuple(dict.fromkeys(kept)))
        else:
            values[node] = new.node_copy(node, values.__getitem__)
            if stars := [values[v].items for v in node.all_input_nodes if blocks.is_starred(v)]:
                new.call_function(blocks.starred, tuple(stars))
    return new


def _with_statements(source: list[str], nodes: list[str]) -> tuple[list[str], list[str]]:
    """``nodes`` has the name of each line's node, and so does the result."""
    lines: list[str] = []
    origins: list[str] = []
    opened: list[str] = []  # the markers' names

    def write(*statements: str) -> None:
        lines.extend(_INDENT * (len(opened) + 1) + statement for statement in statements)

    def close_arm() -> str:
        if lines[-1].endswith(":"):
            write("pass")
        return opened.pop()

    for line, node in zip(source, nodes, strict=True):
        if not (found := _MARKER.fullmatch(line)):
            lines.append(_INDENT * len(opened) + line)
            origins.append(node)
            continue
        result, marker, arguments, freed = found.groups()
        if marker in ("begin_else", "end_try", "begin_except", "end"):
            if opened[-1] == "begin_loop":
                write("break")
            close_arm()
            if marker == "end" and lines[-2].endswith("else:") and lines[-1].endswith(" pass"):
                del lines[-2:]
        error = f"_error_{len(opened)}"
        match marker:
            case "begin_if":
                write(f"if {arguments}:")
            case "begin_else" | "begin_except":
                write("else:")
            case "begin_loop":
                write("while True:")
            case "repeat":
                write("continue")
            case "begin_try":
                write(f"{error} = None", "try:")
            case "end_try":
                write("except BaseException as _raised:", f"{_INDENT}{error} = _raised")
                write(f"if {error} is None:")
            case "carry":
                write("_merged_{} = {}".format(*arguments.split(", ", 1)))
            case "merge":
                write(f"{result}, _merged_{arguments} = _merged_{arguments}, None")
        if marker.startswith("begin") or marker == "end_try":
            opened.append(marker)
        if marker == "begin_except":
            write(f"{result}, {error} = {error}, None")
        if names := [name for name in (freed or "").split(" = ")[:-1] if name != result]:
            write(" = ".join([*names, "None"]))
        del origins[len(lines) :]
        origins += [node] * (len(lines) - len(origins))
    return lines, origins


def _with_plain_paths(graph: fx.Graph) -> fx.Graph:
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
            set_call_facts(values[node], call_facts(node))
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
