"""``check_pattern``: a one-line test for a pattern of one's own."""

from typing import Any

import torch
from torch import nn

from fxquant.calibration import calibrate
from fxquant.conversion import convert
from fxquant.errors import PatternError, PatternWarning
from fxquant.match.patterns import Pattern
from fxquant.preparation.prepare import auto_prepare
from fxquant.report import inspect
from fxquant.spec.targets import Target
from fxquant.util import warning_filters
from fxquant.util.modes import set_mode
from fxquant.util.values import Arguments, tensors_in


def check_pattern(
    pattern: Pattern,
    model: nn.Module,
    example_inputs: Any,
    *,
    matches: int | None = None,
    target: str | Target = "onnxruntime",
) -> None:
    """Test that a pattern matches in a model and leaves it right.

    Right means: equal to float with quantization off, and converting to what was simulated.

    Args:
        pattern: A fusion, a rewrite or a rule.
        model: A float model that has it. It is not changed.
        example_inputs: A tensor, a tuple of arguments or a dict of keyword arguments.
        matches: How often it must match; by default, at least once.
        target: A built-in name or a ``Target``.

    Raises:
        PatternError: The test fails.

    Example:
        >>> import torch, fxquant
        >>> from torch import Tensor, nn
        >>> model, silu = nn.Sequential(nn.Linear(4, 2), nn.SiLU()), fxquant.rule(nn.SiLU, "float")
        >>> fxquant.check_pattern(silu, model, torch.randn(8, 4), matches=1)
    """
    with warning_filters.ignored(PatternWarning):
        prepared = auto_prepare(model, example_inputs, target, patterns=[pattern], copy=True)
    report = inspect(prepared)
    found = report.summary["fusions"].get(pattern.name, 0)
    if found != matches if matches is not None else not found:
        hints = {f"{r.name}: {r.reason}" for r in report.ops if pattern.name in (r.reason or "")}
        hints |= {
            f"{f['name'] or 'the model'} is not one graph: it {f['reason']}"
            for f in report.summary["python_forwards"]
        }
        raise PatternError(
            f"Pattern {pattern.name} ({pattern.source}) matches {found} times, not "
            f"{'once or more' if matches is None else matches}. {'; '.join(sorted(hints))}".strip()
        )
    example = Arguments.of(example_inputs)
    calibrate(prepared, [example], lambda model, batch: batch.feed(model), check_accuracy=False)
    with torch.no_grad():
        outputs = [
            tensors_in(example.feed(m)) for m in (set_mode(prepared, False), convert(prepared))
        ]
    for simulated, converted in zip(*outputs, strict=True):
        simulated, converted = simulated.to(torch.complex64), converted.to(torch.complex64)
        if (simulated - converted).norm() > 0.02 * simulated.norm():
            raise PatternError(
                f"With the pattern {pattern.name} ({pattern.source}), the converted model differs "
                "from the simulated one. Does the pattern hold state or draw random numbers?"
            )
