"""``compare``: how much noise each layer adds, and how much has built up by then."""

import dataclasses
import os
from collections import defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from torch import Tensor, nn

from fxquant.analysis import batches, fidelity
from fxquant.analysis.listening import evaluating, listening
from fxquant.errors import MissingExtraError, NotCalibratedError
from fxquant.layers.affine import fake_quantize
from fxquant.layers.weighted import LayerCall
from fxquant.prepared.parts import trainable_parts
from fxquant.stored import Stored
from fxquant.util import files, interrupts, terminal
from fxquant.util.values import tensors_in

_MAKER = "fxquant"


@dataclass(frozen=True)
class LayerNoise(Stored):
    name: str
    alone_db: float  # the SQNR of its output, with only its own input and weight rounded
    accumulated_db: float  # with everything before it quantized too
    clipped: float  # the share of its input that lies outside the range
    weights: int


@dataclass(frozen=True)
class Comparison(Stored):
    """What ``compare`` has found. It prints as a table, and raises nothing.

    Args:
        layers: Each with its ``name``, ``alone_db``, ``accumulated_db``, ``clipped`` and
            ``weights``; the worst first.
        output_db: The SQNR of the model's output, without values that are masked by infinity.

    Example:
        >>> import torch, fxquant
        >>> model, x = torch.nn.Sequential(torch.nn.Linear(4, 2)), torch.randn(8, 4)
        >>> prepared = fxquant.auto_prepare(model)
        >>> fxquant.calibrate(prepared, [x])
        >>> fxquant.compare(prepared, [x]).layers[0].name
        '0'
    """

    layers: list[LayerNoise]
    output_db: float

    def to_dict(self) -> dict[str, Any]:
        """The same as plain data."""
        return dataclasses.asdict(self)

    def __str__(self) -> str:
        rows = [
            (n.name, f"{n.alone_db:.1f}", f"{n.accumulated_db:.1f}", f"{n.clipped:.3%}")
            for n in self.layers
        ]
        table = terminal.table(("layer", "alone (dB)", "accumulated (dB)", "clipped"), rows)
        return f"Output SQNR: {self.output_db:.1f} dB\n{terminal.as_text(table)}"

    def plot(self, path: str | os.PathLike[str] | BinaryIO, worst: int = 40) -> None:
        """Save a bar chart of the worst layers.

        Args:
            path: Its suffix picks the image format.
            worst: How many layers to show.

        Raises:
            MissingExtraError: Matplotlib is not installed.
            OSError: The file cannot be written. An earlier one is then as it was.
        """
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
        if not isinstance(path, str | os.PathLike):  # an open file
            figure.savefig(path)
            return
        if not Path(path).suffix:
            path = files.user_path(f"{path}.png")
            if path.exists() and _MAKER.encode() not in path.read_bytes()[:200]:
                raise FileExistsError(f"{path} is no earlier plot. To replace it, name it in full.")
        metadata = {"Software": _MAKER} if Path(path).suffix.lower() == ".png" else None
        with files.staged(path) as place:
            figure.savefig(place, metadata=metadata)


class _Ratio:
    def __init__(self) -> None:
        self.signal = self.noise = 0.0

    def add(self, exact: Tensor, rounded: Tensor) -> None:
        is_float = exact.is_floating_point() or exact.is_complex()
        if is_float and exact.shape == rounded.shape and exact.numel():
            signal, noise = fidelity.row_powers(exact, rounded).sum(0).tolist()
            self.signal, self.noise = self.signal + signal, self.noise + noise

    def decibels(self) -> float:
        return fidelity.decibels(self.signal, self.noise)


class _Tally:
    def __init__(self) -> None:
        self.alone, self.accumulated = _Ratio(), _Ratio()
        self.clipped = self.values = self.weights = 0
        self.float_outputs: deque[Tensor] = deque()  # of the batch in hand

    def see_float(self, call: LayerCall) -> None:
        exact, x = call.smoothed_output(call.layer.run(call, quantizing=False)), call.input
        if (quantizer := call.input_quantizer) is not None:
            if (qparams := quantizer.qparams()) is None:
                raise NotCalibratedError(
                    f"{quantizer.name} has seen no data. Calibrate, or train, before compare()."
                )
            x = call.smoothed_input(x)
            steps = x / qparams.scale
            is_clipped = (steps < qparams.lowest - 0.5) | (steps > qparams.highest + 0.5)
            self.clipped, self.values = (
                self.clipped + int(is_clipped.sum()),
                self.values + x.numel(),
            )
            x = fake_quantize(x, qparams, quantizer.format.codes)
        self.alone.add(exact, call.layer.run(dataclasses.replace(call, input=x), quantizing=True))
        self.float_outputs.append(exact)
        self.weights = call.weight.numel()

    def see_quantized(self, call: LayerCall) -> None:
        if self.float_outputs:
            self.accumulated.add(
                self.float_outputs.popleft(), call.layer.run(call, quantizing=True)
            )


def compare(
    prepared: nn.Module,
    loader: Iterable[Any],
    forward: batches.Forward | None = None,
    *,
    max_batches: int | None = None,
) -> Comparison:
    """Run a calibrated model with and without quantization, and compare each layer's output.

    Args:
        prepared: A calibrated or trained model.
        loader: Yields batches: tensors, ``(x, y)`` pairs or dicts.
        forward: For any other kind of batch, a function that takes the model and a batch.
        max_batches: Stop after this many.

    Raises:
        NotCalibratedError: A quantizer has seen no data.
        CalibrationError: There is no batch, or the model rejects one.

    Example:
        >>> import torch, fxquant
        >>> model, x = torch.nn.Sequential(torch.nn.Linear(4, 2)), torch.randn(8, 4)
        >>> prepared = fxquant.auto_prepare(model)
        >>> fxquant.calibrate(prepared, [x])
        >>> fxquant.compare(prepared, [x]).output_db > 25
        True
    """
    parts = trainable_parts(prepared, "compare")
    switches = parts.store.switches
    tallies, output = defaultdict[str, _Tally](_Tally), _Ratio()
    with interrupts.restoring(), evaluating(parts.root):
        for index, batch in batches.numbered(loader, "Comparing", max_batches):
            with listening(switches, False, lambda call: tallies[call.layer.name].see_float(call)):
                exact = batches.feed(prepared, batch, forward, index)
            with listening(
                switches, True, lambda call: tallies[call.layer.name].see_quantized(call)
            ):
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
