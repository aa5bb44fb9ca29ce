"""Rewrites a graph's layers to hold integer weights."""

import contextlib
from collections import Counter, defaultdict
from dataclasses import dataclass, replace

import torch
from torch import fx, nn

from fxquant.conversion import factors
from fxquant.conversion.arms import usable_target
from fxquant.errors import ModelError
from fxquant.ir import blocks
from fxquant.ir.facts import call_facts, set_call_facts
from fxquant.layers.integer import IntegerLayer
from fxquant.layers.norm import uses_batch_statistics
from fxquant.layers.weighted import LayerCall
from fxquant.normalize.constants import fetch
from fxquant.prepared.interception import PythonCall
from fxquant.prepared.layer_calls import OPERAND_KEYWORDS, layer_call_at
from fxquant.prepared.program import Program
from fxquant.prepared.region import Region, Variant
from fxquant.prepared.store import INTEGER, QUANTIZE, STORE, Store
from fxquant.spec.rules import Rules
from fxquant.trace import primitives
from fxquant.util.memory import HUGE, trim_heap


@dataclass
class Use:
    """One way in which a graph uses a weight."""

    call: LayerCall
    layer: IntegerLayer


class GraphConverter:
    def __init__(self, store: Store, rules: Rules) -> None:
        self.store, self.rules = store, rules
        self.uses: dict[int, list[Use]] = defaultdict(list)  # by the weight's id
        self.still_read: set[int] = set()  # the ids of tensors and modules that graphs still need
        self.fold_counts = Counter[int]()  # by the BatchNorm's id

    def convert(self, region: Region, variant: Variant) -> None:
        if variant.program is None:
            return
        module, graph, values = region.module, fx.Graph(), dict[fx.Node, fx.Node]()
        restated = blocks.ArmCache[tuple[fx.Node, str], fx.Node]()
        operands: set[fx.Node] = set()
        lost = factors.in_the_way(variant.program.graph, module)
        factors.withdraw_claims(variant, lost)
        for node in variant.program.graph.nodes:
            restated.follow(node)
            inputs = {value: values[value] for value in node.all_input_nodes}
            # Runtimes know an op as integer by the quantizer right before it.
            for index, quantizer in call_facts(node).quantized_inputs:
                if (call_facts(node).name, quantizer) in lost:
                    continue
                value = node.all_input_nodes[index]
                if (value, quantizer) not in restated:
                    restated[value, quantizer] = self._restated(graph, values[value], quantizer)
                inputs[value] = restated[value, quantizer]
            if factors.is_idle(node, module):
                values[node] = inputs[node.all_input_nodes[0]]
                operands.add(inputs[node.all_input_nodes[1]])
                continue
            if call := layer_call_at(node, module):
                options = {k: v for k, v in node.kwargs.items() if k not in OPERAND_KEYWORDS}
                args, options = fx.node.map_arg((node.args[:1], options), inputs.__getitem__)
                values[node] = graph.create_node(
                    "call_module", self._layer(call), args, options, node.name
                )
                operands.update(values[value] for value in _constant_operands(node))
            else:
                values[node] = graph.node_copy(node, inputs.__getitem__)
                if node.op == "call_module":
                    values[node].target = usable_target(str(node.target), self.store)
                    if str(node.target).startswith(f"{STORE}.{QUANTIZE}_"):
                        kwargs = values[node].kwargs
                        values[node].kwargs = {k: v for k, v in kwargs.items() if k != "is_spent"}
            set_call_facts(values[node], replace(call_facts(node), quantized_inputs=()))
        for node in reversed(list(graph.nodes)):
            if node in operands and not node.users:
                graph.erase_node(node)
        self._note_reads(graph, module)
        variant.program = Program(graph)

    def _restated(self, graph: fx.Graph, value: fx.Node, quantizer: str) -> fx.Node:
        quantizer = usable_target(quantizer, self.store)
        if not blocks.is_starred(value):
            return graph.create_node("call_module", quantizer, (value,))
        module = graph.create_node("get_attr", quantizer)
        items = graph.call_function(primitives.each, (module, value.args[0]))
        return graph.call_function(blocks.starred, (items,))

    def _layer(self, call: LayerCall) -> str:
        is_unfoldable = call.norm is not None and uses_batch_statistics(call.norm)
        if is_unfoldable and self.rules.spots_batch_statistics:
            raise ModelError(
                f"The BatchNorm after {call.layer.name} now uses the batch's statistics in eval "
                "mode, so it cannot be folded as was planned. Prepare the model as it is now."
            )

        def build() -> IntegerLayer:
            self.record(Use(call, layer := IntegerLayer(call)))
            return layer

        norm_key = None if call.norm is None else id(call.norm.running_mean)
        key = (
            call.layer.layout,
            norm_key,
            call.input_quantizer and call.input_quantizer.name,
            bool(call.is_smoothed),
            call.equalizer is not None,
        )
        return f"{STORE}.{self.store.provide(INTEGER, call.layer.name, build, *key)}"

    def record(self, use: Use) -> None:
        uses = self.uses[id(use.call.weight)]
        for earlier in uses:  # tied weights stay one tensor
            if torch.equal(earlier.layer.codes, use.layer.codes):
                use.layer.codes = earlier.layer.codes
        uses.append(use)
        if use.call.weight.numel() > HUGE:
            trim_heap()
        self.fold_counts[id(use.call.norm)] += 1

    def _note_reads(self, graph: fx.Graph, module: nn.Module) -> None:
        def is_python(user: fx.Node) -> bool:
            return user.op == "call_module" and isinstance(
                fetch(module, str(user.target)), PythonCall
            )

        for node in graph.nodes:
            needs_values = any(not (is_python(u) or _reads_metadata(u)) for u in node.users)
            if node.op == "call_module" or (node.op == "get_attr" and needs_values):
                with contextlib.suppress(AttributeError):  # the forward itself may assign it first
                    self.still_read.add(id(fetch(module, str(node.target))))
        calls = (fetch(module, str(node.target)) for node in graph.nodes if is_python(node))
        if any(isinstance(call.function, primitives.Builtin) for call in calls):
            self.still_read.update(map(id, module.modules()))  # a break may call any BatchNorm


def _reads_metadata(node: fx.Node) -> bool:
    return node.target is getattr and node.args[1] in ("device", "dtype", "is_cuda")


def _constant_operands(layer: fx.Node) -> set[fx.Node]:
    found: set[fx.Node] = set()
    operands = (*layer.args[1:], *map(layer.kwargs.get, OPERAND_KEYWORDS))
    pending = [operand for operand in operands if isinstance(operand, fx.Node)]
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += node.all_input_nodes
    return found
