"""Runs an example through a prepared model as it is now, and measures each op."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx

from fxquant.errors import Error, ModelError, first_line
from fxquant.ir.facts import call_facts
from fxquant.ir.reasons import ReasonCode
from fxquant.preparation.findings import ExampleRun
from fxquant.preparation.metering import Meter, MeteredRegion
from fxquant.prepared.op_hooks import with_op_hooks
from fxquant.prepared.parts import Parts
from fxquant.prepared.program import Program
from fxquant.prepared.region import Variant
from fxquant.util import randomness
from fxquant.util.values import Arguments, tensors_in


@dataclass
class Measurement:
    run: ExampleRun
    shapes: dict[str, tuple[int, ...] | None] = field(default_factory=dict)  # of each op that ran
    macs: int = 0  # in all, but for those that only compute constants
    tensorless: set[str] = field(default_factory=set)  # the calls that gave none


def measure(parts: Parts, example: Arguments) -> Measurement:
    """Changes the model, which must be a copy in eval mode. The graphs that ran then come first."""
    meter, store = _Meter(parts), parts.store
    store.usage.values.zero_()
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
    return Measurement(meter.finish(), meter.shapes, meter.macs, meter.tensorless)


class _Meter(Meter):
    def __init__(self, parts: Parts) -> None:
        super().__init__(parts, _MeasuredRegion)
        self.shapes: dict[str, tuple[int, ...] | None] = {}
        self.tensorless: set[str] = set()
        self.programs: dict[Variant, Program | None] = {}  # as they were, of those that have run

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
            program, calls, lambda name: self.begin(name, name in python), self._end
        )

    def _end(self, name: str, result: Any) -> None:
        self.end()
        is_dense = isinstance(result, Tensor) and not result.is_nested
        self.shapes[name] = tuple(result.shape) if is_dense else None
        if not tensors_in(result):
            self.tensorless.add(name)


class _MeasuredRegion(MeteredRegion):
    meter: _Meter

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any], variant: Variant | None) -> Any:
        return super()._run(args, kwargs, None)  # so that each call looks its graph up below

    def _variant_for(self, *args: Any, **kwargs: Any) -> Variant | None:
        if (variant := super()._variant_for(*args, **kwargs)) is not None:
            self.meter.watch(variant)
        return variant
