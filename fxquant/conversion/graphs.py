"""Rewrites a graph's layers to hold integer weights."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn

from fxquant.layers import norm as batch_norm
from fxquant.layers.integer import IntegerLayer
from fxquant.layers.weighted import Layer
from fxquant.normalize.constants import fetch
from fxquant.runtime.interception import PythonCall
from fxquant.runtime.program import Program
from fxquant.runtime.region import Region, Variant
from fxquant.runtime.store import STORE, Store


@dataclass
class Use:
    """One way in which a graph uses a weight."""

    weight: Tensor
    layer: IntegerLayer
    norm: Any  # that is folded in
    factor: Tensor | None  # by which the fold has scaled each row


class GraphConverter:
    def __init__(self, store: Store) -> None:
        self.store = store
        self.uses: dict[int, list[Use]] = defaultdict(list)  # by the weight's id
        self.still_read: set[int] = set()  # the ids of tensors and modules that graphs still need
        self.fold_counts = Counter[int]()  # by the BatchNorm's id

    def convert(self, region: Region, variant: Variant) -> None:
        if variant.program is None:
            return
        module, graph, values = region.module, fx.Graph(), dict[fx.Node, fx.Node]()
        restated: dict[tuple[fx.Node, str], fx.Node] = {}
        operands: set[fx.Node] = set()
        for node in variant.program.graph.nodes:
            inputs = {value: values[value] for value in node.all_input_nodes}
            # Runtimes know an op as integer by the quantizer right before it.
            for index, quantizer in node.meta.get("grids", ()):
                value = node.all_input_nodes[index]
                if (value, quantizer) not in restated:
                    restated[value, quantizer] = graph.create_node(
                        "call_module", quantizer, (values[value],)
                    )
                inputs[value] = restated[value, quantizer]
            if node.op == "call_module" and isinstance(fetch(module, str(node.target)), Layer):
                options = {k: v for k, v in node.kwargs.items() if k not in ("norm", "grid")}
                args, options = fx.node.map_arg((node.args[:1], options), inputs.__getitem__)
                values[node] = graph.create_node(
                    "call_module", self._layer(node, module), args, options, node.name
                )
                operands.update(values[value] for value in _constant_operands(node))
            else:
                values[node] = graph.node_copy(node, inputs.__getitem__)
            values[node].meta = {"name": node.meta["name"]} if "name" in node.meta else {}
        for node in reversed(list(graph.nodes)):
            if node in operands and not node.users:
                graph.erase_node(node)
        self._note_reads(graph, module)
        variant.program = Program(graph)

    def _layer(self, node: fx.Node, module: nn.Module) -> str:
        source = fetch(module, str(node.target))
        weight, bias, norm, grid = (
            _evaluate(value, module)
            for value in (*node.args[1:], node.kwargs.get("norm"), node.kwargs.get("grid"))
        )
        norm_key = None if norm is None else id(norm.running_mean)

        def build() -> IntegerLayer:
            layer = IntegerLayer(source, weight, bias, norm, grid and grid.scale())
            self.record(
                Use(weight, layer, norm, None if norm is None else batch_norm.factor_of(norm))
            )
            return layer

        key = (source.layout, norm_key, grid and grid.name)
        return f"{STORE}.{self.store.provide('integer', source.name, build, *key)}"

    def record(self, use: Use) -> None:
        uses = self.uses[id(use.weight)]
        for earlier in uses:  # tied weights stay one tensor
            if torch.equal(earlier.layer.codes, use.layer.codes):
                use.layer.codes = earlier.layer.codes
        uses.append(use)
        self.fold_counts[id(use.norm)] += 1

    def _note_reads(self, graph: fx.Graph, module: nn.Module) -> None:
        def is_python(user: fx.Node) -> bool:
            return user.op == "call_module" and isinstance(
                fetch(module, str(user.target)), PythonCall
            )

        for node in graph.nodes:
            if node.op == "call_module" or (
                node.op == "get_attr" and not all(map(is_python, node.users))
            ):
                self.still_read.add(id(fetch(module, str(node.target))))


def _constant_operands(layer: fx.Node) -> set[fx.Node]:
    found: set[fx.Node] = set()
    operands = (*layer.args[1:], layer.kwargs.get("norm"), layer.kwargs.get("grid"))
    pending = [operand for operand in operands if isinstance(operand, fx.Node)]
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += node.all_input_nodes
    return found


def _evaluate(value: Any, module: nn.Module) -> Any:
    """The value of a node that does not depend on the input."""
    if not isinstance(value, fx.Node):
        return value
    args, kwargs = fx.node.map_arg((value.args, value.kwargs), lambda v: _evaluate(v, module))
    if value.op == "get_attr":
        return fetch(module, str(value.target))
    if value.op == "call_method":
        return getattr(args[0], str(value.target))(*args[1:], **kwargs)
    function = fetch(module, value.target) if isinstance(value.target, str) else value.target
    return function(*args, **kwargs)
