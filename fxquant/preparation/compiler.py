"""Runs the stages from trace to rewrite, for each forward, mode and kind of arguments."""

import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import fx, nn

from fxquant.errors import FallbackWarning
from fxquant.ir.facts import facts, op_of
from fxquant.ir.guards import OPTIONS, Guards, Question
from fxquant.ir.reasons import Break, Refusal, RefusalCode
from fxquant.layers.quantizer import Quantizer
from fxquant.match.rewriting import apply_rewrites
from fxquant.normalize import normalize
from fxquant.normalize.constants import fetch
from fxquant.normalize.names import NameBook, set_stems
from fxquant.plan import records
from fxquant.plan.context import Context
from fxquant.plan.planner import plan_graph
from fxquant.plan.records import Decisions, PlanRecord
from fxquant.plan.rows import is_float_op
from fxquant.preparation import modes, spares
from fxquant.preparation.findings import ExampleRun
from fxquant.preparation.rewriter import rewrite_graph
from fxquant.prepared import header
from fxquant.prepared.interception import run_unintercepted
from fxquant.prepared.parts import Parts
from fxquant.prepared.program import Program
from fxquant.prepared.region import Region, Variant
from fxquant.prepared.training_step import OptimizerWatch
from fxquant.spec.rules import Rules
from fxquant.stored import Stored
from fxquant.trace import leaves, primitives
from fxquant.trace.attributes import join
from fxquant.trace.exclusions import TraceExclusions
from fxquant.trace.tracer import Options, Trace, trace
from fxquant.util.ownership import Owned
from fxquant.util.torch_private import (
    hidden_from_compiler,
)

_MAX_VARIANTS = 80
Answers = dict[Question, bool]
Ask = Callable[[Question], bool]


