"""Where the extra time of a QAT step goes."""

import statistics
import time
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from fxquant.errors import Error, ModelError, first_line
from fxquant.layers.ops import Gated
from fxquant.layers.quantizer import Quantizer
from fxquant.layers.weighted import LayerCall
from fxquant.prepared.parts import parts_of
from fxquant.report.timing.clock import Timing, race
from fxquant.util.copying import structural_copy
from fxquant.util.modes import set_mode
from fxquant.util.values import Arguments, tensors_in

_SHOWN = 15
_STEPS = 5


def step(model: nn.Module, example: Arguments) -> None:
    model.zero_grad()
    outputs = [t.float().mean() for t in tensors_in(example.feed(model)) if t.requires_grad]
    torch.stack(outputs).sum().backward()


def profile(model: nn.Module, prepared: nn.Module, example_inputs: Any) -> Timing:
    example = Arguments.of(example_inputs)
    model, prepared = (set_mode(structural_copy(m, clone=True), True) for m in (model, prepared))
    try:
        times = race(
            {"float": lambda: step(model, example), "qat": lambda: step(prepared, example)}
        )
    except Error:
        raise
    except Exception as error:
        raise ModelError(
            f"The model cannot train on this input ({first_line(error)}). Try a batch of 2 or more."
        ) from error
    costs = _Stopwatch(prepared).measure(example)
    ranked = sorted(costs.items(), key=lambda item: -sum(item[1].values()))
    rest = defaultdict[str, float](float)
    for _, parts in ranked[_SHOWN:]:
        for part, milliseconds in parts.items():
            rest[part] += milliseconds
    ranked[_SHOWN:] = [(f"{len(ranked) - _SHOWN} others", rest)] * bool(rest)
    total = sum(sum(parts.values()) for _, parts in ranked)
    rows = [
        {
            "layer": name,
            **{f"{part}_ms": float(parts[part]) for part in ("activations", "weights", "backward")},
            "share": f"{sum(parts.values()) / total:.0%}",
        }
        for name, parts in ranked
    ]
    verdict = (
        f"A QAT step takes {times['qat']:.1f} ms, {times['qat'] / times['float']:.2f} times the "
        f"float step. Quantizing takes {total:.1f} ms, which includes the activations that it "
        "absorbs:"
    )
    return Timing("profile", verdict, {"float_ms": times["float"], "qat_ms": times["qat"]}, rows)


class _Stopwatch:
    def __init__(self, prepared: nn.Module) -> None:
        self.prepared, self.started = prepared, 0.0
        self.spent = defaultdict[tuple[str, str], float](float)
        store = parts_of(prepared, "profile").store
        store.switches.on_layer = self._time_weight
        for key, attribute in store.slots.items():
            module = store.get_submodule(attribute)
            if isinstance(module, Quantizer | Gated):
                name = str(key[1])
                layer = name.rpartition(".")[0] if isinstance(module, Quantizer) else name
                module.register_forward_pre_hook(self._start)
                module.register_forward_hook(
                    lambda _, args, y, layer=layer: self._time_output(layer, args[0], y)
                )

    def measure(self, example: Arguments) -> dict[str, defaultdict[str, float]]:
        samples = defaultdict(list)
        for _ in range(_STEPS):
            self.spent.clear()
            step(self.prepared, example)
            for key, milliseconds in self.spent.items():
                samples[key].append(milliseconds)
        costs = defaultdict[str, defaultdict[str, float]](lambda: defaultdict(float))
        for (layer, part), each in samples.items():
            costs[layer][part] = statistics.median(each)
        return costs

    def _start(self, *_: Any) -> None:
        self.started = time.perf_counter()

    def _stop(self, layer: str, part: str) -> None:
        self.spent[layer, part] += 1e3 * (time.perf_counter() - self.started)

    def _time_output(self, layer: str, x: Any, y: Any) -> None:
        self._stop(layer, "activations")
        if isinstance(y, Tensor) and y is not x and y.grad_fn is not None:
            y.grad_fn.register_prehook(self._start)
            y.grad_fn.register_hook(lambda *_: self._stop(layer, "backward"))

    def _time_weight(self, call: LayerCall) -> None:
        self._start()
        call.fake_rows()
        self._stop(call.layer.name, "weights")
