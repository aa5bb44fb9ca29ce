"""Walks a graph in order, and places each quantizer."""

from collections import defaultdict

from torch import fx, nn

from fxquant.ir import blocks
from fxquant.ir.facts import data_users, facts, op_of
from fxquant.ir.op import CONVOLUTIONS, MOVEMENT, PLUMBING, WEIGHTED
from fxquant.ir.reasons import Reason, ReasonCode
from fxquant.ir.rows import Status
from fxquant.normalize.aliasing import written_by
from fxquant.normalize.spellings import passes_gradient_at_limits
from fxquant.plan import balancing, fragile, records, rows, scaling, smoothing, units
from fxquant.plan.context import Context
from fxquant.plan.data import Channels, Edge, LayerPlan, Plan, Verdict
from fxquant.plan.flow import Flow
from fxquant.plan.fusing import clamp_limits
from fxquant.plan.units import Role, Unit
from fxquant.spec.formats import ActivationFormat, WeightFormat

_LONGEST_SITE = 8


def plan_graph(
    graph: fx.Graph, module: nn.Module, context: Context, stored: records.PlanRecord | None
) -> Plan:
    """The plan that a loaded file has ``stored`` for this graph, or else the one by the rules."""
    plan = _Planner(graph, module, context).run()
    if stored is not None:
        plan = records.decode(stored, graph, plan)
    if context.available is None:
        # The first graph decides whether it has a site: a later one may never run.
        without = context.planned - context.sites.keys()
        sites = {name: _site_of(node) for node, name in plan.outputs.items() if name not in without}
        context.sites.update({name: site for name, site in sites.items() if site})
    context.planned.update(plan.quantizers)
    _place_factors(plan, graph, context)
    rows.fill(plan, graph, context)
    return plan


def _place_factors(plan: Plan, graph: fx.Graph, context: Context) -> None:
    quantizers = plan.smoothed
    writers = {facts(node).name: name for node, name in plan.equalized.items()}
    if context.rules.balances_channels:  # what one graph has chosen holds in all
        if context.available is None:
            context.balanced.update({name: tuple(each) for name, each in quantizers.items()})
            context.equalizers.update(writers)
        quantizers = {name: Channels(*each) for name, each in context.balanced.items()}
        writers = context.equalizers
    scaling.place(plan, graph, quantizers, writers)


def _site_of(node: fx.Node) -> str | None:
    """The layer that an op follows, and the ops of one input from there on.

    A module that several blocks share, such as one activation for all, is named after the first
    block in their parent's graph, and after each block in that block's own.
    """
    kinds: list[str] = []
    while op_of(node).kind not in WEIGHTED:
        inputs = op_of(node).inputs
        if len(inputs) != 1 or not isinstance(inputs[0], fx.Node) or len(kinds) == _LONGEST_SITE:
            return None
        kinds.append(op_of(node).kind)
        node = inputs[0]
    return " ".join([*kinds, facts(node).name]) if kinds else None


def _blends(node: fx.Node) -> bool:
    """Whether an op that passes a scale on makes new values, which its kernel rounds to that."""
    op = op_of(node)
    return op.kind == "interpolate" and op.options["mode"] not in ("nearest", "nearest-exact")


def _lacks_quantizer(unit: Unit) -> None:
    unit.is_one_kernel, unit.reason = False, Reason.of(ReasonCode.NOT_PREPARED)


