"""A module whose forward runs in another runtime."""

import contextlib
import threading
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fxquant.deployment import notes, registry
from fxquant.deployment.agreement import Deployed, check_agreement, on_tensors
from fxquant.deployment.call import Call, swap_buffers
from fxquant.deployment.expectation import Expectation
from fxquant.deployment.exporters import ONE_AT_A_TIME
from fxquant.deployment.protocol import BackendJob, Runner
from fxquant.deployment.state import Memory
from fxquant.prepared.parts import parts_of
from fxquant.stored import Stored
from fxquant.util.copying import structural_copy
from fxquant.util.torch_private import ModuleEvents
from fxquant.util.values import map_leaves, structure_of, tensors_in

_KEPT_SHAPES = 8
_HOLE = torch.empty(0)  # where a tensor goes


class Compilation(NamedTuple):
    installed: registry.Installed
    job: BackendJob
    run: Runner | nn.Module
    expected: Expectation


def compile_checked(
    model: nn.Module, expected: Expectation, state: Sequence[str] = ()
) -> Compilation:
    """``state`` names the buffers that other kinds of call are known to change."""
    target = parts_of(model, "lower").target
    installed = registry.by_name(target.runtime)
    expected.complete()
    expected.follow_state(state)
    job = BackendJob(model, expected.example, dict(installed.backend.options))
    with installed.importing(f"Running on {target.name}"):
        run = installed.backend.compile(job)
    if isinstance(run, nn.Module):
        deployed = _on_copies(run, expected.state.memory is Memory.ELSEWHERE)
    else:
        expected.refuse_what_no_graph_holds(is_file=False)
        notes.warn_of_lost_writes(target.name, expected.written_arguments())
        deployed = on_tensors(run)
    notes.warn_of_gaps(target.name, check_agreement(expected, deployed, target.name))
    return Compilation(installed, job, run, expected)


def _on_copies(module: nn.Module, starts_afresh: bool) -> Deployed:
    """Runs it as the simulation is run, and leaves its own state where it was."""
    shared = structural_copy(module, clone=True)

    def run(call: Call) -> list[Tensor]:
        own = shared
        if starts_afresh:
            call.run(own := structural_copy(module, clone=True))
        return call.run(own).outputs

    return run


class _Entry(NamedTuple):
    """The model in its runtime, for calls of one structure."""

    run: Runner
    output: Any  # with holes
    state: tuple[str, ...]  # the buffers that it takes after the inputs, and gives back
    turn: contextlib.AbstractContextManager[object]
    resources: list[object]


class Lowered(ModuleEvents, Stored, nn.Module):
    """Runtimes are fastest on fixed shapes, so it compiles once for each shape that it meets.

    ``model`` is its own copy of the converted model, whose buffers hold the state between calls.
    """

    def __init__(self, model: nn.Module, example: Call, compilation: Compilation) -> None:
        super().__init__()
        self.model, self.training = structural_copy(model, clone=True), False
        self.compiled: dict[Hashable, _Entry] = {}
        self._state_turn = threading.RLock()
        self._add(structure_of((example.args, example.kwargs)), compilation)

    def _to_data(self) -> dict[str, Any]:
        data: dict[str, Any] = super()._to_data() | {"compiled": {}}
        del data["_state_turn"]
        return data

    def _from_data(self, data: dict[str, Any]) -> None:
        super()._from_data(data | {"compiled": {}, "_state_turn": threading.RLock()})

    def before_load(self, state: dict[str, Any], prefix: str) -> None:
        self.compiled = {}  # the runtime holds the earlier weights

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        key = structure_of((args, kwargs))
        entry = self.compiled.get(key) or self._compile(key, Call(args, kwargs, opens_objects=True))
        inputs = tensors_in((args, kwargs))
        try:
            with entry.turn:
                if not entry.state:
                    outputs = entry.run(inputs)
                else:
                    outputs = entry.run([*inputs, *map(self.model.get_buffer, entry.state)])
                    left = (tensor.clone() for tensor in outputs[-len(entry.state) :])
                    swap_buffers(self.model, dict(zip(entry.state, left, strict=True)))
        except Exception:
            with ONE_AT_A_TIME:  # if the model rejects the input too, its own error says more
                Expectation(self.model, Call(args, kwargs))
            raise
        tensors = iter(outputs)
        return map_leaves(entry.output, lambda leaf: next(tensors) if leaf is _HOLE else leaf)

    def _compile(self, key: Hashable, call: Call) -> _Entry:
        with ONE_AT_A_TIME:
            if (entry := self.compiled.get(key)) is not None:  # by the thread that was waited for
                return entry
            with self._state_turn:
                model = structural_copy(self.model)  # with the state of this moment
            state = max((entry.state for entry in self.compiled.values()), key=len, default=())
            expected = Expectation(model, call.map(Tensor.detach))
            return self._add(key, compile_checked(model, expected, state))

    def _add(self, key: Hashable, compilation: Compilation) -> _Entry:
        expected, state = compilation.expected, tuple(compilation.expected.example.state)
        turn: contextlib.AbstractContextManager[object] = threading.Lock()
        if state:
            turn = self._state_turn
        elif compilation.installed.is_built_in:  # another package's may not take two calls at once
            turn = contextlib.nullcontext()
        entry = _Entry(
            compilation.run,
            _with_holes(expected.first.value),
            state,
            turn,
            compilation.job.resources,
        )
        # One that takes less state holds the rest as constants.
        kept = [item for item in self.compiled.items() if item[1].state == state]
        self.compiled = dict([*kept, (key, entry)][-_KEPT_SHAPES:])
        return entry


def _with_holes(value: Any) -> Any:
    return map_leaves(value, lambda leaf: _HOLE if isinstance(leaf, Tensor) else leaf)
