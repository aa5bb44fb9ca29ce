"""Example inputs from their shapes on the command line."""

import inspect
import math
import re
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fxquant.errors import ModelError, suggest

MOST_ELEMENTS = 1 << 28  # in all inputs together: 1 GiB of float32
MOST_AXES = 16
LONGEST_SPEC = 200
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


def example_from(
    specs: Sequence[str], model: nn.Module
) -> tuple[Tensor, ...] | dict[str, Tensor] | None:
    if not specs:
        return None
    generator = torch.Generator().manual_seed(0)
    inputs = [_parse(spec) for spec in specs]
    if sum(math.prod(shape) for _, shape, _ in inputs) > MOST_ELEMENTS:
        raise ModelError(
            f"--input asks for more than {MOST_ELEMENTS:,} values in all. Check the sizes, or take "
            "a smaller batch."
        )
    parsed = [(name, _tensor(shape, dtype, generator)) for name, shape, dtype in inputs]
    if not any(name for name, _ in parsed):
        return tuple(tensor for _, tensor in parsed)
    positional = iter(inspect.signature(model.forward).parameters)
    return {name or next(positional, ""): tensor for name, tensor in parsed}


def _parse(spec: str) -> tuple[str | None, list[int], torch.dtype]:
    if len(spec) > LONGEST_SPEC:
        raise ModelError(f"--input is over {LONGEST_SPEC} characters long. Write 1x3x224x224.")
    found = _SPEC.fullmatch(spec.strip())
    if found is None:
        raise ModelError(f"--input '{spec}' is not a shape. Write 1x3x224x224, or ids=1x16:int64.")
    name = (found["after"] or found["before"] or "float32").lower().removeprefix("torch.")
    if name not in _DTYPES:
        raise ModelError(f"--input '{spec}': unknown dtype '{name}'. {suggest(name, _DTYPES)}")
    shape, dtype = [int(size) for size in re.findall(r"\d+", found["shape"])], _DTYPES[name]
    if 0 in shape:
        raise ModelError(f"--input '{spec}' has an axis of size 0. Give the size of a real input.")
    if len(shape) > MOST_AXES:
        raise ModelError(f"--input '{spec}' has more than {MOST_AXES} axes. Check the shape.")
    return found["name"], shape, dtype


def _tensor(shape: list[int], dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    if dtype.is_floating_point:
        return torch.rand(shape, generator=generator).to(dtype)
    return torch.ones(shape, dtype=dtype)  # a valid token id, and a valid mask
