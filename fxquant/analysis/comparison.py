"""``compare``: how much noise each layer adds, and how much has built up by then."""

import dataclasses
import math
import os
from collections import defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from fxquant.analysis import batches
from fxquant.analysis.listening import evaluating, listening
from fxquant.errors import MissingExtraError, NotCalibratedError
from fxquant.layers.quantizer import balanced
from fxquant.layers.rounding import snap
from fxquant.layers.weighted import LayerCall
from fxquant.prepared.control import trainable_store
from fxquant.util import terminal
from fxquant.util.values import tensors_in

_NO_NOISE_DB = 200.0


@dataclass(frozen=True)
class LayerNoise:
    name: str
    alone_db: float  # the SQNR of its output, with only its own input and weight rounded
    accumulated_db: float  # with everything before it quantized too
    clipped: float  # the share of its input that lies outside the grid
    weights: int


@dataclass(frozen=True)
class Comparison:
    layers: list[LayerNoise]  # worst first
    output_db: float

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def __str__(self) -> str:
        rows = [
            (n.name, f"{n.alone_db:.1f}", f"{n.accumulated_db:.1f}", f"{n.clipped:.3%}")
            for n in self.layers
        ]
        table = terminal.table(("layer", "alone (dB)", "accumulated (dB)", "clipped"), rows)
        return f"Output SQNR: {self.output_db:.1f} dB\n{terminal.as_text(table)}"

    def plot(self, path: str | os.PathLike[str], worst: int = 40) -> None:
        """Save a bar chart of the worst layers."""
        try:
            from matplotlib.figure import Figure
        except ImportError as error:
            raise MissingExtraError.of("plot", "Plotting", error) from error
        layers = self.layers[:worst][::-1]
        figure = Figure(figsize=(8, 1.2 + 0.25 * len(layers)), layout="constrained")
        axes, names = figure.subplots(), [layer.name.replace("$", r"\$") for layer in layers]
        axes.barh(names, [min(layer.alone_db, 80) for layer in layers], label="alone")
        axes.plot(
            [min(layer.accumulated_db, 80) for layer in layers], names, "k.", label="accumulated"
        )
        axes.set_xlabel("SQNR of the layer's output (dB)")
        figure.legend(loc="outside upper right", ncols=2)
        figure.savefig(path)


class _Ratio:
    def __init__(self) -> None:
        self.signal = self.noise = 0.0

    def add(self, exact: Tensor, rounded: Tensor) -> None:
        if exact.shape == rounded.shape and exact.is_floating_point():
            self.signal += exact.float().square().sum().item()
            self.noise += (exact - rounded).float().square().sum().item()

    def decibels(self) -> float:
        if not self.noise:
            return _NO_NOISE_DB
        return 10 * math.log10(max(self.signal, 1e-30) / self.noise)


class _Tally:
    def __init__(self) -> None:
        self.alone, self.accumulated = _Ratio(), _Ratio()
        self.clipped = self.values = self.weights = 0
        self.float_outputs: deque[Tensor] = deque()  # of the batch in hand

    def see_float(self, site: LayerCall) -> None:
        exact, x = site.layer.run(site, quantizing=False), site.input
        if site.into is not None and site.into.is_balanced:
            exact = balanced(exact, site.into.balance, site.layer.layout.channel_axis)
        if site.grid is not None:
            if (grid := site.grid.grid()) is None:
                raise NotCalibratedError(
                    f"{site.grid.name} has seen no data. Calibrate, or train, before compare()."
                )
            if site.is_balanced and site.grid.is_balanced:
                x = balanced(x, site.grid.balance, site.layer.layout.channel_axis)
            steps = x / grid.scale
            self.clipped += int(((steps < grid.lowest - 0.5) | (steps > grid.highest + 0.5)).sum())
            self.values, x = self.values + x.numel(), snap(x, grid)
        self.alone.add(exact, site.layer.run(dataclasses.replace(site, input=x), quantizing=True))
        self.float_outputs.append(exact)
        self.weights = site.weight.numel()

    def see_quantized(self, site: LayerCall) -> None:
        if self.float_outputs:
            self.accumulated.add(
                self.float_outputs.popleft(), site.layer.run(site, quantizing=True)
            )


def compare(
    prepared: nn.Module,
    loader: Iterable[Any],
    forward: batches.Forward | None = None,
    *,
    max_batches: int | None = None,
) -> Comparison:
    """Run a calibrated model with and without quantization, and compare each layer's output."""
    store = trainable_store(prepared, "compare")
    tallies, output = defaultdict[str, _Tally](_Tally), _Ratio()
    with evaluating(store):
        for index, batch in batches.numbered(loader, "Comparing", max_batches):
            with listening(store, False, lambda site: tallies[site.layer.name].see_float(site)):
                exact = batches.feed(prepared, batch, forward, index)
            with listening(store, True, lambda site: tallies[site.layer.name].see_quantized(site)):
                rounded = batches.feed(prepared, batch, forward, index)
            for pair in zip(tensors_in(exact), tensors_in(rounded), strict=False):
                output.add(*pair)
            for tally in tallies.values():
                tally.float_outputs.clear()
    layers = [
        LayerNoise(
            name,
            t.alone.decibels(),
            t.accumulated.decibels(),
            t.clipped / max(t.values, 1),
            t.weights,
        )
        for name, t in tallies.items()
    ]
    return Comparison(sorted(layers, key=lambda layer: layer.alone_db), output.decibels())
