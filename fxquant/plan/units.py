"""Splits a graph into units, fused groups and single ops, and says what each could become."""

import enum
from dataclasses import dataclass, field, replace

from torch import fx, nn

from fxquant.ir.facts import data_users, facts, is_constant, is_metadata, op_of
from fxquant.ir.op import ARITHMETIC, PLUMBING, WEIGHTED
from fxquant.ir.reasons import Reason, ReasonCode
from fxquant.match.matcher import find
from fxquant.plan.context import Context
from fxquant.plan.eligibility import obstacle
from fxquant.plan.fusing import Fusing, main_node
from fxquant.plan.records import layout_of
from fxquant.spec.config import Precision
from fxquant.spec.kernels import float_input_reason, too_wide_reason
from fxquant.spec.targets import OpSupport


class Role(enum.Enum):
    LAYER = enum.auto()  # quantized wherever it stands: weighted ops, users' fusions and rules
    WEIGHTS_ONLY = enum.auto()
    ARITHMETIC = enum.auto()  # quantized where that saves a trip through float
    MATMUL = enum.auto()
    UNARY = enum.auto()  # quantized if its input already is
    PASSTHROUGH = enum.auto()
    FLOAT = enum.auto()


@dataclass(eq=False)
class Unit:
    nodes: list[fx.Node]
    role: Role
    support: OpSupport
    precision: Precision | None
    pattern: str | None = None
    reason: Reason | None = None
    folds: dict[fx.Node, fx.Node] = field(default_factory=dict)
    is_one_kernel: bool = True
    rounds_own_input: bool = False  # of weights only: the kernel is an integer one all the same

    @property
    def main(self) -> fx.Node:
        return main_node(self.nodes)

    @property
    def last(self) -> fx.Node:
        return self.nodes[-1]

    def inputs(self) -> list[tuple[fx.Node, fx.Node]]:
        """The activations that enter the unit, each with the node that takes it."""
        only_first = self.role in (Role.PASSTHROUGH, Role.UNARY)
        only_first &= op_of(self.last).kind != "merge"
        return [
            (node, value)
            for node in self.nodes
            if op_of(node).kind != "embedding"
            for value in op_of(node).inputs[: 1 if only_first else None]
            if not (is_constant(value) or is_metadata(value) or value in self.nodes)
        ]


@dataclass
class Units:
    of: dict[fx.Node, Unit]
    near_misses: dict[fx.Node, Reason]


def split(graph: fx.Graph, module: nn.Module, context: Context) -> Units:
    fusing = Fusing(graph, module, context)
    found = find(graph, module, context.library.fusions(), context.rules, fusing.veto)
    units: dict[fx.Node, Unit] = {}
    for match in found.matches:
        unit = _single(main_node(match.nodes), module, context)
        unit.nodes, unit.pattern = match.nodes, match.pattern.name
        unit.folds = fusing.folds(match.nodes)
        missing = fusing.missing_kernel(match.nodes, match.pattern.name)
        if missing or match.pattern.name in context.target.kernels:
            _force(unit, missing)
        units.update(dict.fromkeys(match.nodes, unit))
    near_misses = {}
    # The smallest miss is the nearest: it says what kept an op from joining its neighbour.
    for match, reason in sorted(found.misses, key=lambda miss: -len(miss[0].nodes)):
        # What the target lacks is said once, and what the model's code prevents at each op.
        for node in match.nodes[-1:] if reason.code is ReasonCode.NO_FUSED_KERNEL else match.nodes:
            if node not in units:
                near_misses[node] = Reason.of(
                    ReasonCode.NOT_FUSED, pattern=match.pattern.name, reason=reason.text
                )
    for node in graph.nodes:
        is_work = node.op.startswith("call_") and not (is_constant(node) or is_metadata(node))
        if is_work and node not in units:
            units[node] = _single(node, module, context)
    for unit in dict.fromkeys(units.values()):
        _mind_width(unit, context)
    return Units(units, near_misses)


def _force(unit: Unit, missing_kernel: Reason | None) -> None:
    """The user asked for quantizers around these ops and none inside, whatever the target has."""
    if unit.precision is not None and unit.precision.has_static_activations:
        unit.role, unit.support, unit.is_one_kernel = Role.LAYER, OpSupport(), not missing_kernel
        unit.reason = missing_kernel and Reason.of(
            ReasonCode.FLOAT_BETWEEN_QUANTIZERS, reason=missing_kernel.text
        )


