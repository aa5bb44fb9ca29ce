"""``refine``: rounds each weight so that the layer's output, not the weight, moves least.

Layers are taken in order. Each is fitted from the inputs that the quantized model gives it to the
outputs of the float model, so it also makes up for the errors before it. Its columns are then
rounded one by one, and each one's error is passed on to the rest, as in GPTQ.
"""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fxquant.calibration import batches
from fxquant.calibration.listening import evaluating, listening, undone_on_error
from fxquant.control import trainable_store
from fxquant.errors import CalibrationError, NotCalibratedError
from fxquant.layers.quantizer import balanced
from fxquant.layers.weight_quantizer import per_row
from fxquant.layers.weighted import Layer, Site
from fxquant.runtime.store import Store

_DAMPING = 0.02
_BLOCK = 128
_CHUNK_ELEMENTS = 1 << 24
_MOST_COLUMNS = 16384  # the covariance of a wider layer would not fit in memory
_KINDS = ("linear", "conv1d", "conv2d", "conv3d")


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
    if isinstance(loader, Iterator):
        raise CalibrationError(
            "refine() reads the data once for each layer, so an iterator will not do. Give a DataLoader or a list."
        )
    with undone_on_error(store), evaluating(store):
        calls: dict[Layer, int] = {}

        def count(site: Site) -> None:
            if site.grid is not None and not site.grid.is_calibrated:
                raise NotCalibratedError(
                    f"{site.grid.name} has seen no data. Run fxquant.calibrate(prepared, loader) before refine()."
                )
            rows = site.rows()
            if site.layer.layout.kind in _KINDS and rows[0].numel() <= _MOST_COLUMNS:
                calls[site.layer] = calls.get(site.layer, 0) + 1

        with listening(store, False, count):
            batches.feed_all(prepared, loader, forward, "Refining", 1)
        for layer in batches.with_progress(calls, "Refining"):
            fit = _Fit()
            for index, batch in enumerate(batches.limited(loader, max_batches)):

                def run(batch: Any = batch, index: int = index) -> None:
                    batches.feed(prepared, batch, forward, index)

                floats, rounded = (
                    _calls_of(layer, calls[layer], store, q, run) for q in (False, True)
                )
                for wanted, given in zip(floats, rounded, strict=False):
                    fit.add(wanted, given)
            fit.apply()


def _calls_of(layer: Layer, count: int, store: Store, quantizing: bool, run: Any) -> list[Site]:
    sites = []

    def catch(site: Site) -> None:
        if site.layer is layer:
            site.input = site.input.clone()
            sites.append(site)
            if len(sites) == count:
                raise _Reached

    with listening(store, quantizing, catch), contextlib.suppress(_Reached):
        run()
    return sites


