"""Rounding makes many scores equal, and ``topk`` may give equal values in any order."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


class FirstOfEqualValues(TorchFunctionMode):
    """``topk`` takes the lowest index first, as ONNX prescribes."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_topk = func in (torch.topk, Tensor.topk) and "out" not in (kwargs or {})
        return (_stable_topk if is_topk else func)(*args, **(kwargs or {}))


def _stable_topk(
    input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> Any:
    ranked = input.sort(dim=dim, descending=largest, stable=True)
    values, indices = (part.narrow(dim, 0, k) for part in ranked)
    return torch.return_types.topk((values, indices))
