"""Places the smoothing factors in one graph, so that it computes the same whatever they are.

A quantizer with factors always rounds divided values. The graph that chose them needs no op for
that. Any other, as for training or after a hook was added, divides and multiplies where it must.
"""

from collections.abc import Hashable, Mapping

from torch import fx

from fxquant.ir.facts import facts, is_metadata, op_of
from fxquant.normalize.aliasing import written_by
from fxquant.plan import channels
from fxquant.plan.channels import Part, Space
from fxquant.plan.data import Channels, Factors, Plan
from fxquant.plan.fusing import clamp_limits


def overwritten(graph: fx.Graph) -> set[Hashable]:
    """The memory that an op or Python code may write to."""
    return {facts(value).memory for node in graph.nodes for value in written_by(node)}


def place(
    plan: Plan, graph: fx.Graph, quantizers: Mapping[str, Channels], writers: Mapping[str, str]
) -> None:
    """``quantizers`` are those with factors, and ``writers`` the layers that divide for one."""
    plan.scaling.quantizers = set(quantizers)
    if quantizers:
        _Placement(plan, quantizers, writers).run(graph)


class _Placement:
    def __init__(
        self, plan: Plan, quantizers: Mapping[str, Channels], writers: Mapping[str, str]
    ) -> None:
        self.plan, self.scaling, self.writers = plan, plan.scaling, writers
        self.quantizers = {
            name: Space(tuple(Part(h, quantizers[h].size) for h in holders or (name,)), axis)
            for name, (axis, _, holders) in quantizers.items()
        }
        self.owners = {space.parts: name for name, space in reversed(self.quantizers.items())}
        self.folded = {layer.norm for layer in plan.layers.values()}
        self.spaces: dict[fx.Node, Space] = {}

    def run(self, graph: fx.Graph) -> None:
        written = overwritten(graph)
        for node in graph.nodes:
            if is_metadata(node):
                continue
            if space := self._result(node):
                self.scaling.results[node] = self._factors(space)
            if name := self.plan.outputs.get(node):
                space = self._rounded(node, name, space)
                if (node, name) in self.scaling.dividing:
                    if clamp_limits(node) != (0, None):  # other limits hold for the true values
                        self.plan.absorbed.discard(node)
                    self._endanger(node, name)
                if factors := self.scaling.restored_for_quantizer.get((node, name)):
                    self._endanger(node, factors.quantizer)
            if space and facts(node).memory in written:  # all its users must see one tensor
                self.scaling.restored_at_once[node] = factors = self._factors(space)
                self._note_use(factors)
            elif space:
                self.spaces[node] = space

    def _factors(self, space: Space) -> Factors:
        return Factors(self.owners[space.parts], space.axis)

    def _result(self, node: fx.Node) -> Space | None:
        found = ((value, self._operand(node, value)) for value in node.all_input_nodes)
        operands = {value: space for value, space in found if space}
        if node in self.folded:
            return next(iter(operands.values()), None)
        if (layer := self.plan.layers.get(node)) is None:
            result = channels.carried(node, operands, self.plan, lambda a, b: a.parts == b.parts)
            if result is not None and result.parts in self.owners:
                return result
            self._restore(node, operands)
            return None
        own = self.quantizers.get(layer.input_quantizer or "")
        space = operands.get(op_of(node).inputs[0])
        if own and space and own.parts == space.parts and channels.takes(layer, space):
            self.scaling.readers.add(node)
        else:
            self._restore(node, operands)
        own = self.quantizers.get(self.writers.get(facts(node).name, ""))
        if not (own and channels.has_channels(layer) and channels.written_by(layer)[1] == own.size):
            return None
        return Space(own.parts, layer.layout.channel_axis)

    def _operand(self, node: fx.Node, value: fx.Node) -> Space | None:
        edge, space = self.plan.edges.get(node, {}).get(value), self.spaces.get(value)
        if edge and edge.action == "quantize":
            return self._rounded(value, edge.quantizer, space)
        if edge and edge.action == "reuse" and edge.quantizer in self.quantizers and not space:
            self._endanger(node, edge.quantizer)
        return space

    def _rounded(self, value: fx.Node, quantizer: str, space: Space | None) -> Space | None:
        own = self.quantizers.get(quantizer)
        if space and own and space[:2] == own[:2]:
            return space
        if space:
            self.scaling.restored_for_quantizer[value, quantizer] = factors = self._factors(space)
            self._note_use(factors)
        if own:
            self.scaling.dividing[value, quantizer] = own.axis
        return own

    def _restore(self, node: fx.Node, operands: Mapping[fx.Node, Space]) -> None:
        for value, space in operands.items():
            self.scaling.restored_for_op[node, value] = factors = self._factors(space)
            self._note_use(factors)
            edge = self.plan.edges.get(node, {}).get(value)
            self._endanger(node, edge.quantizer if edge else factors.quantizer)

    def _note_use(self, factors: Factors) -> None:
        """Conversion drops the op that undoes them, if there turn out to be none."""
        self.scaling.endangered.append(("", factors.quantizer, False))

    def _endanger(self, node: fx.Node, quantizer: str) -> None:
        if node in self.plan.verdicts and self.plan.verdicts[node].status != "float":
            is_integer = self.plan.verdicts[node].has_integer_kernel
            self.scaling.endangered.append((facts(node).name, quantizer, is_integer))
