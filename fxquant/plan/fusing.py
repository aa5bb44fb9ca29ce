"""Which matches of fusion patterns are sound, and which the target runs as one kernel."""

from torch import fx, nn

from fxquant.ir.facts import data_users, facts, is_constant, op_of
from fxquant.ir.op import CONVOLUTIONS, WEIGHTED
from fxquant.ir.reasons import Reason, ReasonCode
from fxquant.match.matcher import Match
from fxquant.match.patterns import Fusion
from fxquant.normalize.aliasing import written_by
from fxquant.normalize.constants import fetch
from fxquant.plan.context import Context
from fxquant.plan.eligibility import obstacle
from fxquant.util.torch_private import BatchNorm, child_table


class Fusing:
    def __init__(self, graph: fx.Graph, module: nn.Module, context: Context) -> None:
        self.module, self.context = module, context
        self.order = {node: index for index, node in enumerate(graph.nodes)}
        self.writers = [node for node in graph.nodes if written_by(node)]
        self.norm_calls: dict[object, list[fx.Node]] = {}
        for node in graph.nodes:
            if op_of(node).kind == "batch_norm":
                self.norm_calls.setdefault(_norm_identity(node), []).append(node)

    def veto(self, match: Match) -> Reason | None:
        for node in match.nodes:
            precision = self.context.precision(node)
            if precision is None:
                return Reason.of(ReasonCode.MEMBER_KEPT_BY_CONFIG, name=facts(node).name)
            if op_of(node).kind in WEIGHTED and (reason := obstacle(node, self.context)):
                return reason
        for layer, norm in self.folds(match.nodes).items():
            if reason := self._fold_obstacle(layer, norm):
                return reason
        assert isinstance(match.pattern, Fusion)
        if match.pattern.if_supported:
            return self.missing_kernel(match.nodes, match.pattern.name) or self._operand_obstacle(
                match
            )
        return None

    def _operand_obstacle(self, match: Match) -> Reason | None:
        sums = (node for node in match.nodes if op_of(node).kind == "add")
        return next(filter(None, (obstacle(node, self.context) for node in sums)), None)

    def folds(self, nodes: list[fx.Node]) -> dict[fx.Node, fx.Node]:
        """The BatchNorms that directly follow a layer, by that layer."""
        norms = (node for node in nodes if op_of(node).kind == "batch_norm")
        pairs = {op_of(norm).inputs[0]: norm for norm in norms}
        foldable = CONVOLUTIONS | {"linear"}
        return {x: norm for x, norm in pairs.items() if x in nodes and op_of(x).kind in foldable}

    def missing_kernel(self, nodes: list[fx.Node], pattern: str | None) -> Reason | None:
        """Why the target does not run these ops as one integer kernel, if it does not."""
        target = self.context.target
        if pattern in target.kernels:
            return None
        folded = self.folds(nodes).values()
        steps = [n for n in nodes if n not in folded and op_of(n).kind != "dropout"]
        kinds, main = [op_of(node).kind for node in steps], main_node(steps)
        (support, unsupported), index = self.context.support(main, self.module), steps.index(main)
        if unsupported:
            return unsupported
        before, after = "+".join(kinds[:index]), "+".join(kinds[index + 1 :])
        if before not in ("", *support.before) or after not in ("", *support.after):
            return Reason.of(ReasonCode.NO_FUSED_KERNEL, target=target.name, ops="+".join(kinds))
        for node in steps:
            if node is not main and (reason := _unfusable(node)):
                return reason
        return None

    def _fold_obstacle(self, layer: fx.Node, norm: fx.Node) -> Reason | None:
        if len(data_users(layer)) > 1:
            return Reason.of(ReasonCode.FOLD_SHARED_RESULT, kind=op_of(layer).kind)
        start, end = self.order[layer], self.order[norm]
        if any(start < self.order[call] < end for call in self.norm_calls[_norm_identity(norm)]):
            return Reason.of(ReasonCode.FOLD_CALLED_BETWEEN)
        if end > start + 1 and any(
            start < self.order[w] < end and op_of(w).opaque for w in self.writers
        ):
            return Reason.of(ReasonCode.FOLD_PYTHON_BETWEEN)
        return self._norm_obstacle(layer, norm) or self._axis_obstacle(layer)

    def _norm_obstacle(self, layer: fx.Node, norm: fx.Node) -> Reason | None:
        if norm.op == "call_module":
            module = fetch(self.module, str(norm.target))
            statistics = [module.running_mean, module.running_var]
            is_training = isinstance(module, BatchNorm) and module.training
            if child_table(module):
                return Reason.of(ReasonCode.FOLD_PARAMETRIZED)
        else:
            options = op_of(norm).options
            statistics = [options["running_mean"], options["running_var"]]
            is_training = options["training"] is True
            if not all(not isinstance(v, fx.Node) or v.op == "get_attr" for v in options.values()):
                return Reason.of(ReasonCode.FOLD_COMPUTED)
        if any(value is None for value in statistics):
            return Reason.of(ReasonCode.FOLD_NO_STATISTICS)
        context, name = self.context, facts(layer).name
        is_deployed_form = context.available is None and not self.module.training
        if is_training and is_deployed_form and context.rules.spots_batch_statistics:
            context.unfoldable |= {name}
        return Reason.of(ReasonCode.FOLD_BATCH_STATISTICS) if name in context.unfoldable else None

    def _axis_obstacle(self, layer: fx.Node) -> Reason | None:
        kind, output = op_of(layer).kind, self.context.example_outputs.get(facts(layer).name)
        rank = len(output.shape) if output else _known_rank(layer)
        if kind == "linear" and rank is None:
            return Reason.of(ReasonCode.FOLD_UNKNOWN_AXIS)
        if rank not in (None, 2 if kind == "linear" else 2 + int(kind[-2])):
            return Reason.of(ReasonCode.FOLD_OTHER_AXIS, kind=kind)
        return None


