"""Finds the channels whose factors calibration may choose, with no op needed to undo them.

A layer divides its output channels by the factors, ops such as ReLU, pooling and a residual add
pass them on, and the next layers multiply their weights by them: cross-layer equalization. Where
no layer comes before, the quantizer itself divides, as in SmoothQuant.
"""

from collections.abc import Collection, Hashable

from networkx.utils import UnionFind
from torch import fx

from fxquant.ir.facts import data_users, facts, is_metadata
from fxquant.plan import channels
from fxquant.plan.channels import Part, Space
from fxquant.plan.data import Channels, Plan
from fxquant.plan.scaling import overwritten


def choose(plan: Plan, graph: fx.Graph, planned: Collection[str]) -> None:
    """An earlier graph has decided for the ``planned`` quantizers."""
    barred: set[Hashable] = set()
    while failed := (search := _Search(plan, graph, barred)).failures(planned):
        barred |= failed
    holders = search.holders()
    for name, space in search.quantizers.items():
        names = tuple(holders[search.groups[part.key]] for part in space.parts)
        plan.smoothed[name] = Channels(space.axis, space.size, names)
    plan.equalized = {node: holders[search.groups[node]] for node in search.writers}


class _Search:
    """Follows the factors from each layer and quantizer that is not ``barred``."""

    def __init__(self, plan: Plan, graph: fx.Graph, barred: Collection[Hashable]) -> None:
        self.plan, self.barred, self.groups = plan, barred, UnionFind()
        self.spaces: dict[fx.Node, Space] = {}
        self.quantizers: dict[str, Space] = {}
        self.writers: list[fx.Node] = []
        self.read: list[Space] = []  # by layers
        self.exposed: list[Space] = []  # to an op that needs the true values
        self.folded = {layer.norm for layer in plan.layers.values()}
        written = overwritten(graph)
        for node in graph.nodes:
            if not is_metadata(node) and (space := self._visit(node)):
                self.spaces[node] = space
                if node in plan.outputs:
                    self.quantizers[plan.outputs[node]] = space
                if facts(node).memory in written:
                    self.exposed.append(space)

    def _visit(self, node: fx.Node) -> Space | None:
        found = ((value, self._operand(node, value)) for value in node.all_input_nodes)
        operands = {value: space for value, space in found if space}
        if node in self.folded:
            return next(iter(operands.values()), None)
        if (layer := self.plan.layers.get(node)) is None:
            if (result := channels.carried(node, operands, self.plan, self._unite)) is None:
                self.exposed += operands.values()
            return result
        for space in operands.values():
            is_read = layer.input_quantizer in self.quantizers and channels.takes(layer, space)
            (self.read if is_read else self.exposed).append(space)
        if node in self.barred or not channels.has_channels(layer):
            return None
        axis, size = channels.written_by(layer)
        if size == 1:  # it may be broadcast over any number of channels
            return None
        self.writers.append(node)
        return Space((Part(node, size),), axis)

    def _operand(self, node: fx.Node, value: fx.Node) -> Space | None:
        edge, space = self.plan.edges.get(node, {}).get(value), self.spaces.get(value)
        if edge is None or edge.action != "quantize":
            return space
        space = space or self.quantizers.get(edge.quantizer) or self._begun(edge.quantizer, value)
        if space:
            self.quantizers[edge.quantizer] = space
        return space

    def _begun(self, quantizer: str, value: fx.Node) -> Space | None:
        """At a quantizer of float values, by the channels of a layer that reads it."""
        near = [each for user in data_users(value) for each in (user, *user.users)]
        for layer in filter(None, map(self.plan.layers.get, near)):
            if layer.input_quantizer == quantizer and channels.has_channels(layer):
                axis, size = channels.read_by(layer)
                is_usable = size > 1 and quantizer not in self.barred
                return Space((Part(quantizer, size),), axis) if is_usable else None
        return None

    def _unite(self, first: Space, second: Space) -> bool:
        if [part.size for part in first.parts] != [part.size for part in second.parts]:
            return False
        for one, other in zip(first.parts, second.parts, strict=True):
            self.groups.union(one.key, other.key)
        return True

    def holders(self) -> dict[Hashable, str]:
        """For each group, the quantizer that stores its factors: the first that has no others."""
        alone = ((name, s) for name, s in reversed(self.quantizers.items()) if len(s.parts) == 1)
        return {self.groups[space.parts[0].key]: name for name, space in alone}

    def failures(self, planned: Collection[str]) -> set[Hashable]:
        """The layers and quantizers whose factors would have to be undone, or have no use."""

        def groups_in(spaces: Collection[Space]) -> set[Hashable]:
            return {self.groups[part.key] for space in spaces for part in space.parts}

        taken = [space for name, space in self.quantizers.items() if name in planned]
        sound = (groups_in(self.read) & self.holders().keys()) - groups_in(self.exposed + taken)
        keys = {part.key for space in self.quantizers.values() for part in space.parts}
        return {key for key in (*self.writers, *keys) if self.groups[key] not in sound}
