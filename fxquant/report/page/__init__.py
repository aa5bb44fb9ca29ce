"""A report as one HTML page, which loads nothing. The files beside this one are inlined."""

import json
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fxquant.analysis.comparison import Comparison
from fxquant.ir.rows import Row
from fxquant.report import float_work, formats
from fxquant.report.overview import cost_of, summary_lines
from fxquant.report.summary import Summary
from fxquant.report.timing.clock import Timing
from fxquant.report.wording import file_and_line, tally
from fxquant.tuning.outcome import Outcome, figures, step_cells

_SCRIPTS = ("elements.js", "folding.js", "rows.js", "views.js", "overview.js", "page.js")
_SHOWN = (
    *("name", "op", "status", "pattern", "inputs", "group", "island", "quantizers", "weight"),
    *("weight_count", "macs", "shape", "boundary_elements", "advice", "ran"),
)
_TITLES = {"profile": "Where a QAT step's time goes", "benchmark": "Speed on this machine"}
# A folder's name may hold single spaces between its words.
_FOLDERS = re.compile(
    r"(?<![\w.<])(?:[A-Za-z]:)?[\\/]+(?:[^\s\\/:'\",]+(?: [^\s\\/:'\",]+)*[\\/]+)+"
)


def render(
    summary: Summary,
    rows: list[Row],
    comparison: Comparison | None = None,
    outcome: Outcome | None = None,
    timings: Sequence[Timing] = (),
) -> str:
    reasons = summary.get("float_reasons", [])  # a stored report may lack them
    ranks = {each["reason"]: rank for rank, each in enumerate(reasons)}
    report = {
        "title": _private(f"{summary['model']} on {summary['target']}"),
        "lines": [(label, _private(text)) for label, text in summary_lines(summary)],
        "reasons": [
            [_private(each["reason"]), tally(each["ops"]), cost_of(each), each["advice"]]
            for each in reasons
        ],
        "ops": [_op(row, ranks) for row in rows],
        "comparison": comparison and _finite(comparison.to_dict()),
        "tables": [*map(_repairs, filter(None, [outcome])), *map(_measured, timings)],
    }
    # Escaped so that no name can end the script element. The scripts set text, never markup.
    data = json.dumps(report, allow_nan=False).replace("<", "\\u003c").replace("&", "\\u0026")
    parts = {"STYLE": _text("page.css"), "SCRIPT": "".join(map(_text, _SCRIPTS)), "REPORT": data}
    return re.sub(r"__([A-Z]+)__", lambda found: parts[found[1]], _text("page.html"))


def _text(name: str) -> str:
    return Path(__file__).with_name(name).read_text("utf-8")


def _private(sentence: str) -> str:
    """Without the folders of any file that it names, since a page is sent on."""
    return _FOLDERS.sub("", sentence)


def _op(row: Row, ranks: dict[str, int]) -> dict[str, Any]:
    fields = {name: getattr(row, name) for name in _SHOWN} | {
        "reason": row.reason and _private(row.reason),
        "rank": ranks.get(row.reason or "") if float_work.computes_in_float(row) else None,
        "source": file_and_line(row.source) or None,
        "format": formats.name_for(row),
        "tag": formats.tag_for(row),
    }
    return {name: value for name, value in fields.items() if value is not None}


def _finite(value: Any) -> Any:
    """JSON has no other numbers."""
    if isinstance(value, dict):
        return {key: _finite(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _repairs(outcome: Outcome) -> dict[str, Any]:
    verdict = {None: "", True: "Goal met. ", False: "Goal not met. "}[outcome.goal_met]
    return {
        "title": "What quantize did",
        "verdict": f"{verdict}{figures(outcome)}.",
        "header": ["step", "SQNR (dB)", "metric", "changed"],
        "rows": list(map(step_cells, outcome.steps)),
    }


def _measured(timing: Timing) -> dict[str, Any]:
    header, rows = timing.table()
    return {
        "title": _TITLES[timing.key],
        "verdict": _private(timing.verdict),
        "header": header,
        "rows": [[_private(cell) for cell in row] for row in rows],
    }
