"""What smoothing factors mean for a graph that is converted, now that they are known."""

import dataclasses
from collections.abc import Collection

from torch import fx, nn

from fxquant.ir.facts import call_facts
from fxquant.ir.reasons import Reason, ReasonCode
from fxquant.layers.ops import Unsmooth
from fxquant.normalize.constants import fetch
from fxquant.prepared.region import Variant


def is_idle(node: fx.Node, module: nn.Module) -> bool:
    """Whether it would undo factors that are not set."""
    if node.op != "call_module" or not isinstance(fetch(module, str(node.target)), Unsmooth):
        return False
    return fetch(module, str(node.all_input_nodes[1].target)).smoothing_factors() is None


def in_the_way(graph: fx.Graph, module: nn.Module) -> set[tuple[str, str]]:
    """Each op that gets values off a quantizer's steps, with the path of that quantizer."""
    endangered = call_facts(graph.output_node()).endangered
    return {
        (op, q)
        for op, q, _ in endangered
        if op and fetch(module, q).smoothing_factors() is not None
    }


def withdraw_claims(variant: Variant, lost: Collection[tuple[str, str]]) -> None:
    names = {op for op, _ in lost}
    names |= {row.group for row in variant.rows if row.group and row.name in names}
    variant.rows = rows = list(variant.rows)
    for index, row in enumerate(rows):
        if row.integer_kernel and (row.name in names or row.group in names):
            rows[index] = dataclasses.replace(row, integer_kernel=False)
            rows[index].explain(Reason.of(ReasonCode.NOT_PREPARED))
