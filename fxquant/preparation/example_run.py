"""Runs the example through a throwaway copy, to learn shapes, dtypes and who calls whom."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx.immutable_collections import immutable_dict, immutable_list

from fxquant.ir.facts import facts, op_of
from fxquant.ir.guards import Guards
from fxquant.normalize.constants import fetch
from fxquant.normalize.macs import MacCounter
from fxquant.normalize.names import NameBook
from fxquant.plan.context import Context
from fxquant.plan.data import ExampleOutput
from fxquant.preparation import assembly
from fxquant.preparation.compiler import Compiler
from fxquant.preparation.findings import ExampleRun
from fxquant.prepared.interception import PythonCall
from fxquant.prepared.program import Program
from fxquant.prepared.region import Region, Variant
from fxquant.prepared.usage import Run
from fxquant.trace import primitives
from fxquant.trace.exclusions import TraceExclusions
from fxquant.util import randomness
from fxquant.util.copying import structural_copy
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
    sandbox = structural_copy(model, clone=True)
    set_mode(sandbox, False)
    compiler = assembly.attach(sandbox, _InterpretingCompiler, context, exclusions, names)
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
    run.direct_weights = {w.path: usage.layout(w.index) for w in weights if usage.is_read(w.index)}
    return run


class _MacCounter(MacCounter):
    def __init__(self, example_run: ExampleRun, weight_paths: dict[int, str]) -> None:
        super().__init__(self._charge)
        self.example_run, self.weight_paths = example_run, weight_paths
        self.running: list[tuple[str, bool]] = [("", True)]  # names, and whether each is Python

    @contextlib.contextmanager
    def charging(self, name: str, is_python: bool) -> Iterator[None]:
        self.running.append((name, is_python))
        try:
            yield
        finally:
            self.running.pop()

    def _charge(self, macs: int, weight: Tensor | None) -> None:
        name, is_python = self.running[-1]
        start = weight.untyped_storage().data_ptr() if is_python and weight is not None else 0
        if start in self.weight_paths:
            self.example_run.weight_macs[self.weight_paths[start]] += macs
        else:
            self.example_run.other_macs[name] += macs


class _InterpretingCompiler(Compiler):
    """Leaves graphs as they were traced, and interprets them."""

    counter: _MacCounter

    def traces_options(self, region: Region) -> bool:
        return False

    def variant_of(self, graph: fx.Graph, key: str, module: nn.Module, guards: Guards) -> Variant:
        return Variant(guards, _Interpreted(graph, self))


class _CountedRegion(Region):
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        assert isinstance(self.builder, _InterpretingCompiler)
        with self.builder.counter.charging(self.path, is_python=True):
            return super().__call__(*args, **kwargs)


class _Interpreted(Program):
    def __init__(self, graph: fx.Graph, compiler: _InterpretingCompiler) -> None:
        self.graph, self.compiler = graph, compiler
        self.run = self._interpret

    def _interpret(self, module: nn.Module, *arguments: Any) -> Any:
        return _Interpreter(module, self.graph, self.compiler).run(*arguments)


class _Interpreter(fx.Interpreter):
    def __init__(self, module: nn.Module, graph: fx.Graph, compiler: _InterpretingCompiler) -> None:
        super().__init__(module, graph=graph)
        self.compiler, self.extra_traceback = compiler, False

    def fetch_attr(self, target: str) -> Any:
        return fetch(self.module, target)

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if isinstance(target, primitives.Whole):
            target = PythonCall(self.compiler.parts.interception, target.function)
        return target(*args, **kwargs)

    def fetch_args_kwargs_from_env(self, node: fx.Node) -> Any:
        return _thawed(super().fetch_args_kwargs_from_env(node))

    def run_node(self, node: fx.Node) -> Any:
        name, counter = facts(node).name, self.compiler.counter
        with counter.charging(name, op_of(node).opaque):
            result = super().run_node(node)
        if isinstance(result, Tensor):
            macs = counter.example_run.other_macs[name]
            self.compiler.context.example_outputs[name] = ExampleOutput(
                tuple(result.shape), result.dtype, macs
            )
        return result


def _thawed(value: Any) -> Any:
    """FX holds lists and dicts as immutable ones, and generated code makes ordinary ones."""
    if isinstance(value, immutable_list) or type(value) is tuple:
        return (tuple if type(value) is tuple else list)(map(_thawed, value))
    if isinstance(value, immutable_dict):
        return {key: _thawed(item) for key, item in value.items()}
    return value
