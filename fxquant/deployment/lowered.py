"""A module whose forward runs in another runtime."""

import contextlib
import threading
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fxquant.deployment import entry, generation, interface, key_values, notes, registry
from fxquant.deployment.agreement import Deployed, check_agreement, on_tensors
from fxquant.deployment.call import Call, swap_buffers
from fxquant.deployment.expectation import Expectation
from fxquant.deployment.exporters import ONE_AT_A_TIME
from fxquant.deployment.key_values import Hollow
from fxquant.deployment.protocol import BackendJob, Runner
from fxquant.deployment.state import Memory
from fxquant.errors import ExportError
from fxquant.prepared.parts import parts_of
from fxquant.stored import Stored
from fxquant.util.copying import structural_copy
from fxquant.util.torch_private import CHILDREN, ModuleEvents, buffer_table
from fxquant.util.values import map_leaves, structure_of

_KEPT_SHAPES = 8
_HOLE = torch.empty(0)  # where a tensor goes
_FREE = {"dynamic_batch": True, "dynamic_size": True}


class Compilation(NamedTuple):
    installed: registry.Installed
    job: BackendJob
    run: Runner | nn.Module
    expected: Expectation


def compile_checked(
    model: nn.Module,
    expected: Expectation,
    state: Sequence[str] = (),
    options: Mapping[str, Any] | None = None,
) -> Compilation:
    """``state`` names the buffers that other kinds of call are known to change."""
    target = parts_of(model, "lower").target
    installed = registry.by_name(target.runtime)
    expected.complete()
    expected.follow_state(state)
    job = BackendJob(model, expected.example, {**installed.backend.options, **(options or {})})
    with installed.importing(f"Running on {target.name}"):
        run = installed.backend.compile(job)
    if isinstance(run, nn.Module):
        deployed = _on_copies(run, expected.state.memory is Memory.ELSEWHERE)
    else:
        expected.refuse_what_no_graph_holds(is_file=False)
        notes.warn_of_lost_writes(target.name, expected.written_arguments())
        deployed = on_tensors(run)
    notes.warn_of_gaps(target.name, check_agreement(expected, deployed, target.name, run))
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


