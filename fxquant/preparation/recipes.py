"""Plain data from which a converted model's structure can be built again, without any inputs."""

import dataclasses

from torch import Tensor

from fxquant.layers.weight_quantizer import HEAD, REFINED
from fxquant.preparation.compiler import Compiler
from fxquant.prepared.parts import Parts


def recipe_of(prepared: Parts) -> dict[str, object]:
    """Its state's header holds the decisions. ``ranks`` help to plan any other graph."""
    assert isinstance(prepared.builder, Compiler)
    outputs = prepared.builder.context.example_outputs
    return {
        "target": dataclasses.asdict(prepared.target),
        "config": prepared.config.to_dict(),
        "ranks": {name: (len(o.shape), o.dtype.is_floating_point) for name, o in outputs.items()},
        "state": without_roundings(prepared.store.state_dict()),
    }


def without_roundings(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Those from ``refine`` are in the converted weights already."""
    kept = {key: tensor for key, tensor in state.items() if not key.endswith(".offsets")}
    for key in (key for key in kept if key.endswith(".fitted")):
        kept[key] = kept[key].clone()
        kept[key][REFINED:HEAD] = 0
    return kept
