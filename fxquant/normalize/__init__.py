"""One vocabulary for the many spellings of an op. Only this stage knows spellings."""

from torch import fx, nn

from fxquant.ir.facts import facts
from fxquant.normalize.aliasing import make_out_of_place, mark_aliases
from fxquant.normalize.constants import mark_constants
from fxquant.normalize.dtypes import mark_weight_dtypes
from fxquant.normalize.spellings import describe


def normalize(graph: fx.Graph, module: nn.Module) -> None:
    """Give each node its ``Op``, and mark what aliases, mutates or is constant."""
    for node in graph.nodes:
        facts(node).op = describe(node, module)
    make_out_of_place(graph, module)
    mark_aliases(graph)
    mark_constants(graph, module)
    mark_weight_dtypes(graph, module)
