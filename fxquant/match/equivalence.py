"""Checks numerically that a rewrite's replacement computes what it replaces."""

from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from fxquant.errors import first_line
from fxquant.match import template
from fxquant.util import randomness
from fxquant.util.copying import structural_copy

# Wide enough to cross the knees of activations, with the tails and zero included.
_SCALES = (0.1, 1.0, 5.0)
_TOLERANCE = 1e-5


class Replacing(Protocol):
    """What the check needs of a rewrite."""

    function: Callable[..., Any]
    replacement: Callable[..., Any]
    parameters: list[template.Parameter]
    takes: list[str] | None


def call_replacement(rewrite: Replacing, values: dict[str, Any]) -> Any:
    if rewrite.takes is None:
        return rewrite.replacement(
            *(values[p.name] for p in rewrite.parameters if p.role == "tensor")
        )
    return rewrite.replacement(**{name: values[name] for name in rewrite.takes})


def check_equivalent(rewrite: Replacing, captured: dict[str, Any]) -> None:
    """``captured`` holds the layers and constants of one match."""
    captured = {
        name: structural_copy(value, clone=True, bare=True).to("cpu", torch.float64).eval()
        if isinstance(value, nn.Module)
        else value
        for name, value in captured.items()
    }
    names = [parameter.name for parameter in rewrite.parameters if parameter.role == "tensor"]
    rejection = None
    with randomness.kept(), torch.no_grad():
        torch.manual_seed(0)
        for shape in _shapes(captured):
            inputs = [
                {n: s * torch.randn(shape, dtype=torch.float64) for n in names} for s in _SCALES
            ]
            try:
                wanted = [rewrite.function(**_fresh(given), **captured) for given in inputs]
            except (RuntimeError, ValueError, IndexError) as error:
                rejection = error
                continue
            for given, reference in zip(inputs, wanted, strict=True):
                _compare(rewrite, reference, _fresh(given) | captured)
            return
    assert rejection is not None
    template.fail(rewrite.function, f"it runs on no test input ({first_line(rejection)}).")


def _fresh(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.clone() for name, tensor in tensors.items()}


def _shapes(captured: dict[str, Any]) -> Iterator[tuple[int, ...]]:
    attributes = ("in_channels", "in_features", "num_features")
    widths = [getattr(v, a) for v in captured.values() for a in attributes if hasattr(v, a)]
    for width in (*widths, 16):
        yield from ((2, width, 16, 16), (2, width, 16), (2, 16, width), (2, width, 16, 16, 16))


def _compare(rewrite: Replacing, wanted: Tensor, values: dict[str, Any]) -> None:
    try:
        got = call_replacement(rewrite, values)
    except (RuntimeError, TypeError, ValueError, IndexError) as error:
        template.fail(rewrite.function, f"its replacement raises {first_line(error)}.")
    if not isinstance(got, Tensor) or got.shape != wanted.shape:
        template.fail(rewrite.function, "its replacement returns another shape.")
    if not torch.allclose(got, wanted, rtol=_TOLERANCE, atol=_TOLERANCE, equal_nan=True):
        error_size = (got - wanted).abs().nan_to_num(torch.inf).max().item()
        template.fail(
            rewrite.function,
            f"its replacement differs from it by up to {error_size:.3g} on random inputs. "
            "A rewrite must not change the result.",
        )
