"""Decides whether a model has seen enough data to be converted."""

from collections.abc import Collection, Mapping

from fxquant.conversion import arms
from fxquant.errors import NotCalibratedError
from fxquant.layers.quantizer import Quantizer
from fxquant.prepared.region import Region
from fxquant.prepared.store import Store
from fxquant.prepared.usage import Run, Usage


def keep_calibrated_graphs(
    regions: Mapping[str, Region], built: Collection[Region], store: Store, kinds: Collection[str]
) -> list[str]:
    """Leave only the eval graphs that are ready. Returns the parts that no data has reached.

    ``built`` are the regions that have had graphs, and ``kinds`` the layers with integer kernels.
    """
    unreached, lacking, needed, usage = [], dict[str, list[str]](), set[str](), store.usage
    in_branches: list[str] = []
    unseen = {q.name for q in store.all_of(Quantizer) if not q.is_calibrated}
    for region in regions.values():
        ran_graph = usage.has_run(region.index, Run.AS_GRAPH)
        region.variants = [variant for variant in region.variants if variant.guards.fit_model()]
        if ran_graph or region in built:
            region.usual_variant()
        graphs = [variant for variant in region.variants if variant.program]
        ready = [
            v for v in graphs if unseen.isdisjoint(arms.needed_quantizers(v, store, ran_graph))
        ]
        if ready and graphs[0].quantizers and not any(v.quantizers for v in ready):
            ready = []  # those only pass the call on
        for variant in ready:
            layers = arms.withdraw_claims(variant, unseen)
            in_branches += layers if ran_graph and variant is ready[0] else []
        region.variants = [v for v in region.variants if v in ready or not v.program]
        if not graphs:
            continue
        needed.update(graphs[0].quantizers)
        is_needed = ran_graph or not (region.path or usage.has_run(region.index, Run.AS_PYTHON))
        if not ready and is_needed:
            lacking[region.path] = [name for name in graphs[0].quantizers if name in unseen]
        elif not ready and region.path and not _has_run_inside(region, regions, usage):
            unreached.append(region.path)
    # A layer that has once been called by itself may be in its parent's graph too.
    rows = (row for region in regions.values() for v in region.variants for row in v.rows)
    covered = {row.weight for row in rows}

    def is_covered(path: str) -> bool:
        own = regions[path].weights
        return bool(path and own) and all(weight.path in covered for weight in own)

    missing = {name: None for p, names in lacking.items() if not is_covered(p) for name in names}
    observers = [q for q in store.all_of(Quantizer) if not q.format.fixed_range]
    # Python code may only compute with its weights, and so pass no quantizer of activations.
    weights = [weight.index for weight in regions[""].weights]
    has_layers = any(layout and layout.kind in kinds for layout in map(usage.layout, weights))
    has_read = any(map(usage.is_read, weights))
    is_settled = usage.has_run(regions[""].index) and not has_layers and (has_read or not needed)
    if observers and not is_settled and all(quantizer.name in unseen for quantizer in observers):
        needed = needed or {quantizer.name for quantizer in observers}
        missing = missing or dict.fromkeys(q.name for q in observers if q.name in needed)
    if missing:
        raise NotCalibratedError(
            f"{len(missing)} of {len(needed)} quantizers have seen no data (first: "
            f"{next(iter(missing))}). Run fxquant.calibrate(prepared, loader), or train, before "
            "convert(). To keep the other ranges, give it only_missing=True."
        )
    return in_branches + [path for path in unreached if not is_covered(path)]


def _has_run_inside(region: Region, regions: Mapping[str, Region], usage: Usage) -> bool:
    """Python code may have gone past the module, to its layers or their weights."""
    inner = (each for path, each in regions.items() if path.startswith(f"{region.path}."))
    is_read = any(usage.is_read(weight.index) for weight in region.weights)
    return is_read or any(usage.has_run(each.index) for each in inner)
