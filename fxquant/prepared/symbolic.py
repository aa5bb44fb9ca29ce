"""Python's functions on sizes, in forms that leave a size free while an exporter follows it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def _length(value: Any) -> Any:
    return value.shape[0] if isinstance(value, Tensor) and value.dim() else len(value)


def _integer(*args: Any, **kwargs: Any) -> Any:
    is_size = len(args) == 1 and type(args[0]) is torch.SymInt
    return args[0] if is_size else int(*args, **kwargs)


def _real(*args: Any) -> Any:
    is_size = len(args) == 1 and type(args[0]) in (torch.SymInt, torch.SymFloat)
    return torch.sym_float(*args) if is_size else float(*args)


def _extreme(plain: Callable[..., Any], symbolic: Callable[..., Any]) -> Callable[..., Any]:
    def extreme(*args: Any, **kwargs: Any) -> Any:
        types = [type(arg) for arg in args]
        are_sizes = torch.SymInt in types and all(each in (int, torch.SymInt) for each in types)
        return symbolic(*args) if are_sizes and len(args) == 2 else plain(*args, **kwargs)

    return extreme


_FORMS = (
    (len, _length),
    (int, _integer),
    (float, _real),
    (max, _extreme(max, torch.sym_max)),
    (min, _extreme(min, torch.sym_min)),
)


def symbolic_form(function: Callable[..., Any]) -> Callable[..., Any]:
    return next((form for plain, form in _FORMS if function is plain), function)
