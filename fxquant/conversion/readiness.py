"""Decides whether a model has seen enough data to be converted."""

from fxquant.errors import NotCalibratedError
from fxquant.layers.quantizer import Quantizer
from fxquant.prepared.region import Region, Variant
from fxquant.prepared.store import Store


def keep_calibrated_graphs(store: Store) -> list[str]:
    """Leave only the eval graphs that are ready. Returns the parts that no data has reached."""
    unreached, missing, needed = [], dict[str, None](), set[str]()
    for region in store.regions.values():
        _build_for_eval(region)
        graphs = [variant for variant in region.variants if variant.program]
        ready = [variant for variant in graphs if not _unseen(variant, store)]
        region.variants = [v for v in region.variants if v in ready or not v.program]
        if not graphs:
            continue
        needed.update(graphs[0].quantizers)
        is_needed = region.ran_graph or (not region.path and not region.ran_python)
        if not ready and is_needed:
            missing.update(dict.fromkeys(_unseen(graphs[0], store)))
        elif not ready and region.path and not _has_run_inside(region):
            unreached.append(region.path)
    observers = [q for q in store.all_of(Quantizer) if not q.format.fixed_range]
    if observers and not any(quantizer.is_calibrated for quantizer in observers):
        needed = needed or {quantizer.name for quantizer in observers}
        missing = missing or dict.fromkeys(q.name for q in observers if q.name in needed)
    if missing:
        raise NotCalibratedError(
            f"{len(missing)} of {len(needed)} quantizers have seen no data (first: "
            f"{next(iter(missing))}). Run fxquant.calibrate(prepared, loader), or train, before "
            "convert()."
        )
    return unreached


def _build_for_eval(region: Region) -> None:
    is_used = region.was_built or region.variants or region.ran_graph
    region.variants = [variant for variant in region.variants if variant.guards.fit_model()]
    if is_used:
        region.usual_variant()


def _unseen(variant: Variant, store: Store) -> list[str]:
    return [name for name in variant.quantizers if not store.find("quantize", name).is_calibrated]


def _has_run_inside(region: Region) -> bool:
    """Python code may have gone past the module, to its layers or their weights."""
    inner = (r for path, r in region.store.regions.items() if path.startswith(f"{region.path}."))
    return any(weight.is_read for weight in region.weights) or any(r.has_run for r in inner)
