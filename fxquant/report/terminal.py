"""A report as tables. What comes from the model is ``Text``, never markup."""

import os
import re
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from fxquant.ir.rows import Row
from fxquant.report.summary import Runtime, Summary
from fxquant.util.terminal import plain, table

_STYLES = {"quantized": "green", "passthrough": "cyan", "float": "yellow"}
_LISTED = 4  # entries of a list that the summary shows


def whole(summary: Summary, rows: list[Row], expand: bool) -> RenderableType:
    title = plain(f"{summary['model']} on {summary['target']}", "bold")
    lines = [(plain(label, "bold"), value) for label, value in summary_lines(summary)]
    return Group(title, table(("", ""), lines), Text(), _ops(rows, expand))


def summary_lines(summary: Summary) -> list[tuple[str, str]]:
    macs, islands, forwards = summary["macs"], summary["islands"], summary["python_forwards"]
    crossing = sum(island["boundary_elements"] or 0 for island in islands)
    kinds = Counter(op for island in islands for op in island["ops"])
    lines = [
        (
            "Compute in int8",
            "unknown"
            if macs is None
            else f"{summary['int8_mac_share']:.1%} of {_count(macs)} multiply-accumulates",
        ),
        ("Weights in int8", f"{summary['int8_weight_share']:.1%} of {_count(summary['weights'])}"),
        (
            "Size",
            f"{summary['float_bytes'] / 1e6:.3g} MB in float, about "
            f"{summary['quantized_bytes'] / 1e6:.3g} MB quantized",
        ),
        ("Ops", ", ".join(f"{count} {status}" for status, count in summary["ops"].items())),
        ("Fusions", _tally(Counter(summary["fusions"])) or "none"),
        ("Float islands", f"{len(islands)} ({_tally(kinds)})" if islands else "none"),
    ]
    if crossing:
        lines.append(("Their boundaries", f"convert {_count(crossing)} elements on each run"))
    if runtime := summary.get("runtime"):  # a stored report may lack it
        lines += _runtime_lines(runtime)
    grouped = Counter(line for forward in forwards for line in _break_lines(forward))
    lines.append(("Python forwards", str(len(forwards) or "none")))
    lines += [("", f"{count} x {text}") for text, count in grouped.most_common(_LISTED)]
    lines += [("Note", note) for note in summary["notes"]]
    return lines + [("" if i else "Next", step) for i, step in enumerate(summary["next_steps"])]


def _break_lines(forward: Mapping[str, Any]) -> Iterator[str]:
    for each in forward.get("breaks") or [forward]:  # a stored report may lack them
        cost = f": {each['cost']}" if "cost" in each else ""
        yield f"{forward['class']}: {each['reason']} ({short(each['source'])}){cost}"


def _runtime_lines(runtime: Runtime) -> list[tuple[str, str]]:
    def kernels(is_integer: bool) -> str:
        found = (k for k in runtime["kernels"] if k["integer"] == is_integer)
        return _tally(Counter({k["type"]: k["count"] for k in found})) or "none"

    names = runtime["float_ops"]
    more = f" and {len(names) - _LISTED} more" if len(names) > _LISTED else ""
    return [
        ("Executed in int8", f"{runtime['int8_mac_share']:.1%}, in {runtime['name']}"),
        ("Integer kernels", kernels(True)),
        ("Other kernels", kernels(False)),
        ("Float against the plan", ", ".join(names[:_LISTED]) + more or "none"),
    ]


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
            else (_generic(row.name), row.op, row.status, row.pattern, row.reason, row.source)
        )
        blocks.setdefault(key, []).append(row)
    lines = []
    for first, *others in blocks.values():
        name = (
            f"{_merged([row.name for row in (first, *others)])} x{len(others) + 1}"
            if others
            else first.name
        )
        status = plain(first.status, _STYLES[first.status])
        lines.append((name, first.op, status, first.pattern, first.reason, short(first.source)))
    return table(("name", "op", "status", "pattern", "reason", "source"), lines)


def _generic(name: str) -> str:
    return re.sub(r"\d+", "*", name)


def _merged(names: list[str]) -> str:
    """The names as one, with a star for each number that differs."""
    columns = zip(*(re.split(r"(\d+)", name) for name in names), strict=False)
    return "".join(parts[0] if len(set(parts)) == 1 else "*" for parts in columns)


def _tally(counts: Counter[str]) -> str:
    shown = [f"{count} {name}" for name, count in counts.most_common(2 * _LISTED)]
    return ", ".join(shown + ["..."] * (len(counts) > len(shown)))


def _count(number: int) -> str:
    for limit, unit in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if number >= limit:
            return f"{number / limit:.1f} {unit}"
    return str(number)


def short(source: str | None) -> str:
    return os.path.basename(source or "")
