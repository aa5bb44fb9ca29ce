"""``refine``: rounds each weight so that the layer's output, not the weight, moves least.

Layers are taken in order. Each is fitted from the inputs that the quantized model gives it to the
outputs of the float model, so it also makes up for the errors before it. Its columns are then
rounded one by one, and each one's error is passed on to the rest, as in GPTQ.
"""

import contextlib
from collections.abc import Iterable
from typing import Any

from torch import nn

from fxquant.analysis import batches
from fxquant.analysis.listening import evaluating, listening, undone_on_error
from fxquant.calibration import patches
from fxquant.calibration.fitting import LayerFit
from fxquant.errors import NotCalibratedError
from fxquant.layers.weighted import Layer, LayerCall
from fxquant.prepared.control import trainable_store
from fxquant.prepared.store import Store

_MOST_COLUMNS = 16384  # the covariance of a wider layer would not fit in memory


class _Reached(BaseException):
    """Ends a forward at the layer in hand. Not an Exception, which a model might catch."""


def refine(
    prepared: nn.Module,
    loader: Iterable[Any],
    forward: batches.Forward | None = None,
    *,
    max_batches: int | None = None,
) -> None:
    """Adapt the rounding of a calibrated model's weights to unlabelled data.

    It reads ``loader`` once for each layer, and holds one layer's statistics at a time.
    """
    store = trainable_store(prepared, "refine")
    batches.refuse_iterator(loader, "refine")
    with undone_on_error(store), evaluating(store):
        calls: dict[Layer, int] = {}

        def count(site: LayerCall) -> None:
            if site.grid is not None and not site.grid.is_calibrated:
                raise NotCalibratedError(
                    f"{site.grid.name} has seen no data. Run fxquant.calibrate(prepared, loader) "
                    "before refine()."
                )
            rows = site.rows()
            if site.layer.layout.kind in patches.KINDS and rows[0].numel() <= _MOST_COLUMNS:
                calls[site.layer] = calls.get(site.layer, 0) + 1

        with listening(store, False, count):
            batches.feed_all(prepared, loader, forward, "Refining", 1)
        for layer in batches.with_progress(calls, "Refining"):
            fit = LayerFit()
            for index, batch in enumerate(batches.limited(loader, max_batches)):

                def run(batch: Any = batch, index: int = index) -> None:
                    batches.feed(prepared, batch, forward, index)

                floats, rounded = (
                    _calls_of(layer, calls[layer], store, q, run) for q in (False, True)
                )
                for wanted, given in zip(floats, rounded, strict=False):
                    fit.add(wanted, given)
            fit.apply()


def _calls_of(
    layer: Layer, count: int, store: Store, quantizing: bool, run: Any
) -> list[LayerCall]:
    sites = []

    def catch(site: LayerCall) -> None:
        if site.layer is layer:
            site.input = site.input.clone()
            sites.append(site)
            if len(sites) == count:
                raise _Reached

    with listening(store, quantizing, catch), contextlib.suppress(_Reached):
        run()
    return sites
