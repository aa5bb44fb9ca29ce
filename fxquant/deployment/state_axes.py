"""Finds the axes of a model's state that go with a free axis of its inputs, such as the batch."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence

from fxquant.deployment import sizes
from fxquant.deployment.call import Call, Capture
from fxquant.deployment.simulation import Simulation

_MOST_TRIALS = 32


def with_free_state(
    simulation: Simulation, example: Call, axes: Sequence[Mapping[int, str]]
) -> Call:
    """A size that happens to be equal proves nothing, so the model is run at another size."""
    first, paths = len(example.tensors) - len(example.state), list(example.state)
    names = {(index, dim): name for index, free in enumerate(axes) for dim, name in free.items()}
    found: dict[str, dict[int, str]] = {path: {} for path in paths}
    for axis in sizes.free_axes(example, Capture(names, {}, [])) if paths else ():
        options = [
            [None, *((index, dim) for dim, size in enumerate(tensor.shape) if size == axis.size)]
            for index, tensor in enumerate(example.state.values(), first)
        ]
        # Buffers are mostly alike, so the same choice for each comes first.
        alike = ([each[min(i, len(each) - 1)] for each in options] for i in (0, 1, 2))
        choices = itertools.chain(alike, itertools.product(*options))
        for choice in itertools.islice(choices, _MOST_TRIALS):
            places = tuple(filter(None, choice))
            if _runs_resized(simulation, example, axis._replace(places=axis.places + places)):
                for index, dim in places:
                    found[paths[index - first]][dim] = axis.name
                break
    return dataclasses.replace(example, state_axes=found)


def _runs_resized(simulation: Simulation, example: Call, axis: sizes.Axis) -> bool:
    """And whether it leaves state of the shapes that it was given."""
    call = sizes.resized(example, {axis: 2 * axis.size})
    if (result := simulation.attempt(call)) is None:
        return False
    left = call.after(result.outputs).state
    return all(left[path].shape == tensor.shape for path, tensor in call.state.items())
