"""``calibrate``: activation ranges from data, without training."""

import contextlib
import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fxquant import batches
from fxquant.control import trainable_store
from fxquant.errors import CalibrationError
from fxquant.layers import rounding
from fxquant.layers.quantizer import Quantizer
from fxquant.runtime.prepared import root_of
from fxquant.runtime.store import Store


class _Extremes:
    def __init__(self, name: str) -> None:
        self.name, self.low, self.high = name, math.inf, -math.inf

    def __call__(self, x: Tensor) -> None:
        low, high = map(float, rounding.extremes(x))
        if not (math.isfinite(low) and math.isfinite(high)):
            raise CalibrationError(
                f"{self.name} saw NaN or infinity, so no range was changed. Check the calibration "
                "data, or keep that layer in float with Config(keep_float=[...])."
            )
        self.low, self.high = min(self.low, low), max(self.high, high)


def calibrate(
    prepared: nn.Module,
    loader: Iterable[Any],
    forward: batches.Forward | None = None,
    *,
    max_batches: int | None = None,
) -> None:
    """Set the ranges from one pass over ``loader``, in eval mode and without gradients.

    A batch is a tensor, an ``(x, y)`` pair or a dict. For any other, give ``forward``.
    """
    store = trainable_store(prepared, "calibrate")
    quantizers = [q for q in store.all_of(Quantizer) if not q.format.fixed_range]
    recorders = {quantizer: _Extremes(quantizer.name) for quantizer in quantizers}
    count = 0
    with _recording(store, recorders):
        for count, batch in enumerate(batches.with_progress(loader, "Calibrating", max_batches), 1):
            batches.feed(prepared, batch, forward, count - 1)
    if not count:
        raise CalibrationError(
            "The loader gave no batches, so no range was changed. Is it empty, or a used-up iterator?"
        )
    for quantizer, seen in recorders.items():
        if seen.low <= seen.high:
            quantizer.set_range(seen.low, seen.high)


@contextlib.contextmanager
def _recording(store: Store, recorders: dict[Quantizer, Any]) -> Iterator[None]:
    root, switches = root_of(store), store.switches
    was_training, was_quantizing = root.training, switches.quantizing
    modes = {module: module.training for module in root.modules()}
    try:
        root.eval()
        switches.quantizing, switches.calibrating = False, True
        for quantizer, recorder in recorders.items():
            quantizer.recorder = recorder
        with torch.no_grad():
            yield
    finally:
        for quantizer in recorders:
            quantizer.recorder = None
        switches.quantizing, switches.calibrating = was_quantizing, False
        root.train(was_training)
        for module, mode in modes.items():
            module.training = mode
