"""``inspect``: shows the plan that ``auto_prepare`` carries out."""

import html
import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from torch import nn

from fxquant.analysis.comparison import Comparison
from fxquant.analysis.measuring import measure
from fxquant.analysis.op_rows import compiler_of, list_ops
from fxquant.errors import FallbackWarning
from fxquant.ir.rows import Row
from fxquant.match.patterns import Pattern
from fxquant.preparation.prepare import auto_prepare
from fxquant.prepared.parts import Parts, parts_of
from fxquant.prepared.root import Root
from fxquant.report import float_work, formats, islands, page, terminal
from fxquant.report.exportability import Trial, try_export
from fxquant.report.summary import Summary, summarize
from fxquant.spec.config import Config
from fxquant.spec.targets import Target
from fxquant.stored import Stored
from fxquant.tuning.outcome import Outcome
from fxquant.util import files, warning_filters
from fxquant.util.copying import structural_copy
from fxquant.util.modes import set_mode
from fxquant.util.terminal import as_text
from fxquant.util.values import Arguments

SCHEMA = 1


@dataclass
class Report(Stored):
    """What ``inspect`` has found. It prints as tables, and raises nothing.

    Args:
        summary: The figures for the whole model, as docs/inspect.md lists them.
        ops: A row for each op, with the fields that are listed there.

    Example:
        >>> import torch, fxquant
        >>> fxquant.inspect(torch.nn.Linear(4, 2), torch.ones(1, 4)).summary["macs"]
        8
    """

    summary: Summary
    ops: list[Row]

    def to_dict(self) -> dict[str, Any]:
        """The same as plain data, ready for JSON."""
        ops = [row.to_json() for row in self.ops]
        return {"schema": SCHEMA, "summary": self.summary, "ops": ops}

    def to_html(
        self,
        path: str | os.PathLike[str] | None = None,
        comparison: Comparison | None = None,
        *,
        outcome: Outcome | None = None,
    ) -> str:
        """Return the report as one self-contained page.

        Args:
            path: Also write it there.
            comparison: Add what ``compare`` has found.
            outcome: Add what ``quantize`` has repaired.

        Raises:
            OSError: The file cannot be written. An earlier one is then as it was.
        """
        text = page.render(self.summary, self.ops, comparison, outcome)
        if path is not None:
            files.write_text(path, text)
        return text

    def __str__(self) -> str:
        return as_text(terminal.whole(self.summary, self.ops, expand=False))

    __repr__ = __str__

    def _repr_html_(self) -> str:
        source = html.escape(self.to_html())
        style = "width:100%;height:720px;border:0"
        return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{source}"></iframe>'


def inspect(
    model: nn.Module,
    example_inputs: Any = None,
    target: str | os.PathLike[str] | Target = "onnxruntime",
    config: Config | str | os.PathLike[str] | None = None,
    patterns: Iterable[Pattern] = (),
    *,
    check_export: bool = False,
) -> Report:
    """Report what is quantized in eval mode, and why the rest is not.

    Args:
        model: A float model; or a prepared one, which keeps its own target, config and patterns.
        example_inputs: With it, the report counts multiply-accumulates.
        target: As for ``auto_prepare``.
        config: As for ``auto_prepare``.
        patterns: As for ``auto_prepare``.
        check_export: Also export a copy on the example, and report the kernels that the target's
            runtime chooses. A copy that has no ranges yet is calibrated on the example.

    Raises:
        Error: Whatever ``auto_prepare`` raises, and ``ModelError`` for a converted model.

    Example:
        >>> import torch, fxquant
        >>> model = torch.nn.Sequential(torch.nn.Linear(4, 2), torch.nn.Tanh())
        >>> [(op.op, op.status) for op in fxquant.inspect(model).ops]
        [('linear', 'quantized'), ('tanh', 'float')]
    """
    if not isinstance(model, Root):
        model = auto_prepare(model, example_inputs, target, config, patterns)
    return report_on(model, example_inputs, loads_runtime=check_export)


def report_on(
    prepared: nn.Module, example_inputs: Any, loads_runtime: bool, tries_python: bool = False
) -> Report:
    """``tries_python`` has the exporter try any Python forward, which needs no runtime."""
    original = parts_of(prepared, "inspect")
    original.follow_changes()
    compiler_of(original)
    example = None if example_inputs is None else Arguments.of(example_inputs)
    with warning_filters.ignored(FallbackWarning):  # the report shows each fallback
        parts = _in_eval_mode(original.root, will_run=example is not None)
        listing = list_ops(parts, measure(parts, example) if example else None)
        trial = Trial()
        if example and (loads_runtime or (tries_python and listing.forwards)):
            trial = try_export(original.root, example, loads_runtime)
    formats.mark(listing.rows, parts)
    islands.mark(listing.rows, is_measured=listing.macs is not None)
    float_work.advise(listing.rows)
    summary = summarize(parts, listing, trial.problem, trial.kernels)
    summary["notes"] += trial.notes
    if loads_runtime and example is None:
        summary["notes"].append("The export was not checked, as that needs example inputs.")
    return Report(summary, listing.rows)


def _in_eval_mode(root: nn.Module, will_run: bool) -> Parts:
    """A copy that has only the graphs which fit the model as it is now, as ``convert`` would."""
    is_training = any(module.training for module in root.modules())
    copy = structural_copy(root, clone=will_run or is_training)  # a train() may change weights
    parts = parts_of(set_mode(copy, False) if is_training else copy, "inspect")
    for region in parts.regions.values():
        if region.variants:
            region.variants = [v for v in region.variants if v.guards.fit_model()]
            if not region.variants:
                region.usual_variant()
    return parts
