"""Writes a plan's rows, and joins neighbouring float ops into islands."""

import math

import networkx
from torch import fx

from fxquant.ir import blocks
from fxquant.ir.facts import facts, is_metadata, op_of
from fxquant.ir.op import PLUMBING, WEIGHTED
from fxquant.ir.reasons import Reason, ReasonCode
from fxquant.ir.rows import Row
from fxquant.ir.value_type import ValueType
from fxquant.plan.context import Context
from fxquant.plan.data import Plan
from fxquant.plan.eligibility import is_float
from fxquant.trace import primitives

_BOOKKEEPING = {"rebuild", "unpack", "assign", "getattr", *PLUMBING}
_SEARCHES = {"argmax", "argmin", "argsort"}


def fill(plan: Plan, graph: fx.Graph, context: Context) -> None:
    feeding: dict[fx.Node, list[fx.Node]] = {}
    for node in graph.nodes:
        sources = [found for value in node.all_input_nodes for found in feeding[value]]
        is_shown = is_float_op(node, context) or _computes_on_floats(node, context)
        if node not in plan.verdicts or not is_shown:
            feeding[node] = list(dict.fromkeys(sources)) if node in plan.verdicts else []
            for head in node.all_input_nodes[1:] if node.target is blocks.carry else ():
                feeding[head] = list(dict.fromkeys(sources))  # for what follows the loop
            continue
        feeding[node] = [node]
        if op_of(node).inplace and isinstance(written := op_of(node).inputs[0], fx.Node):
            feeding[written] = [node]
        row = plan.rows[node] = _row(node, plan, context)
        row.inputs = list(dict.fromkeys(plan.rows[source].name for source in sources))
        plan.used_patterns.update(filter(None, (row.pattern, facts(node).rewritten_by)))
    _mark_islands(plan, context)


def _computes_on_floats(node: fx.Node, context: Context) -> bool:
    """Though it gives complex numbers or indices."""
    op, output = op_of(node), context.example_outputs.get(facts(node).name)
    if op.kind in _SEARCHES:
        return isinstance(op.inputs[0], fx.Node) and is_float(op.inputs[0], context)
    return bool(output and output.dtype.is_complex) and op.kind not in _BOOKKEEPING


def is_float_op(node: fx.Node, context: Context) -> bool:
    """Arithmetic on sizes and integers is left alone, and is of no interest."""
    op = op_of(node)
    if op.opaque:
        return node.op == "call_module" or op.kind != "call" or facts(node).fallback is not None
    if op.kind.startswith("__"):  # such as an exception's traceback
        return False
    if isinstance(node.target, primitives.Builtin) and node.target.function is not sum:
        return False
    holds_tensor = facts(node).value_type in (ValueType.TENSOR, ValueType.TENSORS)
    holds_tensor |= op.inplace and not _is_counting(node)
    holds_tensor |= facts(node).name in context.example_outputs and op.kind != "getitem"
    holds_tensor |= all(value.op == "placeholder" for value in node.all_input_nodes) and (
        op.kind in ("add", "mul", "sub", "div")
    )
    return holds_tensor and op.kind not in _BOOKKEEPING and is_float(node, context)


def _is_counting(node: fx.Node) -> bool:
    """Such as ``self.steps += 1``."""
    step = node.args[-1] if node.target is primitives.inplace else None
    return type(step) is int or (isinstance(step, fx.Node) and is_metadata(step))


def _row(node: fx.Node, plan: Plan, context: Context) -> Row:
    known, kind, verdict = facts(node), op_of(node).kind, plan.verdicts[node]
    row = Row(known.name, kind, verdict.status, verdict.pattern, source=known.origin.source)
    row.explain(verdict.reason)
    if known.fallback is not None:
        row.explain(Reason.of(ReasonCode.BREAK, reason=known.fallback.reason))
    row.group = None if verdict.group is None else facts(verdict.group).name
    row.integer_kernel = verdict.has_integer_kernel
    edges = plan.edges.get(node, {}).values()
    row.quantizers = [edge.quantizer for edge in edges if edge.action != "dequantize"]
    row.quantizers += [plan.outputs[node]] if node in plan.outputs else []
    if kind in WEIGHTED:
        row.weight = known.weight_path
        row.weight_count = math.prod(known.weight_shape or [0])
        row.weight_bits = plan.layers[node].format.bits if node in plan.layers else None
    if op_of(node).opaque:
        passed = (value for value in node.all_input_nodes if value.op == "get_attr")
        row.passed_weights = [facts(value).path for value in passed]
    if output := context.example_outputs.get(row.name):
        is_regular = all(type(size) is int for size in output.shape)  # unlike a nested tensor
        row.shape, row.macs = output.shape if is_regular else None, output.macs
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
            output = context.example_outputs.get(facts(value).name)
            if (
                row
                and row.island
                and output
                and all(type(size) is int for size in output.shape)
                and edge.action != "reuse"
                and (value, edge) not in crossed
            ):
                crossed.add((value, edge))
                row.boundary_elements += math.prod(output.shape)
