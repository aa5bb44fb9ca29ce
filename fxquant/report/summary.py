"""The figures at the top of a report."""

from collections import Counter, defaultdict
from typing import Any

from torch import Tensor

from fxquant.analysis.op_rows import compiler_of
from fxquant.plan.data import Row
from fxquant.prepared.root import root_of
from fxquant.prepared.store import STORE, Store


def summarize(
    store: Store, rows: list[Row], forwards: list[dict[str, Any]], export_problem: str | None
) -> dict[str, Any]:
    compiler, root = compiler_of(store), root_of(store)
    weights = {
        row.weight: row for row in sorted(rows, key=lambda r: bool(r.weight_bits)) if row.weight
    }
    rounded = [row for row in weights.values() if row.weight_bits]
    state = {
        id(t): t
        for k, t in root.state_dict(keep_vars=True).items()
        if not k.startswith(f"{STORE}.")
    }
    float_bytes = sum(t.numel() * t.element_size() for t in state.values() if isinstance(t, Tensor))
    width = next((p.element_size() for p in root.parameters()), 4)
    tied = {id(w.tensor()): path for path, w in store.weights.items() if path in weights}
    saved = sum(
        row.weight_count * (width - (0.5 if (row.weight_bits or 8) <= 4 else 1))
        for row in rounded
        if row.weight in tied.values() or row.weight not in store.weights
    )
    summary = {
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
        "quantized_bytes": int(float_bytes - saved),
        "export_problem": export_problem,
        "notes": list(compiler.notes),
    }
    return summary | {"next_steps": _next_steps(summary, rows)}


def _share(part: int, whole: int) -> float:
    return part / whole if whole else 0.0


def _mac_share(rows: list[Row]) -> float:
    macs = [(row.macs or 0, row.integer_kernel) for row in rows]
    return _share(sum(count for count, is_integer in macs if is_integer), sum(c for c, _ in macs))


def _islands(rows: list[Row], measured: bool) -> list[dict[str, Any]]:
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


def _next_steps(summary: dict[str, Any], rows: list[Row]) -> list[str]:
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
