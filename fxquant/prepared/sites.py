"""Reads the layers of a rewritten graph, with their operands, without running it."""

from collections.abc import Iterator
from typing import Any

from torch import fx, nn

from fxquant.layers.weighted import Layer, LayerCall
from fxquant.normalize.constants import evaluate, fetch
from fxquant.prepared.store import Store

OPERAND_KEYWORDS = ("norm", "grid", "balanced", "into")


def layer_call_at(node: fx.Node, module: nn.Module) -> LayerCall | None:
    layer = fetch(module, str(node.target)) if node.op == "call_module" else None
    if not isinstance(layer, Layer):
        return None
    operands: list[Any] = [*node.args[1:], *map(node.kwargs.get, OPERAND_KEYWORDS)]
    return LayerCall(layer, *(evaluate(operand, module) for operand in operands))


def eval_layer_calls(store: Store) -> Iterator[LayerCall]:
    """One for each layer that a graph for eval mode has."""
    seen = set()
    for region in store.regions.values():
        for variant in region.variants:
            is_eval = variant.program is not None and not variant.guards.are_for_training()
            for node in variant.program.graph.nodes if is_eval else ():  # type: ignore[union-attr]
                if node.target not in seen and (site := layer_call_at(node, region.module)):
                    seen.add(node.target)
                    yield site
