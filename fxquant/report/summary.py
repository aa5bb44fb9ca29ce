"""The figures at the top of a report."""

from collections import Counter, defaultdict
from typing import TypedDict

from fxquant.analysis.op_rows import PythonForward, compiler_of
from fxquant.analysis.size import stored_bytes, weight_rows
from fxquant.ir.rows import Row
from fxquant.prepared.parts import Parts


class Island(TypedDict):
    first: str
    ops: list[str]
    boundary_elements: int | None


class Summary(TypedDict):
    """docs/inspect.md says what each field means."""

    model: str
    target: str
    ops: dict[str, int]
    macs: int | None
    int8_mac_share: float | None
    int8_layer_mac_share: float | None
    weights: int
    int8_weight_share: float
    fusions: dict[str, int]
    islands: list[Island]
    python_forwards: list[PythonForward]
    float_bytes: int
    quantized_bytes: int
    export_problem: str | None
    notes: list[str]
    next_steps: list[str]


def summarize(
    parts: Parts, rows: list[Row], forwards: list[PythonForward], export_problem: str | None
) -> Summary:
    compiler, root = compiler_of(parts), parts.root
    weights, (float_bytes, quantized_bytes) = weight_rows(rows), stored_bytes(parts, rows)
    rounded = [row for row in weights.values() if row.weight_bits]
    summary: Summary = {
        "model": type(root).__name__,
        "target": compiler.context.target.name,
        "ops": {
            s: sum(row.status == s for row in rows) for s in ("quantized", "passthrough", "float")
        },
        "macs": sum(row.macs or 0 for row in rows) if compiler.example_run else None,
        "int8_mac_share": _mac_share(rows) if compiler.example_run else None,
        "int8_layer_mac_share": _mac_share([r for r in rows if r.weight])
        if compiler.example_run
        else None,
        "weights": sum(row.weight_count for row in weights.values()),
        "int8_weight_share": _share(
            sum(r.weight_count for r in rounded), sum(r.weight_count for r in weights.values())
        ),
        "fusions": dict(
            Counter(r.pattern for r in rows if r.pattern and r.group in (None, r.name))
        ),
        "islands": _islands(rows, measured=compiler.example_run is not None),
        "python_forwards": forwards,
        "float_bytes": float_bytes,
        "quantized_bytes": quantized_bytes,
        "export_problem": export_problem,
        "notes": list(compiler.notes),
        "next_steps": [],
    }
    summary["next_steps"] = _next_steps(summary, rows)
    return summary


def _share(part: int, whole: int) -> float:
    return part / whole if whole else 0.0


def _mac_share(rows: list[Row]) -> float:
    macs = [(row.macs or 0, row.integer_kernel) for row in rows]
    return _share(sum(count for count, is_integer in macs if is_integer), sum(c for c, _ in macs))


def _islands(rows: list[Row], measured: bool) -> list[Island]:
    members = defaultdict(list)
    for row in rows:
        if row.island:
            members[row.island].append(row)
    return [
        {
            "first": first,
            "ops": [row.op for row in island if row.status == "float"],
            "boundary_elements": sum(row.boundary_elements for row in island) if measured else None,
        }
        for first, island in members.items()
    ]


def _next_steps(summary: Summary, rows: list[Row]) -> list[str]:
    steps = []
    if summary["export_problem"]:
        steps.append(f"Before you train: {summary['export_problem']}")
    if summary["macs"] is None:
        steps.append(
            "Give example inputs (--input 1x3x224x224) to count the work and verify the graph."
        )
    costly = max(
        (row for row in rows if not row.integer_kernel), key=lambda r: r.macs or 0, default=None
    )
    if costly and (costly.macs or 0) > 0.05 * (summary["macs"] or 0):
        steps.append(f"Most of the float work is in {costly.name}: {costly.reason}.")
    steps.append("Calibrate or train what auto_prepare returns, then convert and export.")
    return steps
