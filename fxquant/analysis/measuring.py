"""Runs an example through a prepared model as it is now, and measures each op."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx

from fxquant.errors import Error, ModelError, first_line
from fxquant.ir.facts import call_facts
from fxquant.ir.reasons import ReasonCode
from fxquant.normalize.macs import MacCounter
from fxquant.preparation.findings import ExampleRun
from fxquant.prepared.op_hooks import with_op_hooks
from fxquant.prepared.parts import Parts
from fxquant.prepared.program import Program
from fxquant.prepared.region import Region, Variant
from fxquant.prepared.usage import Run
from fxquant.util import randomness
from fxquant.util.values import Arguments


@dataclass
class Measurement:
    run: ExampleRun
    shapes: dict[str, tuple[int, ...] | None] = field(default_factory=dict)  # of each op that ran
    macs: int = 0  # in all, but for those that only compute constants


def runs_so_far(parts: Parts) -> ExampleRun:
    """Which forwards have run, and which weights Python code has read. It has no counts."""
    usage, regions, weights = parts.store.usage, parts.regions.items(), parts.weights.all()
    return ExampleRun(
        [path for path, region in regions if usage.has_run(region.index)],
        {path for path, region in regions if usage.has_run(region.index, Run.AS_PYTHON)},
        {w.path: usage.layout(w.index) for w in weights if usage.is_read(w.index)},
    )


def measure(parts: Parts, example: Arguments) -> Measurement:
    """Changes the model, which must be a copy in eval mode. The graphs that ran then come first."""
    meter, store = _Meter(parts), parts.store
    store.usage.values.zero_()
    for region in parts.regions.values():
        region.__class__ = _MeasuredRegion
        vars(region)["meter"] = meter
    in_float = store.switches.held_at(quantizing=False, observing=True)
    try:
        with in_float, randomness.kept(), torch.no_grad(), meter.counter.watching(), meter.counter:
            example.feed(parts.root)
    except Error:
        raise
    except Exception as error:
        raise ModelError(
            f"The model rejects example_inputs: {first_line(error)}. Give what you would call it "
            "with."
        ) from error
    for region in parts.regions.values():
        region.variants.sort(key=lambda variant: variant not in meter.programs)
    for variant, program in meter.programs.items():
        variant.program = program
    seen, found = runs_so_far(parts), meter.found.run
    found.called, found.ran_python = seen.called, seen.ran_python
    found.met_breaks = tuple(each for r in parts.regions.values() for each in r.met_breaks())
    found.direct_weights = seen.direct_weights
    return meter.found


class _Meter:
    def __init__(self, parts: Parts) -> None:
        self.found, self.counter = Measurement(ExampleRun()), MacCounter(self.charge)
        tensors = ((weight.tensor(), weight.path) for weight in reversed(parts.weights.all()))
        self.paths = {_start(tensor): path for tensor, path in tensors if tensor is not None}
        self.programs: dict[Variant, Program | None] = {}  # as they were, of those that have run
        self.running: list[tuple[str, bool]] = [("", True)]  # names, and whether each is Python
        self.constants: set[str] = set()

    def charge(self, macs: int, weight: Tensor | None) -> None:
        (name, is_python), run = self.running[-1], self.found.run
        if is_python and weight is not None and _start(weight) in self.paths:
            run.weight_macs[self.paths[_start(weight)]] += macs
        elif is_python or name not in self.constants:
            run.other_macs[name] += macs
        else:
            return
        self.found.macs += macs

    @contextlib.contextmanager
    def in_forward(self, path: str) -> Iterator[None]:
        depth = len(self.running)
        self._begin(path, is_python=True)
        try:
            yield
        finally:
            self.counter.flush()
            del self.running[depth:]

    def watch(self, variant: Variant) -> None:
        if variant in self.programs:
            return
        self.programs[variant] = program = variant.program
        if program is None:
            return
        codes = ReasonCode.PYTHON_CALL, ReasonCode.BREAK
        python = {row.name for row in variant.rows if row.code in codes}
        listed, varying = {row.name for row in variant.rows}, set[fx.Node]()
        for node in program.graph.nodes:
            if node.op == "placeholder" or not varying.isdisjoint(node.all_input_nodes):
                varying.add(node)
            elif call_facts(node).name not in listed:
                self.constants.add(call_facts(node).name)
        calls = {n for n in program.graph.nodes if n.op.startswith("call_") and call_facts(n).name}
        variant.program = with_op_hooks(
            program, calls, lambda name: self._begin(name, name in python), self._end
        )

    def _begin(self, name: str, is_python: bool) -> None:
        self.counter.flush()
        self.running.append((name, is_python))

    def _end(self, name: str, result: Any) -> None:
        self.counter.flush()
        self.running.pop()
        self.found.shapes[name] = tuple(result.shape) if isinstance(result, Tensor) else None


class _MeasuredRegion(Region):
    meter: _Meter

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with self.meter.in_forward(self.path):
            return super().__call__(*args, **kwargs)

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any], variant: Variant | None) -> Any:
        return super()._run(args, kwargs, None)  # so that each call looks its graph up below

    def _variant_for(self, *args: Any, **kwargs: Any) -> Variant | None:
        if (variant := super()._variant_for(*args, **kwargs)) is not None:
            self.meter.watch(variant)
        return variant


def _start(tensor: Tensor) -> int:
    """Equal for a weight and its views."""
    return tensor.untyped_storage().data_ptr() if tensor.layout is torch.strided else id(tensor)
