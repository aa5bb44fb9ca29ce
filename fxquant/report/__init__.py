"""``inspect``: shows the plan that ``auto_prepare`` carries out."""

import dataclasses
import html
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from fxquant.analysis.op_rows import collect
from fxquant.match.patterns import Pattern
from fxquant.plan.data import Row
from fxquant.preparation.prepare import auto_prepare
from fxquant.prepared.root import Root, store_of
from fxquant.report import page, terminal
from fxquant.report.exportability import export_problem
from fxquant.report.summary import summarize
from fxquant.spec.config import Config
from fxquant.spec.targets import Target
from fxquant.util.terminal import as_text

SCHEMA = 1


@dataclass
class Report:
    summary: dict[str, Any]
    ops: list[Row]

    def to_dict(self) -> dict[str, Any]:
        ops = [
            dataclasses.asdict(row) | {"shape": row.shape and list(row.shape)} for row in self.ops
        ]
        return {"schema": SCHEMA, "summary": self.summary, "ops": ops}

    def to_html(self, path: str | os.PathLike[str] | None = None, comparison: Any = None) -> str:
        """One self-contained page. ``comparison`` adds what ``fxquant.compare`` has found."""
        text = page.render(self.to_dict() | {"comparison": comparison and comparison.to_dict()})
        if path is not None:
            Path(path).write_text(text, encoding="utf-8")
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

    ``model`` is a float model, or a prepared one, which keeps its own target and config.
    ``check_export`` tries the example on the exporter if any forward stays Python.
    """
    if not isinstance(model, Root):
        model = auto_prepare(model, example_inputs, target, config, patterns)
    store = store_of(model, "inspect")
    rows, forwards = collect(store)
    problem = None
    if check_export and forwards and example_inputs is not None:
        problem = export_problem(model, example_inputs)
    return Report(summarize(store, rows, forwards, problem), rows)
