"""Tells ops that can be quantized from those that only look it."""

from torch import fx

from fxquant.ir import blocks
from fxquant.ir.facts import facts, is_constant, is_metadata, op_of
from fxquant.ir.op import ARITHMETIC, NOT_FLOAT, WEIGHTED
from fxquant.ir.reasons import Reason, ReasonCode
from fxquant.ir.value_type import ValueType
from fxquant.plan.context import Context


def is_float(node: fx.Node, context: Context) -> bool:
    """False if the node is known to hold no float tensor."""
    if output := context.example_outputs.get(facts(node).name):
        return output.dtype.is_floating_point
    return not (is_metadata(node) or op_of(node).kind in NOT_FLOAT)


def obstacle(node: fx.Node, context: Context) -> Reason | None:
    """What about an op's own operands keeps it in float."""
    op = op_of(node)
    if op.inplace:
        return Reason.of(ReasonCode.WRITES_IN_PLACE)
    if op.kind in WEIGHTED:
        if not (is_constant(op.options["weight"]) and is_constant(op.options.get("bias"))):
            return Reason.of(ReasonCode.COMPUTED_WEIGHT)
        if isinstance(op.options.get("groups"), fx.Node):
            return Reason.of(ReasonCode.COMPUTED_GROUPS)
        if op.options.get("max_norm") is not None or op.options.get("sparse"):
            return Reason.of(ReasonCode.SPECIAL_EMBEDDING)
    elif op.kind in ARITHMETIC | {"matmul"}:
        if op.kind != "cat" and op.options:
            return Reason.of(ReasonCode.EXTRA_OPTIONS, options=" and ".join(op.options))
        if any(map(is_constant, op.inputs)) or any(map(is_metadata, op.inputs)):
            return Reason.of(ReasonCode.CONSTANT_OPERAND)
        if (
            op.kind == "cat"
            and facts(op.inputs[0]).value_type is not ValueType.TENSOR
            and len(op.inputs) == 1
            and not blocks.is_starred(op.inputs[0])
        ):
            return Reason.of(ReasonCode.UNKNOWN_OPERANDS)
        if not all(is_float(operand, context) for operand in op.inputs):
            return Reason.of(ReasonCode.INTEGER_OPERAND)
    return None
