"""Labels the nodes of a captured graph with the ops that the plan runs in integers."""

from collections.abc import Iterator

from torch import fx, nn
from torch.fx import traceback

from fxquant.ir.facts import call_facts
from fxquant.layers.integer import FixedQuantizer, IntegerLayer
from fxquant.prepared.op_hooks import with_op_hooks
from fxquant.prepared.parts import Parts, parts_of
from fxquant.prepared.region import Variant

# Torch hands this entry of a node's meta on to the nodes that it decomposes into.
CUSTOM, LABEL = "custom", "fxquant_op"


def integer_nodes(variant: Variant) -> list[fx.Node]:
    names = {row.name for row in variant.rows if row.integer_kernel}
    nodes = variant.program.graph.nodes if variant.program else ()
    return [node for node in nodes if call_facts(node).name in names]


def integer_direct_layers(parts: Parts) -> Iterator[IntegerLayer]:
    """Those of the weights that Python forwards use."""
    for weight in parts.weights.all():
        layer = parts.store.direct_layer(weight.name)
        quantizer = parts.store.quantizer(f"{weight.name}.input")
        if layer is None or layer.layout.kind not in parts.interception.integer_kinds:
            continue
        bits = quantizer.format.dtype.bits if isinstance(quantizer, FixedQuantizer) else None
        if layer.dynamic_input or (bits and bits <= parts.target.kernel_activation_bits):
            yield layer


def label_when_captured(model: nn.Module) -> None:
    """Changes ``model``, which must be a copy."""
    parts = parts_of(model, "export")
    for region in parts.regions.values():
        for variant in region.variants:
            if variant.program and (nodes := set(integer_nodes(variant))):
                variant.program = with_op_hooks(variant.program, nodes, _begin, _end)
    for layer in integer_direct_layers(parts):
        layer.register_forward_pre_hook(lambda own, _: _begin(own.name))
        layer.register_forward_hook(_end)


def _begin(name: str) -> None:
    meta = traceback.get_current_meta()
    meta[CUSTOM] = meta.get(CUSTOM, {}) | {LABEL: name}


def _end(*_: object) -> None:
    """Torch keeps entries of its own there, as inside a checkpointed function."""
    meta = traceback.get_current_meta()
    if rest := {key: value for key, value in meta.pop(CUSTOM, {}).items() if key != LABEL}:
        meta[CUSTOM] = rest
