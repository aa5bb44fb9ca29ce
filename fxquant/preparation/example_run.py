"""Runs the example through a throwaway copy, to learn shapes, dtypes and who calls whom."""

from typing import Any

import torch
from torch import Tensor, fx, nn

from fxquant.ir import blocks
from fxquant.ir.facts import CallFacts, facts, op_of, set_call_facts
from fxquant.ir.guards import Guards
from fxquant.normalize.names import NameBook
from fxquant.plan.context import Context
from fxquant.plan.data import ExampleOutput
from fxquant.preparation import assembly
from fxquant.preparation.compiler import Compiler
from fxquant.preparation.findings import ExampleRun
from fxquant.preparation.metering import Meter, MeteredRegion
from fxquant.prepared.interception import PythonCall
from fxquant.prepared.op_hooks import hooked_program
from fxquant.prepared.program import Program
from fxquant.prepared.region import OWN_MODULE, Region, Variant
from fxquant.trace import primitives
from fxquant.trace.exclusions import TraceExclusions
from fxquant.util import randomness
from fxquant.util.copying import structural_copy
from fxquant.util.memory import free_copies_of
from fxquant.util.modes import set_mode
from fxquant.util.values import Arguments


def run_example(
    model: nn.Module,
    example: Arguments,
    context: Context,
    exclusions: TraceExclusions,
    names: NameBook,
) -> ExampleRun:
    """Also fills ``context.example_outputs``."""
    free_copies_of(model)
    sandbox = structural_copy(model, clone=True)
    set_mode(sandbox, False)
    compiler = assembly.attach(sandbox, _MeasuringCompiler, context, exclusions, names)
    compiler.meter = meter = Meter(compiler.parts, MeteredRegion)
    in_float = compiler.parts.store.switches.held_at(quantizing=False, observing=True)
    with in_float, randomness.kept(), torch.no_grad(), meter.counter:
        example.feed(sandbox)
    return meter.finish()


class _MeasuringCompiler(Compiler):
    """Leaves graphs as they were traced, and measures each op."""

    meter: Meter

    def traces_options(self, region: Region) -> bool:
        return False

    def variant_of(self, graph: fx.Graph, key: str, module: nn.Module, guards: Guards) -> Variant:
        return Variant(guards, _measuring_program(graph, self))


def _measuring_program(graph: fx.Graph, compiler: _MeasuringCompiler) -> Program:
    copy, values, python = fx.Graph(), dict[fx.Node, fx.Node](), set[str]()
    for node in graph.nodes:
        values[node] = new = copy.node_copy(node, values.__getitem__)
        set_call_facts(new, CallFacts(facts(node).name))
        python.update([facts(node).name] * op_of(node).opaque)
        if node.op == "get_attr":
            new.target = node.target or OWN_MODULE
        elif isinstance(whole := node.target, primitives.Whole):
            call = PythonCall(compiler.parts.interception, whole.function)
            new.target = primitives.Whole(call, whole.__name__)
    meter = compiler.meter

    def note(name: str, result: Any) -> None:
        meter.end()
        if isinstance(result, Tensor):
            macs = meter.run.other_macs[name]
            output = ExampleOutput(tuple(result.shape), result.dtype, macs)
            compiler.context.example_outputs[name] = output

    is_plain = {n: not blocks.is_one_of(n, (*blocks.MARKERS, *blocks.PLUMBING)) for n in copy.nodes}
    ops = {node for node, is_op in is_plain.items() if is_op and node.op != "output"}
    return hooked_program(copy, ops, lambda n: meter.begin(n, n in python), note)
