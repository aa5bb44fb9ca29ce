"""Finds, for the ops in the graphs of a part, the same ops in the graphs of the whole model.

Names will not do: they count an op's namesakes, and those differ. So it starts from the layers
with weights, and follows the data from there in both directions.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator

from torch import fx, nn

from fxquant.ir.facts import call_facts
from fxquant.layers.integer import FixedQuantizer, IntegerLayer
from fxquant.layers.ops import Dequantize, Unsmooth
from fxquant.prepared.parts import Parts
from fxquant.prepared.store import STORE
from fxquant.util.torch_private import child_table

_NO_EFFECT = ("identity", "dropout")


def weight_of(layer: IntegerLayer) -> str:
    """Its name, without the number of the call."""
    return layer.name.partition(":")[0]


class Flow:
    """A converted model's ops, seen through the quantizers between them."""

    def __init__(self, parts: Parts) -> None:
        variants = (v for region in parts.regions.values() for v in region.variants)
        self.nodes = [node for v in variants if v.program for node in v.program.graph.nodes]
        self.store = child_table(parts.store)
        self.ops = [n for n in self.nodes if n.op.startswith("call_") and not self.is_link(n)]
        self.users: dict[fx.Node, list[fx.Node]] = defaultdict(list)
        for op in self.ops:
            for source in self.sources(op):
                self.users[source].append(op)

    def module(self, node: fx.Node) -> nn.Module | None:
        """If the node calls one of ours."""
        home, _, name = str(node.target).partition(".")
        return self.store.get(name) if node.op == "call_module" and home == STORE else None

    def is_link(self, node: fx.Node) -> bool:
        is_ours = isinstance(self.module(node), FixedQuantizer | Dequantize | Unsmooth)
        return is_ours or call_facts(node).kind in _NO_EFFECT

    def sources(self, op: fx.Node) -> list[fx.Node]:
        return [self._links(value)[-1] for value in operands_of(op)]

    def _links(self, value: fx.Node) -> list[fx.Node]:
        """From a value back to the op that made it."""
        return [value, *self._links(value.all_input_nodes[0])] if self.is_link(value) else [value]

    def quantizers_before(self, op: fx.Node) -> Iterator[FixedQuantizer | None]:
        """For each operand, the last one that has rounded it."""
        for value in operands_of(op):
            modules = map(self.module, self._links(value))
            yield next((each for each in modules if isinstance(each, FixedQuantizer)), None)

    def quantizer_after(self, op: fx.Node) -> FixedQuantizer | None:
        found = [each for each in map(self.module, op.users) if isinstance(each, FixedQuantizer)]
        return min(found, key=lambda each: not each.name.endswith(".output"), default=None)

    def clamp_after(self, op: fx.Node) -> object:
        """The limits of a ReLU or its kin that has become part of the op's quantizer."""
        return next((user.kwargs["clamp"] for user in op.users if "clamp" in user.kwargs), None)


def operands_of(op: fx.Node) -> list[fx.Node]:
    found: list[fx.Node] = []
    fx.map_arg((op.args, op.kwargs), found.append)
    return [value for value in found if value.op != "get_attr"]


def counterparts(part: Flow, whole: Flow, renamed: Callable[[str], str]) -> dict[fx.Node, fx.Node]:
    """``renamed`` gives the name that a weight of the part has in the whole."""

    def kind(flow: Flow, op: fx.Node) -> tuple[str | None, str]:
        layer = flow.module(op)
        name = weight_of(layer) if isinstance(layer, IntegerLayer) else ""
        return call_facts(op).kind, renamed(name) if name and flow is part else name

    by_kind: dict[tuple[str | None, str], list[fx.Node]] = defaultdict(list)
    for op in whole.ops:
        by_kind[kind(whole, op)].append(op)
    found: dict[fx.Node, fx.Node] = {}
    taken: set[tuple[fx.Graph, fx.Node]] = set()

    def pair(op: fx.Node, candidates: list[fx.Node]) -> None:
        alike = [each for each in candidates if kind(whole, each) == kind(part, op)]
        if alike:
            found[op] = next((each for each in alike if (op.graph, each) not in taken), alike[0])
            taken.add((op.graph, found[op]))

    for op in part.ops:
        known = {i: found[source] for i, source in enumerate(part.sources(op)) if source in found}
        users = next((whole.users[source] for source in known.values()), [])
        pair(op, [u for u in users if known.items() <= dict(enumerate(whole.sources(u))).items()])
        if op not in found and kind(part, op)[1]:
            pair(op, by_kind[kind(part, op)])
    for op in reversed(part.ops):  # for what comes before the first layer
        others = whole.sources(found[op]) if op in found else []
        for source, other in zip(part.sources(op), others, strict=False):
            if source not in found and source.op.startswith("call_"):
                pair(source, [other])
    return found
