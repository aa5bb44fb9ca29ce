"""The sums over samples from which ``refine`` fits a layer."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from fxquant.calibration.patches import patches_of
from fxquant.layers.weighted import LayerCall

_CHUNK_ELEMENTS = 1 << 24
_FAR = 0.1  # as a share of a range
_FINE_BITS = 8  # with fewer, a good range clips much


@dataclass
class Moments:
    """For each group of a convolution: x is an input patch, and e what the output lacks."""

    call: LayerCall | None = None  # any of the layer's, without its input
    count: int = 0
    values: int = 0  # of the float model's inputs
    far_outside: int = 0  # of those, the ones well beyond the range of the layer's input
    sums: dict[str, Tensor] = field(default_factory=dict)  # "x", "xx", "e" and "xe"; absent is zero

    def add_pair(self, wanted: LayerCall | None, given: LayerCall) -> None:
        """The layer's call in the float model, if it made one, and that in the quantized model."""
        inputs, rows = given.kernel_input(), given.rows()
        weight = rows.reshape(given.layer.layout.groups, -1, rows[0].numel())
        # Rounding may have changed which boxes a detector keeps, or which expert a token takes.
        is_paired = wanted is not None and wanted.input.shape == inputs.shape
        exact = given.smoothed_input(wanted.input) if wanted and is_paired else inputs
        deficits = _patches(self._within_range(exact.float(), given) - inputs, given)
        with without_autocast(inputs):
            for x, deficit in zip(_patches(inputs, given), deficits, strict=True):
                if _has_fine_input(given):  # then so large a one comes from clipping
                    deficit = deficit * (deficit.norm(dim=2) <= x.norm(dim=2))[:, :, None]
                e = deficit @ weight.mT
                self._add(given, x, e=e.sum(1), xe=x.mT @ e)

    def _within_range(self, exact: Tensor, call: LayerCall) -> Tensor:
        """Larger weights would make up for a clipped outlier, and spoil all other inputs."""
        qparams = call.input_quantizer.qparams() if call.input_quantizer else None
        if qparams is None or not _has_fine_input(call):
            return exact
        low, high = qparams.lowest * qparams.scale, qparams.highest * qparams.scale
        inside = exact.clamp(low, high)
        self.values += exact.numel()
        self.far_outside += int(((exact - inside).abs() > _FAR * (high - low)).sum())
        return inside

    def add_float_call(self, call: LayerCall) -> None:
        with without_autocast(call.input):
            for x in _patches(call.smoothed_input(call.input), call):
                self._add(call, x)

    def _add(self, call: LayerCall, x: Tensor, **terms: Tensor) -> None:
        self.call = replace(call, input=None)  # type: ignore[arg-type]
        self.count += x.shape[1]
        for name, term in (terms | {"x": x.sum(1), "xx": x.mT @ x}).items():
            self.sums[name] = self.sums[name].add_(term) if name in self.sums else term


def _has_fine_input(call: LayerCall) -> bool:
    before = call.input_quantizer
    return before is not None and before.format.codes.dtype.bits >= _FINE_BITS


@contextlib.contextmanager
def without_autocast(x: Tensor) -> Iterator[None]:
    """The caller's autocast is meant for the model. A covariance needs all of float32."""
    with contextlib.ExitStack() as stack:
        for kind in filter(torch.is_autocast_enabled, {"cpu", x.device.type}):
            stack.enter_context(torch.autocast(kind, enabled=False))
        yield


def _patches(x: Tensor, call: LayerCall) -> Iterator[Tensor]:
    if not x.numel():
        return
    layout = call.layer.layout
    rows = layout.to_rows(call.weight)
    x = x.float().reshape(-1, *x.shape[layout.channel_axis :])
    size = max(1, _CHUNK_ELEMENTS // (x[0].numel() * rows[0, 0].numel()))
    for some in x.split(size):
        yield patches_of(some, call, rows)
