"""All that a plan depends on, apart from the graph."""

from dataclasses import dataclass, field
from typing import Any

from torch import fx, nn

from fxquant.ir.facts import facts, op_of
from fxquant.ir.op import MOVEMENT
from fxquant.ir.reasons import Reason, ReasonCode
from fxquant.match.registry import Library
from fxquant.plan.data import ExampleOutput
from fxquant.plan.records import PlanRecord
from fxquant.spec.config import Precision
from fxquant.spec.rules import Rules
from fxquant.spec.selection import Selection
from fxquant.spec.targets import OpSupport, Target
from fxquant.stored import Stored
from fxquant.util.ownership import Owned


@dataclass(eq=False)
class Context(Owned, Stored):
    target: Target
    selection: Selection
    library: Library
    example_outputs: dict[str, ExampleOutput] = field(default_factory=dict)  # by op name
    rules: Rules = field(default_factory=Rules)
    stored_plans: dict[str, PlanRecord] = field(default_factory=dict)  # a file's, by graph key
    # Each mode's graph uses the quantizers of those before it, so training reaches them all.
    planned: set[str] = field(default_factory=set)
    available: set[str] | None = None  # once prepared, a model gains no quantizers
    # For some planned quantizers, where they stand. Unlike a name, that is the same in any graph.
    sites: dict[str, str] = field(default_factory=dict)
    # The layers whose BatchNorm takes the batch's statistics in eval mode. No mode folds it.
    unfoldable: frozenset[str] = frozenset()
    spared: frozenset[str] = frozenset()  # the layers that eval mode keeps in float for a log
    # The quantizers that have smoothing factors, each with the fields of its `Channels`; and for
    # each layer that divides by factors, the quantizer that stores them.
    balanced: dict[str, tuple[Any, ...]] = field(default_factory=dict)
    equalizers: dict[str, str] = field(default_factory=dict)

    def _to_data(self) -> dict[str, Any]:
        data = super()._to_data()
        sites = data.pop("sites")
        return data | {"planned": {name: sites.get(name) for name in sorted(self.planned)}}

    def _from_data(self, data: dict[str, Any]) -> None:
        planned = data["planned"]  # version 1 has a set
        sites = {k: v for k, v in planned.items() if v} if isinstance(planned, dict) else {}
        data = {"balanced": {}, "equalizers": {}} | data
        super()._from_data(data | {"planned": set(planned), "sites": sites})

    def can_use(self, quantizer: str) -> bool:
        return self.available is None or quantizer in self.available

    def precision(self, node: fx.Node) -> Precision | None:
        return self.selection.precision(facts(node).layer, facts(node).name)

    def support(self, node: fx.Node, module: nn.Module) -> tuple[OpSupport, Reason | None]:
        """How the target or a rule runs an op, and why, if that is in float."""
        op = op_of(node)
        if rule := self.library.rule_for(node, module):
            if rule.behaviour == "float":
                return OpSupport("float"), Reason.of(ReasonCode.KEPT_BY_RULE, source=rule.source)
            passes = rule.behaviour == "passthrough"
            return OpSupport("passthrough" if passes else "integer", fixed_range=rule.range), None
        if op.kind in MOVEMENT and op.kind not in self.target.ops:
            return OpSupport("passthrough"), None
        support = self.target.support(op.kind, op.options)
        if support.support != "float":
            return support, None
        if op.kind == "interpolate" and self.target.ops.get(op.kind, OpSupport()).reason is None:
            details = {"target": self.target.name, "mode": op.options["mode"]}
            return support, Reason.of(ReasonCode.NO_RESIZE_KERNEL, **details)
        return support, Reason.of(ReasonCode.UNSUPPORTED, target_reason=support.reason)
