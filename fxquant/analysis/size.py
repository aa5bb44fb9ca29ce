"""How large a model's state is, in float and once it is quantized."""

from collections.abc import Iterable, Iterator

from torch import Tensor, fx, nn

from fxquant.analysis.op_rows import Listing
from fxquant.ir.rows import Row
from fxquant.layers.weighted import Layer
from fxquant.normalize.constants import fetch
from fxquant.normalize.macs import is_matrix
from fxquant.prepared.parts import Parts
from fxquant.prepared.region import Region
from fxquant.prepared.store import STORE


def weight_rows(rows: Iterable[Row]) -> dict[str, Row]:
    """One row for each weight, by its path: one that quantizes it, if any does."""
    return {r.weight: r for r in sorted(rows, key=lambda r: bool(r.weight_bits)) if r.weight}


def count_weights(parts: Parts, listing: Listing) -> tuple[int, int]:
    """The weights that inference uses, in whatever op, and how many of them are integers."""
    parameters = dict(parts.root.named_parameters(remove_duplicate=False))
    counts: dict[object, tuple[int, bool]] = {}  # by the tensor's id, so tied weights count once
    computed = set()  # the layers whose weight is pruned or parametrized, or is a buffer
    for path, row in weight_rows(listing.rows).items():
        key = id(parameters[path]) if path in parameters else path
        if row.weight_bits or key not in counts:
            counts[key] = row.weight_count, bool(row.weight_bits)
        if path not in parameters:
            computed.add(path.rpartition(".")[0])
    sources = {
        id(parameter)
        for path, parameter in parameters.items()
        if path.partition(".parametrizations.")[0] in computed
        or path.rpartition(".")[0] in computed
    }
    read = [p for module in listing.python for p in module.parameters(recurse=False)]
    for region, variant in listing.graphs:
        read += _read_in_float(variant.program.graph, region.module) if variant.program else ()
    for parameter in filter(is_matrix, read):
        if id(parameter) not in sources:
            counts.setdefault(id(parameter), (parameter.numel(), False))
    return sum(n for n, _ in counts.values()), sum(n for n, is_int in counts.values() if is_int)


def _read_in_float(graph: fx.Graph, module: nn.Module) -> Iterator[nn.Parameter]:
    """The parameters that a graph reads, other than as the operands of its quantized layers."""
    needed: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        if node.users and node not in needed:
            continue
        is_fetched = node.op in ("get_attr", "call_module")
        value = fetch(module, str(node.target)) if is_fetched else None
        needed.update(node.all_input_nodes[: 1 if isinstance(value, Layer) else None])
        if isinstance(value, nn.Parameter):
            yield value
        elif isinstance(value, nn.Module) and not str(node.target).startswith(f"{STORE}."):
            if node.op == "get_attr":
                yield from value.parameters(recurse=False)
            elif not isinstance(vars(value).get("forward"), Region):  # which is listed itself
                yield from value.parameters()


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