class _Planner:
    def __init__(self, graph: fx.Graph, module: nn.Module, context: Context) -> None:
        self.graph, self.context, self.plan = graph, context, Plan()
        self.units = units.split(graph, module, context)
        if context.rules.spares_fragile_values:
            fragile.spare(graph, self.units.of, context, module.training)
        self.flow = Flow(graph, self.units.of, context)
        self.statuses: dict[Unit, Status] = {}
        self.quantized: dict[fx.Node, str] = {}  # the values that a quantizer has rounded
        self.copies: dict[fx.Node, str] = {}  # float values that have a quantized copy
        self.by_memory: dict[object, list[fx.Node]] = defaultdict(list)
        self.requantizable: set[fx.Node] = set()  # float results of integer kernels
        self.borrowed: dict[Unit, str] = {}  # output quantizers that have another op's name

    def run(self) -> Plan:
        written_in = defaultdict[fx.Node, list[fx.Node]](list)  # a loop
        for node, arm in blocks.walk(self.graph):
            for loop in blocks.loops_of(arm):
                written_in[loop] += written_by(node)
        outer_copies: list[set[fx.Node]] = []
        for node in self.graph.nodes:
            # Each arm has quantizers of its own, since it may get quite different values.
            if blocks.ends_arm(node):
                kept = outer_copies.pop()
                self.copies = {value: name for value, name in self.copies.items() if value in kept}
            if blocks.begins_arm(node):
                outer_copies.append(set(self.copies))
            if (unit := self.units.of.get(node)) is not None:
                self._place(unit, node)
            elif node.op == "output":
                self._dequantize_inputs(node)
            for written in written_in.get(node) or written_by(node):
                self._forget(written)
        if not self.context.rules.balances_channels:
            smoothing.mark(self.plan, self.units)
        elif self.context.available is None:
            balancing.choose(self.plan, self.graph, self.context.planned)
        work = (node for node in self.graph.nodes if node in self.units.of)
        self.plan.verdicts = {node: self._verdict(node) for node in work}
        return self.plan

    def _verdict(self, node: fx.Node) -> Verdict:
        unit = self.units.of[node]
        status, reason = self.statuses[unit], unit.reason
        if miss := self.units.near_misses.get(node):
            is_cause = op_of(node).kind == "batch_norm"
            reason = (
                miss
                if is_cause or not reason
                else Reason(reason.code, f"{reason.text}; {miss.text}")
            )
        is_integer = status == "quantized" and unit.is_one_kernel
        if unit.role is Role.WEIGHTS_ONLY:
            is_integer &= unit.rounds_own_input and node is unit.main
        pattern, group = unit.pattern or facts(node).rewritten_by, None
        if unit.pattern:
            self.plan.used_patterns.add(unit.pattern)
        if status == "float" and len(unit.nodes) > 1 and not unit.folds:
            pattern = None
        elif len(unit.nodes) > 1:
            group = unit.nodes[0]
        return Verdict(status, is_integer, pattern, group, reason)

    def _place(self, unit: Unit, node: fx.Node) -> None:
        if unit not in self.statuses:
            self._borrow_output(unit)
            self.statuses[unit] = self._decide(unit)
        if self.statuses[unit] == "quantized":
            self._quantize(unit, node)
        elif self.statuses[unit] == "passthrough":
            self._pass_through(node)
        else:
            self._dequantize_inputs(node)
        if unit.role in (Role.LAYER, Role.WEIGHTS_ONLY):
            self._quantize_weight(unit, node)
        elif unit.role is Role.ARITHMETIC and node is unit.main and self.flow.is_usable(unit):
            self.plan.arithmetic.add(node)

    def _decide(self, unit: Unit) -> Status:
        if unit.role is Role.FLOAT:
            return "float"
        if unit.role is Role.WEIGHTS_ONLY:
            return "float" if unit.support.support == "float" else "quantized"
        if unit.role is Role.PASSTHROUGH:
            source = op_of(unit.main).inputs[0]
            if source in self.quantized or op_of(unit.main).kind in MOVEMENT | PLUMBING:
                return "passthrough"
            unit.reason = Reason.of(ReasonCode.FLOAT_INPUT)
            return "float"
        unit.reason = self._float_reason(unit) or unit.reason
        if unit.role is not Role.LAYER and unit.reason:
            return "float"
        return "quantized"

    def _float_reason(self, unit: Unit) -> Reason | None:
        if unit.role is Role.LAYER:
            return None
        operands = [value for _, value in unit.inputs()]
        if any(blocks.is_starred(v) and not self._can_reuse(unit, v) for v in operands):
            return Reason.of(ReasonCode.STARRED_OPERAND)
        needed = [self._input_name(unit, v) for v in operands if not self._has_quantizer(v)]
        needed += [] if unit.support.float_output else [self._output_name(unit)]
        if not all(map(self.context.can_use, needed)):
            return Reason.of(ReasonCode.NOT_PREPARED)
        if self._output_name(unit) in self.context.planned:
            return None
        if unit.role is Role.UNARY:
            return self._unary_reason(unit, operands[0])
        if not self.flow.is_usable(unit):
            if any(value in self.flow.activations for value in operands):
                return Reason.of(ReasonCode.FOREIGN_OPERAND)
            return Reason.of(ReasonCode.BEFORE_FIRST_LAYER)
        if unit.role is Role.MATMUL:
            return None if self.flow.is_inner(unit) else Reason.of(ReasonCode.AFTER_LAST_LAYER)
        return None if unit.last in self.flow.wanted else self._unwanted_reason(unit, operands)

    def _unary_reason(self, unit: Unit, operand: fx.Node) -> Reason | None:
        is_wanted = unit.last in self.flow.wanted
        if operand not in self.quantized and not (operand in self.requantizable and is_wanted):
            return Reason.of(ReasonCode.FLOAT_INPUT)
        if unit.support.fixed_range and not is_wanted:
            return Reason.of(ReasonCode.UNUSED_FIXED_RANGE)
        return None

    def _unwanted_reason(self, unit: Unit, operands: list[fx.Node]) -> Reason | None:
        """Arithmetic that feeds no integer op is integer only if that costs no boundary."""
        if op_of(unit.main).kind == "cat":
            return Reason.of(ReasonCode.UNUSED_CAT)
        if all(value in self.quantized for value in operands):
            return None
        if unit.last in self.flow.leaving and all(map(self._is_at_hand, operands)):
            return None
        return Reason.of(ReasonCode.BETWEEN_FLOAT_OPS)

    def _is_at_hand(self, value: fx.Node) -> bool:
        is_quantized_input = value.op == "placeholder" and value in self.copies
        return is_quantized_input or value in self.quantized or value in self.requantizable

    def _has_quantizer(self, value: fx.Node) -> bool:
        return value in self.quantized or value in self.copies

    def _input_name(self, unit: Unit, value: fx.Node) -> str:
        """Named after a user of the value: one whose quantizer other modes use, if there is one."""

        def name_at(user: Unit) -> str:
            values = list(dict.fromkeys(v for _, v in user.inputs()))
            index = values.index(value) if value in values else -1
            return f"{facts(user.main).name}.input{index or ''}"

        own = name_at(unit)
        if own in self.context.planned or facts(value).is_written or len(value.users) > 8:
            return own
        others = (name_at(self.units.of[u]) for u in data_users(value) if u in self.units.of)
        fresh = (name for name in others if name not in self.plan.quantizers)
        return next((name for name in fresh if name in self.context.planned), own)

    def _output_name(self, unit: Unit) -> str:
        return self.borrowed.get(unit) or f"{facts(unit.last).name}.output"

    def _borrow_output(self, unit: Unit) -> None:
        """Once it is prepared a model gains no quantizers, so a later graph looks for one."""
        context = self.context
        if context.available is None or not context.rules.late_graphs_borrow_quantizers:
            return
        site, own = _site_of(unit.last), self._output_name(unit)
        is_own = context.can_use(own) and context.sites.get(own, site) == site
        if is_own or unit.role in (Role.FLOAT, Role.PASSTHROUGH, Role.WEIGHTS_ONLY):
            return
        names = [name for name, other in context.sites.items() if other == site]
        if op_of(unit.main).kind in WEIGHTED and not context.can_use(own):
            names.append(f"{facts(unit.main).name}.output")
        taken = {*self.plan.quantizers, *self.borrowed.values()}
        if name := next((n for n in names if context.can_use(n) and n not in taken), None):
            self.borrowed[unit] = name

    def _add_quantizer(self, name: str, unit: Unit, is_output: bool) -> None:
        assert unit.precision is not None
        fixed_range = unit.support.fixed_range if is_output else None
        number_format = ActivationFormat.of(unit.precision, self.context.target, fixed_range)
        self.plan.quantizers.setdefault(name, number_format)

    def _quantize(self, unit: Unit, node: fx.Node) -> None:
        if unit.role is Role.WEIGHTS_ONLY:
            self._dequantize_inputs(node)
            return
        for user, value in unit.inputs():
            if user is not node:
                continue
            if edge := self._integer_edge(unit, value):
                self.plan.edges.setdefault(node, {}).setdefault(value, edge)
            else:
                _lacks_quantizer(unit)
        if node is not unit.last:
            return
        name, is_plain = self._output_name(unit), len(unit.nodes) == 1 + len(unit.folds)
        if unit.support.gated and unit.precision and (unit.precision.activation_bits or 0) <= 8:
            self.plan.gates[node] = gate = f"{name.removesuffix('.output')}.gate"
            self.plan.quantizers[gate] = ActivationFormat.of_gate(
                self.context.target, op_of(node).kind
            )
        if not (unit.support.float_output or self.context.can_use(name)):
            _lacks_quantizer(unit)
        # A linear layer's result is often split, and each part is better off with its own scale.
        is_needed = node in self.flow.wanted and op_of(unit.main).kind in CONVOLUTIONS
        if (unit.support.float_output and is_plain and not is_needed) or not self.context.can_use(
            name
        ):
            self.requantizable.add(node)
            return
        self._add_quantizer(name, unit, is_output=True)
        self.plan.outputs[node] = name
        self._remember(self.quantized, node, name)
        if clamp_limits(node) and not passes_gradient_at_limits(node):
            self.plan.absorbed.add(node)

    def _can_reuse(self, unit: Unit, value: fx.Node) -> bool:
        assert unit.precision is not None
        if value not in self.quantized:
            return False
        bits = self.plan.quantizers[self.quantized[value]].codes.dtype.bits
        return bits <= (unit.precision.activation_bits or 0)

    def _integer_edge(self, unit: Unit, value: fx.Node) -> Edge | None:
        assert unit.precision is not None
        bits = unit.precision.activation_bits or 0
        if self._can_reuse(unit, value):
            return Edge("reuse", self.quantized[value])
        if (
            value in self.copies
            and self.plan.quantizers[self.copies[value]].codes.dtype.bits == bits
        ):
            return Edge("quantize", self.copies[value])
        name = self._input_name(unit, value)
        if not self.context.can_use(name):
            return None
        self._add_quantizer(name, unit, is_output=False)
        self._remember(self.copies, value, name)
        return Edge("quantize", name)

    def _quantize_weight(self, unit: Unit, node: fx.Node) -> None:
        op = op_of(node)
        if op.kind not in WEIGHTED:
            return
        precision = self.context.precision(node)
        assert precision is not None
        user, source = node, op.inputs[0]
        if source in unit.nodes and op_of(source).kind == "pad":
            user, source = source, op_of(source).inputs[0]
        edge = self.plan.edges.get(user, {}).get(source)
        self.plan.layers[node] = LayerPlan(
            records.layout_of(node),
            WeightFormat.of(precision, self.context.target, op.kind),
            unit.folds.get(node),
            edge.quantizer if edge and edge.action != "dequantize" else None,
            facts(node).weight_shape or (),
        )

    def _pass_through(self, node: fx.Node) -> None:
        sources = op_of(node).inputs[: None if node.target is blocks.merge else 1]
        first, *others = map(self.quantized.get, sources)
        if first and all(other == first for other in others):
            self._remember(self.quantized, node, first)
            if _blends(node):
                self.plan.edges.setdefault(node, {})[sources[0]] = Edge("reuse", first)
        elif all(source in self.requantizable or source in self.quantized for source in sources):
            self.requantizable.add(node)

    def _dequantize_inputs(self, node: fx.Node) -> None:
        for value in node.all_input_nodes:
            if value in self.quantized and not blocks.is_starred(value):
                self.plan.edges.setdefault(node, {})[value] = Edge(
                    "dequantize", self.quantized[value]
                )

    def _remember(self, table: dict[fx.Node, str], node: fx.Node, quantizer: str) -> None:
        table[node] = quantizer
        self.by_memory[facts(node).memory].append(node)

    def _forget(self, written: fx.Node) -> None:
        """After a write, no view of that memory counts as quantized any more."""
        for node in self.by_memory.pop(facts(written).memory, ()):
            self.quantized.pop(node, None)
            self.copies.pop(node, None)
