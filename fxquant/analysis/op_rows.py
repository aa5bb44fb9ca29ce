"""Joins the rows of each graph, and of each Python forward, into one list."""

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import TypedDict

import torch
from torch import nn

from fxquant.analysis import python_rows
from fxquant.analysis.call_lines import call_line, forward_line
from fxquant.analysis.measuring import Measurement
from fxquant.errors import ModelError
from fxquant.ir import advice
from fxquant.ir.reasons import Break, Reason, ReasonCode, Refusal, RefusalCode
from fxquant.ir.rows import Row
from fxquant.normalize.macs import is_matrix
from fxquant.preparation.compiler import Compiler, callable_children
from fxquant.preparation.findings import ExampleRun, PythonStep
from fxquant.preparation.metering import runs_so_far
from fxquant.prepared.parts import Parts
from fxquant.prepared.region import Region, Variant
from fxquant.prepared.store import STORE
from fxquant.prepared.weights import Weight
from fxquant.spec.kernels import float_input_reason, too_wide_reason
from fxquant.spec.layout import Layout
from fxquant.trace import leaves
from fxquant.trace.attributes import join

# Stock layers that are Python by design: their weights are quantized as they are used.
_STOCK_PYTHON = {
    nn.MultiheadAttention: ReasonCode.STOCK_ATTENTION,
    nn.RNNBase: ReasonCode.STOCK_RECURRENT,
    nn.RNNCellBase: ReasonCode.STOCK_RECURRENT,
}
_WHOLE_COST = "the forward's own ops are float, and its layers are quantized one by one"
_CALL_COST = "this call alone runs as Python, in float; the rest is in the graph"
_BRANCH_COST = "both arms are quantized, but a GPU must wait here, and no file can hold the branch"


class BreakEntry(TypedDict):
    reason: str
    source: str | None
    cost: str
    advice: str


PythonForward = TypedDict(
    "PythonForward",
    {"name": str, "class": str, "reason": str, "source": str | None, "breaks": list[BreakEntry]},
)


def compiler_of(parts: Parts) -> Compiler:
    if not isinstance(parts.builder, Compiler):
        raise ModelError("inspect() got a converted model. Pass it the float or the prepared one.")
    return parts.builder


@dataclasses.dataclass
class Listing:
    rows: list[Row]
    forwards: list[PythonForward]  # those that stay Python
    graphs: list[tuple[Region, Variant]]  # that the rows come from
    python: list[nn.Module]  # whose own tensors Python code may read
    macs: int | None


def collect(parts: Parts) -> tuple[list[Row], list[PythonForward]]:
    """The ops, and the forwards that stay Python."""
    found = list_ops(parts)
    return found.rows, found.forwards


def list_ops(parts: Parts, measured: Measurement | None = None) -> Listing:
    """It goes by ``measured``, or by the example of preparation, or by what has run since."""
    collector = _Collector(parts, measured)
    collector.add_region(parts.regions[""], [], None)
    collector.add_hooks("", [], None)
    for path in collector.run.called:
        if path not in collector.visited and collector.region_at(path):
            collector.add_region(parts.regions[path], [], None)
    for path in collector.run.direct_weights:
        collector.add_weight(parts.weights.by_path[path], [], None)
    rows = list(collector.rows.values())
    macs = sum(row.macs or 0 for row in rows) if collector.is_counted else None
    macs = measured.macs if measured else macs
    forwards = list(collector.forwards.values())
    return Listing(rows, forwards, collector.graphs, collector.python, macs)


def has_other_layers(parts: Parts) -> bool:
    """Whether layers have been added, swapped or deleted since preparation."""
    prepared = {region.module for region in parts.regions.values()}
    present = dict(parts.root.named_modules())
    return not prepared <= set(present.values()) or any(
        module not in prepared
        and leaves.has_forward(module)
        and not (leaves.is_tensor_op(module) or isinstance(module, torch.jit.ScriptModule))
        and any(map(is_matrix, module.parameters(recurse=False)))
        for path, module in present.items()
        if STORE not in path.split(".") and "parametrizations" not in path.split(".")
    )


