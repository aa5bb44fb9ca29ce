"""Finds the layers whose input no quantizer rounds: the dynamic ones, and those of weights only."""

from torch import nn

from fxquant.ir.facts import call_facts
from fxquant.layers.integer import IntegerLayer
from fxquant.normalize.constants import fetch
from fxquant.prepared.parts import parts_of


def layers_on_float_inputs(model: nn.Module) -> list[IntegerLayer]:
    parts, static = parts_of(model, "export"), set[object]()
    for region in parts.regions.values():
        for variant in region.variants:
            names = {row.name for row in variant.rows if row.weight and row.quantizers}
            for node in variant.program.graph.nodes if variant.program else ():
                if node.op == "call_module" and call_facts(node).name in names:
                    static.add(fetch(region.module, str(node.target)))
    for weight in parts.weights.all():
        if parts.store.quantizer(f"{weight.name}.input") is not None:
            static.add(parts.store.direct_layer(weight.name))
    return [layer for layer in parts.store.all_of(IntegerLayer) if layer not in static]
