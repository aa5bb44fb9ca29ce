"""Torch's names for each kind of op."""

import functools
import re

import torch
import torch.nn.functional as F

from fxquant.ir.op import FRESH, MOVEMENT
from fxquant.util.torch_private import ASSERT

_CHECKS = ("require", "require_length", "notify", ASSERT)
_SYNONYMS = {
    "add": ["iadd"],
    "mul": ["multiply", "imul"],
    "sub": ["subtract", "isub"],
    "div": ["truediv", "true_divide", "divide", "itruediv"],
    "pow": ["power", "ipow"],
    "cat": ["concat", "concatenate"],
    "clamp": ["clip"],
    "matmul": ["mm", "bmm"],
    "sigmoid": ["special_expit"],
    "attention": ["scaled_dot_product_attention"],
    "reshape": ["view", "view_as", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze"],
    "transpose": ["t", "T", "mT", "swapaxes", "swapdims"],
    "permute": ["movedim", "moveaxis"],
    "getitem": ["narrow", "select"],
    "split": ["chunk", "unbind", "tensor_split", "split_with_sizes"],
    "expand": ["expand_as"],
    "identity": ["contiguous", "detach"],
    "dropout": ["dropout1d", "dropout2d", "dropout3d"],
    "cast": ["to", "type_as", "float", "half", "bfloat16", "double"],
    "metadata": ["dtype", "device", "is_cuda", "is_floating_point", *_CHECKS],
    "interpolate": ["upsample"],
}
KIND_BY_NAME = {spelling: kind for kind, spellings in _SYNONYMS.items() for spelling in spellings}


@functools.cache
def known_kinds() -> frozenset[str]:
    """Every kind that a target may name."""
    functions = {name for name in (*dir(F), *dir(torch.Tensor)) if not name.startswith("_")}
    spelled_otherwise = {name for name in functions if re.search(r"_pool\dd$|_$", name)}
    return frozenset(functions - spelled_otherwise - set(KIND_BY_NAME)) | FRESH | MOVEMENT
