"""Makes a converted model of one part or method of another, with the qparams that it has there.

The whole's graphs have inlined the part. So it is planned by itself, and each of its quantizers and
layers is then replaced by the one that stands in the same place in the whole.
"""

import dataclasses
import glob
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from fxquant.calibration import calibrate
from fxquant.conversion import convert
from fxquant.conversion.counterparts import Flow, counterparts, weight_of
from fxquant.conversion.rescaling import Rescaler
from fxquant.conversion.weights import restore_float_weights
from fxquant.errors import ExportError
from fxquant.ir.reasons import Refusal, RefusalCode
from fxquant.layers.fake_quantize import Clamp, clamped
from fxquant.layers.integer import FixedQuantizer, IntegerLayer
from fxquant.match.registry import Library
from fxquant.normalize.names import layer_name
from fxquant.preparation.prepare import Job
from fxquant.preparation.upkeep import keep_up
from fxquant.prepared.detaching import float_copy
from fxquant.prepared.parts import Parts, parts_of
from fxquant.spec.config import Config
from fxquant.spec.selection import Selection
from fxquant.stored import Stored
from fxquant.trace.attributes import join
from fxquant.util import warning_filters
from fxquant.util.copying import structural_copy
from fxquant.util.torch_private import buffer_table, child_table

Feed = Callable[[nn.Module], Any]


class Unrounded(Stored, nn.Module):
    """Stands for a quantizer that the whole model does not have."""

    def forward(self, x: Any, clamp: Clamp | None = None, **_: Any) -> Any:
        return clamped(x, clamp)


def extracted(whole: Parts, path: str, method: str, feed: Feed) -> nn.Module:
    """Its forward is the ``method`` of the module at ``path``. ``feed`` calls it on an example."""
    root = float_copy(whole.root)
    part = structural_copy(root.get_submodule(path), clone=True)
    names = {layer_name(own): name for own, name in restore_float_weights(part).items()}
    if method != "forward":
        vars(part)["forward"] = getattr(part, method)

    def renamed(name: str) -> str:
        return (names.get(name) or join(path, name)).partition(":")[0]

    selection = Selection(_config_for(part, path, root, whole, renamed), part)
    python = dict.fromkeys(selection.python_paths(), Refusal.of(RefusalCode.KEEP_PYTHON))
    state = {name: buffer.clone() for name, buffer in part.named_buffers()}
    with warning_filters.ignored(), torch.inference_mode(False):
        keep_up(
            compiler := Job(part, whole.target, selection, Library(()), False).build(python, None)
        )
        calibrate(  # only to learn which graphs and weights such a call uses
            prepared := compiler.parts.root,
            [None],
            lambda model, _: feed(model),
            method="minmax",
            tune_weights=False,
            balance=False,
            check_accuracy=False,
        )
        for name, buffer in state.items():  # that call has moved it on
            owner, _, own = name.rpartition(".")
            buffer_table(prepared.get_submodule(owner))[own] = buffer
        model = convert(prepared)
    _take_over(parts_of(model, "export"), whole, renamed)
    return model


def _config_for(
    part: nn.Module, path: str, root: nn.Module, whole: Parts, renamed: Callable[[str], str]
) -> Config:
    def inside(name: str) -> str | None:
        if name == path or name.startswith(f"{path}.".lstrip(".")):
            return name[len(path) :].lstrip(".")
        return None

    config = Selection(whole.config, root).config_for(part, inside)
    # A rule may have left more in float than the config has.
    variants = (variant for region in whole.regions.values() for variant in region.variants)
    kept = {row.name for each in variants for row in each.rows if row.status == "float"}
    for layer in whole.store.all_of(IntegerLayer):
        steps = weight_of(layer).split(".")
        kept -= {".".join(steps[: count + 1]) for count in range(len(steps))}
    weighted = (
        name for name, m in part.named_modules() if any(p.dim() > 1 for p in m.parameters())
    )
    floats = [glob.escape(name) for name in weighted if name and renamed(name) in kept]
    return dataclasses.replace(config, keep_float=[*config.keep_float, *floats])


def _take_over(part: Parts, whole: Parts, renamed: Callable[[str], str]) -> None:
    ours, theirs = Flow(part), Flow(whole)
    pairs = counterparts(ours, theirs, renamed)
    found: dict[nn.Module | None, nn.Module | None] = {}

    def note(own: nn.Module | None, other: nn.Module | None) -> None:
        if other is not None:
            found.setdefault(own, other)

    for op, other in pairs.items():
        if isinstance(layer := ours.module(op), IntegerLayer):
            note(layer, theirs.module(other))
        is_alike = ours.clamp_after(op) == theirs.clamp_after(other)  # or the ReLU lies outside
        if is_alike and (after := ours.quantizer_after(op)) and after.name.endswith(".output"):
            note(after, theirs.quantizer_after(other))
    for op, other in pairs.items():
        for pair in zip(ours.quantizers_before(op), theirs.quantizers_before(other), strict=False):
            note(*pair)
    layers: dict[str, IntegerLayer] = {}
    for layer in whole.store.all_of(IntegerLayer):
        layers.setdefault(weight_of(layer), layer)
    inputs = {
        weight_of(layer): next(theirs.quantizers_before(op), None)
        for op in reversed(theirs.ops)
        if isinstance(layer := theirs.module(op), IntegerLayer)
    }
    store, is_called = child_table(part.store), set(map(ours.module, ours.nodes))
    for attribute, own in list(store.items()):
        if isinstance(own, IntegerLayer):  # those left over are the ones that Python code uses
            name = renamed(weight_of(own))
            new = found.get(own) or whole.store.direct_layer(name) or layers.get(name)
            if new is None:
                raise ExportError(
                    f"{name} has no integer form, since the model did not run it when it was "
                    "calibrated. Include such calls in calibration, and convert again."
                )
        elif isinstance(own, FixedQuantizer):
            name, _, end = own.name.rpartition(".")
            new = found.get(own) or whole.store.quantizer(f"{renamed(name)}.{end}")
            new = new or (inputs.get(renamed(name)) if end == "input" else None)
            new = new or (own if end == "gate" else None)  # its range is fixed
        else:
            continue
        if new is not None or own in is_called:
            store[attribute] = structural_copy(new) if new else Unrounded().eval()
        else:
            del store[attribute]
    rescaler = Rescaler(part.store, ours, theirs, pairs)
    for region in part.regions.values():
        for variant in region.variants:
            variant.guards.make_final()
            if variant.program is not None:
                variant.program = rescaler.rescaled(variant.program)
