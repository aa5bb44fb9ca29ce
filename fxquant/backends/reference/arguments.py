"""The arguments of ATen ops as JSON, and back."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

_TORCH_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)


def encode(value: Any, name_of: Callable[[fx.Node], str]) -> Any:
    if isinstance(value, fx.Node):
        return {"value": name_of(value)}
    if isinstance(value, list | tuple):
        return [encode(item, name_of) for item in value]
    if isinstance(value, _TORCH_CONSTANTS):
        return {"torch": str(value).removeprefix("torch.")}
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    return str(value) if isinstance(value, torch.device) else value


def decode(value: Any, values: dict[str, Any]) -> Any:
    if isinstance(value, list):
        return [decode(item, values) for item in value]
    if not isinstance(value, dict):
        return value
    if "value" in value:
        return values[value["value"]]
    return float(value["float"]) if "float" in value else getattr(torch, value["torch"])
