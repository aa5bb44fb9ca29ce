"""For each reason: what it costs, and what to do or that nothing needs doing."""

from fxquant.ir.reasons import ReasonCode as Op
from fxquant.ir.reasons import RefusalCode as Forward

_MOVE_OUT = "Move that line into a small module, and only that one stays Python."

_OPS: dict[str, tuple[Op, ...]] = {
    "It costs what it did in float. That was asked for, so nothing needs doing.": (
        Op.KEPT_BY_CONFIG,
        Op.KEPT_BY_RULE,
        Op.CONFIG_IS_WEIGHTS_ONLY,
        Op.CONFIG_IS_DYNAMIC,
    ),
    "It costs what it did when the file was made. To decide afresh, prepare the float model.": (
        Op.STORED_DECISION,
        Op.FROM_VERSION_1,
    ),
    "It runs at float speed. Prepare again with example_inputs that take this path.": (
        Op.NOT_PREPARED,
    ),
    "It runs at float speed, and loses no accuracy. Nothing needs doing unless it is slow: then "
    "use an op or a target from fxquant-inspect --list-ops.": (Op.UNSUPPORTED,),
    "It costs a trip through float. Nearest-neighbour resizing has none.": (Op.NO_RESIZE_KERNEL,),
    "The file is smaller, and the arithmetic is float. Nothing needs doing.": (
        Op.UNSUPPORTED_WITH_INTEGER_WEIGHTS,
        Op.WEIGHTS_ONLY,
        Op.STOCK_RECURRENT,
    ),
    "The file is smaller, and the arithmetic is float. For speed, choose a format that "
    "docs/formats.md lists for this target.": (
        Op.DYNAMIC_CONVOLUTION,
        Op.NO_DYNAMIC_KERNEL,
        Op.NO_GROUP_KERNEL,
        Op.GROUPS_NEED_DYNAMIC,
    ),
    "It is more accurate, at float speed. For speed, give it 8-bit activations.": (
        Op.NO_WIDE_KERNEL,
    ),
    "It is rounded, and gains no speed. For speed, take a format and an op that the target has a "
    "kernel for; otherwise nothing needs doing.": (
        Op.NO_RULE_KERNEL,
        Op.FLOAT_BETWEEN_QUANTIZERS,
    ),
    "The ops run one by one, which costs a pass over their values. Nothing needs doing.": (
        Op.NO_FUSED_KERNEL,
        Op.CONDITION_FAILS,
        Op.MEMBER_KEPT_BY_CONFIG,
        Op.TAKEN_BY_FUSION,
        Op.CLAMP_EXCLUDES_ZERO,
        Op.UNFUSABLE_PADDING,
        Op.INPUT_NOT_FLOAT,
    ),
    "The ops run one by one, which costs a pass over their values. To fuse them, remove the "
    "cause; otherwise nothing needs doing.": (
        Op.NOT_FUSED,
        Op.SHARED_RESULT,
        Op.SPANS_ARMS,
        Op.VALUE_WRITTEN,
        Op.NEEDS_MODULE,
    ),
    "Its own ops run at float speed. Remove any hook before preparing, or give it an "
    "fxquant.rule.": (Op.PYTHON_CALL, Op.OPAQUE_CALL),
    "It runs at float speed. Nothing needs doing, unless it lies between integer layers: then "
    "give the Python forward above it a graph.": (Op.CALLED_FROM_PYTHON,),
    f"Its own ops run at float speed. {_MOVE_OUT}": (Op.PYTHON_FORWARD,),
    "This call alone runs at float speed. Nothing needs doing unless the export fails on it.": (
        Op.BREAK,
    ),
    "Its own ops run at float speed, and its weights are integers. Nothing needs doing.": (
        Op.STOCK_PYTHON,
        Op.STOCK_ATTENTION,
    ),
    "Its cost is unknown. Give example inputs to see how it runs.": (
        Op.UNKNOWN_USE,
        Op.FOLD_UNKNOWN_AXIS,
    ),
    "It and each view of that tensor stay float. Write it out of place, as x = x + y.": (
        Op.WRITES_IN_PLACE,
    ),
    "The layer keeps its float size and speed. To quantize it, make that value a parameter or a "
    "constant.": (Op.COMPUTED_WEIGHT, Op.COMPUTED_GROUPS),
    "The table keeps its float size. To quantize it, drop max_norm and sparse.": (
        Op.SPECIAL_EMBEDDING,
    ),
    "It costs a trip through float. To quantize it, call it plainly, on tensors named one by "
    "one.": (Op.EXTRA_OPTIONS, Op.UNKNOWN_OPERANDS, Op.STARRED_OPERAND),
    "It costs one float pass over its values. Nothing needs doing.": (
        Op.CONSTANT_OPERAND,
        Op.INTEGER_OPERAND,
        Op.FOREIGN_OPERAND,
    ),
    "It costs one float pass over its values, and follows the op before it. Nothing needs doing "
    "here.": (Op.FLOAT_INPUT,),
    "Integers would gain no speed here, and lose accuracy. Nothing needs doing.": (
        Op.BEFORE_FIRST_LAYER,
        Op.AFTER_LAST_LAYER,
        Op.UNUSED_FIXED_RANGE,
        Op.UNUSED_CAT,
        Op.BETWEEN_FLOAT_OPS,
    ),
    "It costs one float pass, and protects the accuracy. Nothing needs doing.": (
        Op.FEEDS_LOG,
        Op.FEEDS_DIVISOR,
        Op.APPLIES_NORM,
        Op.GATED_UNIT,
    ),
    "It costs a trip through float. Only a BatchNorm straight after a layer is free, so that "
    "takes another architecture; otherwise nothing needs doing.": (Op.NOTHING_TO_FOLD_INTO,),
    "It costs a trip through float. To fold it, make it a plain BatchNorm with running "
    "statistics, on the channels of a layer that only it reads.": (
        Op.FOLD_SHARED_RESULT,
        Op.FOLD_CALLED_BETWEEN,
        Op.FOLD_PYTHON_BETWEEN,
        Op.FOLD_PARAMETRIZED,
        Op.FOLD_COMPUTED,
        Op.FOLD_NO_STATISTICS,
        Op.FOLD_BATCH_STATISTICS,
        Op.FOLD_OTHER_AXIS,
    ),
}
_FORWARDS: dict[str, tuple[Forward, ...]] = {
    "That was asked for, so nothing needs doing.": (Forward.KEEP_PYTHON, Forward.COVERED_BY_RULE),
    "To decide afresh, prepare the float model.": (Forward.STORED_DECISION, Forward.FROM_VERSION_1),
    "That is usual in Hugging Face models, and needs nothing done. In your own code, name each "
    "argument.": (Forward.EXTRA_ARGUMENTS,),
    "The model is not at fault, and still computes correctly. For a graph, move that line into a "
    "small module.": (Forward.RAISES, Forward.UNKNOWN_INSTRUCTION),
    "The model is not at fault, and still computes correctly. Nothing needs doing.": (
        Forward.WRONG_AS_GRAPH,
        Forward.UNDER_TEST,
    ),
    "Use a Python that this release supports, or a newer fxquant.": (Forward.UNKNOWN_BYTECODE,),
}
_BY_OP = {code: text for text, codes in _OPS.items() for code in codes}
_BY_FORWARD = {code: text for text, codes in _FORWARDS.items() for code in codes}

FOR_BRANCH = "To export it, compute both arms and pick with torch.where. To train, do nothing."
FOR_STOCK = "That code is torch's own, so nothing needs doing."
FOR_CALL = "Nothing needs doing unless the export fails on it: then move it out of the forward."


def for_op(code: Op) -> str:
    return _BY_OP[code]


def for_forward(code: Forward) -> str:
    """What to do about a forward that stays Python. Most causes lie in one line of it."""
    return _BY_FORWARD.get(code, _MOVE_OUT)
