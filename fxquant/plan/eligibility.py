"""Tells ops that can be quantized from those that only look it."""

from torch import fx

from fxquant.ir.op import ARITHMETIC, NOT_FLOAT, WEIGHTED, is_constant, is_metadata, op_of
from fxquant.ir.value_type import ValueType
from fxquant.plan.context import Context


def is_float(node: fx.Node, context: Context) -> bool:
    """False if the node is known to hold no float tensor."""
    if fact := context.facts.get(node.meta["name"]):
        return fact.dtype.is_floating_point
    return not (is_metadata(node) or op_of(node).kind in NOT_FLOAT)


def obstacle(node: fx.Node, context: Context) -> str | None:
    """What about an op's own operands keeps it in float."""
    op = op_of(node)
    if op.inplace:
        return "it writes in place to a tensor that other code can see"
    if op.kind in WEIGHTED:
        if not (is_constant(op.options["weight"]) and is_constant(op.options.get("bias"))):
            return "its weight or bias is not a constant"
        if isinstance(op.options.get("groups"), fx.Node):
            return "its number of groups depends on the input"
        if op.options.get("max_norm") is not None or op.options.get("sparse"):
            return "it renormalizes its table or has sparse gradients"
    elif op.kind in ARITHMETIC | {"matmul"}:
        if op.kind != "cat" and op.options:
            return f"it takes {' and '.join(op.options)}="
        if any(map(is_constant, op.inputs)) or any(map(is_metadata, op.inputs)):
            return "an operand is a scalar, a parameter or a constant"
        if (
            op.kind == "cat"
            and op.inputs[0].meta["sort"] is not ValueType.TENSOR
            and len(op.inputs) == 1
        ):
            return "its operands are known only at run time"
        if not all(is_float(operand, context) for operand in op.inputs):
            return "an operand is an integer tensor or a mask"
    return None
