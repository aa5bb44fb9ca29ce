"""Where each value comes from and where it goes, as far as quantization cares."""

import itertools
from typing import Any

from torch import fx

from fxquant.ir import blocks
from fxquant.ir.facts import data_users, facts, is_constant, op_of
from fxquant.ir.op import WEIGHTED
from fxquant.ir.value_type import ValueType
from fxquant.plan.context import Context
from fxquant.plan.eligibility import is_float
from fxquant.plan.units import Role, Unit

_CARRIERS = (Role.PASSTHROUGH, Role.UNARY, Role.ARITHMETIC)


class Flow:
    """Input transforms come before every layer, and decoding and losses after: all stay float."""

    def __init__(self, graph: fx.Graph, units: dict[fx.Node, Unit], context: Context) -> None:
        self.activations: set[fx.Node] = set()  # float values that come from a layer
        self.before_layer: set[fx.Node] = set()
        self.wanted: set[fx.Node] = set()  # an integer kernel takes them, with no float op between
        self.leaving: set[fx.Node] = set()  # they leave the graph, with no float op between
        has_loops = any(node.target is blocks.begin_loop for node in graph.nodes)
        passes = range(2 if has_loops else 1)  # the second sees what goes back to a loop's top
        for _, node in itertools.product(passes, graph.nodes):
            if self._comes_from_layer(node) and is_float(node, context):
                self.activations.add(node)
        for _, node in itertools.product(passes, reversed(graph.nodes)):
            head: Any = node.args[1:] if node.target is blocks.carry else ()
            for user in (*data_users(node), *head):
                self._inherit(node, user, units.get(user))

    def _comes_from_layer(self, node: fx.Node) -> bool:
        op = op_of(node)
        if is_constant(node) or op.kind.endswith("_like") or op.kind.startswith("new_"):
            return False
        if op.kind in WEIGHTED or facts(node).holds_weights:
            return True
        operands = [*node.all_input_nodes, *blocks.carried_back(node)]
        if op.kind in ("cast", "reshape", "expand", "carry"):
            operands = list(op.inputs[:1])
        return any(operand in self.activations for operand in operands)

    def _inherit(self, node: fx.Node, user: fx.Node, unit: Unit | None) -> None:
        op = op_of(user)
        if op.kind in WEIGHTED or user in self.before_layer or facts(user).holds_weights:
            self.before_layer.add(node)
        if user.op == "output" or op.opaque or op.kind == "rebuild":
            self.leaving.add(node)
        if unit is None or (user, node) not in unit.inputs():
            return
        if unit.role is Role.LAYER or (unit.role is Role.MATMUL and self.is_inner(unit)):
            self.wanted.add(node)
        elif unit.role in _CARRIERS and (unit.role is not Role.ARITHMETIC or self.is_usable(unit)):
            for values in (self.wanted, self.leaving):
                if unit.last in values:
                    values.add(node)

    def is_usable(self, unit: Unit) -> bool:
        """Its operands are activations, or inputs that a layer takes as well."""
        operands = [value for _, value in unit.inputs()]
        return (
            facts(unit.main).value_type is ValueType.TENSOR
            and any(value in self.activations for value in operands)
            and all(value in self.activations or _feeds_layer(value) for value in operands)
        )

    def is_inner(self, unit: Unit) -> bool:
        return self.is_usable(unit) and unit.last in self.before_layer


def _feeds_layer(node: fx.Node) -> bool:
    kinds = WEIGHTED - {"embedding"}
    return any(op_of(user).kind in kinds and op_of(user).inputs[0] is node for user in node.users)
