"""A plan as plain data, so that a stored file keeps its decisions when the planner changes."""

import hashlib
import json
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from fxquant.ir.facts import facts, is_metadata, op_of
from fxquant.ir.op import COMMUTATIVE, IDLE_IN_EVAL
from fxquant.ir.reasons import Reason, ReasonCode
from fxquant.plan.data import Channels, Edge, LayerPlan, Plan, Verdict
from fxquant.spec.formats import ActivationFormat, WeightFormat
from fxquant.spec.layout import Layout

PlanRecord = list[list[Any]]  # the lists in `encode`, as JSON has them
# An op's name, its kind and its literal arguments, which tell one architecture from another.
Operation = tuple[str, str, dict[str, object]]


@dataclass
class Decisions:
    """All that preparation has decided, from which it can make the same model again."""

    rules: int
    python: list[str] = field(default_factory=list)  # the forwards that are not traced
    called: list[str] = field(default_factory=list)  # the forwards that have graphs of their own
    plans: dict[str, PlanRecord] = field(default_factory=dict)  # by graph key

    def agree_with(self, stored: "Decisions") -> bool:
        """Whether a model that is made by these would run as one that is made by ``stored``."""
        return (
            self.rules == stored.rules
            and set(stored.python) <= set(self.python)
            and all(self.plans.get(key, plan) == plan for key, plan in stored.plans.items())
        )


def operation_of(node: fx.Node) -> Operation:
    op = op_of(node)
    arguments = {str(index): value for index, value in enumerate(op.inputs)} | op.options
    # A check holds the path of its source file.
    literals = {} if is_metadata(node) else {k: plain(v) for k, v in arguments.items()}
    return facts(node).name, op.kind, {k: v for k, v in literals.items() if v is not None}


def wired_operation_of(node: fx.Node) -> Operation:
    """With where each operand comes from, and with the options that are None."""
    name, kind, literals = operation_of(node)
    op = op_of(node)
    operands: list[fx.Node] = []
    fx.node.map_arg((op.inputs, op.options), operands.append)
    sources = list(map(_source_of, operands))
    wiring = {"operands": sorted(sources) if kind in COMMUTATIVE else sources}
    unset = {key: "None" for key, value in op.options.items() if value is None}
    return name, kind, unset | literals | wiring


def _source_of(node: fx.Node) -> str:
    while op_of(node).kind in IDLE_IN_EVAL and node.all_input_nodes:
        node = node.all_input_nodes[0]
    if node.op == "placeholder":
        return f"argument {node.graph.find_nodes(op='placeholder').index(node)}"
    return str(node.target) if node.op == "get_attr" else facts(node).name


def plain(value: object) -> object:
    """A literal argument as JSON has it, with one number for equal sides. None for any other."""
    if isinstance(value, slice):
        return [plain(end) for end in (value.start, value.stop, value.step)]
    if isinstance(value, list | tuple):
        items = [plain(item) for item in value]
        return items[0] if items and items == items[:1] * len(items) else items
    if isinstance(value, torch.dtype):
        return str(value)
    return value if type(value) in (bool, int, float, str) else None


def key_of(graph: fx.Graph) -> str:
    """Equal for graphs that one plan fits. The nodes have their stems for names."""
    index = {node: i for i, node in enumerate(graph.nodes)}
    nodes = [(operation_of(n), [index[value] for value in n.all_input_nodes]) for n in index]
    return hashlib.sha256(json.dumps(nodes).encode()).hexdigest()[:12]


def layout_of(layer: fx.Node) -> Layout:
    op = op_of(layer)
    return Layout(op.kind, op.options.get("groups", 1), op.options.get("transposed", False))


def numbers_in(record: PlanRecord) -> dict[int, int]:
    """The numbers that tell namesakes apart, by node index. Any other node's is zero."""
    return dict(record[0])


def encode(plan: Plan, graph: fx.Graph) -> PlanRecord:
    """Nodes and quantizers go by their index."""
    at: dict[fx.Node | str | None, int | None] = {node: i for i, node in enumerate(graph.nodes)}
    at |= {name: i for i, name in enumerate(plan.quantizers)} | {None: None}
    return [
        [[at[node], facts(node).number] for node in graph.nodes if facts(node).number],
        [[name, each.to_list()] for name, each in plan.quantizers.items()],
        [
            [at[node], v.status, v.has_integer_kernel, v.pattern, at[v.group]]
            for node, v in plan.verdicts.items()
        ],
        [
            [at[user], at[value], edge.action, at[edge.quantizer]]
            for user, edges in plan.edges.items()
            for value, edge in edges.items()
        ],
        [
            [at[node], layer.format.to_list(), at[layer.norm], at[layer.input_quantizer]]
            for node, layer in plan.layers.items()
        ],
        [
            [at[name], axis, size, *(at[holder] for holder in holders)]
            for name, (axis, size, holders) in plan.smoothed.items()
        ],
        *(
            [[at[node], at[name]] for node, name in table.items()]
            for table in (plan.outputs, plan.gates, plan.equalized)
        ),
        *([at[n] for n in graph.nodes if n in nodes] for nodes in (plan.absorbed, plan.arithmetic)),
    ]


def decode(record: PlanRecord, graph: fx.Graph, today: Plan) -> Plan:
    """The stored plan. Its reasons are those of ``today``, wherever the two agree."""
    _, quantizers, verdicts, edges, layers, smoothed, *tables, absorbed, arithmetic = record
    plan = Plan(quantizers={name: ActivationFormat.from_list(data) for name, data in quantizers})
    nodes, names = dict(enumerate(graph.nodes)), dict(enumerate(plan.quantizers))
    for index, status, has_integer_kernel, pattern, group in verdicts:
        reason = None if has_integer_kernel else Reason.of(ReasonCode.STORED_DECISION)
        stored = Verdict(status, has_integer_kernel, pattern, nodes.get(group), reason)
        current = today.verdicts.get(nodes[index])
        plan.verdicts[nodes[index]] = current if current and current == stored else stored
    for user, value, action, name in edges:
        plan.edges.setdefault(nodes[user], {})[nodes[value]] = Edge(action, names[name])
    for index, data, norm, name in layers:
        node, weights = nodes[index], WeightFormat.from_list(data)
        shape = facts(node).weight_shape or ()
        plan.layers[node] = LayerPlan(
            layout_of(node), weights, nodes.get(norm), names.get(name), shape
        )
    for name, axis, size, *holders in smoothed:
        plan.smoothed[names[name]] = Channels(axis, size, tuple(names[each] for each in holders))
    plan.outputs, plan.gates, plan.equalized = (
        {nodes[node]: names[name] for node, name in table} for table in tables
    )
    plan.absorbed, plan.arithmetic = ({nodes[i] for i in part} for part in (absorbed, arithmetic))
    return plan
