"""``search_precision``: the fewest bits that keep a metric, or the best use of a size budget."""

import bisect
import dataclasses
import glob
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import nn

from fxquant.analysis import batches
from fxquant.analysis.comparison import Comparison, compare
from fxquant.analysis.op_rows import collect
from fxquant.analysis.size import stored_bytes
from fxquant.calibration import calibrate
from fxquant.errors import ConfigError
from fxquant.preparation.prepare import auto_prepare
from fxquant.prepared.parts import parts_of
from fxquant.spec.config import Config, Override
from fxquant.spec.targets import Target
from fxquant.util.copying import structural_copy
from fxquant.util.modes import set_mode


def search_precision(
    model: nn.Module,
    loader: Iterable[Any],
    forward: batches.Forward | None = None,
    *,
    metric: Callable[[nn.Module], float] | None = None,
    max_drop: float | None = None,
    max_bytes: int | None = None,
    weight_bits: Sequence[int] = (4, 8),
    target: str | Target = "onnxruntime",
    config: Config | None = None,
) -> Config:
    """Return ``config`` with a width for each layer: one of ``weight_bits``, or float.

    All layers start at the fewest bits, and are widened in the order of the noise that this
    removes for each byte that it costs. Bisection then finds how far to go.

    Args:
        model: The float model. It is not changed.
        loader: Yields batches: tensors, ``(x, y)`` pairs or dicts.
        forward: For any other kind of batch, a function that takes the model and a batch.
        metric: Scores a model; more is better. Give it with ``max_drop``, or give ``max_bytes``.
        max_drop: How far the score may fall below the float model's.
        max_bytes: How large the quantized model may be.
        weight_bits: The widths to choose from.
        target: A built-in name or a ``Target``.
        config: The settings to start from.

    Raises:
        ConfigError: There is no goal, there are two, or the goal cannot be met.
        CalibrationError: ``loader`` is an iterator, or a batch is unusable.

    Example:
        >>> import torch, fxquant
        >>> model, x = torch.nn.Sequential(torch.nn.Linear(4, 2)), torch.randn(8, 4)
        >>> fxquant.search_precision(model, [x], max_bytes=16).overrides
        {'0': {'weight_bits': 8}}
    """
    if (metric is None) != (max_drop is None) or (metric is None) == (max_bytes is None):
        raise ConfigError("search_precision() takes either metric with max_drop, or max_bytes.")
    batches.refuse_iterator(loader, "search_precision")
    widths = sorted(set(weight_bits))
    base = dataclasses.replace(config or Config(), weight_bits=widths[0])

    def calibrated(candidate: Config) -> nn.Module:
        prepared = auto_prepare(model, target=target, config=candidate)
        calibrate(prepared, loader, forward, check_accuracy=False)
        return set_mode(prepared, False)

    noises = [
        compare(calibrated(dataclasses.replace(base, weight_bits=w)), loader, forward)
        for w in widths
    ]
    steps = _widenings(widths, noises)

    def after(count: int) -> Config:
        return dataclasses.replace(base, overrides={**base.overrides, **dict(steps[:count])})

    counts = range(len(steps) + 1)
    if metric is not None and max_drop is not None:
        with torch.no_grad():
            least = metric(set_mode(structural_copy(model, clone=True), False)) - max_drop
            count = bisect.bisect_left(
                counts, True, key=lambda n: metric(calibrated(after(n))) >= least
            )
        if count not in counts:
            raise ConfigError(
                f"No config keeps the metric at {least:.4g}, not even float. Does the metric "
                "repeat itself?"
            )
        return after(count)

    def size(count: int) -> int:
        parts = parts_of(auto_prepare(model, None, target, after(count)), "search_precision")
        return stored_bytes(parts, collect(parts)[0])[1]

    if (count := bisect.bisect_right(counts, max_bytes or 0, key=size) - 1) < 0:
        raise ConfigError(
            f"At {widths[0]} bits the model takes {size(0)} bytes, over max_bytes. Raise the "
            "budget."
        )
    return after(count)


def _widenings(widths: list[int], noises: list[Comparison]) -> list[tuple[str, Override]]:
    """Each step that makes one layer wider, the most rewarding first."""
    powers = [
        {layer.name: 10 ** (-layer.alone_db / 10) for layer in noise.layers} for noise in noises
    ]
    levels: list[Override] = [*({"weight_bits": width} for width in widths[1:]), "float"]
    ranked = []
    for layer in noises[0].layers:
        power = [p.get(layer.name, 0.0) for p in powers] + [0.0]
        bits = [*widths, 32]
        reward = math.inf
        for index, level in enumerate(levels):
            # A step may be worth taking only for the sake of the next. They stay in order.
            ends = range(index + 1, len(bits))
            gains = ((power[index] - power[end]) / (bits[end] - bits[index]) for end in ends)
            reward = min(reward, max(gains) / layer.weights)
            ranked.append((-reward, index, glob.escape(layer.name), level))
    return [(name, level) for _, _, name, level in sorted(ranked, key=lambda step: step[:3])]
