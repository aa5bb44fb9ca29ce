"""Plain data from which a converted model's structure can be built again, without any inputs."""

import dataclasses
from typing import Any

from fxquant.preparation.compiler import Compiler
from fxquant.prepared.store import Store


def recipe_of(store: Store) -> dict[str, Any]:
    compiler = store.regions[""].builder
    assert isinstance(compiler, Compiler)
    target = dataclasses.asdict(store.target)
    return {
        "target": target,
        "config": store.config.to_dict(),
        "ranks": {
            name: (len(f.shape), f.dtype.is_floating_point)
            for name, f in compiler.context.facts.items()
        },
        "python": {path: refusal.reason for path, refusal in compiler.exclusions.python.items()},
        "called": list(compiler.example_run.called) if compiler.example_run else [],
        # Refined roundings are in the converted weights already.
        "state": {
            k: t.new_zeros(0) if k.endswith(".offsets") else t
            for k, t in store.state_dict().items()
        },
    }
