"""Runs the stages from trace to rewrite, for each forward, mode and kind of arguments."""

import dataclasses
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import fx, nn

from fxquant.errors import FallbackWarning
from fxquant.ir.guards import Guards, Question
from fxquant.ir.op import op_of
from fxquant.match.rewriting import apply_rewrites
from fxquant.normalize import normalize
from fxquant.normalize.constants import fetch
from fxquant.normalize.names import NameBook
from fxquant.plan.context import Context
from fxquant.plan.planner import plan_graph
from fxquant.preparation.rewriter import rewrite_graph
from fxquant.prepared.interception import run_unintercepted
from fxquant.prepared.program import Program
from fxquant.prepared.region import Region, Variant
from fxquant.prepared.store import Store
from fxquant.trace import leaves, primitives
from fxquant.trace.attributes import join
from fxquant.trace.recorder import Refusal
from fxquant.trace.tracer import Trace, TraceExclusions, trace
from fxquant.util.copying import Owned, structural_copy

_MAX_ARGUMENT_VARIANTS = 8
_MAX_VARIANTS = 48
Ask = Callable[[Question], bool]


class Compiler(Owned):
    def __init__(
        self, store: Store, context: Context, exclusions: TraceExclusions, names: NameBook
    ) -> None:
        self.store, self.context, self.exclusions, self.names = store, context, exclusions, names
        self.used_patterns: set[str] = set()
        # For the report.
        self.example_run: Any = None
        self.notes: list[str] = []
        self.call_site: str | None = None

    def build_all(self, also_called: Iterable[str]) -> None:
        """Build the root, and whatever its graphs and the Python forwards under it call."""
        pending, done = [*reversed(list(also_called)), ""], set()
        while pending:
            path = pending.pop()
            if path in self.store.regions and path not in done:
                done.add(path)
                pending += reversed(self._build_both_modes(self.store.regions[path]))

    def _build_both_modes(self, region: Region) -> list[str]:
        module, known = region.module, -1
        traces: list[tuple[nn.Module, Trace | Refusal]] = []
        # A forward that one mode keeps in Python is so in both, or their quantizers would differ.
        while known != self.exclusions.count() and not region.refusal:
            traces = []
            for twin in _in_each_mode(module):
                traces.append((twin, result := self._trace_usual(region, twin)))
                known = known if len(traces) > 1 else self.exclusions.count()
                if isinstance(result, Refusal):
                    region.refusal = result
                if isinstance(result, Refusal) or not (
                    _reads_mode(result) or _overrides_train(module)
                ):
                    break
        if region.refusal:
            return [join(region.path, name) for name in _callable_children(module)]
        called = []
        for twin, result in traces:
            assert isinstance(result, Trace)
            if not any(_same_guards(variant.guards, result.guards) for variant in region.variants):
                called += self._add_with_alternatives(region, twin, result)
        return called

    def _trace_usual(self, region: Region, twin: nn.Module) -> Trace | Refusal:
        return trace(
            twin, region.path, self.exclusions, region.signature.usual_answer, region.module
        )

    def _add_with_alternatives(self, region: Region, twin: nn.Module, usual: Trace) -> list[str]:
        """Also build for the other answers to what the forward asks about its arguments."""
        called = _called_modules(usual.graph, region.path)
        self._add(region, twin, usual)
        pending = _alternatives(usual.guards.answers, 0)
        for _ in range(_MAX_ARGUMENT_VARIANTS - 1):
            if not pending:
                break
            fixed = pending.pop(0)
            variant, graph = self._build_unusual(
                region,
                twin,
                lambda q, fixed=fixed: fixed.get(q, region.signature.usual_answer(q)),  # type: ignore[misc]
            )
            pending += _alternatives(variant.guards.answers, len(fixed))
            called += [] if graph is None else _called_modules(graph, region.path)
        return called

    def _build_unusual(
        self, region: Region, twin: nn.Module, ask: Ask
    ) -> tuple[Variant, fx.Graph | None]:
        """What fails only here must not cost the usual call its graph."""
        answers: dict[Question, bool] = {}
        exclusions = dataclasses.replace(
            self.exclusions,
            python=dict(self.exclusions.python),
            whole_functions=set(self.exclusions.whole_functions),
        )
        result = trace(
            twin, region.path, exclusions, lambda q: answers.setdefault(q, ask(q)), region.module
        )
        if isinstance(result, Trace):
            return self._add(region, twin, result), result.graph
        guards = Guards(answers, [(region.module, "training", twin.training)])
        region.variants.append(Variant(guards, refusal=result))
        return region.variants[-1], None

    def _add(self, region: Region, twin: nn.Module, traced: Trace) -> Variant:
        graph = traced.graph
        normalize(graph, twin)
        apply_rewrites(graph, twin, self.context.library)
        self.names.name_nodes(graph, twin, region.path)
        for node in graph.nodes:
            node.meta["holds_weights"] = op_of(node).opaque and _holds_weights(node, twin)
        region.variants.append(variant := self.variant_of(graph, twin, traced.guards))
        return variant

    def variant_of(self, graph: fx.Graph, module: nn.Module, guards: Guards) -> Variant:
        plan = plan_graph(graph, module, self.context)
        self.used_patterns |= plan.used_patterns
        program = Program(rewrite_graph(graph, plan, self.store))
        return Variant(guards, program, None, list(plan.rows.values()), list(plan.quantizers))

    def build_usual(self, region: Region) -> None:
        """Build for the module's present state, as preparation did for the two modes."""
        usual = self._trace_usual(region, region.module)
        if isinstance(usual, Refusal):
            region.refusal = usual
        else:
            self._add_with_alternatives(region, region.module, usual)

    @torch._disable_dynamo
    def build_for_call(self, region: Region, arguments: dict[str, Any]) -> Variant:
        had_graph = any(variant.program for variant in region.variants)
        # An attribute that changes on every step would otherwise pile up graphs.
        del region.variants[_MAX_VARIANTS // 2 : -_MAX_VARIANTS // 2]
        with torch.inference_mode(False):
            variant, _ = run_unintercepted(
                self._build_unusual,
                region,
                region.module,
                lambda q: q.answer(arguments[q.parameter]),
            )
        if variant.refusal and had_graph and self.context.available is not None:
            warnings.warn(
                f"The forward of {region.path or 'the model'} runs as Python for this call, unlike "
                f"in the report: it {variant.refusal.reason}. Its layers are quantized one by one.",
                FallbackWarning,
                stacklevel=2,
            )
        return variant


def _in_each_mode(module: nn.Module) -> Iterator[nn.Module]:
    """Copies in eval mode, then in train mode. A train() of the user's own may write to tensors."""
    for mode in (False, True):
        twin = structural_copy(module, clone=_overrides_train(module), bare=True)
        twin.train(mode)
        yield twin


def _overrides_train(module: nn.Module) -> bool:
    return any(
        "train" in vars(cls) and not cls.__module__.startswith(("torch.", "fxquant."))
        for kind in {type(inner) for inner in module.modules()}
        for cls in kind.__mro__
    )


def _reads_mode(traced: Trace) -> bool:
    return any(name == "training" for _, name, _ in traced.guards.attributes)


def _same_guards(first: Guards, second: Guards) -> bool:
    return (first.answers, first.attributes) == (second.answers, second.attributes)


def _alternatives(answers: dict[Question, bool], settled: int) -> list[dict[Question, bool]]:
    items = list(answers.items())
    return [dict(items[:i]) | {items[i][0]: not items[i][1]} for i in range(settled, len(items))]


def _called_modules(graph: fx.Graph, path: str) -> list[str]:
    return [join(path, str(node.target)) for node in graph.nodes if node.op == "call_module"]


def _callable_children(module: nn.Module) -> list[str]:
    names = []
    for name, child in module.named_children():
        names += (
            [name]
            if leaves.has_forward(child)
            else [join(name, n) for n in _callable_children(child)]
        )
    return names


def _holds_weights(node: fx.Node, module: nn.Module) -> bool:
    if isinstance(node.target, primitives.Whole):
        return any(value.op == "get_attr" for value in node.all_input_nodes)
    is_layer = node.op == "call_module"
    return is_layer and any(p.dim() > 1 for p in fetch(module, str(node.target)).parameters())
