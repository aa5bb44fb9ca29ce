"""Checks numerically that a rewrite's replacement computes what it replaces.

A graph outlives the weights that it was made with, and serves training too. So the two are also
compared on other weights and in train mode: outputs, gradients and buffer updates.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from fxquant.errors import first_line
from fxquant.match import template
from fxquant.match.perturbing import Perturbation, perturb
from fxquant.util import randomness
from fxquant.util.copying import structural_copy
from fxquant.util.torch_private import child_table

_TOLERANCE = 1e-5
_WIDE = 64  # channels, from which smaller images are tried first
_REJECTIONS = (RuntimeError, TypeError, ValueError, IndexError)


class Replacing(Protocol):
    """What the check needs of a rewrite."""

    function: Callable[..., Any]
    replacement: Callable[..., Any]
    parameters: list[template.Parameter]
    takes: list[str] | None


@dataclass(frozen=True)
class _Trial:
    scale: float  # of the inputs
    perturbation: Perturbation | None = None
    training: bool = False

    def __str__(self) -> str:
        weights = "" if self.perturbation is None else f", with {self.perturbation.value} weights"
        return f"on random inputs{weights}{', in train mode' if self.training else ''}"


# The scales cross the knees of activations, with the tails and zero included.
_PLAIN = [_Trial(0.1), _Trial(1.0), _Trial(5.0), _Trial(1.0, training=True)]
_PERTURBED = [_Trial(2.0, each, mode) for mode in (False, True) for each in Perturbation]


def call_replacement(rewrite: Replacing, values: dict[str, Any]) -> Any:
    if rewrite.takes is None:
        return rewrite.replacement(
            *(values[p.name] for p in rewrite.parameters if p.role == "tensor")
        )
    return rewrite.replacement(**{name: values[name] for name in rewrite.takes})


def check_equivalent(rewrite: Replacing, captured: dict[str, Any]) -> None:
    """``captured`` holds the layers and constants of one match."""
    layers = [value for value in captured.values() if isinstance(value, nn.Module)]
    has_state = any(layer.state_dict() for layer in layers)
    with torch.inference_mode(False):
        check = _Check(rewrite, captured)
        shape = check.usable_shape()
        for trial in _PLAIN + (_PERTURBED if has_state else []):
            check.compare(trial, shape)


class _Check:
    def __init__(self, rewrite: Replacing, captured: dict[str, Any]) -> None:
        self.rewrite, self.generator = rewrite, torch.Generator().manual_seed(0)
        self.captured = structural_copy(captured, clone=True, bare=True)
        _holder(self.captured).to("cpu", torch.float64).requires_grad_(False)

    def usable_shape(self) -> tuple[int, ...]:
        for shape in _shapes(self.captured):
            try:
                self._run(self._pattern, self._operands(_Trial(1.0), shape), False)
            except _REJECTIONS as error:
                rejection = error
            else:
                return shape
        template.fail(self.rewrite.function, f"it runs on no test input ({first_line(rejection)}).")

    def compare(self, trial: _Trial, shape: tuple[int, ...]) -> None:
        function, operands = self.rewrite.function, self._operands(trial, shape)
        try:
            wanted = self._run(self._pattern, operands, trial.training)
        except _REJECTIONS as error:
            template.fail(function, f"it raises {first_line(error)} {trial}.")
        try:
            got = self._run(lambda v: call_replacement(self.rewrite, v), operands, trial.training)
        except _REJECTIONS as error:
            template.fail(function, f"its replacement raises {first_line(error)}.")
        if not isinstance(got[""], Tensor) or got[""].shape != wanted[""].shape:
            template.fail(function, "its replacement returns another shape.")
        for part, reference in wanted.items():
            first, second = reference.double(), got[part].double()
            if not torch.allclose(second, first, rtol=_TOLERANCE, atol=_TOLERANCE, equal_nan=True):
                size = (second - first).abs().nan_to_num(torch.inf).max().item()
                template.fail(
                    function,
                    f"its replacement differs from it{part} by up to {size:.3g} {trial}. A rewrite "
                    "must not change the result, whatever training makes of the weights.",
                )

    def _pattern(self, values: dict[str, Any]) -> Any:
        return self.rewrite.function(**values)

    def _operands(self, trial: _Trial, shape: tuple[int, ...]) -> dict[str, Any]:
        operands = structural_copy(self.captured, clone=True)
        if trial.perturbation is not None:
            perturb(_holder(operands), trial.perturbation, self.generator)
        for parameter in self.rewrite.parameters:
            if parameter.role == "tensor":
                operands[parameter.name] = trial.scale * self._noise(shape, self.generator)
        return operands

    def _noise(self, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float64, device="cpu")

    def _run(
        self, function: Callable[[dict[str, Any]], Any], operands: dict[str, Any], training: bool
    ) -> dict[str, Any]:
        """What a call leaves, by the words for it in an error. The output has none."""
        values = structural_copy(operands, clone=True)
        layers = _holder(values).train(training)
        inputs = {n: v.requires_grad_(training) for n, v in values.items() if torch.is_tensor(v)}
        with randomness.kept(), torch.set_grad_enabled(training):  # both draw the same masks
            output = function(values | {name: x.clone() for name, x in inputs.items()})
            if isinstance(output, Tensor) and output.requires_grad:
                output.backward(self._noise(output.shape, torch.Generator().manual_seed(1)))
        results = {"": output.detach() if isinstance(output, Tensor) else output}
        for name, x in inputs.items():
            results[f" in the gradient of {name}"] = x * 0 if x.grad is None else x.grad
        return results | {f" in {name}": buffer for name, buffer in layers.named_buffers()}


def _holder(values: dict[str, Any]) -> nn.Module:
    holder = nn.Module()
    child_table(holder).update({n: v for n, v in values.items() if isinstance(v, nn.Module)})
    return holder


def _shapes(captured: dict[str, Any]) -> Iterator[tuple[int, ...]]:
    attributes = ("in_channels", "in_features", "num_features")
    widths = [getattr(v, a) for v in captured.values() for a in attributes if hasattr(v, a)]
    for width in (*widths, 16):
        for side in (8, 16) if width > _WIDE else (16,):
            yield from ((2, width, side, side), (2, width, side), (2, side, width))
            yield 2, width, side, side, side
