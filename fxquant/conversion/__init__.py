"""``convert``: a copy of a prepared model with integer weights and fixed qparams."""

import warnings
from weakref import WeakValueDictionary

import torch
from torch import Tensor, fx, nn

from fxquant.analysis.op_rows import compiler_of
from fxquant.conversion import baking, readiness
from fxquant.conversion.graphs import GraphConverter
from fxquant.conversion.weights import replace_float_weights
from fxquant.errors import FallbackWarning
from fxquant.layers.integer import FixedQuantizer
from fxquant.layers.quantizer import Quantizer
from fxquant.layers.switches import Switches
from fxquant.layers.weight_quantizer import WeightQuantizer
from fxquant.layers.weighted import Layer
from fxquant.preparation import recipes
from fxquant.prepared import header
from fxquant.prepared.parts import Parts, parts_of, trainable_parts
from fxquant.prepared.store import STORE
from fxquant.prepared.usage import Usage
from fxquant.util import interrupts
from fxquant.util.copying import stand_in, structural_copy
from fxquant.util.memory import LARGE, free_copies_of
from fxquant.util.modes import set_mode
from fxquant.util.torch_private import child_table, load_pre_hooks


def convert(prepared: nn.Module) -> fx.GraphModule:
    """Return a new model, on the CPU and in eval mode, that computes what ``prepared`` simulates.

    Its weights are integers, with BatchNorm folded in. It still computes in float: the speed
    comes from ``lower`` or ``export``.

    Args:
        prepared: A calibrated or trained model. It is not changed.

    Raises:
        NotCalibratedError: A quantizer that the result needs has seen no data.
        ModelError: The model is not a prepared one, or its weights are not finite.

    Example:
        >>> import torch, fxquant
        >>> model, x = torch.nn.Sequential(torch.nn.Linear(4, 2)), torch.randn(8, 4)
        >>> prepared = fxquant.auto_prepare(model)
        >>> fxquant.calibrate(prepared, [x])
        >>> torch.int8 in {tensor.dtype for tensor in fxquant.convert(prepared).buffers()}
        True
    """
    source = trainable_parts(prepared, "convert")
    model, borrowed = _borrowing_copy(source)
    _convert_in_place(model)
    free_copies_of(source.root)
    for tensor in list(borrowed.values()):  # those that stay in float
        tensor.data = tensor.detach().clone()
    return model  # type: ignore[return-value]


def _borrowing_copy(parts: Parts) -> tuple[nn.Module, WeakValueDictionary[int, Tensor]]:
    """Large weights are only read, and then dropped. So they lie on the originals' memory."""
    weights = (weight.tensor() for weight in parts.weights.all())
    offsets = (quantizer.offsets for quantizer in parts.store.all_of(WeightQuantizer))
    tensors = (*(each for each in weights if type(each) is nn.Parameter), *offsets)
    pairs = [(each, stand_in(each, each.detach())) for each in tensors if each.numel() > LARGE]
    model = structural_copy(parts.root, clone=True, stand_ins=pairs)
    return model, WeakValueDictionary({id(other): other for _, other in pairs})


def _convert_in_place(model: nn.Module) -> None:
    parts = parts_of(model, "convert")
    parts.step.keeper = None
    with interrupts.restoring(), torch.no_grad():
        set_mode(_on_cpu(model), False)
        parts.recipe = recipes.recipe_of(parts)
        built = [region for region in parts.regions.values() if region.variants]
        if baking.bake_computed_weights(model):  # the graphs still compute those weights
            for region in built:
                region.variants = []
        kinds = parts.interception.integer_kinds
        unreached = readiness.keep_calibrated_graphs(parts.regions, built, parts.store, kinds)
        converter = GraphConverter(parts.store, compiler_of(parts).context.rules)
        for region in parts.regions.values():
            for variant in region.variants:
                converter.convert(region, variant)
        replace_float_weights(parts, converter)
    _finish(parts)
    if unreached:
        warnings.warn(
            f"{len(unreached)} of the model's parts saw no data, and stay in float (first: "
            f"{unreached[0]}). If inference uses them, calibrate on inputs that reach them.",
            FallbackWarning,
            stacklevel=3,
        )
    for parameter in model.parameters():
        parameter.detach_()


def _on_cpu(model: nn.Module) -> nn.Module:
    """``cpu()`` misses the tensors that a forward has cached in plain attributes."""
    for module in model.cpu().modules():
        own = vars(module)
        own.update({k: v.cpu() for k, v in own.items() if torch.is_tensor(v) and not v.is_meta})
    return model


def _finish(parts: Parts) -> None:
    store, modules = parts.store, child_table(parts.store)
    for attribute, module in list(modules.items()):
        if isinstance(module, Quantizer) and module.is_calibrated:
            modules[attribute] = FixedQuantizer(module).eval()
        elif isinstance(module, Quantizer | Layer | WeightQuantizer | Switches | Usage):
            del modules[attribute]
    for weight in parts.weights.all():
        load_pre_hooks(weight.owner).pop(STORE, None)
    for region in parts.regions.values():
        region.builder = None
        for variant in region.variants:  # folded BatchNorms and float weights are gone
            variant.guards.make_final()
    store.is_converted, parts.weights.by_id, parts.step.optimizer_watch = True, {}, None
    store.close(header.pack(header.describe(parts.target, parts.config, None)))
