"""Runs the example through a throwaway copy, to learn shapes, dtypes and who calls whom."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx, nn

from fxquant.ir import blocks
from fxquant.ir.facts import CallFacts, facts, op_of, set_call_facts
from fxquant.ir.guards import Guards
from fxquant.normalize.macs import MacCounter
from fxquant.normalize.names import NameBook
from fxquant.plan.context import Context
from fxquant.plan.data import ExampleOutput
from fxquant.preparation import assembly
from fxquant.preparation.compiler import Compiler
from fxquant.preparation.findings import ExampleRun
from fxquant.prepared.interception import PythonCall
from fxquant.prepared.op_hooks import hooked_program
from fxquant.prepared.program import Program
from fxquant.prepared.region import OWN_MODULE, Region, Variant
from fxquant.prepared.usage import Run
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
    parts, run = compiler.parts, ExampleRun()
    usage, weights, regions = parts.store.usage, parts.weights.all(), parts.regions.items()
    paths = {w.tensor().data_ptr(): w.path for w in reversed(weights)}  # type: ignore[union-attr]
    compiler.counter = _MacCounter(run, paths)
    for _, region in regions:
        region.__class__ = _CountedRegion
    in_float = parts.store.switches.held_at(quantizing=False, observing=True)
    with in_float, randomness.kept(), torch.no_grad(), compiler.counter:
        example.feed(sandbox)
    run.called = [path for path, region in regions if usage.has_run(region.index)]
    run.ran_python = {path for path, r in regions if usage.has_run(r.index, Run.AS_PYTHON)}
    run.met_breaks = tuple(each for _, region in regions for each in region.met_breaks())
    run.direct_weights = {w.path: usage.layout(w.index) for w in weights if usage.is_read(w.index)}
    return run


class _MacCounter(MacCounter):
    def __init__(self, example_run: ExampleRun, weight_paths: dict[int, str]) -> None:
        super().__init__(self._charge)
        self.example_run, self.weight_paths = example_run, weight_paths
        self.running: list[tuple[str, bool]] = [("", True)]  # names, and whether each is Python

    @contextlib.contextmanager
    def charging(self, name: str, is_python: bool) -> Iterator[None]:
        depth = len(self.running)
        self.running.append((name, is_python))
        try:
            yield
        finally:
            del self.running[depth:]

    def _charge(self, macs: int, weight: Tensor | None) -> None:
        name, is_python = self.running[-1]
        start = weight.untyped_storage().data_ptr() if is_python and weight is not None else 0
        if start in self.weight_paths:
            self.example_run.weight_macs[self.weight_paths[start]] += macs
        else:
            self.example_run.other_macs[name] += macs


class _MeasuringCompiler(Compiler):
    """Leaves graphs as they were traced, and measures each op."""

    counter: _MacCounter

    def traces_options(self, region: Region) -> bool:
        return False

    def variant_of(self, graph: fx.Graph, key: str, module: nn.Module, guards: Guards) -> Variant:
        return Variant(guards, _measuring_program(graph, self))


class _CountedRegion(Region):
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        assert isinstance(self.builder, _MeasuringCompiler)
        with self.builder.counter.charging(self.path, is_python=True):
            return super().__call__(*args, **kwargs)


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
    counter = compiler.counter

    def note(name: str, result: Any) -> None:
        counter.running.pop()
        if isinstance(result, Tensor):
            macs = counter.example_run.other_macs[name]
            output = ExampleOutput(tuple(result.shape), result.dtype, macs)
            compiler.context.example_outputs[name] = output

    is_plain = {n: not blocks.is_one_of(n, (*blocks.MARKERS, *blocks.PLUMBING)) for n in copy.nodes}
    ops = {node for node, is_op in is_plain.items() if is_op and node.op != "output"}
    return hooked_program(copy, ops, lambda n: counter.running.append((n, n in python)), note)