def _mind_width(unit: Unit, context: Context) -> None:
    """With activations too wide for the kernels, only layers keep their quantizers."""
    bits = None if unit.precision is None else unit.precision.activation_bits
    lack = too_wide_reason(bits, context.target)
    if lack and unit.role is Role.LAYER:
        unit.is_one_kernel = False
        unit.reason = Reason.of(ReasonCode.FLOAT_BETWEEN_QUANTIZERS, reason=lack.text)
    elif lack and unit.role in (Role.ARITHMETIC, Role.MATMUL, Role.UNARY):
        unit.role, unit.reason = Role.FLOAT, lack


def _cuts_patches(node: fx.Node, context: Context) -> bool:
    """A norm usually follows, which would magnify the rounding of a patch with little contrast."""
    size, options = list(facts(node).weight_shape or ())[2:], op_of(node).options
    if op_of(node).kind != "conv2d" or not context.rules.spares_fragile_values or len(size) != 2:
        return False
    geometry = {k: v for k, v in options.items() if k in ("stride", "padding", "dilation")}
    computed: list[fx.Node] = []
    fx.node.map_arg(geometry, computed.append)
    if computed:
        return False
    layout, tiling = layout_of(node), (size, [(0, 0)] * 2, [1, 1])
    return layout.groups == 1 and min(size) > 1 and layout.geometry(geometry, size) == tiling


def _single(node: fx.Node, module: nn.Module, context: Context) -> Unit:
    op, precision = op_of(node), context.precision(node)
    if op.kind in PLUMBING:
        return Unit([node], Role.PASSTHROUGH, OpSupport("passthrough"), precision)
    support, unsupported = context.support(node, module)
    unit = Unit([node], Role.FLOAT, support, precision)
    rule = context.library.rule_for(node, module)
    if precision is None:
        unit.reason = Reason.of(ReasonCode.KEPT_BY_CONFIG)
    elif op.opaque:
        unit.reason = Reason.of(ReasonCode.PYTHON_CALL)
    elif reason := obstacle(node, context):
        unit.reason = reason
    elif op.kind in WEIGHTED:
        unit.role = Role.LAYER
        if unsupported:
            unit.role = Role.WEIGHTS_ONLY
            unit.reason = Reason.of(
                ReasonCode.UNSUPPORTED_WITH_INTEGER_WEIGHTS, reason=unsupported.text
            )
        elif reason := float_input_reason(precision, context.target, op.kind):
            unit.role, unit.reason = Role.WEIGHTS_ONLY, reason
        elif precision.dynamic_activations:
            unit.role, unit.rounds_own_input = Role.WEIGHTS_ONLY, True
        elif context.target.float_patch_output and _cuts_patches(node, context):
            unit.support = replace(support, float_output=True)
    elif unsupported:
        unit.reason = unsupported
    elif support.support == "passthrough":
        unit.role = Role.PASSTHROUGH
    elif precision.activation_bits is None:
        unit.reason = Reason.of(ReasonCode.CONFIG_IS_WEIGHTS_ONLY)
    elif precision.dynamic_activations:
        unit.reason = Reason.of(ReasonCode.CONFIG_IS_DYNAMIC)
    elif rule:
        known = rule.name in context.target.kernels
        _force(
            unit,
            None
            if known
            else Reason.of(ReasonCode.NO_RULE_KERNEL, target=context.target.name, rule=rule.name),
        )
        unit.support = support
    elif op.kind in ARITHMETIC:
        unit.role = Role.ARITHMETIC
    else:
        unit.role = Role.MATMUL if op.kind == "matmul" else Role.UNARY
    if rule:
        unit.pattern = rule.name
    if op.kind == "batch_norm" and precision is not None and not _follows_layer(node):
        unit.reason = Reason.of(ReasonCode.NOTHING_TO_FOLD_INTO)
    return unit


def _follows_layer(norm: fx.Node) -> bool:
    source = op_of(norm).inputs[0]
    return op_of(source).kind in WEIGHTED and norm in data_users(source)
