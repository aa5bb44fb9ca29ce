"""Charges the work of an example's run to the op, Python forward or weight that does it."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fxquant.normalize.macs import MacCounter
from fxquant.preparation.findings import ExampleRun
from fxquant.preparation.python_log import PythonLog
from fxquant.prepared.parts import Parts
from fxquant.prepared.region import Region, Variant
from fxquant.prepared.usage import Run


class Meter:
    """It fills ``run`` while the model runs under ``counter``. The model must be a copy."""

    def __init__(self, parts: Parts, region_class: type["MeteredRegion"]) -> None:
        self.parts, self.run, self.macs = parts, ExampleRun(), 0
        tensors = ((weight.tensor(), weight.path) for weight in reversed(parts.weights.all()))
        self.paths = {_start(tensor): path for tensor, path in tensors if tensor is not None}
        self.running: list[tuple[str, bool]] = [("", True)]  # names, and whether each is Python
        self.constants: set[str] = set()  # the ops whose work does not count
        self.log = PythonLog(parts.root, self._weight_path, self._python_caller)
        self.counter = MacCounter(self._charge, self.log.see_call)
        for region in parts.regions.values():
            region.__class__ = region_class
            vars(region)["meter"] = self

    def begin(self, name: str, is_python: bool) -> None:
        self.counter.flush()
        self.running.append((name, is_python))

    def end(self) -> None:
        self.counter.flush()
        self.running.pop()

    @contextlib.contextmanager
    def in_forward(self, path: str) -> Iterator[None]:
        depth = len(self.running)
        self.begin(path, is_python=True)
        try:
            yield
        finally:
            self.counter.flush()
            del self.running[depth:]

    def finish(self) -> ExampleRun:
        run, seen = self.run, runs_so_far(self.parts)
        run.called, run.ran_python = seen.called, seen.ran_python
        run.direct_weights, run.python_steps = seen.direct_weights, tuple(self.log.steps)
        run.met_breaks = tuple(b for r in self.parts.regions.values() for b in r.met_breaks())
        return run

    def _weight_path(self, tensor: Tensor) -> str | None:
        return self.paths.get(_start(tensor))

    def _python_caller(self) -> str | None:
        name, is_python = self.running[-1]
        return name if is_python else None

    def _charge(self, macs: int, weight: Tensor | None) -> None:
        name, is_python = self.running[-1]
        if is_python and weight is not None and (path := self._weight_path(weight)):
            self.run.weight_macs[path] += macs
        elif is_python or name not in self.constants:
            self.run.other_macs[name] += macs
        else:
            return
        self.macs += macs


class MeteredRegion(Region):
    meter: Meter

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        def run() -> Any:
            with self.meter.in_forward(self.path):
                return Region.__call__(self, *args, **kwargs)

        return self.meter.log.see_layer(self, args, kwargs, run)

    def _variant_for(self, arguments: dict[str, Any]) -> Variant | None:
        with self.meter.log.paused():
            return super()._variant_for(arguments)


def runs_so_far(parts: Parts) -> ExampleRun:
    """Which forwards have run, and which weights Python code has read. It has no counts."""
    usage, regions, weights = parts.store.usage, parts.regions.items(), parts.weights.all()
    return ExampleRun(
        [path for path, region in regions if usage.has_run(region.index)],
        {path for path, region in regions if usage.has_run(region.index, Run.AS_PYTHON)},
        {w.path: usage.layout(w.index) for w in weights if usage.is_read(w.index)},
    )


def _start(tensor: Tensor) -> int:
    """Equal for a weight and its views."""
    return tensor.untyped_storage().data_ptr() if tensor.layout is torch.strided else id(tensor)
