"""Plain data from which a converted model's structure can be built again, without any inputs."""

import dataclasses

from fxquant.analysis.op_rows import compiler_of
from fxquant.prepared.parts import Parts


def recipe_of(prepared: Parts) -> dict[str, object]:
    """Its state's header holds the decisions. ``ranks`` help to plan any other graph."""
    outputs = compiler_of(prepared).context.example_outputs
    return {
        "target": dataclasses.asdict(prepared.target),
        "config": prepared.config.to_dict(),
        "ranks": {name: (len(o.shape), o.dtype.is_floating_point) for name, o in outputs.items()},
        # Refined roundings are in the converted weights already.
        "state": {
            k: t for k, t in prepared.store.state_dict().items() if not k.endswith(".offsets")
        },
    }
