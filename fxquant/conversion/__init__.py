"""``convert``: a copy of a prepared model with integer weights and fixed grids."""

import warnings

import torch
from torch import fx, nn

from fxquant.conversion import baking, readiness, recipes
from fxquant.conversion.graphs import GraphConverter
from fxquant.conversion.weights import replace_float_weights
from fxquant.errors import FallbackWarning
from fxquant.layers.integer import FixedQuantizer
from fxquant.layers.quantizer import Quantizer
from fxquant.layers.weight_quantizer import WeightQuantizer
from fxquant.layers.weighted import Layer
from fxquant.prepared.control import trainable_store
from fxquant.prepared.root import root_of, store_of
from fxquant.prepared.store import Store
from fxquant.util.copying import structural_copy


def convert(prepared: nn.Module) -> fx.GraphModule:
    """Return a new model, on the CPU and in eval mode, that computes what ``prepared`` simulates.

    Its weights are integers, with BatchNorm folded in. ``prepared`` is not changed.
    """
    model = structural_copy(root_of(trainable_store(prepared, "convert")), clone=True)
    model.cpu().eval()
    store = store_of(model, "convert")
    store.recipe = recipes.recipe_of(store)
    with torch.no_grad():
        baking.bake_computed_weights(store)
        unreached = readiness.keep_calibrated_graphs(store)
        converter = GraphConverter(store)
        for region in store.regions.values():
            for variant in region.variants:
                converter.convert(region, variant)
        replace_float_weights(store, converter)
    _finish(store)
    if unreached:
        warnings.warn(
            f"{len(unreached)} of the model's parts saw no data, and stay in float (first: "
            f"{unreached[0]}). If inference uses them, calibrate on inputs that reach them.",
            FallbackWarning,
            stacklevel=2,
        )
    for parameter in model.parameters():
        parameter.detach_()
    return model


def _finish(store: Store) -> None:
    for attribute, module in list(store._modules.items()):
        if isinstance(module, Quantizer) and module.is_calibrated:
            store._modules[attribute] = FixedQuantizer(module).eval()
        elif isinstance(module, Quantizer | Layer | WeightQuantizer):
            del store._modules[attribute]
    for region in store.regions.values():
        region.builder = None
        for variant in region.variants:  # folded BatchNorms and float weights are gone
            guards = variant.guards
            guards.children, guards.shapes = [], []
            guards.attributes = [
                (m, name, value) for m, name, value in guards.attributes if name != "bias"
            ]
    store.is_converted, store.weights_by_id = True, {}
    store.switches.quantizing = True
