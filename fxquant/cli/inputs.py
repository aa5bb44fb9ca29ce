"""Example inputs from their shapes on the command line."""

import inspect
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fxquant.errors import ModelError, suggest

_FLOATS = ("float32", "float", "float16", "half", "bfloat16", "float64", "double")
_DTYPES = {
    name: getattr(torch, name)
    for name in (*_FLOATS, "int64", "long", "int32", "int", "uint8", "bool")
} | {"fp32": torch.float32, "f32": torch.float32, "fp16": torch.half, "i64": torch.long}
_SPEC = re.compile(
    r"(?:(?P<name>[A-Za-z_]\w*)\s*=)?\s*(?:(?P<before>[A-Za-z][\w.]*)\s*(?=[\[(:]):?)?\s*"
    r"[\[(]?\s*(?P<shape>\d+(?:\s*[x,*\s\u00d7]\s*\d+)*),?\s*[\])]?"
    r"(?:\s*[:@,\s]\s*(?P<after>[A-Za-z][\w.]*))?",
    re.IGNORECASE,
)


def example_from(specs: Sequence[str], model: nn.Module) -> Any:
    if not specs:
        return None
    generator = torch.Generator().manual_seed(0)
    parsed = [_parse(spec, generator) for spec in specs]
    if not any(name for name, _ in parsed):
        return tuple(tensor for _, tensor in parsed)
    positional = iter(inspect.signature(model.forward).parameters)
    return {name or next(positional, ""): tensor for name, tensor in parsed}


def _parse(spec: str, generator: torch.Generator) -> tuple[str | None, Tensor]:
    found = _SPEC.fullmatch(spec.strip())
    if found is None:
        raise ModelError(f"--input '{spec}' is not a shape. Write 1x3x224x224, or ids=1x16:int64.")
    name = (found["after"] or found["before"] or "float32").lower().removeprefix("torch.")
    if name not in _DTYPES:
        raise ModelError(f"--input '{spec}': unknown dtype '{name}'. {suggest(name, _DTYPES)}")
    shape, dtype = [int(size) for size in re.findall(r"\d+", found["shape"])], _DTYPES[name]
    if 0 in shape:
        raise ModelError(f"--input '{spec}' has an axis of size 0. Give the size of a real input.")
    if dtype.is_floating_point:
        return found["name"], torch.rand(shape, generator=generator).to(dtype)
    return found["name"], torch.ones(shape, dtype=dtype)  # a valid token id, and a valid mask
