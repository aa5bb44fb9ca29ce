"""Reads the layers of a rewritten graph, with their operands, without running it."""

from collections.abc import Iterable, Iterator

from torch import fx, nn

from fxquant.ir.facts import call_facts
from fxquant.layers.quantizer import Quantizer
from fxquant.layers.weighted import Layer, LayerCall
from fxquant.normalize.constants import evaluate, fetch
from fxquant.prepared.region import Region

OPERAND_KEYWORDS = ("norm", "input_quantizer", "is_smoothed", "equalizer")


def layer_call_at(node: fx.Node, module: nn.Module) -> LayerCall | None:
    layer = fetch(module, str(node.target)) if node.op == "call_module" else None
    if not isinstance(layer, Layer):
        return None
    operands = (*node.args[1:], *map(node.kwargs.get, OPERAND_KEYWORDS))
    return LayerCall(layer, *(evaluate(operand, module) for operand in operands))


def costly_to_smooth(regions: Iterable[Region]) -> set[Quantizer]:
    """Those whose factors would cost some graph for eval mode an integer kernel."""
    found = set()
    for region in regions:
        for variant in region.variants:
            if variant.program is not None and variant.guards.fit_model():
                endangered = call_facts(variant.program.graph.output_node()).endangered
                found |= {fetch(region.module, q) for _, q, is_integer in endangered if is_integer}
    return found


def eval_layer_calls(regions: Iterable[Region]) -> Iterator[LayerCall]:
    """One for each layer that a graph for eval mode has."""
    seen = set()
    for region in regions:
        for variant in region.variants:
            if variant.program is None or variant.guards.are_for_training():
                continue
            if not (region.module.training or variant.guards.fit_model()):  # it is outdated
                continue
            for node in variant.program.graph.nodes:
                if node.target not in seen and (call := layer_call_at(node, region.module)):
                    seen.add(node.target)
                    yield call


def built_in_factors(regions: Iterable[Region]) -> set[str]:
    """The paths of the quantizers whose converted graphs depend on whether they have factors."""
    programs = (variant.program for region in regions for variant in region.variants)
    outputs = (program.graph.output_node() for program in programs if program is not None)
    return {quantizer for node in outputs for _, quantizer, _ in call_facts(node).endangered}
