"""Splits a version 1 store into today's parts, once pickle has delivered all of its model.

The store, its regions and the root refer to each other, so any of them may arrive last.
"""

import math
from typing import Any

import torch

from fxquant.layers.weight_quantizer import WeightQuantizer
from fxquant.preparation.compiler import Compiler
from fxquant.preparation.upkeep import Upkeep
from fxquant.prepared import header, state_v1
from fxquant.prepared.fitted_weights import watch_loads
from fxquant.prepared.interception import Interception, PythonCall
from fxquant.prepared.norm_modes import NormModes
from fxquant.prepared.parts import PARTS, Parts
from fxquant.prepared.root import Root
from fxquant.prepared.store import STORE, Store
from fxquant.prepared.training_step import TrainingStep
from fxquant.prepared.usage import KINDS, Usage
from fxquant.prepared.weights import WeightIndex
from fxquant.util import subclassing
from fxquant.util.torch_private import (
    buffer_table,
    child_table,
    parameter_table,
    tables_in,
    unsaved_buffers,
)

Fields = dict[str, Any]
_WAITING = "version_1_fields"


class _ArrivingRoot(subclassing.Mixin):
    def __setstate__(self: Any, state: object) -> None:
        self.__class__ = subclassing.joined(*self._fxquant_classes[:-1])
        self.__setstate__(state)
        _finish_if_whole(child_table(self)[STORE])


def blank_module(cls: type, *additions: tuple[type[subclassing.Mixin], object]) -> Any:
    mixins = [mixin for mixin, _ in additions]
    is_root = any(issubclass(mixin, Root) for mixin in mixins)
    return subclassing.blank_module(cls, *mixins, *([_ArrivingRoot] if is_root else []))


def wait_for_the_rest(value: object, fields: Fields, store: Store) -> None:
    vars(value)[_WAITING] = fields
    _finish_if_whole(store)


def _finish_if_whole(store: Store) -> None:
    if (old := vars(store).get(_WAITING)) is None:
        return
    regions = {path: vars(region).get(_WAITING) for path, region in old["regions"].items()}
    if all(regions.values()) and vars(regions[""]["module"]):
        vars(store).clear()
        _split(store, old, regions)


def _split(store: Store, old: Fields, regions: dict[str, Fields]) -> None:
    root, compiler, weights = regions[""]["module"], regions[""]["builder"], WeightIndex()
    flags = [region["ran_graph"] + 2 * region["ran_python"] for region in regions.values()]
    for weight in old["weights"].values():
        is_read, layout = vars(weight).pop("is_read"), vars(weight).pop("layout")
        use = (KINDS.index(layout.kind), layout.groups, layout.transposed) if layout else (-1, 0, 0)
        flags += [*use, is_read]
        weights.add(weight)
    usage = Usage(len(regions), len(weights.by_path))
    usage.values.copy_(state_v1.usage_values(flags, len(regions)))
    _fill_store(store, old, usage)
    is_frozen = not store.is_converted and store.switches.values.tolist()[2] > 0
    step = TrainingStep(store, NormModes(root, store, is_frozen))
    if not store.is_converted and (watch := old["optimizer_watch"]) is not None:
        step.optimizer_watch, watch.weights = watch, weights
    interception = Interception(store, weights, old["target"])
    parts = Parts(
        root, old["target"], old["config"], store, interception, step, old["regions"], old["recipe"]
    )
    root.__dict__.update({STORE: store, PARTS: parts})
    for index, (path, fields) in enumerate(regions.items()):
        kept = ("module", "path", "builder", "own_forward", "variants", "refusal")
        new = {"index": index, "interception": interception, "step": step}
        vars(region := parts.regions[path]).clear()
        region._from_data({name: fields[name] for name in kept} | new)
    for call in store.all_of(PythonCall):
        del vars(call)["store"]
        call.interception = interception
    if isinstance(compiler, Compiler):
        compiler.parts, compiler.plans = parts, {}
        compiler.called = list(compiler.example_run.called) if compiler.example_run else []
        for quantizer in store.all_of(WeightQuantizer):
            _upgrade_weight_quantizer(quantizer, parts)
        watch_loads(weights, store)
        step.keeper = Upkeep(compiler, None)
    decisions = compiler and compiler.decisions()
    store.close(header.pack(header.describe(parts.target, parts.config, decisions)))
    if devices := [b.device for m in tables_in(old)[0].values() for b in m.buffers()]:
        store.to(devices[0])


def _fill_store(store: Store, old: Fields, usage: Usage) -> None:
    Store.__init__(store)
    store.slots, store.is_converted = old["attributes"], old["is_converted"]
    if store.is_converted:
        del store.switches
    else:
        store.switches, store.usage = old["switches"], usage
    store.train(old["training"])
    child_table(store).update(tables_in(old)[0])


def _upgrade_weight_quantizer(quantizer: WeightQuantizer, parts: Parts) -> None:
    buffers, parameters = buffer_table(quantizer), parameter_table(quantizer)
    correction, offsets = buffers.pop("correction"), buffers.pop("offsets")
    log_clip = buffers.pop("log_clip", parameters.setdefault("log_clip", None))
    del quantizer.is_clipped, quantizer.is_corrected
    quantizer.rows, quantizer.shape = len(correction), _shape_of(quantizer.name, offsets, parts)
    new = state_v1.weight_state(quantizer, correction, log_clip.detach(), offsets)
    buffers["fitted"] = new["fitted"]
    buffers["offsets"] = new.get(
        "offsets", offsets.new_zeros(math.prod(quantizer.shape) + 1).half()
    )
    if unsaved := unsaved_buffers(quantizer):
        unsaved.clear()
        unsaved.update(buffers)


def _shape_of(name: str, offsets: torch.Tensor, parts: Parts) -> tuple[int, ...]:
    """Version 1 does not hold it. Unless the weight has been refined, only its size matters."""
    variants = (variant for region in parts.regions.values() for variant in region.variants)
    size = next((row.weight_count for v in variants for row in v.rows if row.name == name), 0)
    for weight in parts.weights.all():
        # A part that was pickled alone arrives after its store.
        tensor = weight.tensor() if weight.name == name and vars(weight.owner) else None
        if tensor is not None and size in (0, tensor.numel()):
            return tuple(tensor.shape)
    return tuple(offsets.shape) if offsets.numel() else (size,)
