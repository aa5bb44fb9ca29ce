"""Joins float ops into islands, and counts their boundaries, across all graphs of a model.

A plan sees one graph. In a transformer, an island and the layers around it lie in different ones.
"""

import math

import networkx

from fxquant.ir.rows import Row


def mark(rows: list[Row], is_measured: bool) -> None:
    """Set each row's ``island`` and ``boundary_elements``."""
    order = {row.name: index for index, row in enumerate(rows)}
    neighbours = networkx.Graph()
    for row in rows:
        sources = [name for name in row.inputs if name in neighbours]
        if (row.status == "float" and row.island) or (row.status == "passthrough" and sources):
            neighbours.add_node(row.name)
            neighbours.add_edges_from((row.name, source) for source in sources)
        row.island, row.boundary_elements = None, 0
    for island in networkx.connected_components(neighbours):
        first = min(island, key=order.__getitem__)
        for name in island:
            rows[order[name]].island = first
    if is_measured:
        _count_boundaries(rows)


def _count_boundaries(rows: list[Row]) -> None:
    seen: dict[str, Row] = {}
    sizes: dict[str, int] = {}
    rounded: dict[str, str] = {}  # the rows that give integers, with their quantizer
    crossed: set[tuple[str, str | None]] = set()  # a value is converted once for all its users

    def cross(charged: Row, value: str, quantizer: str | None) -> None:
        while charged.status == "passthrough" and charged.island:
            if not ((source := seen.get(charged.inputs[0])) and source.island):
                break
            charged = source  # the op that has made the value
        if charged.island and (value, quantizer) not in crossed:
            crossed.add((value, quantizer))
            charged.boundary_elements += sizes[value]

    for row in rows:
        inputs = [name for name in row.inputs if name in seen]
        # A folded BatchNorm, or a ReLU that its quantizer performs, has not run by itself.
        inherited = sizes[inputs[0]] if inputs and row.group else 0
        seen[row.name] = row
        sizes[row.name] = inherited if row.shape is None else math.prod(row.shape)
        given = {name: rounded[name] for name in inputs if name in rounded}
        if row.status == "passthrough":
            if inputs and inputs[0] in given:
                rounded[row.name] = given[inputs[0]]
        elif row.status == "float":
            for name in given:
                cross(row, name, None)
        else:
            own = [name for name in row.quantizers if name not in given.values()]
            if own and own[-1].endswith(".output"):
                rounded[row.name] = own.pop()
            own += [row.name] * row.dynamic_activations
            floats = [n for n in inputs if n not in given and not _is_fused(seen[n], row)]
            for index, name in enumerate(floats if own else ()):
                cross(seen[name], name, own[min(index, len(own) - 1)])


def _is_fused(first: Row, second: Row) -> bool:
    return first.group is not None and first.group == second.group
