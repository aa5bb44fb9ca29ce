"""Names that stay the same in every mode, so that graphs can share their quantizers."""

from collections import Counter

from torch import fx, nn

from fxquant.ir.facts import facts, is_constant, op_of
from fxquant.ir.op import WEIGHTED
from fxquant.normalize.constants import fetch, shape_of_constant, weight_source
from fxquant.normalize.custom import given_name
from fxquant.stored import Stored
from fxquant.trace import leaves
from fxquant.trace.attributes import join
from fxquant.util.ownership import Owned
from fxquant.util.torch_private import (
    child_table,
)

Position = tuple[str, int]  # a function, and a bytecode offset in it
Place = tuple[Position, int]  # with the count of earlier ops from there


def layer_name(weight_path: str) -> str:
    return weight_path.removesuffix(".weight")


class NameBook(Owned, Stored):
    """Numbers the ops that have the same stem, by their position in the code."""

    def __init__(self) -> None:
        self.places: dict[str, dict[Place, int]] = {}  # each name's number, by stem

    def number_nodes(self, graph: fx.Graph, stored: dict[int, int] | None = None) -> None:
        """Turn each node's stem into its name. A loaded file may have ``stored`` the numbers."""
        repeats, taken = Counter[tuple[str, Position | None]](), set()
        for index, node in enumerate(graph.nodes):
            known = facts(node)
            stem, position = known.name, known.origin.position
            number = repeat = repeats[stem, position]
            repeats[stem, position] += 1
            if position is not None:
                places = self.places.setdefault(stem, {})
                if stored is not None:
                    places[position, repeat] = stored.get(index, 0)
                if (position, repeat) not in places:
                    places[position, repeat] = len(set(places.values()))
                number = places[position, repeat]
            while (stem, number) in taken:
                number += 1
            taken.add((stem, number))
            known.name, known.number = f"{stem}:{number}" if number else stem, number


def set_stems(graph: fx.Graph, module: nn.Module, path: str) -> None:
    """Name each node after its layer or forward, and say whose settings apply to it."""
    for node in graph.nodes:
        if node.op == "get_attr":
            facts(node).path = join(path, str(node.target))
        facts(node).name, facts(node).layer = _stem(node, module, path)


def _stem(node: fx.Node, module: nn.Module, path: str) -> tuple[str, str]:
    op, owner = op_of(node), facts(node).origin.owner
    if node.op == "call_module":
        return (join(path, str(node.target)),) * 2
    layer, weight = join(path, owner), op.options.get("weight")
    if op.kind in WEIGHTED and isinstance(weight, fx.Node) and is_constant(weight):
        facts(node).weight_shape = tuple(shape_of_constant(weight, module))
        if source := weight_source(weight, module):
            facts(node).weight_path = weight_path = join(path, source)
            return layer_name(weight_path), weight_path.rpartition(".")[0]
    if node.op.startswith("call_") and layer and _is_one_op(fetch(module, owner), op.kind):
        return layer, layer
    return join(layer, str(node.target) if node.op == "placeholder" else given_name(op.kind)), layer


def _is_one_op(module: nn.Module, kind: str) -> bool:
    is_helper = kind in ("metadata", "shape", "size", "dim", "getitem", "hooked_weight")
    pads_for_conv = kind == "pad" and hasattr(module, "padding_mode")
    return leaves.is_stock(module) and not (child_table(module) or is_helper or pads_for_conv)
