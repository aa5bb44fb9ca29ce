"""A summary as labelled lines, which the terminal and the page both show."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from fxquant.report import formats
from fxquant.report.float_work import FloatReason
from fxquant.report.summary import Runtime, Summary
from fxquant.report.wording import count, file_and_line, percent, size, tally
from fxquant.util.lists import LISTED, some

Line = tuple[str, str]


def integers_of(summary: Summary) -> str:
    """Their name is int8 only if all have that width."""
    uses = summary.get("formats", [])  # a stored report may lack this, and some others below
    widths = {bits for use in uses for bits in (use["weight_bits"], use["activation_bits"]) if bits}
    return "int8" if widths <= {8} else "integers"


def summary_lines(summary: Summary) -> list[Line]:
    macs, share, kind = summary["macs"], summary["int8_mac_share"], integers_of(summary)
    compute = "unknown"
    if macs is not None and share is not None:
        compute = f"{percent(share)} of {count(macs)} multiply-accumulates"
    uses = [f"{use['layers']} x {formats.name_of(use)}" for use in summary.get("formats", [])]
    sizes = size(summary["float_bytes"]), size(summary["quantized_bytes"])
    forwards = summary["python_forwards"]
    return [
        (f"Compute in {kind}", compute),
        (
            f"Weights in {kind}",
            f"{percent(summary['int8_weight_share'])} of {count(summary['weights'])}",
        ),
        *_listed("Layers", uses),
        ("Size", "{} in float, about {} quantized".format(*sizes)),
        ("Ops", ", ".join(f"{number} {status}" for status, number in summary["ops"].items())),
        ("Fusions", tally(summary["fusions"]) or "none"),
        *_island_lines(summary),
        *_runtime_lines(summary.get("runtime"), kind),
        ("Python forwards", str(len(forwards) or "none")),
        *_listed("", _grouped_breaks(forwards)),
        *(("Note", note) for note in summary["notes"]),
        *(("" if index else "Next", step) for index, step in enumerate(summary["next_steps"])),
    ]


def cost_of(group: FloatReason) -> str:
    figures = (
        (group["macs"], "multiply-accumulates"),
        (group["elements"], "values written"),
        (group["boundary_elements"], "converted"),
    )
    return ", ".join(f"{count(number)} {unit}" for number, unit in figures if number)


def _listed(label: str, texts: list[str]) -> list[Line]:
    if len(texts) > LISTED + 1:
        texts = [*texts[:LISTED], f"and {len(texts) - LISTED} more, which --json lists"]
    return [("" if index else label, text) for index, text in enumerate(texts)]


def _island_lines(summary: Summary) -> Iterator[Line]:
    islands = summary["islands"]
    kinds = Counter(op for island in islands for op in island["ops"])
    yield "Float islands", f"{len(islands)} ({tally(kinds)})" if islands else "none"
    if crossing := sum(island["boundary_elements"] or 0 for island in islands):
        yield "Their boundaries", f"convert {count(crossing)} elements on each run"


def _grouped_breaks(forwards: list[Any]) -> list[str]:
    texts = (_break_text(f["class"], each) for f in forwards for each in f.get("breaks") or [f])
    return [f"{number} x {text}" for text, number in Counter(texts).most_common()]


def _break_text(class_name: str, entry: Mapping[str, Any]) -> str:
    text = f"{class_name}: {entry['reason']}"
    text += f" ({file_and_line(entry['source'])})" if entry["source"] else ""
    text += f": {entry['cost']}" if "cost" in entry else ""
    return f"{text}. {entry['advice']}" if "advice" in entry else text


def _runtime_lines(runtime: Runtime | None, kind: str) -> Iterator[Line]:
    if runtime is None:
        return
    yield f"Executed in {kind}", f"{percent(runtime['int8_mac_share'])}, in {runtime['name']}"
    for label, is_integer in (("Integer kernels", True), ("Other kernels", False)):
        found = {k["type"]: k["count"] for k in runtime["kernels"] if k["integer"] == is_integer}
        yield label, tally(found) or "none"
    yield "Float against the plan", some(runtime["float_ops"]) or "none"
