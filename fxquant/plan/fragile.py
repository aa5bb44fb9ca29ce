"""Keeps in float the ops whose values cannot bear one range of 8 bits."""

from collections.abc import Iterator, Mapping

from torch import fx

from fxquant.ir.facts import facts, is_constant, op_of
from fxquant.ir.op import MOVEMENT, PLUMBING, WEIGHTED
from fxquant.ir.reasons import Reason, ReasonCode
from fxquant.plan.context import Context
from fxquant.plan.units import Role, Unit

_LOGS = ("log", "log2", "log10")
_RECIPROCALS = ("rsqrt", "reciprocal")
_MAGNITUDES = ("square", "abs", "pow", "sqrt", "hypot")
_REDUCTIONS = ("mean", "sum", "var", "std", "norm", "global_avg_pool", "avg_pool", "amax")
_TRANSPARENT = MOVEMENT | PLUMBING | {"cast", "clone"}
# Small values stay small through these, so their relative error goes on.
_PROPORTIONAL = _TRANSPARENT | {*_MAGNITUDES, "add", "mul", "div", "clamp", "relu", "matmul"}
_GATES = ("silu", "gelu", "mish")
_SAFE_FLOOR = 0.01  # with so much added, a log or a divisor is no longer steep
Found = Iterator[tuple[fx.Node, ReasonCode]]


def spare(
    graph: fx.Graph, units: Mapping[fx.Node, Unit], context: Context, is_training: bool
) -> None:
    """Training simulates what is deployed, so the log in a loss spares nothing that eval rounds."""
    for node, code in (*_before_steep_ops(graph), *_products(graph)):
        unit = units.get(node)
        if unit is None or unit.role in (Role.FLOAT, Role.PASSTHROUGH):
            continue
        name = facts(unit.main).name
        is_layer = op_of(unit.main).kind in WEIGHTED
        is_asked_for = unit.role is Role.LAYER and not is_layer  # by the user's pattern or rule
        if is_asked_for or (is_layer and code is not ReasonCode.FEEDS_LOG):
            continue
        is_rounded = is_layer or f"{facts(unit.last).name}.output" in context.planned
        if is_training and is_rounded and name not in context.spared:
            continue
        unit.role, unit.reason, unit.folds = Role.FLOAT, Reason.of(code), {}
        if is_layer:
            context.spared |= {name}


def _before_steep_ops(graph: fx.Graph) -> Found:
    """A mean evens rounding errors out. Only what it sums is spared then, and no layer."""
    seen: set[tuple[fx.Node, ReasonCode, bool]] = set()
    pending = [(value, code, False) for node in graph.nodes for value, code in _steep_inputs(node)]
    while pending:
        node, code, is_averaged = step = pending.pop()
        if step in seen or is_constant(node) or _has_floor(node):
            continue
        seen.add(step)
        op = op_of(node)
        operands = [value for value in op.inputs if isinstance(value, fx.Node)]
        if op.kind in WEIGHTED:
            if is_averaged:
                continue
            operands = operands if _is_magnitude(operands[0]) else []  # as for a mel filter bank
        elif (is_averaged and _is_magnitude(node)) or (
            op.kind not in _PROPORTIONAL and op.kind not in _REDUCTIONS
        ):
            operands = []
        elif is_averaged and op.kind not in _TRANSPARENT:
            continue
        elif op.kind in ("add", "mul") and not _is_magnitude(node):
            # Or it would run up a whole residual stream.
            operands = operands if sum(not is_constant(each) for each in operands) == 1 else []
        yield node, code
        pending += [(value, code, is_averaged or op.kind in _REDUCTIONS) for value in operands]


def _steep_inputs(node: fx.Node) -> Found:
    op = op_of(node)
    value = op.inputs[-1 if op.kind == "div" else 0] if op.inputs else None
    if isinstance(value, fx.Node) and not op.opaque:
        if op.kind in _LOGS:
            yield value, ReasonCode.FEEDS_LOG
        elif op.kind == "div" or _is_reciprocal(node):
            yield value, ReasonCode.FEEDS_DIVISOR


def _has_floor(node: fx.Node) -> bool:
    op = op_of(node)
    floors = op.inputs if op.kind == "add" else [op.options.get("min")] * (op.kind == "clamp")
    return any(isinstance(floor, int | float) and floor >= _SAFE_FLOOR for floor in floors)


def _is_reciprocal(node: fx.Node) -> bool:
    op = op_of(node)
    if op.kind == "pow":
        return isinstance(op.inputs[-1], int | float) and op.inputs[-1] < 0
    is_inverse = op.kind == "div" and isinstance(op.inputs[0], int | float)
    return is_inverse or op.kind in _RECIPROCALS


def _is_magnitude(node: fx.Node) -> bool:
    op = op_of(node := _source(node))
    operands = [value for value in op.inputs if isinstance(value, fx.Node)]
    if op.kind == "add":
        return all(op_of(_source(v)).kind != "add" and _is_magnitude(v) for v in operands)
    is_square = op.kind == "mul" and len(operands) == 2 and operands[0] is operands[1]
    return is_square or op.kind in _MAGNITUDES


def _source(node: fx.Node) -> fx.Node:
    while op_of(node).kind in _TRANSPARENT - PLUMBING and isinstance(
        op_of(node).inputs[0], fx.Node
    ):
        node = op_of(node).inputs[0]
    return node


def _products(graph: fx.Graph) -> Found:
    for node in graph.nodes:
        op = op_of(node)
        if op.kind != "mul" or not all(isinstance(value, fx.Node) for value in op.inputs):
            continue
        sources = list(map(_source, op.inputs))
        if any(map(_is_reciprocal, sources)):
            yield node, ReasonCode.APPLIES_NORM
        for gate, other in (sources, sources[::-1]) if len(sources) == 2 else ():
            if op_of(gate).kind in _GATES and _is_linear(op_of(gate).inputs[0], other):
                yield from ((each, ReasonCode.GATED_UNIT) for each in (gate, node))


def _is_linear(*values: fx.Node) -> bool:
    sources = map(_source, values)
    return all(op_of(each).kind == "linear" or facts(each).holds_weights for each in sources)
