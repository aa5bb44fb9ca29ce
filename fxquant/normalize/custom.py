"""Tells torch's own ops from those that merely share a name with one."""

import types

import torch.nn.functional as F
from torch.fx.operator_schemas import get_signature_for_torch_op

from fxquant.ir.op import PLUMBING
from fxquant.ir.op_names import KIND_BY_NAME, known_kinds
from fxquant.util.authors import Author, author
from fxquant.util.torch_private import OPERATOR_TYPES

_PREFIX = "custom::"
# Kinds that mean something to the stages, though no target may name them.
_OWN_KINDS = frozenset(
    {"placeholder", "get_attr", "output", "rebuild", "hooked_weight", *PLUMBING}
    | {"metadata", "cast", "bitcast", "index", "and", "or", "xor", "invert"}
)
# `torch` and ATen have these too, with their arguments in another order than `F`.
_REORDERED = frozenset({"batch_norm", "ctc_loss", "embedding", "embedding_bag", "instance_norm"})


def is_custom(function: object) -> bool:
    """Whether it is an operator of another library than ATen, or a function of the user's."""
    if isinstance(function, OPERATOR_TYPES):
        return not str(function).startswith("aten.")
    if not isinstance(function, types.FunctionType):
        return False
    # A decorator gives torch's code the user's name, or the user's code torch's.
    is_users = author(function.__code__.co_filename) is Author.USER
    return is_users or is_custom(getattr(function, "__wrapped__", None))


def stock_name(function: object) -> str:
    """The name that means this function to the tables of ops. It is empty for a custom one."""
    if is_custom(function):
        return ""
    name = getattr(function, "__name__", "")
    return f"native_{name}" if name in _REORDERED and function is not getattr(F, name) else name


def custom_kind(name: str) -> str:
    """The kind for an op, function or layer class of the user's: never that of a stock op."""
    is_taken = name in known_kinds() or name in KIND_BY_NAME or name in _OWN_KINDS
    return _PREFIX + name if is_taken else name


def given_name(kind: str) -> str:
    """The inverse of ``custom_kind``."""
    return kind.removeprefix(_PREFIX)


def may_write(function: object) -> bool:
    """Whether a function that the tables do not know may write to its arguments."""
    if not isinstance(function, OPERATOR_TYPES):
        return True
    schemas = get_signature_for_torch_op(function, return_schemas=True)[1]
    return any(schema.is_mutable for schema in schemas or ())