class Compiler(Owned, Stored):
    """A prepared model's ``Builder``."""

    def __init__(
        self, parts: Parts, context: Context, exclusions: TraceExclusions, names: NameBook
    ) -> None:
        self.parts, self.context, self.exclusions, self.names = parts, context, exclusions, names
        self.called: list[str] = []  # the regions that were built, whatever calls them
        self.plans: dict[str, PlanRecord] = {}  # of the graphs that were built then, by key
        self.used_patterns: set[str] = set()
        # For the report.
        self.example_run: ExampleRun | None = None
        self.notes: list[str] = []
        self.call_site: str | None = None

    def complete(self, also_called: Iterable[str]) -> None:
        """Build every graph, and fix the set of state_dict keys."""
        parts, store = self.parts, self.parts.store
        self.called = list(also_called)
        self._build_all(self.called)
        for weight in parts.weights.all():
            spares.reserve(weight, store, self.context)
        self.context.available = {quantizer.name for quantizer in store.all_of(Quantizer)}
        has_parameters = next(store.parameters(), None) is not None
        parts.step.optimizer_watch = OptimizerWatch(parts.weights) if has_parameters else None
        store.close(header.pack(header.describe(parts.target, parts.config, self.decisions())))
        store.to(next(itertools.chain(parts.root.parameters(), parts.root.buffers())).device)

    def decisions(self) -> Decisions:
        python = sorted(self.exclusions.python)
        return Decisions(self.context.rules.version, python, self.called, self.plans)

    def follow(self, decisions: Decisions) -> None:
        """Build from now on as a loaded file has decided."""
        self.context.rules, self.context.stored_plans = Rules(decisions.rules), decisions.plans
        for path in decisions.python:
            self.exclusions.python.setdefault(path, Refusal.of(RefusalCode.STORED_DECISION))

    def replan(self, decisions: Decisions) -> None:
        self.follow(decisions)
        self.forget_plans()
        with torch.inference_mode(False):
            self.complete(decisions.called)

    def forget_plans(self) -> None:
        self.context.planned, self.context.available, self.plans = set(), None, {}
        self.context.balanced, self.context.equalizers = {}, {}
        for region in self.parts.regions.values():
            region.variants = []
        self.parts.store.reopen()

    def _build_all(self, also_called: Iterable[str]) -> None:
        """Build the root, and whatever its graphs and the Python forwards under it call."""
        pending, done = [*reversed(list(also_called)), ""], set()
        while pending:
            path = pending.pop()
            if path in self.parts.regions and path not in done:
                done.add(path)
                pending += reversed(self._build_both_modes(self.parts.regions[path]))

    def _build_both_modes(self, region: Region) -> list[str]:
        module, known = region.module, -1
        _ = region.signature  # read now, or torch.compile would trace the first call apart
        traces: list[tuple[nn.Module, Trace | Refusal]] = []
        # A forward that one mode keeps in Python is so in both, or their quantizers would differ.
        while known != self.exclusions.count() and not region.refusal:
            traces = []
            for twin in modes.in_each_mode(module):
                traces.append((twin, result := self._trace_usual(region, twin)))
                known = known if len(traces) > 1 else self.exclusions.count()
                if isinstance(result, Refusal):
                    region.refusal = result
                if isinstance(result, Refusal) or not (
                    modes.reads_mode(result) or modes.overrides_train(module)
                ):
                    break
        if region.refusal:
            return [join(region.path, name) for name in callable_children(module)]
        called = []
        for twin, result in traces:
            assert isinstance(result, Trace)
            if not any(_same_guards(variant.guards, result.guards) for variant in region.variants):
                called += self._add_with_alternatives(region, twin, result)
        return called

    def _trace_usual(self, region: Region, twin: nn.Module) -> Trace | Refusal:
        """A forward may reject the plain call: it may want a list, or targets in training."""
        defers, answers = self.context.rules.defers_to_run_time, Answers()

        def attempt(exclusions: TraceExclusions, fixed: Answers) -> Trace | Refusal:
            def ask(q: Question) -> bool:
                return answers.setdefault(q, fixed.get(q, region.usual_answer(q, twin.training)))

            answers.clear()
            return trace(twin, region.path, exclusions, ask, region.module, defers=defers)

        before = self.exclusions.copy()
        result = attempt(self.exclusions, {})
        is_rejected = isinstance(result, Refusal) and result.code is RefusalCode.RAISES
        pending = _alternatives(answers, {}) if defers and is_rejected else []
        for _ in range(self.context.rules.argument_variants):
            if not pending:
                break
            if isinstance(attempt(before.copy(), fixed := pending.pop()), Trace):
                region.demands = {**region.demands, twin.training: fixed}
                del self.exclusions.python[region.path]
                return attempt(self.exclusions, {})
            pending += _alternatives(answers, fixed)
        return result

    def _add_with_alternatives(self, region: Region, twin: nn.Module, usual: Trace) -> list[str]:
        """Also build for the other answers to what the forward asks about its arguments."""
        called = _called_modules(usual.graph, region)
        self._add(region, twin, usual)
        pending = _alternatives(usual.guards.answers, {})
        for _ in range(self.context.rules.argument_variants - 1):
            if not pending:
                break
            fixed = pending.pop(0)
            variant, graph = self.build_unusual(
                region,
                twin,
                lambda q, fixed=fixed: fixed.get(q, region.usual_answer(q, twin.training)),  # type: ignore[misc]
            )
            answers = variant.guards.answers
            if self.context.rules.repeats_kinds_of_call:
                fixed = dict(itertools.islice(answers.items(), len(fixed)))
            pending += _alternatives(answers, fixed)
            called += [] if graph is None else _called_modules(graph, region)
        return called

    def build_unusual(
        self, region: Region, twin: nn.Module, ask: Ask, options: Options = ()
    ) -> tuple[Variant, fx.Graph | None]:
        """What fails only here must not cost the usual call its graph."""
        answers = {Question(OPTIONS, "equals", options): True} if options else {}
        if options and not self.traces_options(region):
            region.variants.append(
                Variant(Guards(answers), None, Refusal.of(RefusalCode.EXTRA_ARGUMENTS))
            )
            return region.variants[-1], None
        result = trace(
            twin,
            region.path,
            self.exclusions.copy(),
            lambda q: answers.setdefault(q, ask(q)),
            region.module,
            options,
            self.context.rules.defers_to_run_time,
        )
        if isinstance(result, Trace):
            return self._add(region, twin, result), result.graph
        guards = Guards.on_mode(answers, region.module, twin.training)
        region.variants.append(Variant(guards, refusal=result))
        return region.variants[-1], None

    def traces_options(self, region: Region) -> bool:
        """Not if the example has passed some: the forwards that it then called have the graphs."""
        has_inner_graphs = any(
            p.startswith(f"{region.path}.".lstrip(".")) for p in self.called if p != region.path
        )
        return self.context.rules.traces_options and not has_inner_graphs

    def _add(self, region: Region, twin: nn.Module, traced: Trace) -> Variant:
        graph = traced.graph
        normalize(graph, twin)
        apply_rewrites(graph, twin, self.context.library, self.context.rules)
        set_stems(graph, twin, region.path)
        key = records.key_of(graph)
        stored = self.context.stored_plans.get(key)
        self.names.number_nodes(graph, None if stored is None else records.numbers_in(stored))
        for node in graph.nodes:
            facts(node).holds_weights = op_of(node).opaque and _holds_weights(node, twin)
        region.variants.append(variant := self.variant_of(graph, key, twin, traced.guards))
        variant.breaks = tuple(_breaks(graph, region.path))
        return variant

    def variant_of(self, graph: fx.Graph, key: str, module: nn.Module, guards: Guards) -> Variant:
        plan = plan_graph(graph, module, self.context, self.context.stored_plans.get(key))
        self.used_patterns |= plan.used_patterns
        if self.parts.store.is_open:
            self.plans.setdefault(key, records.encode(plan, graph))
        in_float = (node for node in plan.rows if is_float_op(node, self.context))
        operations = list(map(records.wired_operation_of, in_float))
        program = Program(rewrite_graph(graph, plan, self.parts.interception))
        rows, quantizers = list(plan.rows.values()), list(plan.quantizers)
        calls_python = any(op_of(node).opaque for node in graph.nodes)
        return Variant(guards, program, None, rows, quantizers, operations, calls_python)

    def build_usual(self, region: Region) -> None:
        """Build for the module's present state, as preparation did for the two modes."""
        usual = self._trace_usual(region, region.module)
        if isinstance(usual, Refusal):
            region.refusal = usual
        else:
            self._add_with_alternatives(region, region.module, usual)

    @hidden_from_compiler
    def build_for_call(self, region: Region, arguments: dict[str, Any]) -> Variant:
        had_graph = any(variant.program for variant in region.variants)
        # An attribute that changes on every step would otherwise pile up graphs.
        del region.variants[_MAX_VARIANTS // 2 : -_MAX_VARIANTS // 2]
        with torch.inference_mode(False):
            variant, _ = run_unintercepted(
                self.build_unusual,
                region,
                region.module,
                lambda q: q.answer(arguments[q.parameter]),
                arguments.get(OPTIONS, ()),
            )
        # It is no news if this kind of call has always stayed Python.
        earlier = (v for v in region.variants[:-1] if v.guards.fit_arguments(arguments))
        is_news = OPTIONS not in arguments and not any(
            v.refusal and v.guards.answers for v in earlier
        )
        if variant.refusal and had_graph and is_news and self.context.available is not None:
            warnings.warn(
                f"The forward of {region.path or 'the model'} runs as Python for this call, unlike "
                f"in the report: it {variant.refusal.reason}. Its layers are quantized one by one.",
                FallbackWarning,
                stacklevel=2,
            )
        return variant


def _same_guards(first: Guards, second: Guards) -> bool:
    return (first.answers, first.reads) == (second.answers, second.reads)


def _alternatives(answers: Answers, fixed: Answers) -> list[Answers]:
    """Each other kind of call that has the ``fixed`` answers fits exactly one of these."""
    free = [(question, answer) for question, answer in answers.items() if question not in fixed]
    return [fixed | dict(free[:i]) | {q: not answer} for i, (q, answer) in enumerate(free)]


def _breaks(graph: fx.Graph, path: str) -> Iterator[Break]:
    for node in graph.nodes:
        if (known := facts(node)).fallback is not None:
            op = known.name if op_of(node).opaque else None
            yield Break(join(path, known.origin.owner), known.fallback, op)


def _called_modules(graph: fx.Graph, region: Region) -> list[str]:
    """A break may call any layer of its forward that the graph itself does not."""
    called = [str(node.target) for node in graph.nodes if node.op == "call_module"]
    breaking = dict.fromkeys(each.forward for each in _breaks(graph, "") if each.op)
    followed = {facts(node).origin.owner for node in graph.nodes} if breaking else set()
    for path in breaking:
        children = (join(path, name) for name in callable_children(fetch(region.module, path)))
        called += (c for c in children if not any(f"{o}.".startswith(f"{c}.") for o in followed))
    return [join(region.path, path) for path in called]


def callable_children(module: nn.Module) -> list[str]:
    names = []
    for name, child in module.named_children():
        names += (
            [name]
            if leaves.has_forward(child)
            else [join(name, n) for n in callable_children(child)]
        )
    return names


def _holds_weights(node: fx.Node, module: nn.Module) -> bool:
    if (fallback := facts(node).fallback) and fallback.code is RefusalCode.CALLS_VALUE:
        return True
    if isinstance(node.target, primitives.Whole):
        return any(value.op == "get_attr" for value in node.all_input_nodes)
    is_layer = node.op == "call_module"
    return is_layer and any(p.dim() > 1 for p in fetch(module, str(node.target)).parameters())
