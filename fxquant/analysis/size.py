"""How large a model's state is, in float and once it is quantized."""

from collections.abc import Iterable

from torch import Tensor

from fxquant.ir.rows import Row
from fxquant.prepared.parts import Parts
from fxquant.prepared.store import STORE


def weight_rows(rows: Iterable[Row]) -> dict[str, Row]:
    """One row for each weight, by its path: one that quantizes it, if any does."""
    return {r.weight: r for r in sorted(rows, key=lambda r: bool(r.weight_bits)) if r.weight}


def stored_bytes(parts: Parts, rows: Iterable[Row]) -> tuple[int, int]:
    """The size in float, and an estimate of the size after conversion."""
    weights, known = weight_rows(rows), parts.weights.by_path
    entries = parts.root.state_dict(keep_vars=True).items()
    state = {id(t): t for key, t in entries if not key.startswith(f"{STORE}.")}
    float_bytes = sum(t.numel() * t.element_size() for t in state.values() if isinstance(t, Tensor))
    width = next((p.element_size() for p in parts.root.parameters()), 4)
    untied = {id(w.tensor()): path for path, w in known.items() if path in weights}.values()
    saved = sum(
        row.weight_count * (width - (0.5 if row.weight_bits <= 4 else 1))
        for path, row in weights.items()
        if row.weight_bits and (path in untied or path not in known)
    )
    return float_bytes, int(float_bytes - saved)
