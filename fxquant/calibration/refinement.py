"""``refine``: rounds each weight so that the layer's output, not the weight, moves least.

Layers are taken in order. Each is fitted from the inputs that the quantized model gives it to the
outputs of the float model, so it also makes up for the errors before it. Its columns are then
rounded one by one, and each one's error is passed on to the rest, as in GPTQ.
"""

import contextlib
import functools
import operator
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

from torch import nn

from fxquant.analysis import batches
from fxquant.analysis.listening import evaluating, listening
from fxquant.calibration import patches
from fxquant.calibration.fitting import LayerFit
from fxquant.calibration.ranks import Ranks
from fxquant.calibration.undoing import undone_on_error
from fxquant.errors import NotCalibratedError
from fxquant.layers.switches import Switches
from fxquant.layers.weight_quantizer import WeightQuantizer
from fxquant.layers.weighted import LayerCall
from fxquant.prepared import distributed
from fxquant.prepared.parts import trainable_parts
from fxquant.spec.layout import Layout
from fxquant.util import interrupts

_MOST_COLUMNS = 16384  # the covariance of a wider layer would not fit in memory
_Key = tuple[str, Layout]  # of a layer, on any rank


class _Reached(BaseException):
    """Ends a forward at the layer in hand. Not an Exception, which a model might catch."""


def refine(
    prepared: nn.Module,
    loader: Iterable[Any],
    forward: batches.Forward | None = None,
    *,
    max_batches: int | None = None,
) -> None:
    """Adapt the rounding of a calibrated model's weights to unlabelled data, as GPTQ does.

    It reads ``loader`` once for each layer, and holds one layer's statistics at a time. Under
    ``torch.distributed`` it uses every rank's data, if all ranks call it within a minute.

    Args:
        prepared: A calibrated model.
        loader: Yields batches: tensors, ``(x, y)`` pairs or dicts.
        forward: For any other kind of batch, a function that takes the model and a batch.
        max_batches: Use only this many.

    Raises:
        NotCalibratedError: A quantizer has seen no data.
        CalibrationError: ``loader`` is an iterator, or a batch is unusable. The model is then as
            it was.

    Example:
        >>> import torch, fxquant
        >>> model, x = torch.nn.Sequential(torch.nn.Linear(4, 2)), torch.randn(8, 4)
        >>> prepared = fxquant.auto_prepare(model, config=fxquant.Config(weight_bits=4))
        >>> fxquant.calibrate(prepared, [x])
        >>> fxquant.refine(prepared, [x])
    """
    parts = trainable_parts(prepared, "refine")
    switches = parts.store.switches
    batches.refuse_iterator(loader, "refine")
    ranks, model = Ranks.of_those_that_come("refine"), batches.without_ddp(prepared, forward)
    with interrupts.restoring(), undone_on_error(parts.store), evaluating(parts.root):
        calls = Counter[_Key]()  # in one forward

        def count(call: LayerCall) -> None:
            if (before := call.input_quantizer) is not None and not before.is_calibrated:
                raise NotCalibratedError(
                    f"{before.name} has seen no data. Run fxquant.calibrate(prepared, loader) "
                    "before refine()."
                )
            rows = call.rows()
            can_be_fitted = (
                call.layer.layout.kind in patches.KINDS and rows[0].numel() <= _MOST_COLUMNS
            )
            if can_be_fitted and call.layer.quantizer.fits(rows):
                calls[_key(call)] += 1

        with ranks.failing_together(), listening(switches, False, count):
            for index, batch in batches.numbered(loader, "Refining", 1, ranks.are_together):
                batches.feed(model, batch, forward, index)
        calls = functools.reduce(operator.or_, ranks.gather(calls))
        for layer in batches.with_progress(calls, "Refining"):
            fit = LayerFit()
            with ranks.failing_together():
                for index, batch in enumerate(batches.limited(loader, max_batches)):
                    run = functools.partial(batches.feed, model, batch, forward, index)
                    floats, rounded = (
                        _calls_of(layer, calls[layer], switches, q, run) for q in (False, True)
                    )
                    for wanted, given in zip(floats, rounded, strict=False):
                        fit.add(wanted, given)
            if ranks.are_together:
                _apply_together(fit, parts.store.weight_quantizer(layer[0]), ranks)
            else:
                fit.apply()


def _key(call: LayerCall) -> _Key:
    return call.layer.name, call.layer.layout


def _apply_together(fit: LayerFit, quantizer: WeightQuantizer, ranks: Ranks) -> None:
    """One rank fits the layer to the sums of all, so that all get the very same roundings."""
    reports = ranks.gather((fit.count, [each.shape for each in fit.sums]))
    fitter = next((rank for rank, (count, _) in enumerate(reports) if count), None)
    if fitter is None:
        return
    if not fit.count:
        fit.sums = [quantizer.fitted.new_zeros(shape) for shape in reports[fitter][1]]
    fit.count = sum(count for count, _ in reports)
    for each in fit.sums:
        distributed.all_reduce(each, "SUM")
    with ranks.failing_together():
        if ranks.own == fitter:
            fit.apply()
    distributed.broadcast([*quantizer.buffers(), *quantizer.parameters()], fitter)


def _calls_of(
    layer: _Key, count: int, switches: Switches, quantizing: bool, run: Callable[[], object]
) -> list[LayerCall]:
    calls = []

    def catch(call: LayerCall) -> None:
        if _key(call) == layer:
            call.input = call.input.clone()
            calls.append(call)
            if len(calls) == count:
                raise _Reached

    with listening(switches, quantizing, catch), contextlib.suppress(_Reached):
        run()
    return calls
