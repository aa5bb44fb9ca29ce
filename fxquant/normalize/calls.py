"""The same vocabulary for calls that happen at run time, in Python forwards."""

import math
import re
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from fxquant.ir.op import CONVOLUTIONS, WEIGHTED
from fxquant.ir.op_names import KIND_BY_NAME
from fxquant.normalize.custom import custom_kind, stock_name
from fxquant.normalize.spellings import bind_options

_PRODUCTS = ("matmul", "__matmul__", "mm", "bmm")
_REFLECTED = re.compile(r"^__r(?=(add|sub|mul|div|truediv|floordiv|mod|pow|matmul)__$)")


@dataclass
class WeightedCall:
    kind: str
    input: Tensor
    weight: Tensor
    bias: Tensor | None = None
    transposed: bool = False
    groups: int = 1
    options: dict[str, Any] = field(default_factory=dict)


def kind_of_call(func: Any) -> str:
    """The kind of op that a torch function is, as far as its name tells."""
    if (name := stock_name(func)) == "__get__":  # a property, such as ``x.T``
        name = func.__self__.__name__
    if not name:
        return custom_kind(getattr(func, "__name__", type(func).__name__))
    name = _REFLECTED.sub("", name).strip("_")
    name = "clamp" if name in ("relu6", "hardtanh") else KIND_BY_NAME.get(name, name)
    return re.sub(r"(?<=_pool)\dd$", "", name)


def weighted_call(
    func: object, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> WeightedCall | None:
    name = stock_name(func)
    if name in WEIGHTED:
        options = bind_options(name, args[1:], kwargs)
        x = args[0] if args else options.pop("input")
        if options.get("max_norm") is not None or options.get("sparse"):
            return None
        weight, bias, groups = (options.pop(key, None) for key in ("weight", "bias", "groups"))
        return WeightedCall(name, x, weight, bias, False, groups or 1, options)
    if name in _PRODUCTS and len(args) == 2 and not kwargs:
        return WeightedCall("linear", args[0], args[1], None, True)
    if name == "addmm" and len(args) == 3 and not kwargs and args[0].dim() == 1:
        return WeightedCall("linear", args[1], args[2], args[0], True)
    return None


def count_macs(func: object, args: tuple[Any, ...], kwargs: dict[str, Any], result: object) -> int:
    """The multiply-accumulates of a call, for the ops in which nearly all of them are."""
    name = stock_name(func)
    if name in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
        weights = next(arg for arg in args[2:4] if isinstance(arg, list) and arg[0].dim() == 2)
        return math.prod(args[0].shape[:-1]) * sum(w.numel() for w in weights if w.dim() == 2)
    if name == "multi_head_attention_forward":
        query, key, _, width = args[:4]
        return 2 * width * (query.numel() + key.numel()) + 2 * query.numel() * len(key)
    if not isinstance(result, Tensor):
        return 0
    if name == "scaled_dot_product_attention":
        query, key = (*args, *(kwargs[name] for name in ("query", "key") if name in kwargs))[:2]
        return (query.numel() + result.numel()) * key.shape[-2]
    if name in ("addmm", "baddbmm") and len(args) == 3:
        return result.numel() * args[1].shape[-1]
    call = weighted_call(func, args, kwargs)
    if call is None or call.kind == "embedding":
        return 0
    if call.kind in CONVOLUTIONS:
        positions = call.input if "transpose" in call.kind else result
        return positions.numel() * math.prod(call.weight.shape[1:])
    return result.numel() * call.input.shape[-1]
