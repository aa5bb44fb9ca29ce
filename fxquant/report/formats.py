"""The number formats of each op, and their names."""

from collections.abc import Iterable
from typing import TypedDict

from fxquant.analysis.size import weight_rows
from fxquant.ir.rows import Row
from fxquant.layers.quantizer import Quantizer
from fxquant.normalize.names import layer_name
from fxquant.prepared.parts import Parts


class FormatUse(TypedDict):
    weight_bits: int
    group_size: int | None
    activation_bits: int | None
    dynamic_activations: bool
    layers: int


def mark(rows: list[Row], parts: Parts) -> None:
    """Read the formats from the quantizers themselves."""
    store = parts.store
    for row in rows:
        first = store.quantizer(row.quantizers[0]) if row.quantizers else None
        if isinstance(first, Quantizer):
            row.activation_bits = first.format.codes.dtype.bits
        if not row.weight_bits:
            continue
        names = filter(None, (row.name, row.weight and layer_name(row.weight)))
        found = next(filter(None, map(store.find_weight_quantizer, names)), None)
        if holder := found or parts.weights.by_path.get(row.weight or ""):
            row.group_size = holder.format.codes.block.last
            if row.integer_kernel and (tokens := holder.format.dynamic_input):
                row.activation_bits, row.dynamic_activations = tokens.dtype.bits, True


def in_use(rows: Iterable[Row]) -> list[FormatUse]:
    """The formats of the quantized layers, the commonest first."""
    found: dict[str | None, FormatUse] = {}
    for row in weight_rows(rows).values():
        if row.weight_bits:
            use = _use_of(row, row.weight_bits)
            found.setdefault(name_of(use), use)["layers"] += 1
    return sorted(found.values(), key=lambda use: -use["layers"])


def name_of(use: FormatUse) -> str:
    """Such as "int4 weights in groups of 32, dynamic int8 activations"."""
    groups = f" in groups of {use['group_size']}" if use["group_size"] else ""
    activations = f"int{use['activation_bits']}" if use["activation_bits"] else "float"
    dynamic = "dynamic " * use["dynamic_activations"]
    return f"int{use['weight_bits']} weights{groups}, {dynamic}{activations} activations"


def name_for(row: Row) -> str | None:
    if row.weight_bits:
        return name_of(_use_of(row, row.weight_bits))
    return f"int{row.activation_bits} activations" if row.activation_bits else None


def tag_for(row: Row) -> str | None:
    """A short name, such as "W4 g32 A8 dynamic", for a layer that is not plain int8."""
    if not row.weight_bits:
        return None
    parts = [f"W{row.weight_bits}", row.group_size and f"g{row.group_size}"]
    parts += [
        row.activation_bits and f"A{row.activation_bits}",
        "dynamic" * row.dynamic_activations,
    ]
    tag = " ".join(str(part) for part in parts if part)
    return None if tag in ("W8 A8", "W8") else tag


def _use_of(row: Row, weight_bits: int) -> FormatUse:
    return {
        "weight_bits": weight_bits,
        "group_size": row.group_size,
        "activation_bits": row.activation_bits,
        "dynamic_activations": row.dynamic_activations,
        "layers": 0,
    }
