"""Joins the rows of each graph, and of each Python forward, into one list."""

import dataclasses
from typing import TypedDict

from torch import nn

from fxquant.errors import ModelError
from fxquant.ir.reasons import Reason, ReasonCode, Refusal, RefusalCode
from fxquant.ir.rows import Row
from fxquant.preparation.compiler import Compiler
from fxquant.preparation.findings import ExampleRun
from fxquant.prepared.parts import Parts
from fxquant.prepared.region import Region
from fxquant.prepared.weights import Weight
from fxquant.trace import leaves
from fxquant.trace.attributes import join

# Stock layers that are Python by design: their weights are quantized as they are used.
_STOCK_PYTHON = {
    nn.MultiheadAttention: ReasonCode.STOCK_ATTENTION,
    nn.RNNBase: ReasonCode.STOCK_RECURRENT,
    nn.RNNCellBase: ReasonCode.STOCK_RECURRENT,
}
PythonForward = TypedDict(
    "PythonForward", {"name": str, "class": str, "reason": str, "source": str | None}
)


def compiler_of(parts: Parts) -> Compiler:
    if not isinstance(parts.builder, Compiler):
        raise ModelError("inspect() got a converted model. Pass it the float or the prepared one.")
    return parts.builder


def collect(parts: Parts) -> tuple[list[Row], list[PythonForward]]:
    """The ops, and the forwards that stay Python."""
    collector = _Collector(parts)
    collector.add_region(parts.regions[""], [], None)
    for path in collector.example_run.called if collector.example_run else ():
        if path not in collector.visited:
            collector.add_region(parts.regions[path], [], None)
    for path in collector.example_run.direct_weights if collector.example_run else ():
        collector.add_weight(parts.weights.by_path[path], None, None)
    return list(collector.rows.values()), collector.forwards