def main_node(nodes: list[fx.Node]) -> fx.Node:
    return next((node for node in nodes if op_of(node).kind in WEIGHTED), nodes[0])


def clamp_limits(node: fx.Node) -> tuple[float | None, float | None] | None:
    """The limits of a ReLU or clamp that a quantizer's own range can stand for."""
    op = op_of(node)
    if op.kind not in ("relu", "clamp"):
        return None
    low, high = (0.0, None) if op.kind == "relu" else (op.options["min"], op.options["max"])
    if isinstance(low, fx.Node) or isinstance(high, fx.Node):
        return None
    return (low, high) if (low or 0) <= 0 <= (high or 0) and low != high else None


def _unfusable(node: fx.Node) -> Reason | None:
    op = op_of(node)
    if op.kind == "clamp" and clamp_limits(node) is None:
        return Reason.of(ReasonCode.CLAMP_EXCLUDES_ZERO)
    if op.kind == "pad":
        amounts = op.options["pad"]
        is_fixed = isinstance(amounts, list | tuple) and all(
            type(a) is int and a >= 0 for a in amounts
        )
        if not is_fixed or (op.options["mode"], op.options["value"]) != ("constant", 0):
            return Reason.of(ReasonCode.UNFUSABLE_PADDING)
    return None


def _norm_identity(norm: fx.Node) -> object:
    if norm.op == "call_module":
        return norm.target
    return getattr(op_of(norm).options["running_mean"], "target", None)


def _known_rank(node: fx.Node) -> int | None:
    """2 after a flatten or a view to two axes, through the ops that keep the rank."""
    keeping = ("linear", "batch_norm", "relu", "clamp", "leaky_relu", "gelu", "silu", "dropout")
    while op_of(node).kind in keeping and not is_constant(op_of(node).inputs[0]):
        node = op_of(node).inputs[0]
    return 2 if op_of(node).options.get("rank") == 2 else None
