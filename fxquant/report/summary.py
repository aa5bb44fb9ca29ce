"""The figures at the top of a report."""

from collections import Counter, defaultdict
from typing import TypedDict

from fxquant.analysis.op_rows import Listing, PythonForward, compiler_of
from fxquant.analysis.size import count_weights, stored_bytes
from fxquant.deployment.execution import float_ops
from fxquant.deployment.protocol import Kernel
from fxquant.ir.rows import Row
from fxquant.layers.quantizer import Quantizer
from fxquant.prepared.parts import Parts
from fxquant.report import float_work, formats


class Island(TypedDict):
    first: str
    ops: list[str]
    boundary_elements: int | None


class KernelCount(TypedDict):
    type: str
    integer: bool
    count: int


class Runtime(TypedDict):
    """What the target's runtime executes."""

    name: str
    int8_mac_share: float
    kernels: list[KernelCount]
    float_ops: list[str]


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
    formats: list[formats.FormatUse]
    fusions: dict[str, int]
    float_reasons: list[float_work.FloatReason]
    islands: list[Island]
    python_forwards: list[PythonForward]
    float_bytes: int
    quantized_bytes: int
    export_problem: str | None
    runtime: Runtime | None
    notes: list[str]
    next_steps: list[str]


def summarize(
    parts: Parts, listing: Listing, export_problem: str | None, kernels: list[Kernel] | None
) -> Summary:
    compiler, root, rows, macs = compiler_of(parts), parts.root, listing.rows, listing.macs
    weights, rounded = count_weights(parts, listing)
    float_bytes, quantized_bytes = stored_bytes(parts, rows)
    layers = [row for row in rows if row.weight]
    layer_macs = sum(row.macs or 0 for row in layers)
    summary: Summary = {
        "model": type(root).__name__,
        "target": compiler.context.target.name,
        "ops": {
            s: sum(row.status == s for row in rows) for s in ("quantized", "passthrough", "float")
        },
        "macs": macs,
        "int8_mac_share": None if macs is None else _mac_share(rows, macs),
        "int8_layer_mac_share": None if macs is None else _mac_share(layers, layer_macs),
        "weights": weights,
        "int8_weight_share": _share(rounded, weights),
        "formats": formats.in_use(rows),
        "fusions": dict(
            Counter(r.pattern for r in rows if r.pattern and r.group in (None, r.name))
        ),
        "float_reasons": float_work.by_reason(rows, macs is not None),
        "islands": _islands(rows, measured=macs is not None),
        "python_forwards": listing.forwards,
        "float_bytes": float_bytes,
        "quantized_bytes": quantized_bytes,
        "export_problem": export_problem,
        "runtime": None if kernels is None else _runtime(parts.target.runtime, kernels, listing),
        "notes": list(compiler.notes),
        "next_steps": [],
    }
    summary["next_steps"] = [*_next_steps(summary, rows), _last_step(parts, rows)]
    return summary


def _share(part: int, whole: int) -> float:
    return part / whole if whole else 0.0


def _mac_share(rows: list[Row], total: int) -> float:
    return _share(sum(row.macs or 0 for row in rows if row.integer_kernel), total)


def _runtime(name: str, kernels: list[Kernel], listing: Listing) -> Runtime:
    in_float, counts = float_ops(kernels), Counter((k.type, k.is_integer) for k in kernels)
    # Only what a kernel is known to compute counts. A weight's use by Python code has its name.
    confirmed = {op for kernel in kernels for op in kernel.ops}.difference(in_float)
    rows = [row for row in listing.rows if confirmed & {row.name, row.name.removesuffix(".direct")}]
    return {
        "name": name,
        "int8_mac_share": _mac_share(rows, listing.macs or 0),
        "kernels": [
            {"type": kind, "integer": is_integer, "count": count}
            for (kind, is_integer), count in counts.most_common()
            if kind is not None
        ],
        "float_ops": in_float,
    }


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
    if summary["runtime"] and (names := summary["runtime"]["float_ops"]):
        steps.append(
            f"The runtime has no integer kernel for {names[0]} as it stands. "
            "Config(keep_float=[...]) spares such ops the rounding."
        )
    if summary["macs"] is None:
        steps.append(
            "Give example inputs (--input 1x3x224x224) to count the work and verify the graph."
        )
    in_float = [row for row in rows if not row.integer_kernel]
    costly = max(in_float, key=lambda row: row.macs or 0, default=None)
    if costly and (costly.macs or 0) > 0.05 * (summary["macs"] or 0):
        is_most = 2 * (costly.macs or 0) > sum(row.macs or 0 for row in in_float)
        part = "Most" if is_most else "The largest part"
        steps.append(f"{part} of the float work is in {costly.name}: {costly.reason}.")
    return steps


def _last_step(parts: Parts, rows: list[Row]) -> str:
    used = (parts.store.quantizer(name) for row in rows for name in row.quantizers)
    ranged = [q for q in used if isinstance(q, Quantizer) and not q.format.fixed_range]
    unset = {quantizer.name for quantizer in ranged if not quantizer.is_calibrated}
    if not ranged:
        return "It needs no ranges: convert what auto_prepare returns, and export."
    if not unset:
        return (
            "It has its ranges. Check its accuracy with fxquant.compare, then convert and export."
        )
    if any(quantizer.is_calibrated for quantizer in ranged):
        return (
            f"Some quantizers have seen no data, such as {min(unset)}. Calibrate with "
            "only_missing=True on inputs that reach them, then convert and export."
        )
    return "Calibrate or train what auto_prepare returns, then convert and export."
