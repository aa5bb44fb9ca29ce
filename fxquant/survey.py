"""Runs the example through a throwaway copy, to learn shapes, dtypes and who calls whom."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx.immutable_collections import immutable_dict, immutable_list
from torch.overrides import TorchFunctionMode

from fxquant import assembly, randomness
from fxquant.compiler import Compiler
from fxquant.copying import structural_copy
from fxquant.formats import Layout
from fxquant.normalize.calls import count_macs, weighted_call
from fxquant.normalize.constants import fetch
from fxquant.normalize.names import NameBook
from fxquant.normalize.op import op_of
from fxquant.plan.context import Context
from fxquant.plan.data import Fact
from fxquant.runtime.interception import PythonCall
from fxquant.runtime.program import Program
from fxquant.runtime.region import Region, Variant
from fxquant.trace import primitives
from fxquant.trace.guards import Guards
from fxquant.trace.tracer import Knowledge
from fxquant.values import Arguments


@dataclass
class Survey:
    called: list[str] = field(default_factory=list)  # the regions that ran
    ran_python: set[str] = field(default_factory=set)
    direct_weights: dict[str, Layout | None] = field(default_factory=dict)  # read by Python code
    weight_macs: Counter[str] = field(default_factory=Counter)  # in Python code, by weight
    other_macs: Counter[str] = field(default_factory=Counter)  # by op or Python forward


def take_survey(
    model: nn.Module, example: Arguments, context: Context, knowledge: Knowledge, names: NameBook
) -> Survey:
    """Also fills ``context.facts``."""
    sandbox = structural_copy(model, clone=True)
    sandbox.eval()
    surveyor = assembly.attach(sandbox, _Surveyor, context, knowledge, names)
    assert isinstance(surveyor, _Surveyor)
    store, survey = surveyor.store, Survey()
    store.switches.quantizing = False
    paths = {w.tensor().data_ptr(): path for path, w in reversed(store.weights.items())}  # type: ignore[union-attr]
    surveyor.counter = _MacCounter(survey, paths)
    for region in store.regions.values():
        region.__class__ = _CountedRegion
    with randomness.kept(), torch.no_grad(), surveyor.counter:
        example.feed(sandbox)
    survey.called = [path for path, region in store.regions.items() if region.has_run]
    survey.ran_python = {path for path, region in store.regions.items() if region.ran_python}
    survey.direct_weights = {path: w.layout for path, w in store.weights.items() if w.is_read}
    return survey


class _MacCounter(TorchFunctionMode):
    def __init__(self, survey: Survey, weight_paths: dict[int, str]) -> None:
        super().__init__()
        self.survey, self.weight_paths = survey, weight_paths
        self.running: list[tuple[str, bool]] = [("", True)]  # names, and whether each is Python

    @contextlib.contextmanager
    def charging(self, name: str, is_python: bool) -> Iterator[None]:
        self.running.append((name, is_python))
        try:
            yield
        finally:
            self.running.pop()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if macs := count_macs(func, args, kwargs or {}, result):
            name, is_python = self.running[-1]
            call = weighted_call(func, args, kwargs or {}) if is_python else None
            start = call.weight.untyped_storage().data_ptr() if call else 0
            if start in self.weight_paths:
                self.survey.weight_macs[self.weight_paths[start]] += macs
            else:
                self.survey.other_macs[name] += macs
        return result


class _Surveyor(Compiler):
    """Leaves graphs as they were traced, and interprets them."""

    counter: _MacCounter

    def variant_of(self, graph: fx.Graph, module: nn.Module, guards: Guards) -> Variant:
        return Variant(guards, _Interpreted(graph, self))


class _CountedRegion(Region):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        assert isinstance(self.builder, _Surveyor)
        with self.builder.counter.charging(self.path, is_python=True):
            return super().__call__(*args, **kwargs)


class _Interpreted(Program):
    def __init__(self, graph: fx.Graph, surveyor: _Surveyor) -> None:
        self.graph, self.surveyor = graph, surveyor
        self.run = self._interpret

    def _interpret(self, module: nn.Module, *arguments: Any) -> Any:
        return _Interpreter(module, self.graph, self.surveyor).run(*arguments)


class _Interpreter(fx.Interpreter):
    def __init__(self, module: nn.Module, graph: fx.Graph, surveyor: _Surveyor) -> None:
        super().__init__(module, graph=graph)
        self.surveyor, self.extra_traceback = surveyor, False

    def fetch_attr(self, target: str) -> Any:
        return fetch(self.module, target)

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if isinstance(target, primitives.Whole):
            target = PythonCall(self.surveyor.store, target.function)
        return target(*args, **kwargs)

    def fetch_args_kwargs_from_env(self, node: fx.Node) -> Any:
        return _thawed(super().fetch_args_kwargs_from_env(node))

    def run_node(self, node: fx.Node) -> Any:
        name, counter = node.meta["name"], self.surveyor.counter
        with counter.charging(name, op_of(node).opaque):
            result = super().run_node(node)
        if isinstance(result, Tensor):
            macs = counter.survey.other_macs[name]
            self.surveyor.context.facts[name] = Fact(tuple(result.shape), result.dtype, macs)
        return result


def _thawed(value: Any) -> Any:
    """FX holds lists and dicts as immutable ones, and generated code makes ordinary ones."""
    if isinstance(value, immutable_list) or type(value) is tuple:
        return (tuple if type(value) is tuple else list)(map(_thawed, value))
    if isinstance(value, immutable_dict):
        return {key: _thawed(item) for key, item in value.items()}
    return value
