"""Rows for the ops that Python code runs, which no plan has."""

from torch import fx, nn

from fxquant.ir.facts import call_facts
from fxquant.ir.op import MOVEMENT
from fxquant.ir.reasons import Reason, ReasonCode
from fxquant.ir.rows import Row
from fxquant.normalize.custom import custom_kind, given_name
from fxquant.normalize.spellings import kinds_of_layer
from fxquant.plan.context import Context
from fxquant.prepared.region import Variant
from fxquant.trace import leaves
from fxquant.trace.attributes import join


def op_row(name: str, kind: str, layer: str, context: Context) -> Row:
    """It blames Python only for an op that a graph could have quantized."""
    if kind in MOVEMENT:
        return Row(name, kind, "passthrough")
    row, support = Row(name, kind, "float", island=name), context.target.support(kind, {})
    if (precision := context.selection.precision(layer, name)) is None:
        row.explain(Reason.of(ReasonCode.KEPT_BY_CONFIG))
    elif support.support == "float":
        row.explain(Reason.of(ReasonCode.UNSUPPORTED, target_reason=support.reason))
    elif not precision.has_static_activations:
        row.explain(Reason.of(ReasonCode.CONFIG_IS_WEIGHTS_ONLY))
    else:
        row.explain(Reason.of(ReasonCode.CALLED_FROM_PYTHON))
    return row


def stem_of(kind: str, path: str, module: nn.Module | None) -> str:
    """As in a graph, the op of a stock layer has the layer's name."""
    is_one_op = path and module is not None and leaves.is_stock(module) and is_leaf(module)
    return path if is_one_op else join(path, given_name(kind))


def is_leaf(module: nn.Module) -> bool:
    return leaves.has_forward(module) and next(module.children(), None) is None


def kind_of_leaf(module: nn.Module) -> str:
    kinds = {"identity"} if type(module) is nn.Identity else kinds_of_layer(type(module))
    return min(kinds, default=custom_kind(type(module).__name__))


def arguments_read(variant: Variant) -> dict[str, list[str]]:
    """For each row of a graph, the parameters of the forward that feed it directly."""
    listed, read = {row.name for row in variant.rows}, dict[str, list[str]]()
    carried: dict[fx.Node, list[str]] = {}
    for node in variant.program.graph.nodes if variant.program else ():
        names = [name for value in node.all_input_nodes for name in carried[value]]
        names, op = list(dict.fromkeys(names)), call_facts(node).name
        if op in listed:
            read[op] = names
        # A node without a name is a quantizer, or plumbing. Any other only computes sizes.
        carried[node] = [str(node.target)] if node.op == "placeholder" else [] if op else names
    return read
