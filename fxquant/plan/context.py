"""All that a plan depends on, apart from the graph."""

from dataclasses import dataclass, field

from torch import fx, nn

from fxquant.ir.op import MOVEMENT, op_of
from fxquant.match.registry import Library
from fxquant.plan.data import ExampleOutput
from fxquant.spec.config import Precision, Selection
from fxquant.spec.targets import OpSupport, Target
from fxquant.util.copying import Owned


@dataclass(eq=False)
class Context(Owned):
    target: Target
    selection: Selection
    library: Library
    facts: dict[str, ExampleOutput] = field(default_factory=dict)  # by op name, from the example
    # Each mode's graph uses the quantizers of those before it, so training reaches them all.
    planned: set[str] = field(default_factory=set)
    available: set[str] | None = None  # once prepared, a model gains no quantizers

    def can_use(self, quantizer: str) -> bool:
        return self.available is None or quantizer in self.available

    def precision(self, node: fx.Node) -> Precision | None:
        return self.selection.precision(node.meta["layer"], node.meta["name"])

    def support(self, node: fx.Node, module: nn.Module) -> OpSupport:
        op = op_of(node)
        if rule := self.library.rule_for(node, module):
            if rule.behaviour == "float":
                return OpSupport("float", f"kept in float by the rule at {rule.source}")
            passes = rule.behaviour == "passthrough"
            return OpSupport("passthrough" if passes else "integer", fixed_range=rule.range)
        if op.kind in MOVEMENT and op.kind not in self.target.ops:
            return OpSupport("passthrough")
        if op.kind == "interpolate" and (entry := self.target.support(op.kind, op.options)).reason:
            default = f"{self.target.name} has no int8 {op.options['mode']} resize"
            is_default = entry.reason.startswith(f"{self.target.name} has no int8")
            return OpSupport("float", default) if is_default else entry
        return self.target.support(op.kind, op.options)