class _Collector:
    def __init__(self, parts: Parts) -> None:
        self.parts, self.regions, self.compiler = parts, parts.regions, compiler_of(parts)
        self.example_run: ExampleRun | None = self.compiler.example_run
        self.rows: dict[str, Row] = {}
        self.forwards: list[PythonForward] = []
        self.visited: set[str] = set()
        self.added: set[str] = set()  # the weights that Python code uses

    def add(self, row: Row, source: str | None) -> None:
        row.source = row.source or source or self.compiler.call_site
        self.rows.setdefault(row.name, row)

    def add_region(self, region: Region, inputs: list[str], source: str | None) -> str | None:
        """Returns the name of its last row."""
        self.visited.add(region.path)
        variants = [v for v in region.variants if not v.guards.are_for_training()]
        refusal = region.refusal
        if self.example_run and region.path in self.example_run.ran_python:
            refusal = refusal or next(
                (v.refusal for v in variants if v.refusal), Refusal.of(RefusalCode.EXTRA_ARGUMENTS)
            )
        if refusal:
            return self._add_python(region.module, region.path, refusal, inputs, source)
        renamed: dict[str, str | None] = {}
        for row in (row for variant in variants for row in variant.rows):
            if row.name not in renamed:
                fed_by = [name for i in row.inputs if (name := renamed.get(i, i))] or inputs
                renamed[row.name] = self._add_row(dataclasses.replace(row, inputs=fed_by), source)
        return renamed[variants[0].rows[-1].name] if variants and variants[0].rows else None

    def _add_row(self, row: Row, source: str | None) -> str | None:
        if row.code is not ReasonCode.PYTHON_CALL:
            self.add(row, source)
            return row.name
        path, source = self._module_path(row.name), row.source or source
        if path in self.regions:
            return self.add_region(self.regions[path], row.inputs, source)
        refusal = self.compiler.exclusions.python.get(path)
        if refusal:
            root = self.parts.root
            return self._add_python(root.get_submodule(path), path, refusal, row.inputs, source)
        row.explain(Reason.of(ReasonCode.OPAQUE_CALL))
        row.macs = self.example_run.other_macs[row.name] if self.example_run else None
        self.add(row, source)
        for weight in filter(None, map(self.parts.weights.by_path.get, row.passed_weights)):
            if weight.is_declared or (
                self.example_run and weight.path in self.example_run.direct_weights
            ):
                self.add_weight(weight, row.name, source)
        return row.name

    def _module_path(self, name: str) -> str:
        """A module's own name may hold a colon, like the number of a repeated call."""
        is_path = name in self.regions or name in self.compiler.exclusions.python
        return name if is_path else name.rpartition(":")[0] or name

    def _add_python(
        self, module: nn.Module, path: str, refusal: Refusal, inputs: list[str], source: str | None
    ) -> str:
        name, source = join(path, "forward"), refusal.source or source
        stock = [why for cls, why in _STOCK_PYTHON.items() if isinstance(module, cls)]
        reason = Reason.of(ReasonCode.PYTHON_FORWARD, reason=refusal.reason)
        if leaves.is_stock(module) and refusal.code is not RefusalCode.KEEP_PYTHON:
            reason = Reason.of(next(iter(stock), ReasonCode.STOCK_PYTHON))
        if not (stock and leaves.is_stock(module)) and name not in self.rows:
            self.forwards.append(
                {
                    "name": path,
                    "class": type(module).__name__,
                    "reason": refusal.reason,
                    "source": source,
                }
            )
        row = Row(name, type(module).__name__, "float", source=source, inputs=inputs)
        row.explain(reason)
        row.macs = self.example_run.other_macs[path] if self.example_run else None
        self.add(row, source)
        for weight in self.regions[path].weights if path in self.regions else ():
            is_read = self.example_run and weight.path in self.example_run.direct_weights
            if weight.owner is module and (is_read or weight.is_declared):
                self.add_weight(weight, name, source)
        self._add_children(module, path, name, source)
        return name

    def _add_children(self, module: nn.Module, path: str, caller: str, source: str | None) -> None:
        for child_name, child in module.named_children():
            region = self.regions.get(child_path := join(path, child_name))
            if region is None or self._is_bypassed(region):
                self._add_children(child, child_path, caller, source)
                for weight in region.weights if region and self.example_run else ():
                    if weight.owner is child and weight.path in self.example_run.direct_weights:  # type: ignore[union-attr]
                        self.add_weight(weight, caller, source)
            elif child_path not in self.visited:
                self.add_region(region, [caller], source)

    def _is_bypassed(self, region: Region) -> bool:
        """On the example, Python code used its parts and did not call it."""
        if self.example_run is None or region.path in self.example_run.called:
            return False
        used = (*self.example_run.called, *self.example_run.direct_weights)
        return any(path.startswith(f"{region.path}.") for path in used)

    def add_weight(self, weight: Weight, caller: str | None, source: str | None) -> None:
        seen = self.example_run.direct_weights.get(weight.path) if self.example_run else None
        is_attention = isinstance(weight.owner, nn.MultiheadAttention)
        layout = seen or (weight.default_layout() if is_attention else None)
        has_quantizer = self.parts.store.quantizer(f"{weight.name}.input") is not None
        integer_kinds = self.parts.interception.integer_kinds
        is_integer = bool(layout and layout.kind in integer_kinds and has_quantizer)
        reason = None if is_integer else Reason.of(ReasonCode.WEIGHTS_ONLY)
        if not (self.example_run or is_attention or isinstance(weight.owner, nn.RNNBase)):
            reason = Reason.of(ReasonCode.UNKNOWN_USE)
        row = Row(weight.name, layout.kind if layout else "weight", "quantized")
        row.explain(reason)
        row.inputs, row.integer_kernel = [caller] if caller else [], is_integer
        if is_integer and layout:
            ends = ["input"] if integer_kinds[layout.kind] else ["input", "output"]
            row.quantizers = [f"{weight.name}.{end}" for end in ends]
        row.weight, row.weight_bits = weight.path, weight.format.bits
        row.weight_count = weight.tensor().numel()  # type: ignore[union-attr]
        row.macs = self.example_run.weight_macs[weight.path] if self.example_run else None
        if weight.name in self.rows and row.macs and weight.path not in self.added:
            row.name = join(weight.name, "direct")
        self.added.add(weight.path)
        self.add(row, source)
