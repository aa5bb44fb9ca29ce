"""The places where one run rounds, the layers that each belongs to, and how its range fits."""

import weakref
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from fxquant.layers.affine import smoothed
from fxquant.layers.fake_quantize import clamped
from fxquant.layers.integer import FixedQuantizer, IntegerLayer
from fxquant.layers.quantizer import Quantizer
from fxquant.layers.weighted import Layer
from fxquant.prepared.store import WEIGHTS, Store


@dataclass
class Site:
    attribute: str  # of its quantizer in the store
    bits: int
    what: str  # in the user's words
    layers: list[str] = field(default_factory=list)  # with these in float, it would not round
    # Of an activation, in the call that fits its range worst:
    far_share: float = 0.0  # the values that lie further outside than the range is wide
    values: tuple[float, float] | None = None
    range: tuple[float, float] | None = None
    steps_used: float | None = None  # by a typical sample


class Census:
    """A ``Watch`` that lists the sites in the order of their first use."""

    def __init__(self, store: Store, has_integer_sites: bool) -> None:
        self.has_integer_sites = has_integer_sites
        self.sites: dict[str, Site] = {}
        self.weight_bits: list[int] = []
        self.slots = store.slots
        self.makers: dict[int, tuple[weakref.ref[Tensor], Site | str]] = {}  # by a result's id

    def __call__(
        self, attribute: str, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], y: Any
    ) -> None:
        x = args[0]
        if not (isinstance(x, Tensor) and x.numel()):
            return
        reference, maker = self.makers.get(id(x), (None, None))
        maker = maker if reference is not None and reference() is x else None
        if isinstance(module, Layer | IntegerLayer):
            self._see_layer(attribute, module, maker)
            self.makers[id(y)] = weakref.ref(y), module.name
        elif x.is_floating_point():
            site = self.sites.get(attribute) or self._add_activation(attribute, module, maker)
            _measure(site, module, x, kwargs.get("clamp"), kwargs.get("channel_axis"))
            self.makers[id(y)] = weakref.ref(y), site

    def _see_layer(
        self, attribute: str, layer: Layer | IntegerLayer, maker: Site | str | None
    ) -> None:
        if isinstance(maker, Site) and layer.name not in maker.layers:
            maker.layers.append(layer.name)
        bits = layer.quantizer.format.bits if isinstance(layer, Layer) else layer.format.bits
        self.weight_bits.append(bits)
        if isinstance(layer, Layer) or self.has_integer_sites:
            if isinstance(layer, Layer):
                attribute = self.slots[WEIGHTS, layer.name]
            what = f"the weights of {layer.name!r}"
            self.sites.setdefault(attribute, Site(attribute, bits, what, [layer.name]))

    def _add_activation(
        self, attribute: str, quantizer: Quantizer | FixedQuantizer, maker: Site | str | None
    ) -> Site:
        op, _, role = quantizer.name.rpartition(".")
        if isinstance(maker, str) and role == "output":  # a fusion is named after its last op
            op = maker
        codes = quantizer.format.codes if isinstance(quantizer, Quantizer) else quantizer.format
        what = f"the {role.rstrip('0123456789')} of {op!r}"
        self.sites[attribute] = Site(attribute, codes.dtype.bits, what, [op])
        return self.sites[attribute]


def _measure(
    site: Site, quantizer: Quantizer | FixedQuantizer, x: Tensor, clamp: Any, axis: int | None
) -> None:
    if (qparams := quantizer.qparams()) is None:
        return
    if axis is not None and isinstance(quantizer, Quantizer):
        x = smoothed(x, quantizer.smoothing_factors(), axis)
    elif axis is not None:
        x = smoothed(x, quantizer.smoothing, axis)
    x, scale = clamped(x, clamp).float(), float(qparams.scale)
    low, high = float(qparams.lowest) * scale, float(qparams.highest) * scale
    rows = x.reshape(len(x) if x.dim() > 1 else 1, -1)
    least, most = rows.amin(1), rows.amax(1)
    values, share = (least.min().item(), most.max().item()), 0.0
    if not 2 * low - high <= values[0] <= values[1] <= 2 * high - low:
        is_far = ((x < 2 * low - high) | (x > 2 * high - low)) & (x.abs() < 1e30)  # not a mask
        share = is_far.float().mean().item()
    if site.range is None or share > site.far_share:
        spans = most.clamp_min(0) - least.clamp_max(0)
        site.far_share, site.steps_used = share, spans.median().item() / scale
        site.values, site.range = values, (low, high)
