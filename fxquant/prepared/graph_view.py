"""``prepared.graph``: a copy of a graph, for reading.

A model has a graph for each mode and kind of call, and traces new ones when something changes. An
edit could reach only one of them, so it reaches none, and ``recompile`` says so.
"""

import copy
from typing import NoReturn
from weakref import WeakKeyDictionary

from torch import fx

from fxquant.errors import ModelError
from fxquant.prepared.program import Program
from fxquant.prepared.region import Region
from fxquant.trace import primitives


class _View:
    def __init__(self, graph: fx.Graph) -> None:
        self.graph = copy.deepcopy(graph)
        self.as_given = _contents(self.graph)

    def is_edited(self) -> bool:
        now = _contents(self.graph)
        return len(now) != len(self.as_given) or not all(map(_is_same, now, self.as_given))


# Outside the model, so that no copy or file carries an edit along.
_views = WeakKeyDictionary[Region, dict[Program | None, _View]]()


def graph_of(region: Region) -> fx.Graph:
    """The same object for as long as the model runs the same graph."""
    views, program = _views.setdefault(region, {}), _usual_program(region)
    if program not in views:
        views[program] = _View(_python_call(region) if program is None else program.graph)
    return views[program].graph


def code_of(region: Region) -> str:
    return (_usual_program(region) or Program(_python_call(region))).code


def refuse_edits(region: Region) -> None:
    """Raise if a graph that was handed out has been edited. The next one handed out is fresh."""
    if any(view.is_edited() for view in _views.get(region, {}).values()):
        del _views[region]
        refuse()


def refuse() -> NoReturn:
    raise ModelError(
        "The graph of a prepared or converted model cannot be edited, and the model is unchanged: "
        "it has other graphs for other modes and calls, which would lack the edit. Edit the float "
        "model, or its torch.fx.symbolic_trace, and prepare that; or register a forward hook."
    )


def _usual_program(region: Region) -> Program | None:
    variant = region.usual_variant()
    return None if variant is None else variant.program


def _python_call(region: Region) -> fx.Graph:
    graph = fx.Graph()
    arguments = [graph.placeholder(name) for name in region.signature.names]
    forward = graph.create_node("get_attr", "forward")
    graph.output(graph.call_function(primitives.call, (forward, *arguments)))
    return graph


def _contents(graph: fx.Graph) -> list[object]:
    """The generated code, and the objects for which it has only a name."""
    contents: list[object] = [graph.python_code("self").src]
    for node in graph.nodes:
        fx.node.map_aggregate((node.target, node.args, node.kwargs), contents.append)
    return contents


def _is_same(first: object, second: object) -> bool:
    is_plain = type(first) is type(second) and isinstance(first, str | int | float)
    return first is second or (is_plain and first == second)
