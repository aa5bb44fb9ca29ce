"""Names that stay the same in every mode, so that graphs can share their quantizers."""

from collections import Counter
from typing import Any

from torch import fx, nn

from fxquant.ir.op import WEIGHTED, is_constant, op_of
from fxquant.normalize.constants import fetch, shape_of_constant, weight_source
from fxquant.trace import leaves
from fxquant.trace.attributes import join
from fxquant.util.copying import Owned


def layer_name(weight_path: str) -> str:
    return weight_path.removesuffix(".weight")


class NameBook(Owned):
    """An op is named after its layer or forward. Namesakes are numbered by code position."""

    def __init__(self) -> None:
        self._places: dict[str, dict[Any, int]] = {}

    def name_nodes(self, graph: fx.Graph, module: nn.Module, path: str) -> None:
        """Set each node's ``name``, and the ``layer`` whose settings apply to it."""
        repeats, taken = Counter[Any](), set()
        for node in graph.nodes:
            if node.op == "get_attr":
                node.meta["path"] = join(path, str(node.target))
            stem, layer = self._stem(node, module, path)
            position = node.meta["origin"].position
            index = repeats[stem, position]
            repeats[stem, position] += 1
            if position is not None:
                places = self._places.setdefault(stem, {})
                index = places.setdefault((position, index), len(places))
            while (stem, index) in taken:
                index += 1
            taken.add((stem, index))
            node.meta.update(name=f"{stem}:{index}" if index else stem, layer=layer)

    def _stem(self, node: fx.Node, module: nn.Module, path: str) -> tuple[str, str]:
        op, owner = op_of(node), node.meta["origin"].owner
        if node.op == "call_module":
            return (join(path, str(node.target)),) * 2
        layer, weight = join(path, owner), op.options.get("weight")
        if op.kind in WEIGHTED and isinstance(weight, fx.Node) and is_constant(weight):
            node.meta["weight_shape"] = shape_of_constant(weight, module)
            if source := weight_source(weight, module):
                node.meta["weight_path"] = weight_path = join(path, source)
                return layer_name(weight_path), weight_path.rpartition(".")[0]
        if node.op.startswith("call_") and layer and _is_one_op(fetch(module, owner), op.kind):
            return layer, layer
        return join(layer, str(node.target) if node.op == "placeholder" else op.kind), layer


def _is_one_op(module: nn.Module, kind: str) -> bool:
    is_helper = kind in ("metadata", "shape", "size", "dim", "getitem", "hooked_weight")
    pads_for_conv = kind == "pad" and hasattr(module, "padding_mode")
    return leaves.is_stock(module) and not (module._modules or is_helper or pads_for_conv)
