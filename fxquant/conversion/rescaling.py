"""Gives the values of an extracted part the smoothing factors that the whole's layers expect.

The part was planned without factors, and then took the whole's quantizers and layers. A factor
that comes from outside it, or leaves it, now costs an op.
"""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import fx

from fxquant.conversion.counterparts import Flow, operands_of
from fxquant.ir.facts import call_facts
from fxquant.layers.integer import FixedQuantizer, IntegerLayer
from fxquant.layers.ops import Dequantize, Unsmooth
from fxquant.prepared.program import Program
from fxquant.prepared.store import STORE, Store
from fxquant.util.copying import structural_copy


class _Divided(NamedTuple):
    quantizer: FixedQuantizer  # of the whole
    axis: int


def _are_equal(one: _Divided | None, other: _Divided | None) -> bool:
    if one is None or other is None:
        return one is other
    first, second = one.quantizer.smoothing, other.quantizer.smoothing
    return one.axis == other.axis and torch.equal(first, second)  # type: ignore[arg-type]


class Rescaler:
    """``pairs`` has the whole's op for an op of the part."""

    def __init__(
        self, store: Store, part: Flow, whole: Flow, pairs: Mapping[fx.Node, fx.Node]
    ) -> None:
        self.store, self.part, self.whole, self.pairs = store, part, whole, pairs
        self.known: dict[fx.Node, _Divided | None] = {}  # for the values of both
        self.by_name: dict[str, _Divided | None] = {}  # what each of the whole's quantizers rounds
        self.calls: dict[str, fx.Node] = {}  # of each of its layers
        self.restored: dict[fx.Node, fx.Node] = {}
        for node in whole.nodes:
            self.known[node] = self._in_whole(node)

    def _in_whole(self, node: fx.Node) -> _Divided | None:
        module, first = self.whole.module(node), next(iter(operands_of(node)), None)
        before = None if first is None else self.known.get(first)
        if isinstance(module, FixedQuantizer):
            axis = node.kwargs.get("channel_axis") or (before and before.axis)
            has_factors = isinstance(axis, int) and module.smoothing is not None
            found = _Divided(module, axis) if has_factors else None  # type: ignore[arg-type]
            return self.by_name.setdefault(module.name, found)
        if isinstance(module, Dequantize):
            return before
        if isinstance(module, IntegerLayer):
            self.calls.setdefault(module.name, node)
        if (factors := call_facts(node).factors) is None:
            return None
        quantizer = self.whole.store.get(factors[0].removeprefix(f"{STORE}."))
        has_factors = isinstance(quantizer, FixedQuantizer) and quantizer.smoothing is not None
        return _Divided(quantizer, factors[1]) if has_factors else None  # type: ignore[arg-type]

    def rescaled(self, program: Program) -> Program:
        for node in list(program.graph.nodes):
            if not _reads_only_sizes(node):
                self.known[node] = self._adapt(node)
        return Program(program.graph)

    def _adapt(self, node: fx.Node) -> _Divided | None:
        module, operands = self.part.module(node), operands_of(node)
        if isinstance(module, FixedQuantizer):
            return self._adapt_quantizer(node, self.by_name.get(module.name))
        if self.part.is_link(node):
            return self.known.get(operands[0])
        other = self.pairs.get(node)
        if isinstance(module, IntegerLayer):
            other = other or self.calls.get(module.name)
        wanted = [] if other is None else [self.known[value] for value in operands_of(other)]
        given = [self.known.get(value) for value in operands]
        if other and len(wanted) == len(given) and all(map(_are_equal, wanted, given)):
            return self.known[other]
        for value in operands:
            self._restore(node, value)
        return self.known[other] if other and isinstance(module, IntegerLayer) else None

    def _adapt_quantizer(self, node: fx.Node, wanted: _Divided | None) -> _Divided | None:
        options = {key: value for key, value in node.kwargs.items() if key != "channel_axis"}
        if not _are_equal(wanted, self.known.get(value := operands_of(node)[0])):
            self._restore(node, value)
            if wanted is not None:
                options["channel_axis"] = wanted.axis
                if (limits := options.get("clamp")) not in (None, (0, None)):
                    with node.graph.inserting_before(node):  # they hold for the true values
                        clamp = node.graph.call_function(torch.clamp, (node.args[0], *limits))  # type: ignore[misc]
                    node.args, options["clamp"] = (clamp,), None
        node.kwargs = options
        return wanted

    def _restore(self, user: fx.Node, value: fx.Node) -> None:
        if (divided := self.known.get(value)) is None:
            return
        if value not in self.restored:
            quantizer, graph = divided.quantizer, value.graph
            holder = self.store.provide(
                "factors", quantizer.name, lambda: structural_copy(quantizer)
            )
            target = self.store.provide("unsmooth", "", Unsmooth)
            with graph.inserting_before(value.next):
                factors = graph.create_node("get_attr", f"{STORE}.{holder}")
                args = value, factors, divided.axis
                self.restored[value] = graph.create_node("call_module", f"{STORE}.{target}", args)
        user.replace_input_with(value, self.restored[value])


def _reads_only_sizes(node: fx.Node) -> bool:
    is_attribute = node.target is getattr and node.args[1] in ("shape", "ndim", "dtype", "device")
    return is_attribute or node.target in ("size", "dim", "numel")
