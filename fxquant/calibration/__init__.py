"""``calibrate``: ranges and corrections from data, without training."""

import contextlib
from collections.abc import Iterable
from typing import Any, Literal

from torch import nn

from fxquant.analysis import batches
from fxquant.analysis.listening import evaluating, listening
from fxquant.analysis.passthrough import has_passthrough_rules
from fxquant.calibration.ranks import Ranks
from fxquant.calibration.sampling import Sample
from fxquant.calibration.statistics import Statistics
from fxquant.calibration.undoing import undone_on_error
from fxquant.errors import CalibrationError, suggest
from fxquant.prepared import distributed
from fxquant.prepared.parts import trainable_parts
from fxquant.util import interrupts

_METHODS = ("mse", "percentile", "minmax")


def calibrate(
    prepared: nn.Module,
    loader: Iterable[Any],
    forward: batches.Forward | None = None,
    *,
    method: Literal["mse", "percentile", "minmax"] = "mse",
    tune_weights: bool = True,
    balance: bool = True,
    max_batches: int | None = None,
    check_accuracy: bool = True,
    only_missing: bool = False,
) -> None:
    """Set the ranges from one pass over ``loader``, in eval mode. Earlier results are replaced.

    A copy of the model then runs a few of the inputs with and without quantization. If the
    outputs are ruined, an ``AccuracyWarning`` names the layers to blame. Under
    ``torch.distributed`` each rank must call it, and all get the result for all their data.

    Args:
        prepared: What ``auto_prepare`` returned.
        loader: Yields batches: tensors, ``(x, y)`` pairs or dicts.
        forward: For any other kind of batch, a function that takes the model and a batch.
        method: How a range is chosen from the values: for the least squared error, without the
            outer 0.01%, or to span them all.
        tune_weights: Also clip narrow weights and correct biases.
        balance: Also move a factor for each channel between activations and weights, as in
            SmoothQuant and cross-layer equalization, wherever that lessens the noise.
        max_batches: Stop after this many.
        check_accuracy: Make that comparison.
        only_missing: Set only the ranges that have seen no data, such as those of a new layer or
            of one that runs in eval mode alone. All else stays as it is.

    Raises:
        CalibrationError: There is no batch, the model rejects one, or one leads to NaN. The model
            is then as it was.
        ModelError: The model is not a prepared one.
        PatternError: The data shows a "passthrough" rule to be false. The model is then as it was.

    Example:
        >>> import torch, fxquant
        >>> model, x = torch.nn.Sequential(torch.nn.Linear(4, 2)), torch.randn(8, 4)
        >>> prepared = fxquant.auto_prepare(model)
        >>> fxquant.calibrate(prepared, [x])
        >>> torch.allclose(prepared.eval()(x), model(x), atol=0.1)
        True
    """
    parts = trainable_parts(prepared, "calibrate")
    store = parts.store
    if method not in _METHODS:
        raise CalibrationError(f"Unknown method {method!r}. {suggest(str(method), _METHODS)}")
    sample, ranks = Sample(parts.root, forward), Ranks(distributed.is_running())
    keeps_sample = check_accuracy or has_passthrough_rules(parts)
    model = batches.without_ddp(prepared, forward)
    with interrupts.restoring(), evaluating(parts.root):
        with undone_on_error(store):
            run = Statistics(store, method, tune_weights, balance, only_missing)
            with listening(store.switches, False, run.see_layer, run.see_tensor):
                numbered = batches.numbered(loader, "Calibrating", max_batches, ranks.are_together)
                index = None
                with ranks.failing_together():
                    for index, batch in numbered:
                        with sample.watching(batch) if keeps_sample else contextlib.nullcontext():
                            batches.feed(model, batch, forward, index)
            if not any(ranks.gather(index is not None)):
                batches.refuse_empty_loader()
            run.finish(ranks, parts.regions.values())
            with ranks.failing_together():
                sample.check_rules()
        if check_accuracy and sample.batches:
            sample.check(run.values_seen)
