"""Writes a plan's rows, and joins neighbouring float ops into islands."""

import math

import networkx
from torch import fx

from fxquant.ir.op import WEIGHTED, op_of
from fxquant.ir.value_type import ValueType
from fxquant.plan.context import Context
from fxquant.plan.data import Plan, Row, Status
from fxquant.plan.eligibility import is_float
from fxquant.plan.units import Role, Unit, Units

_BOOKKEEPING = {"rebuild", "unpack", "assign", "getattr"}


def fill(
    plan: Plan, graph: fx.Graph, units: Units, statuses: dict[Unit, Status], context: Context
) -> None:
    feeding: dict[fx.Node, list[fx.Node]] = {}
    for node in graph.nodes:
        sources = [found for value in node.all_input_nodes for found in feeding[value]]
        unit = units.of.get(node)
        if unit is None or not _is_shown(node, context):
            feeding[node] = list(dict.fromkeys(sources)) if unit else []
            continue
        feeding[node] = [node]
        row = plan.rows[node] = _row(node, unit, statuses[unit], plan, context)
        row.inputs = list(dict.fromkeys(plan.rows[source].name for source in sources))
        if miss := units.near_misses.get(node):
            is_cause = op_of(node).kind == "batch_norm"
            row.reason = f"{row.reason}; {miss}" if row.reason and not is_cause else miss
        plan.used_patterns.update(filter(None, (unit.pattern, node.meta.get("rewrite"))))
    _mark_islands(plan, context)


def _is_shown(node: fx.Node, context: Context) -> bool:
    """Arithmetic on sizes and integers is left alone, and is of no interest."""
    op = op_of(node)
    if op.opaque:
        return node.op == "call_module" or op.kind != "call"
    holds_tensor = node.meta["sort"] in (ValueType.TENSOR, ValueType.TENSORS) or op.inplace
    holds_tensor |= node.meta["name"] in context.facts and op.kind != "getitem"
    holds_tensor |= all(value.op == "placeholder" for value in node.all_input_nodes) and (
        op.kind in ("add", "mul", "sub", "div")
    )
    return holds_tensor and op.kind not in _BOOKKEEPING and is_float(node, context)


def _row(node: fx.Node, unit: Unit, status: Status, plan: Plan, context: Context) -> Row:
    meta, kind = node.meta, op_of(node).kind
    row = Row(meta["name"], kind, status, unit.pattern or meta.get("rewrite"), unit.reason)
    row.source = meta["origin"].source
    if status == "float" and len(unit.nodes) > 1 and not unit.folds:
        row.pattern = None
    elif len(unit.nodes) > 1:
        row.group = unit.nodes[0].meta["name"]
    row.integer_kernel = status == "quantized" and unit.is_one_kernel
    row.integer_kernel &= unit.role is not Role.WEIGHTS_ONLY
    edges = plan.edges.get(node, {}).values()
    row.quantizers = [edge.quantizer for edge in edges if edge.action != "dequantize"]
    row.quantizers += [plan.outputs[node]] if node in plan.outputs else []
    if kind in WEIGHTED:
        row.weight = meta.get("weight_path")
        row.weight_count = math.prod(meta.get("weight_shape", [0]))
        row.weight_bits = plan.layers[node].format.bits if node in plan.layers else None
    if op_of(node).opaque:
        passed = (value for value in node.all_input_nodes if value.op == "get_attr")
        row.passed_weights = [value.meta["path"] for value in passed]
    if fact := context.facts.get(row.name):
        row.shape, row.macs = fact.shape, fact.macs
    return row


def _mark_islands(plan: Plan, context: Context) -> None:
    by_name = {row.name: row for row in plan.rows.values()}
    neighbours, in_float = networkx.Graph(), set()
    for node, row in plan.rows.items():
        sources = [name for name in row.inputs if name in in_float]
        if (row.status == "float" and not op_of(node).opaque) or (
            row.status == "passthrough" and sources
        ):
            in_float.add(row.name)
            neighbours.add_node(row.name)
            neighbours.add_edges_from((row.name, source) for source in sources)
    order = {name: index for index, name in enumerate(by_name)}
    for island in networkx.connected_components(neighbours):
        first = min(island, key=order.__getitem__)
        for name in island:
            by_name[name].island = first
    crossed = set()
    for user, edges in plan.edges.items():
        for value, edge in edges.items():
            row = plan.rows.get(user if edge.action == "dequantize" else value)  # type: ignore[assignment]
            fact = context.facts.get(value.meta["name"])
            if (
                row
                and row.island
                and fact
                and edge.action != "on_grid"
                and (value, edge) not in crossed
            ):
                crossed.add((value, edge))
                row.boundary_elements += math.prod(fact.shape)