class _Compiled(NamedTuple):
    """The model in its runtime, for calls of one structure."""

    run: Runner
    output: Any  # with holes
    in_bfloat16: list[int]  # the outputs that a runtime gives in float32 instead
    state: tuple[str, ...]  # the buffers that it takes after the inputs, and gives back
    turn: contextlib.AbstractContextManager[object]
    resources: list[object]

    def outputs(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        outputs = list(self.run(inputs))
        for index in self.in_bfloat16:
            outputs[index] = outputs[index].bfloat16()
        return outputs


class Lowered(ModuleEvents, Stored, nn.Module):
    """Runtimes are fastest on fixed shapes, so it compiles once for each shape that it meets.

    A decoder meets another on each step. So calls with a cache, and all that ``generate`` makes,
    are compiled with free axes, if the back end and the model allow it.

    ``model`` is its own copy of the converted model, whose buffers hold the state between calls.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model, self.training = structural_copy(model, clone=True), False
        self._state_turn = threading.RLock()
        self._forget()

    @classmethod
    def of(cls, model: nn.Module, example: Call, compilation: Compilation) -> "Lowered":
        lowered = cls(model)
        lowered._add(_key_of(example), compilation)
        return lowered

    def _to_data(self) -> dict[str, Any]:
        data: dict[str, Any] = super()._to_data() | {"compiled": {}}
        del data["_state_turn"], data["_encoder"], data["_only_fixed"]
        return data

    def _from_data(self, data: dict[str, Any]) -> None:
        super()._from_data(data | {"_state_turn": threading.RLock()})
        self._forget()

    def _forget(self) -> None:
        self.compiled: dict[Hashable, _Compiled] = {}
        self._only_fixed: set[Hashable] = set()  # the kinds of call whose axes cannot be free
        self._encoder: dict[str, Lowered] = {}  # by its path. It is no child: it has no own state.

    def before_load(self, state: dict[str, Any], prefix: str) -> None:
        self._forget()  # the runtime holds the earlier weights

    def __getattr__(self, name: str) -> Any:
        if name == "generate" and hasattr(self.model, "generation_config"):
            return generation.generate_with(self.model, self._call_freely, self._encode)
        if name in ("config", "generation_config") or self._is_state(name):
            return getattr(self.model, name)
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if self._is_state(name):
            setattr(self.model, name, value)
        else:
            super().__setattr__(name, value)

    def _is_state(self, name: str) -> bool:
        model = vars(self).get(CHILDREN, {}).get("model")
        return model is not None and name != "model" and name in buffer_table(model)

    def get_buffer(self, target: str) -> Tensor:
        is_own_path = target.startswith("model.") and target in dict(self.named_buffers())
        return super().get_buffer(target) if is_own_path else self.model.get_buffer(target)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(args, kwargs, any(map(key_values.is_cache, (*args, *kwargs.values()))))

    def _call_freely(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(args, kwargs, True)

    def _encode(self, *args: Any, **kwargs: Any) -> Any:
        parts, path = entry.locate(self.model.get_encoder(), "lower")  # type: ignore[operator]
        with ONE_AT_A_TIME:
            if path not in self._encoder:
                encoder = entry.as_model(parts, path, "forward", Call(args, kwargs))
                self._encoder[path] = Lowered(encoder)
        return self._encoder[path]._call(args, kwargs, True)

    def _call(self, args: Any, kwargs: dict[str, Any], is_free: bool) -> Any:
        caches = [each for each in (*args, *kwargs.values()) if key_values.is_cache(each)]
        if caches:
            args, kwargs = key_values.opened((args, kwargs))
        call = Call(args, kwargs, opens_objects=True)
        compiled = (is_free and self._with_free_axes(call)) or self._with_fixed_axes(call)
        try:
            with compiled.turn:
                if not compiled.state:
                    outputs = compiled.outputs(call.tensors)
                else:
                    state = map(self.model.get_buffer, compiled.state)
                    outputs = compiled.outputs([*call.tensors, *state])
                    left = (tensor.clone() for tensor in outputs[-len(compiled.state) :])
                    swap_buffers(self.model, dict(zip(compiled.state, left, strict=True)))
        except Exception:
            with ONE_AT_A_TIME:  # if the model rejects the input too, its own error says more
                Expectation(_for_call(self.model, call), call)
            raise
        tensors = iter(outputs)
        value = map_leaves(compiled.output, lambda leaf: next(tensors) if leaf is _HOLE else leaf)
        return key_values.closed(value, caches) if caches else value

    def _with_fixed_axes(self, call: Call) -> _Compiled:
        return self.compiled.get(key := _key_of(call)) or self._compile(key, call, {})

    def _with_free_axes(self, call: Call) -> _Compiled | None:
        key = _key_of(call, interface.free_axes(self.model, call, _FREE))
        if key in self._only_fixed or key in self.compiled:
            return self.compiled.get(key)
        backend = registry.by_name(parts_of(self.model, "lower").target.runtime).backend
        reason = "This runtime takes only fixed sizes."
        if _FREE.keys() <= backend.options.keys():
            try:
                return self._compile(key, call, _FREE)
            except ExportError as error:
                reason = str(error)
        compiled = self._with_fixed_axes(call)  # which raises for any fault but that of the axes
        self._only_fixed.add(key)
        notes.warn_of_compiling_each_length(reason)
        return compiled

    def _compile(self, key: Hashable, call: Call, options: Mapping[str, Any]) -> _Compiled:
        with ONE_AT_A_TIME:
            if (found := self.compiled.get(key)) is not None:  # by the thread that was waited for
                return found
            with self._state_turn:
                model = structural_copy(self.model)  # with the state of this moment
            state = max((each.state for each in self.compiled.values()), key=len, default=())
            call = call.map(Tensor.detach)
            model = _for_call(model, call)
            return self._add(key, compile_checked(model, Expectation(model, call), state, options))

    def _add(self, key: Hashable, compilation: Compilation) -> _Compiled:
        expected, state = compilation.expected, tuple(compilation.expected.example.state)
        turn: contextlib.AbstractContextManager[object] = threading.Lock()
        if state:
            turn = self._state_turn
        elif compilation.installed.is_built_in:  # another package's may not take two calls at once
            turn = contextlib.nullcontext()
        output = _with_holes(expected.first.value)
        narrow = [i for i, y in enumerate(expected.calls[0][1]) if y.dtype is torch.bfloat16]
        compiled = _Compiled(
            compilation.run, output, narrow, state, turn, compilation.job.resources
        )
        # One that takes less state holds the rest as constants.
        kept = [item for item in self.compiled.items() if item[1].state == state]
        self.compiled = dict([*kept, (key, compiled)][-_KEPT_SHAPES:])
        return compiled


def _for_call(model: nn.Module, call: Call) -> nn.Module:
    return entry.as_model(parts_of(model, "lower"), "", "forward", call)


def _key_of(call: Call, axes: Sequence[Mapping[int, str]] = ()) -> Hashable:
    """Equal for the calls that one compilation serves."""
    arguments = call.args, call.kwargs
    if not (axes or key_values.caches_in(*arguments)):
        return structure_of(arguments)
    free = iter(axes)

    def described(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            names = next(free, {})
            return leaf.dtype, *(names.get(axis, size) for axis, size in enumerate(leaf.shape))
        return structure_of(leaf.cache) if isinstance(leaf, Hollow) else leaf

    return structure_of(map_leaves(arguments, described, objects=False))


def _with_holes(value: Any) -> Any:
    return map_leaves(value, lambda leaf: _HOLE if isinstance(leaf, Tensor) else leaf)
