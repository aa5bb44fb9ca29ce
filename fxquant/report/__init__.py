"""``inspect``: shows the plan that ``auto_prepare`` carries out."""

import html
import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from torch import nn

from fxquant.analysis.comparison import Comparison
from fxquant.analysis.op_rows import collect
from fxquant.ir.rows import Row
from fxquant.match.patterns import Pattern
from fxquant.preparation.prepare import auto_prepare
from fxquant.prepared.parts import parts_of
from fxquant.prepared.root import Root
from fxquant.report import page, terminal
from fxquant.report.exportability import export_problem
from fxquant.report.summary import Summary, summarize
from fxquant.spec.config import Config
from fxquant.spec.targets import Target
from fxquant.stored import Stored
from fxquant.util import files
from fxquant.util.terminal import as_text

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
        self, path: str | os.PathLike[str] | None = None, comparison: Comparison | None = None
    ) -> str:
        """Return the report as one self-contained page.

        Args:
            path: Also write it there.
            comparison: Add what ``compare`` has found.

        Raises:
            OSError: The file cannot be written. An earlier one is then as it was.
        """
        text = page.render(self.to_dict() | {"comparison": comparison and comparison.to_dict()})
        if path is not None:
            files.write_text(path, text)
        return text

    def __str__(self) -> str:
        return as_text(terminal.whole(self.summary, self.ops, expand=False))

    __repr__ = __str__

    def _repr_html_(self) -> str:
        source = html.escape(self.to_html())
        style = "width:100%;height:640px;border:0"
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
        check_export: Try the example on the exporter, if any forward stays Python.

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
    parts = parts_of(model, "inspect")
    rows, forwards = collect(parts)
    problem = None
    if check_export and forwards and example_inputs is not None:
        problem = export_problem(model, example_inputs)
    return Report(summarize(parts, rows, forwards, problem), rows)
