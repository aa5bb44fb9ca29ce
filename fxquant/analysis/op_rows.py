"""Joins the rows of each graph, and of each Python forward, into one list."""

import dataclasses
from typing import Any

from torch import nn

from fxquant.errors import ModelError
from fxquant.plan.data import Row
from fxquant.preparation.compiler import Compiler
from fxquant.preparation.example_run import ExampleRun
from fxquant.prepared.region import EXTRA_ARGUMENTS, Region
from fxquant.prepared.store import Store
from fxquant.prepared.weights import Weight
from fxquant.trace import leaves
from fxquant.trace.attributes import join
from fxquant.trace.recorder import Refusal

# Stock layers that are Python by design: their weights are quantized as they are used.
_STOCK_PYTHON = {
    nn.MultiheadAttention: "its scores and softmax are computed in float",
    nn.RNNBase: "no target has an int8 recurrent kernel; its weights are integers",
    nn.RNNCellBase: "no target has an int8 recurrent kernel; its weights are integers",
}


def compiler_of(store: Store) -> Compiler:
    compiler = store.regions[""].builder
    if not isinstance(compiler, Compiler):
        raise ModelError("inspect() got a converted model. Pass it the float or the prepared one.")
    return compiler


def collect(store: Store) -> tuple[list[Row], list[dict[str, Any]]]:
    """The ops, and the forwards that stay Python."""
    collector = _Collector(store)
    collector.add_region(store.regions[""], [], None)
    for path in collector.example_run.called if collector.example_run else ():
        if path not in collector.visited:
            collector.add_region(store.regions[path], [], None)
    for path in collector.example_run.direct_weights if collector.example_run else ():
        collector.add_weight(store.weights[path], None, None)
    return list(collector.rows.values()), collector.forwards


class _Collector:
    def __init__(self, store: Store) -> None:
        self.store, self.compiler = store, compiler_of(store)
        self.example_run: ExampleRun | None = self.compiler.example_run
        self.rows: dict[str, Row] = {}
        self.forwards: list[dict[str, Any]] = []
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
            refusal = refusal or next((v.refusal for v in variants if v.refusal), EXTRA_ARGUMENTS)
        if refusal:
            return self._add_python(region.module, region.path, refusal, inputs, source)
        renamed: dict[str, str | None] = {}
        for row in (row for variant in variants for row in variant.rows):
            if row.name not in renamed:
                fed_by = [name for i in row.inputs if (name := renamed.get(i, i))] or inputs
                renamed[row.name] = self._add_row(dataclasses.replace(row, inputs=fed_by), source)
        return renamed[variants[0].rows[-1].name] if variants and variants[0].rows else None

    def _add_row(self, row: Row, source: str | None) -> str | None:
        if row.reason != "runs as Python":
            self.add(row, source)
            return row.name
        path, source = row.name.partition(":")[0], row.source or source
        if path in self.store.regions:
            return self.add_region(self.store.regions[path], row.inputs, source)
        refusal = self.compiler.exclusions.python.get(path)
        if refusal:
            root = self.store.regions[""].module
            return self._add_python(root.get_submodule(path), path, refusal, row.inputs, source)
        row.reason = "runs as Python: it has hooks, is scripted or is wrapped by torch.fx.wrap"
        row.macs = self.example_run.other_macs[row.name] if self.example_run else None
        self.add(row, source)
        for weight in filter(None, map(self.store.weights.get, row.passed_weights)):
            if weight.is_declared or (
                self.example_run and weight.path in self.example_run.direct_weights
            ):
                self.add_weight(weight, row.name, source)
        return row.name

    def _add_python(
        self, module: nn.Module, path: str, refusal: Refusal, inputs: list[str], source: str | None
    ) -> str:
        name, source = join(path, "forward"), refusal.source or source
        stock = [why for cls, why in _STOCK_PYTHON.items() if isinstance(module, cls)]
        reason = f"stays Python, as it {refusal.reason}; its own ops are float"
        if leaves.is_stock(module) and "keep_python" not in refusal.reason:
            reason = next(iter(stock), "a stock layer that stays Python; its own ops are float")
        if not (stock and leaves.is_stock(module)) and name not in self.rows:
            self.forwards.append(
                {
                    "name": path,
                    "class": type(module).__name__,
                    "reason": refusal.reason,
                    "source": source,
                }
            )
        row = Row(name, type(module).__name__, "float", None, reason, source, inputs)
        row.macs = self.example_run.other_macs[path] if self.example_run else None
        self.add(row, source)
        for weight in self.store.regions[path].weights if path in self.store.regions else ():
            is_read = self.example_run and weight.path in self.example_run.direct_weights
            if weight.owner is module and (is_read or weight.is_declared):
                self.add_weight(weight, name, source)
        self._add_children(module, path, name, source)
        return name

    def _add_children(self, module: nn.Module, path: str, caller: str, source: str | None) -> None:
        for child_name, child in module.named_children():
            region = self.store.regions.get(child_path := join(path, child_name))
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
        has_quantizer = self.store.find("quantize", f"{weight.name}.input") is not None
        is_integer = bool(layout and layout.kind in self.store.integer_kinds and has_quantizer)
        reason = None if is_integer else "weights only"
        if not (self.example_run or is_attention or isinstance(weight.owner, nn.RNNBase)):
            reason = "used by Python code: example_inputs would show in which op"
        row = Row(weight.name, layout.kind if layout else "weight", "quantized", None, reason)
        row.inputs, row.integer_kernel = [caller] if caller else [], is_integer
        if is_integer and layout:
            ends = ["input"] + ["output"] * (not self.store.integer_kinds[layout.kind])
            row.quantizers = [f"{weight.name}.{end}" for end in ends]
        row.weight, row.weight_bits = weight.path, weight.format.bits
        row.weight_count = weight.tensor().numel()  # type: ignore[union-attr]
        row.macs = self.example_run.weight_macs[weight.path] if self.example_run else None
        if weight.name in self.rows and row.macs and weight.path not in self.added:
            row.name = join(weight.name, "direct")
        self.added.add(weight.path)
        self.add(row, source)