class _Collector:
    def __init__(self, parts: Parts, measured: Measurement | None) -> None:
        self.parts, self.regions, self.compiler = parts, parts.regions, compiler_of(parts)
        self.modules = dict(parts.root.named_modules(remove_duplicate=False))
        stored = None if has_other_layers(parts) else self.compiler.example_run
        self.measured, self.is_counted = measured, bool(measured or stored)
        self.run: ExampleRun = measured.run if measured else stored or runs_so_far(parts)
        self.rows: dict[str, Row] = {}
        self.forwards: dict[str, PythonForward] = {}
        self.graphs: list[tuple[Region, Variant]] = []
        self.python: list[nn.Module] = []
        self.visited: set[str] = set()
        self.added: dict[str, str] = {}  # the weights that Python code uses, with their rows
        self.results: dict[str, str | None] = {}  # the last row of each region
        self.steps = defaultdict[str, list[int]](list)  # those still to be listed, by caller
        for index, step in enumerate(self.run.python_steps):
            self.steps[step.caller].append(index)
        self.made: dict[int, list[str]] = {}  # the rows that give each step's result
        as_graphs = (self.regions.get(p) for p in self.run.called if p not in self.run.ran_python)
        self.graph_names = {
            row.name for r in as_graphs if r for variant in r.variants for row in variant.rows
        }

    def region_at(self, path: str) -> Region | None:
        """None also if another layer has taken its place."""
        region = self.regions.get(path)
        return region if region and region.module is self.modules.get(path) else None

    def add(self, row: Row, source: str | None) -> None:
        row.source = row.source or source or self.compiler.call_site
        self.rows.setdefault(row.name, row)

    def add_region(
        self,
        region: Region,
        inputs: list[str],
        source: str | None,
        arguments: Mapping[str, list[str]] | None = None,
    ) -> str | None:
        """Returns the name of its last row. ``arguments`` says which inputs go where."""
        self.visited.add(region.path)
        variants = [v for v in region.variants if not v.guards.are_for_training()]
        refusal = region.refusal
        if region.path in self.run.ran_python:
            refusal = refusal or next(
                (v.refusal for v in variants if v.refusal), Refusal.of(RefusalCode.EXTRA_ARGUMENTS)
            )
        if refusal:
            return self._add_python(region.module, region.path, refusal, inputs, source)
        self.graphs += [(region, variant) for variant in variants]
        renamed: dict[str, str | None] = {}
        for variant in variants:
            read = python_rows.arguments_read(variant) if arguments else {}
            for row in (row for row in variant.rows if row.name not in renamed):
                fed_by = [name for i in row.inputs if (name := renamed.get(i, i))]
                if arguments and row.name in read:
                    fed_by += (name for each in read[row.name] for name in arguments.get(each, ()))
                copy = dataclasses.replace(row, inputs=list(dict.fromkeys(fed_by)) or inputs)
                renamed[row.name] = self._add_row(copy, source)
        met = {*self.run.met_breaks, *region.met_breaks()}
        for variant in variants:
            # Other kinds of call were prepared for on a guess, and count once they are made.
            answers = variant.guards.answers.items()
            is_usual = all(region.usual_answer(q, False) == answer for q, answer in answers)
            for each in (each for each in variant.breaks if is_usual or each in met):
                self._add_break(each, source)
        return renamed[variants[0].rows[-1].name] if variants and variants[0].rows else None

    def _add_break(self, found: Break, source: str | None) -> None:
        path, source = found.forward, found.refusal.source or source
        module = self.modules[path]
        cost = (_CALL_COST, advice.FOR_CALL) if found.op else (_BRANCH_COST, advice.FOR_BRANCH)
        cost = (cost[0], advice.FOR_STOCK) if leaves.is_stock(module) else cost
        self._list_forward(module, path, found.refusal.reason, source, *cost)
        if found.op:
            self.python.append(module)
            for name in callable_children(module):
                region = self.region_at(join(path, name))
                if region and region.variants and region.path not in self.visited:
                    self.add_region(region, [found.op], source)

    def _list_forward(
        self, module: nn.Module, path: str, reason: str, source: str | None, cost: str, step: str
    ) -> None:
        entry: BreakEntry = {"reason": reason, "source": source, "cost": cost, "advice": step}
        name = type(module).__name__
        forward = self.forwards.setdefault(
            path, {"name": path, "class": name, "reason": reason, "source": source, "breaks": []}
        )
        if entry not in forward["breaks"]:
            forward["breaks"].append(entry)

    def _add_row(self, row: Row, source: str | None) -> str | None:
        if row.code is not ReasonCode.PYTHON_CALL:
            if self.measured is not None:
                has_run = row.name in self.measured.shapes
                row.macs = self.run.other_macs[row.name] if has_run else None
                row.shape = self.measured.shapes.get(row.name)
                row.ran = has_run if row.status == "float" else None
                is_query = row.code is ReasonCode.UNSUPPORTED and not row.macs
                if is_query and row.name in self.measured.tensorless:  # such as of a device
                    return next(iter(row.inputs), None)
            elif not self.is_counted:
                row.macs = None
            self.add(row, source)
            if row.code is ReasonCode.BREAK:
                self._add_steps(row.name, row)
            return row.name
        path, source = self._module_path(row.name), row.source or source
        if region := self.region_at(path):
            if not region.variants:  # such as for a layer that has gained a hook
                region.usual_variant()
            self.results[path] = self.add_region(region, row.inputs, source)
            return self.add_hooks(row.name, row.inputs, source) or self.results[path]
        refusal = self.compiler.exclusions.python.get(path)
        if refusal:
            return self._add_python(self.modules[path], path, refusal, row.inputs, source)
        row.explain(Reason.of(ReasonCode.OPAQUE_CALL))
        row.macs = self.run.other_macs[row.name] if self.is_counted else None
        self.add(row, source)
        self._add_steps(row.name, row)
        for weight in filter(None, map(self.parts.weights.by_path.get, row.passed_weights)):
            if weight.is_declared or weight.path in self.run.direct_weights:
                self.add_weight(weight, [row.name], source)
        return row.name

    def add_hooks(self, caller: str, inputs: list[str], source: str | None) -> str | None:
        """List what has run around a layer's graph. Returns the name of the last row."""
        if all(self.run.python_steps[i].role == "layer" for i in self.steps.get(caller, ())):
            return None
        layer = self.rows.get(caller) or Row(caller, "hook", "float", source=source)
        layer.macs = self.run.other_macs[caller] if self.is_counted else None
        return self._add_steps(caller, layer, inputs)

    def _module_path(self, name: str) -> str:
        """A module's own name may hold a colon, like the number of a repeated call."""
        is_path = name in self.regions or name in self.compiler.exclusions.python
        return name if is_path else name.rpartition(":")[0] or name

    def _add_python(
        self, module: nn.Module, path: str, refusal: Refusal, inputs: list[str], source: str | None
    ) -> str:
        """Returns the name of its last row. ``source`` is the line that calls it."""
        name, line = join(path, "forward"), refusal.source or forward_line(module) or source
        stock = [why for cls, why in _STOCK_PYTHON.items() if isinstance(module, cls)]
        is_by_design, step = (
            bool(stock) and leaves.is_stock(module),
            advice.for_forward(refusal.code),
        )
        row = Row(name, type(module).__name__, "float", source=line, inputs=inputs)
        if leaves.is_stock(module) and refusal.code is not RefusalCode.KEEP_PYTHON:
            step, row.island = advice.FOR_STOCK, name if stock else None
            row.explain(Reason.of(next(iter(stock), ReasonCode.STOCK_PYTHON)))
        else:
            row.explain(Reason.of(ReasonCode.PYTHON_FORWARD, reason=refusal.reason))
            row.advice = f"Its own ops run at float speed. {step}"
        if not is_by_design and name not in self.rows:
            self._list_forward(module, path, refusal.reason, line, _WHOLE_COST, step)
        row.macs = self.run.other_macs[path] if self.is_counted else None
        self.python.append(module)
        self.add(row, source)
        has_run = path in self.run.ran_python or path in self.steps
        is_logged = has_run and bool(self.run.python_steps)
        last = self._add_steps(path, row)
        source = forward_line(module) or source
        for weight in self.regions[path].weights if path in self.regions else ():
            is_read = weight.path in self.run.direct_weights
            if weight.owner is module and (is_read or weight.is_declared):
                self.add_weight(weight, [name], call_line(module, weight.attribute) or source)
        self._add_children(module, path, name, source, guesses=not is_logged)
        return last or name

    def _add_steps(self, caller: str, row: Row, given: list[str] | None = None) -> str | None:
        """List what the Python code behind ``row`` has done. Returns the name of the last row."""
        indices, self.steps[caller], last = self.steps.get(caller, []), [], None
        given = [row.name] if given is None else given
        for index in indices:
            step = self.run.python_steps[index]
            inputs = self._rows_of(step.inputs)
            if step.role == "op":
                name: str | None = self._add_op(step, inputs or given, row)
            elif step.role == "weight":
                name = self._add_use(step, inputs or given, row)
            else:
                name = self._add_layer(step, inputs or given, row)
            self.made[index], last = [name] if name else inputs, name or last
        return last

    def _rows_of(self, steps: Iterable[int]) -> list[str]:
        return list(dict.fromkeys(name for index in steps for name in self.made.get(index, ())))

    def _add_op(self, step: PythonStep, inputs: list[str], caller: Row) -> str:
        path = step.caller if step.owner is None else step.owner
        stem = python_rows.stem_of(step.what, path, self.modules.get(path))
        names = itertools.chain([stem], (f"{stem}:{n}" for n in itertools.count(1)))
        name = next(n for n in names if n not in self.rows and n not in self.graph_names)
        row = python_rows.op_row(name, step.what, path, self.compiler.context)
        row.inputs, row.shape, row.source = inputs, step.shape, step.source
        if caller.macs is not None:
            row.macs, caller.macs = step.macs, caller.macs - step.macs
        self.add(row, caller.source)
        return name

    def _add_use(self, step: PythonStep, inputs: list[str], caller: Row) -> str | None:
        weight = self.parts.weights.by_path.get(step.what)
        if weight and weight.path in self.run.direct_weights and weight.path not in self.added:
            self.add_weight(weight, inputs, step.source or caller.source, step.shape)
        return self.added.get(step.what)

    def _add_layer(self, step: PythonStep, inputs: list[str], caller: Row) -> str | None:
        if (region := self.region_at(step.what)) and region.path not in self.visited:
            arguments = {name: self._rows_of(each) for name, each in step.arguments.items()}
            source = step.source or caller.source
            self.results[region.path] = self.add_region(region, inputs, source, arguments)
        return self.results.get(step.what)

    def _add_children(
        self, module: nn.Module, path: str, caller: str, source: str | None, guesses: bool
    ) -> None:
        """With ``guesses``, no run has shown the ops: a layer counts if the code names it."""
        for child_name, child in module.named_children():
            region = self.region_at(child_path := join(path, child_name))
            line = call_line(module, child_name)
            if region is None or self._is_bypassed(region):
                self.python.append(child)
                is_used = guesses and (line is not None or forward_line(module) is None)
                if is_used and region is None and python_rows.is_leaf(child):
                    kind = python_rows.kind_of_leaf(child)
                    row = python_rows.op_row(child_path, kind, child_path, self.compiler.context)
                    row.inputs = [caller]
                    self.add(row, line or source)
                is_used &= child_name != "parametrizations"
                self._add_children(child, child_path, caller, line or source, is_used)
                for weight in region.weights if region else ():
                    if weight.owner is child and weight.path in self.run.direct_weights:
                        self.add_weight(weight, [caller], line or source)
            elif child_path not in self.visited:
                self.add_region(region, [caller], line or source)

    def _is_bypassed(self, region: Region) -> bool:
        """Python code has used its parts, and has not called it."""
        if region.path in self.run.called:
            return False
        used = (*self.run.called, *self.run.direct_weights)
        return any(path.startswith(f"{region.path}.") for path in used)

    def add_weight(
        self,
        weight: Weight,
        inputs: list[str],
        source: str | None,
        shape: tuple[int, ...] | None = None,
    ) -> None:
        if weight.tensor() is None or weight.owner is not self.modules.get(
            weight.path.rpartition(".")[0]
        ):
            return  # it has been pruned or swapped since
        seen = self.run.direct_weights.get(weight.path)
        is_attention = isinstance(weight.owner, nn.MultiheadAttention)
        layout = seen or (weight.default_layout() if is_attention else None)
        has_quantizer = self.parts.store.quantizer(f"{weight.name}.input") is not None
        integer_kinds = self.parts.interception.integer_kinds
        reason = self._float_kernel_reason(weight, layout, has_quantizer)
        is_integer = reason is None
        if not (self.run.called or is_attention or isinstance(weight.owner, nn.RNNBase)):
            reason = Reason.of(ReasonCode.UNKNOWN_USE)
        row = Row(weight.name, layout.kind if layout else "weight", "quantized")
        row.explain(reason)
        row.inputs, row.integer_kernel, row.shape = inputs, is_integer, shape
        if has_quantizer and layout and layout.kind in integer_kinds:
            ends = ["input"] if integer_kinds[layout.kind] else ["input", "output"]
            row.quantizers = [f"{weight.name}.{end}" for end in ends]
        row.weight, row.weight_bits = weight.path, weight.format.bits
        row.weight_count = weight.tensor().numel()  # type: ignore[union-attr]
        row.macs = self.run.weight_macs[weight.path] if self.is_counted else None
        if weight.name in self.rows and row.macs and weight.path not in self.added:
            row.name = join(weight.name, "direct")
        self.added.setdefault(weight.path, row.name)
        self.add(row, source)

    def _float_kernel_reason(
        self, weight: Weight, layout: Layout | None, has_quantizer: bool
    ) -> Reason | None:
        """Why Python code multiplies with an integer weight in float, if it does."""
        context, weights_only = self.compiler.context, Reason.of(ReasonCode.WEIGHTS_ONLY)
        precision = context.selection.precision(weight.path.rpartition(".")[0], weight.name)
        if not (precision and layout and layout.kind in self.parts.interception.integer_kinds):
            return weights_only
        if not has_quantizer:
            if weight.format.dynamic_input and layout.kind == "linear":
                return None
            return float_input_reason(precision, context.target, layout.kind) or weights_only
        lack = too_wide_reason(precision.activation_bits, context.target)
        return lack and Reason.of(ReasonCode.FLOAT_BETWEEN_QUANTIZERS, reason=lack.text)
