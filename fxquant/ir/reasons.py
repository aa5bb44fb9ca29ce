"""Why a forward is not a graph, or an op is not integer. Code decides, and sentences explain."""

import enum
from dataclasses import dataclass
from typing import Self

from fxquant.stored import Stored, StoredEnum


class RefusalCode(StoredEnum, enum.Enum):
    """Each value completes "The forward stays Python, as it ..."."""

    KEEP_PYTHON = "is listed in keep_python"
    COVERED_BY_RULE = "is covered by the rule for {name}"
    STORED_DECISION = "was not a graph when the loaded file was made"
    FROM_VERSION_1 = "{text}"
    UNDER_TEST = "is under test"
    WRONG_AS_GRAPH = "{problem} as a graph"
    EXTRA_ARGUMENTS = "takes its arguments through *args or **kwargs"
    RAISES = "cannot run on symbolic values ({error})"
    UNKNOWN_BYTECODE = "runs on Python {version}, whose bytecode this fxquant does not know"

    BRANCHES_ON_VALUE = "branches on a tensor's value"
    BRANCHES_ON_SHAPE = "branches on a shape or a flag"
    NEEDS_NUMBER = "needs a size or a tensor's value as a Python number"
    NEEDS_KEY = "looks up or prints a value that is known only at run time"
    NEEDS_LENGTH = "iterates over a value of unknown length"
    TESTS_TYPE = "tests the identity or type of a run-time value"
    ASKS_OF_VALUE = "asks whether a run-time value {question}"
    MATCHES = "matches a value by its type"
    UNKNOWN_INSTRUCTION = "uses a feature of Python that is not traced ({name})"
    CATCHES = "catches exceptions"
    ARMS_DIFFER = "has branches that leave different objects behind"
    LOST_VARIABLE = "reads {name}, which is a different kind of object in each branch"
    TOO_MANY_BRANCHES = "has too many branches that only a run can decide"
    CALLS_VALUE = "calls something that is known only at run time"
    WITH_BLOCK = "enters a with block"

    KEEPS_STATE = "keeps state in .{name}"
    READS_CHANGED = "reads .{name}, which a Python forward or a hook may have set"
    UNSTEADY = "reads {name}, which is different each time"
    CHANGED_DURING_CALL = "reads {name}, which Python code that it calls changes"
    READS_CONTAINER = "reads a {kind}"
    ASSIGNS_ATTRIBUTE = "assigns the attribute {name}"
    ASSIGNS_TENSOR_ATTRIBUTE = "assigns .{name} of a tensor"
    ASSIGNS_OUTER = "assigns the outer variable {name}"
    CHANGES_OUTER = "changes the outer variable {name}"
    WRITES_CONSTANT = "writes to a tensor that is not part of the model"
    AMBIENT_STATE = "calls {name}"
    READS_FRAME = "calls {name}, which reads the variables of its caller"
    DRAWS_RANDOM = "draws random numbers in Python or NumPy"
    PRINTS = "prints"

    GRADIENTS_OFF = "turns gradients off"
    CHANGES_AUTOGRAD = "changes the state of autograd or of a tensor"
    CUSTOM_FUNCTION = "calls a custom autograd function"
    CONTEXT_DECORATOR = "runs under no_grad or a like decorator"
    AUTOCAST = "runs under autocast"
    CHECKPOINTS = "uses activation checkpointing"
    CHECKPOINTS_OR_UNCOMPILED = "uses activation checkpointing, or opts out of compilation"
    CALLS_COMPILED = "calls compiled code"

    PASSES_OBJECT = "passes on an object of type {kind}"
    CALLS_STRANGER = "calls a {kind} that is not one of its layers"
    OVERRIDES_CALL = "calls {path}, which overrides __call__"
    SHARES_OBJECT = "shares a list, dict or object with {path}, which is Python"


@dataclass(frozen=True)
class Refusal(Stored):
    """Why a forward cannot be a graph."""

    code: RefusalCode
    reason: str
    source: str | None = None  # file:line

    @classmethod
    def of(cls, code: RefusalCode, source: str | None = None, **details: object) -> Self:
        return cls(code, code.value.format(**details), source)


@dataclass(frozen=True)
class Break(Stored):
    """A line of a graph that Python runs, or decides by a tensor's value."""

    forward: str  # the path of the module whose forward has it
    refusal: Refusal
    op: str | None  # the call's name. A branch has none.