class _Fit:
    """Sums over samples, for each group: x is a quantized input patch, and e the output's deficit."""

    def __init__(self) -> None:
        self.site: Site | None = None
        self.count = 0
        self.xx: Any = 0
        self.xe: Any = 0
        self.x: Any = 0
        self.e: Any = 0

    def add(self, wanted: Site, given: Site) -> None:
        if wanted.input.shape != given.input.shape or not given.input.numel():
            return  # rounding has changed which boxes a detector keeps
        self.site, layout, exact = given, given.layer.layout, wanted.input
        if given.is_balanced and given.grid is not None and given.grid.is_balanced:
            exact = balanced(exact, given.grid.balance, layout.channel_axis)
        rows = given.rows()
        weight = rows.reshape(layout.groups, -1, rows[0].numel())
        lead = (-1, *exact.shape[layout.channel_axis :])
        inputs, deficits = (
            given.input.float().reshape(lead),
            (exact - given.input).float().reshape(lead),
        )
        size = max(1, _CHUNK_ELEMENTS // (inputs[0].numel() * rows[0, 0].numel()))
        for some, deficit in zip(inputs.split(size), deficits.split(size), strict=True):
            x = _patches(some, given, rows)
            e = _patches(deficit, given, rows) @ weight.mT
            self.xx, self.xe = self.xx + x.mT @ x, self.xe + x.mT @ e
            self.x, self.e, self.count = (
                self.x + x.sum(1),
                self.e + e.sum(1),
                self.count + x.shape[1],
            )

    def apply(self) -> None:
        if self.site is None:
            return
        site, quantizer = self.site, self.site.layer.quantizer
        if not self.xx.isfinite().all():
            raise CalibrationError(
                f"{quantizer.name} saw NaN or infinity, so nothing was changed. Check the data."
            )
        # The bias takes up the means, so the weights need fit only what varies.
        mean_x, mean_e = self.x / self.count, self.e / self.count
        xx = self.xx / self.count - mean_x[:, :, None] * mean_x[:, None]
        xe = self.xe / self.count - mean_x[:, :, None] * mean_e[:, None]
        diagonal = xx.diagonal(dim1=1, dim2=2)
        scarcity = 1 + 4 * xx.shape[1] / self.count  # few samples call for more caution
        diagonal += scarcity * _DAMPING * diagonal.mean(1, keepdim=True) + 1e-8 * (
            1 + mean_x.square().amax()
        )
        quantizer.offsets = quantizer.offsets.new_zeros(0)
        rows, folded = site.rows(), site.fold()
        weight = rows.reshape(len(xx), -1, xx.shape[1])
        factor = (
            torch.ones(len(rows), device=rows.device) if folded.factor is None else folded.factor
        )
        is_alive = factor.abs() > 1e-12
        unit = (folded.grid.scale / torch.where(is_alive, factor, 1.0)).view(*weight.shape[:2], 1)
        ideal = weight + torch.cholesky_solve(xe, torch.linalg.cholesky(xx)).mT
        ends = [
            torch.as_tensor(end).to(rows).expand(len(rows)).reshape(unit.shape[:2])
            for end in folded.grid[1:]
        ]
        steps = _round_in_turn(ideal / unit, xx, *ends, is_binary=quantizer.format.bits == 1)
        nearest = folded.rows / per_row(folded.grid.scale, rows)
        nearest = nearest.gt(0) * 2.0 - 1 if quantizer.format.bits == 1 else nearest.round()
        offsets = (steps.reshape(rows.shape) - nearest) * per_row(factor.sign() * is_alive, rows)
        quantizer.offsets = offsets.clamp(-127, 127).to(torch.int8)
        drift = ((weight - steps * unit) @ mean_x[:, :, None]).flatten()
        quantizer.correction[: len(rows)] = (mean_e.flatten() + drift) * is_alive
        quantizer.refresh()


def _patches(x: Tensor, site: Site, rows: Tensor) -> Tensor:
    """What each output position reads, as (groups, positions, columns)."""
    layout, options, size = site.layer.layout, site.options, rows.shape[2:]
    if layout.kind == "linear":
        return x[None]

    strides, padding, dilations = layout.geometry(options, size)
    x = F.pad(x, [side for pair in reversed(padding) for side in pair])
    for axis, (length, stride, dilation) in enumerate(
        zip(size, strides, dilations, strict=True), 2
    ):
        x = x.unfold(axis, dilation * (length - 1) + 1, stride)[..., ::dilation]
    x = x.movedim(1, 1 + len(size)).reshape(-1, layout.groups, rows[0].numel())
    return x.transpose(0, 1)


def _round_in_turn(
    steps: Tensor, covariance: Tensor, lowest: Tensor, highest: Tensor, is_binary: bool
) -> Tensor:
    order = covariance.diagonal(dim1=1, dim2=2).sum(0).argsort(descending=True)
    covariance, steps = covariance[:, order][:, :, order], steps[:, :, order].mT.contiguous()
    # The upper Cholesky factor of the inverse, without forming the inverse.
    upper = torch.linalg.cholesky(covariance.flip(1, 2)).flip(1, 2)
    identity = torch.eye(len(order), device=steps.device).expand_as(upper)
    spread = torch.linalg.solve_triangular(upper, identity, upper=True)
    spread /= spread.diagonal(dim1=1, dim2=2)[:, :, None].clone()
    for start in range(0, len(order), _BLOCK):
        stop = min(start + _BLOCK, len(order))
        errors = torch.empty_like(steps[:, start:stop])
        for column in range(start, stop):
            exact = steps[:, column]
            rounded = exact.gt(0) * 2.0 - 1 if is_binary else exact.round().clamp(lowest, highest)
            errors[:, column - start] = error = exact - rounded
            steps[:, column] = rounded
            steps[:, column + 1 : stop] -= (
                spread[:, column, column + 1 : stop, None] * error[:, None]
            )
        steps[:, stop:] -= spread[:, start:stop, stop:].mT @ errors
    return steps.mT[:, :, order.argsort()]
