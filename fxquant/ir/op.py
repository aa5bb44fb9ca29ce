"""The vocabulary that every later stage speaks."""

from dataclasses import dataclass, field
from typing import Any

CONVOLUTIONS = frozenset(f"conv{t}{rank}d" for t in ("", "_transpose") for rank in (1, 2, 3))
WEIGHTED = CONVOLUTIONS | {"linear", "embedding"}
ARITHMETIC = frozenset({"add", "mul", "cat"})
COMMUTATIVE = frozenset({"add", "mul", "maximum", "minimum"})
# These only rearrange or drop elements. Dropout counts, as it is gone at inference.
MOVEMENT = frozenset(
    {"reshape", "transpose", "permute", "getitem", "split", "expand", "identity", "dropout"}
)
PLUMBING = frozenset({"carry", "merge", "starred"})  # see ir/blocks.py
IDLE_IN_EVAL = frozenset({"dropout", "alpha_dropout", "feature_alpha_dropout", "identity"})
NOT_FLOAT = frozenset(
    {"eq", "ne", "lt", "le", "gt", "ge", "and", "or", "xor", "invert", "any", "all"}
    | {"argmax", "argmin", "argsort", "nonzero", "isnan", "isinf", "isfinite"}
    | {"long", "int", "bool"}
)
# These return a tensor that shares memory with nothing else.
FRESH = WEIGHTED | frozenset(
    {"add", "mul", "cat", "sub", "div", "neg", "pow", "matmul", "addmm", "stack", "clone"}
    | {"relu", "clamp", "leaky_relu", "prelu", "elu", "gelu", "silu", "mish", "softplus", "tanh"}
    | {"sigmoid", "hardsigmoid", "hardswish", "softmax", "log_softmax", "exp", "sum", "mean"}
    | {"batch_norm", "layer_norm", "group_norm", "rms_norm", "interpolate", "pad"}
    | {"max_pool", "avg_pool", "global_avg_pool", "adaptive_avg_pool", "attention"}
    | {"zeros", "ones", "zeros_like", "ones_like", "empty", "new_empty", "new_zeros", "rand"}
)
# Backward needs nothing of their result, unlike that of a sigmoid or a softmax.
RESULT_UNSAVED = WEIGHTED | frozenset(
    {"add", "mul", "cat", "matmul", "gelu", "silu", "hardsigmoid", "hardswish", "interpolate"}
    | {"batch_norm", "layer_norm", "group_norm", "avg_pool", "global_avg_pool"}
)


@dataclass(frozen=True)
class Op:
    kind: str
    inputs: tuple[Any, ...] = ()  # the data operands: nodes or numbers
    options: dict[str, Any] = field(default_factory=dict)
    inplace: bool = False  # it writes to its first input
    opaque: bool = False  # Python, which may do anything to its arguments