class ReasonCode(StoredEnum, enum.Enum):
    """Why an op is float, has no integer kernel, or is not part of a fusion."""

    KEPT_BY_CONFIG = "kept in float by the config"
    KEPT_BY_RULE = "kept in float by the rule at {source}"
    CONFIG_IS_WEIGHTS_ONLY = "the config quantizes weights only"
    STORED_DECISION = "as the loaded file has decided"
    FROM_VERSION_1 = "{text}"
    NOT_PREPARED = "this path was not seen at preparation, so it has no quantizer"

    UNSUPPORTED = "{target_reason}"
    UNSUPPORTED_WITH_INTEGER_WEIGHTS = "{reason}; its weights are integers"
    NO_RESIZE_KERNEL = "{target} has no int8 {mode} resize"
    NO_RULE_KERNEL = "{target} has no kernel for {rule}"
    NO_FUSED_KERNEL = "{target} has no single kernel for {ops}"
    FLOAT_BETWEEN_QUANTIZERS = "{reason}: it runs in float between quantizers"
    WEIGHTS_ONLY = "weights only"
    CONFIG_IS_DYNAMIC = "dynamic activations are rounded only as they enter a linear layer"
    DYNAMIC_CONVOLUTION = (
        "a convolution needs calibrated ranges to run in integers, so only its weights are; "
        "override it with dynamic_activations=False"
    )
    NO_DYNAMIC_KERNEL = (
        "{target} has no kernel for {bits}-bit dynamic activations; its weights are integers"
    )
    NO_GROUP_KERNEL = "{target} multiplies weights in groups with float activations only"
    GROUPS_NEED_DYNAMIC = (
        "{target} has an integer kernel for weights in groups only with dynamic_activations=True; "
        "its input stays float"
    )
    NO_WIDE_KERNEL = "{target} has no kernels for {bits}-bit activations"

    PYTHON_CALL = "runs as Python"
    OPAQUE_CALL = (
        "runs as Python: it has hooks, is scripted, is wrapped by torch.fx.wrap, or is a custom "
        "autograd function or one of torchvision's box functions"
    )
    PYTHON_FORWARD = "stays Python, as it {reason}; its own ops are float"
    BREAK = "runs as Python, as it {reason}; layers that it calls are quantized one by one"
    CALLED_FROM_PYTHON = "Python code calls it, outside any graph"
    STOCK_PYTHON = "a stock layer that stays Python; its own ops are float"
    STOCK_ATTENTION = "its scores and softmax are computed in float"
    STOCK_RECURRENT = "no target has an int8 recurrent kernel; its weights are integers"
    UNKNOWN_USE = "used by Python code: example_inputs would show in which op"

    WRITES_IN_PLACE = "it writes in place to a tensor that other code can see"
    COMPUTED_WEIGHT = "its weight or bias is not a constant"
    COMPUTED_GROUPS = "its number of groups depends on the input"
    SPECIAL_EMBEDDING = "it renormalizes its table or has sparse gradients"
    EXTRA_OPTIONS = "it takes {options}="
    CONSTANT_OPERAND = "an operand is a scalar, a parameter or a constant"
    UNKNOWN_OPERANDS = "its operands are known only at run time"
    INTEGER_OPERAND = "an operand is an integer tensor or a mask"

    FLOAT_INPUT = "its input is float"
    FOREIGN_OPERAND = "an operand does not come from a layer, and may be a mask or a coordinate"
    BEFORE_FIRST_LAYER = "it comes before the first layer"
    AFTER_LAST_LAYER = "it comes after the last layer"
    UNUSED_FIXED_RANGE = "no integer op takes its result, which rounding would only blur"
    UNUSED_CAT = "no integer op takes its result, and its parts may have very different ranges"
    BETWEEN_FLOAT_OPS = "it lies between float ops, where integers would only add boundaries"
    FEEDS_LOG = "its result goes into a log, which magnifies the rounding of small values"
    FEEDS_DIVISOR = "its result goes into a divisor, as in a norm, which magnifies its rounding"
    APPLIES_NORM = "an operand is a reciprocal, as in a norm, whose values one range cannot hold"
    GATED_UNIT = "it is part of a gated linear unit, whose products one range cannot hold"

    NOT_FUSED = "not fused as {pattern}: {reason}"
    SHARED_RESULT = "{kind} output has {count} users"
    CONDITION_FAILS = "the condition of {pattern} does not hold"
    MEMBER_KEPT_BY_CONFIG = "{name} is kept in float by the config"
    CLAMP_EXCLUDES_ZERO = "the clamp's limits do not enclose zero"
    UNFUSABLE_PADDING = "only fixed zero padding can be part of a convolution"
    TAKEN_BY_FUSION = "a fusion takes these ops"
    SPANS_ARMS = "its ops lie in different branches"
    STARRED_OPERAND = "its operands are not known one by one"
    VALUE_WRITTEN = "one of its values is written to in place"
    INPUT_NOT_FLOAT = "its input is not a float tensor"
    NEEDS_MODULE = "'{name}' is a function call here, and a rewrite needs the module"

    NOTHING_TO_FOLD_INTO = "it follows no convolution or linear layer to fold into"
    FOLD_SHARED_RESULT = "{kind} output has other users than its BatchNorm"
    FOLD_CALLED_BETWEEN = "the BatchNorm is also called in between"
    FOLD_PYTHON_BETWEEN = "a Python forward runs in between"
    FOLD_PARAMETRIZED = "the BatchNorm is parametrized"
    FOLD_COMPUTED = "the BatchNorm's operands are computed"
    FOLD_NO_STATISTICS = "the BatchNorm has no running statistics to fold"
    FOLD_BATCH_STATISTICS = "the BatchNorm uses the batch's statistics in eval mode too"
    FOLD_UNKNOWN_AXIS = "without example_inputs it is unknown which axis the BatchNorm acts on"
    FOLD_OTHER_AXIS = "the BatchNorm acts on another axis than the {kind}'s channels"


@dataclass(frozen=True)
class Reason:
    code: ReasonCode
    text: str

    @classmethod
    def of(cls, code: ReasonCode, **details: object) -> Self:
        return cls(code, code.value.format(**details))
