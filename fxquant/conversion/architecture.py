"""What a converted model computes apart from its tensors, to tell it from a look-alike."""

from collections.abc import Iterator, Mapping
from itertools import zip_longest
from typing import TypedDict

from torch import nn

from fxquant.ir.op import IDLE_IN_EVAL
from fxquant.plan.records import Operation, plain
from fxquant.prepared.parts import Parts
from fxquant.prepared.store import STORE
from fxquant.trace import leaves
from fxquant.util.torch_private import child_table

# None of these changes what a model computes in eval mode.
_IDLE_LAYERS = (nn.Identity, nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout)
_IDLE_SETTINGS = ("training", "inplace", "momentum", "dropout", "dropout_p")


class Architecture(TypedDict):
    layers: list[Operation]  # torch's own, which Python forwards call too
    graphs: dict[str, list[Operation]]  # by the forward's path


def architecture_of(converted: Parts) -> Architecture:
    layers = [
        (path, _stock_name(module), _settings(module))
        for path, module in converted.root.named_modules()
        if path.partition(".")[0] != STORE and _is_stock_layer(module)
    ]
    graphs = {
        path: [each for each in variant.operations if each[1] not in IDLE_IN_EVAL]
        for path, region in converted.regions.items()
        if (variant := region.usual_variant()) is not None and variant.operations
    }
    return {"layers": layers, "graphs": graphs}


def _is_stock_layer(module: nn.Module) -> bool:
    is_container = isinstance(module, nn.Sequential) or not leaves.has_forward(module)
    is_idle = isinstance(module, _IDLE_LAYERS) or STORE in child_table(module)
    return leaves.is_stock(module) and not (is_container or is_idle)


def _stock_name(module: nn.Module) -> str:
    classes = (cls for cls in type(module).__mro__ if getattr(nn, cls.__name__, None) is cls)
    return next(classes).__name__.replace("SyncBatchNorm", "BatchNorm2d")


def _settings(module: nn.Module) -> dict[str, object]:
    public = {k: plain(v) for k, v in vars(module).items() if not k.startswith("_")}
    return {name: value for name, value in public.items() if value is not None}


def first_difference(stored: Architecture, own: Architecture) -> str | None:
    return next(_differences(stored, own), None)


def _differences(stored: Architecture, own: Architecture) -> Iterator[str]:
    layers = {layer[0]: layer for layer in own["layers"]}
    pairs = [(layer, layers[layer[0]]) for layer in stored["layers"] if layer[0] in layers]
    for path in stored["graphs"].keys() & own["graphs"].keys():
        pairs += zip_longest(stored["graphs"][path], own["graphs"][path])
    for theirs, ours in pairs:
        if theirs is None or ours is None:
            name, kind, _ = theirs or ours
            yield f"Only {'the file' if theirs else 'the model'} has the {kind} {name}"
        elif theirs[1] != ours[1]:
            yield f"{theirs[0]} is {theirs[1]} in the file, and {ours[1]} in the model"
        else:
            yield from _other_settings(theirs[0], theirs[2], ours[2])


def _other_settings(
    name: str, stored: Mapping[str, object], own: Mapping[str, object]
) -> Iterator[str]:
    """Only those that both have count, since torch adds some from release to release."""
    for key, value in stored.items():
        if key in own and own[key] != value and key not in _IDLE_SETTINGS:
            setting = "an operand" if key.isdigit() else key
            yield f"{name} has {setting} {value} in the file, and {own[key]} in the model"
