"""A report as tables. What comes from the model is ``Text``, never markup."""

import re
from collections.abc import Hashable, Sequence

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from fxquant.ir.rows import Row
from fxquant.report import wording
from fxquant.report.float_work import FloatReason
from fxquant.report.overview import cost_of, summary_lines
from fxquant.report.summary import Summary
from fxquant.util.terminal import plain, table

_STYLES = {"quantized": "green", "passthrough": "cyan", "float": "yellow"}


def whole(summary: Summary, rows: list[Row], expand: bool) -> RenderableType:
    title = plain(f"{summary['model']} on {summary['target']}", "bold")
    lines = [(plain(label, "bold"), value) for label, value in summary_lines(summary)]
    parts: list[RenderableType] = [title, table(("", ""), lines), Text()]
    if reasons := summary.get("float_reasons"):  # a stored report may lack them
        parts += [
            table(("in float", "why, at what cost, and what to do"), map(_why, reasons)),
            Text(),
        ]
    return Group(*parts, _ops(rows, expand))


def _why(group: FloatReason) -> tuple[str, Text]:
    cost, text = cost_of(group), plain(group["reason"] + ".", "bold")
    text.append(plain(f" {cost}." * bool(cost) + f" {group['advice']}"))
    return wording.tally(group["ops"]), text


def side_by_side(reports: Sequence[tuple[Summary, list[Row]]], expand: bool) -> RenderableType:
    names = [summary["target"] for summary, _ in reports]
    columns = [dict(summary_lines(summary)) for summary, _ in reports]
    labels = [
        k for k in dict.fromkeys(k for c in columns for k in c) if k not in ("", "Next", "Note")
    ]
    figures = table(
        ("", *names), ([plain(k, "bold"), *(c.get(k) for c in columns)] for k in labels)
    )
    by_name = [{row.name: row for row in rows} for _, rows in reports]
    lines: dict[Hashable, list[str | Text]] = {}
    for name, row in {name: row for rows in by_name for name, row in rows.items()}.items():
        cells = [rows[name].status if name in rows else "" for rows in by_name]
        patterns = [rows[name].pattern if name in rows else None for rows in by_name]
        if expand or len(set(zip(cells, patterns, strict=True))) > 1:
            shown = [
                plain(f"{c} ({p})" if p else c, _STYLES.get(c, ""))
                for c, p in zip(cells, patterns, strict=True)
            ]
            key = name if expand else (_generic(name), *cells, *patterns)
            lines.setdefault(key, [name if expand else _generic(name), row.op, *shown])
    if not lines:
        return Group(figures, Text("\nThe targets treat every op alike."))
    heading = Text("" if expand else "\nOps that the targets treat differently:")
    return Group(figures, heading, table(("name", "op", *names), lines.values()))


def _ops(rows: list[Row], expand: bool) -> Table:
    blocks: dict[Hashable, list[Row]] = {}
    for row in rows:
        key = (
            row.name
            if expand
            else (
                _generic(row.name),
                row.op,
                row.status,
                row.pattern,
                row.reason,
                row.source,
                row.ran,
            )
        )
        blocks.setdefault(key, []).append(row)
    lines = []
    for first, *others in blocks.values():
        name = (
            f"{_merged([row.name for row in (first, *others)])} x{len(others) + 1}"
            if others
            else first.name
        )
        status = plain(first.status + ", not run" * (first.ran is False), _STYLES[first.status])
        lines.append(
            (
                name,
                first.op,
                status,
                first.pattern,
                first.reason,
                wording.file_and_line(first.source),
            )
        )
    return table(("name", "op", "status", "pattern", "reason", "source"), lines)


def _generic(name: str) -> str:
    return re.sub(r"\d+", "*", name)


def _merged(names: list[str]) -> str:
    """The names as one, with a star for each number that differs."""
    columns = zip(*(re.split(r"(\d+)", name) for name in names), strict=False)
    return "".join(parts[0] if len(set(parts)) == 1 else "*" for parts in columns)
