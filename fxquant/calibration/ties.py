"""Keeps an embedding's codes equal to those of the linear layer that shares its weight."""

from collections.abc import Iterable

from fxquant.layers.weighted import LayerCall


def tied_pairs(calls: Iterable[LayerCall]) -> list[tuple[LayerCall, LayerCall]]:
    """Each embedding that can have a linear layer's codes, with the first such layer."""
    calls = list(calls)
    pairs = []
    for table in calls:
        if table.layer.layout.kind == "embedding":
            pairs += [(table, head) for head in calls if _can_follow(table, head)][:1]
    return pairs


def follow_heads(calls: Iterable[LayerCall]) -> None:
    """Give each tied embedding the smoothing factors, clips and offsets of its linear layer.

    ``calls`` has one call of each layer that ran. Conversion then stores the codes once.
    """
    for table, head in tied_pairs(calls):
        quantizer, factors = table.layer.quantizer, head.input_factors()
        quantizer.set_smoothing(None if factors is None else factors[: table.weight.shape[1]])
        quantizer.take_roundings(head.layer.quantizer)


def _can_follow(table: LayerCall, head: LayerCall) -> bool:
    layout, quantizer = head.layer.layout, table.layer.quantizer
    if head.weight is not table.weight or layout.kind != "linear" or layout.transposed:
        return False
    codes = head.layer.quantizer.format.codes
    return (
        codes == quantizer.format.codes
        and (quantizer.can_smooth or head.input_factors() is None)
        and (codes.commutes_with_fold or head.factor() is None)
    )
