"""Finds what a model keeps from one call to the next, by calling a copy of it."""

import enum
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fxquant.deployment.call import Call, Result, swap_buffers
from fxquant.deployment.influence import Influence
from fxquant.deployment.simulation import Rounding, Simulation
from fxquant.prepared.parts import parts_of
from fxquant.util.interrupts import undone_by
from fxquant.util.torch_private import buffer_table, write_count
from fxquant.util.values import leaves_in, structure_of, tensors_in

_MANY_CALLS = 100_003  # a prime, so that a counter does not come round to where it was


class Memory(enum.Enum):
    NONE = enum.auto()
    BUFFERS = enum.auto()  # of a fixed shape, which a runtime can take and give back
    ELSEWHERE = enum.auto()  # an attribute, a global, Python's random numbers, the clock


class State(NamedTuple):
    memory: Memory = Memory.NONE
    paths: tuple[str, ...] = ()  # of what is known to change
    is_random: bool = False  # it draws from torch's generator


class Watch:
    """Notes what the simulation's calls change, starting with its first."""

    def __init__(self, simulation: Simulation) -> None:
        self.simulation, self.initial = simulation, _buffers_of(simulation.original)
        self.moved: dict[str, None] = {}
        self.note()

    def note(self) -> None:
        self.moved |= dict.fromkeys(_changed(self.initial, _buffers_of(self.simulation.model)))

    def conclude(self, example: Call, first: Result) -> State:
        """Calls the example again. Only what can change the outputs counts as state."""
        simulation, model = self.simulation, self.simulation.model
        buffers, numbers = _copies(_buffers_of(model)), _copies(_numbers(model))
        generator, marks = torch.get_rng_state(), _write_marks(model)
        is_steady = _same(first, simulation.attempt(example))
        self.note()
        counters = _changed(numbers, _numbers(model))
        moving = _changed(buffers, _buffers_of(model))
        written = [*moving, *_written_since(marks, model)]
        if is_steady and not counters and not written:
            return State()
        try:
            # A delay line or a running maximum may change no output in the calls that are tried.
            if is_carried := self._can_reach_outputs(written, example):
                self.moved |= dict.fromkeys(written)
            if not is_steady and not generator.equal(torch.get_rng_state()):
                return self._in_buffers()._replace(is_random=True)
            if not is_steady:
                swap_buffers(model, _copies({path: self.initial.get(path) for path in self.moved}))
            # A counter may matter only after many calls.
            for path in counters:
                owner, _, name = path.rpartition(".")
                attributes = vars(model.get_submodule(owner))
                attributes[name] = _much_later(numbers.get(path), attributes[name])
            if (counters or not is_steady) and not _same(first, simulation.attempt(example)):
                return State(Memory.ELSEWHERE, tuple(counters))
            if is_steady and not is_carried:
                now = _buffers_of(model)
                swap_buffers(model, {p: _much_later(buffers.get(p), now[p]) for p in moving})
                if not moving or _same(first, simulation.attempt(example)):
                    return State()
            return self._in_buffers()
        finally:
            simulation.reset()

    def _can_reach_outputs(self, paths: list[str], example: Call) -> bool:
        if not paths:
            return False
        scout = self.simulation.twin()
        scout.attempt(example)  # which makes any buffer that is made on first use
        influence = Influence(tensors_in([_buffers_of(scout.model).get(path) for path in paths]))
        with undone_by(influence.stop):
            influence.start()
            result = scout.attempt(example, Rounding(lambda _, x, usual: usual(x)))
        return result is not None and (
            influence.is_read_by_python or influence.reaches(result.outputs)
        )

    def _in_buffers(self) -> State:
        now = _buffers_of(self.simulation.model)
        reshaped = [
            p for p in self.moved if structure_of(self.initial.get(p)) != structure_of(now.get(p))
        ]
        if reshaped:
            return State(Memory.ELSEWHERE, tuple(reshaped))
        return State(Memory.BUFFERS if self.moved else Memory.NONE, tuple(self.moved))


def _users_modules(model: nn.Module) -> Iterable[tuple[str, nn.Module]]:
    ours = set(parts_of(model, "export").store.modules())
    return ((f"{path}." if path else "", m) for path, m in model.named_modules() if m not in ours)


def _buffers_of(model: nn.Module) -> dict[str, Any]:
    return {
        prefix + name: buffer
        for prefix, module in _users_modules(model)
        for name, buffer in buffer_table(module).items()
    }


def _write_marks(model: nn.Module) -> dict[str, tuple[Tensor, int]]:
    buffers = _buffers_of(model).items()
    return {path: (b, write_count(b)) for path, b in buffers if b is not None}


def _written_since(marks: dict[str, tuple[Tensor, int]], model: nn.Module) -> list[str]:
    now = _buffers_of(model)
    return [p for p, (b, count) in marks.items() if now.get(p) is not b or write_count(b) != count]


def _numbers(model: nn.Module) -> dict[str, Any]:
    return {
        prefix + name: value
        for prefix, module in _users_modules(model)
        for name, value in vars(module).items()
        if type(value) in (int, float) or isinstance(value, Tensor)
    }


def _copies(values: dict[str, Any]) -> dict[str, Any]:
    return {path: v.clone() if isinstance(v, Tensor) else v for path, v in values.items()}


def _changed(before: dict[str, Any], after: dict[str, Any]) -> list[str]:
    return [path for path, value in after.items() if not _is_equal(before.get(path), value, 0)]


def _much_later(before: Any, now: Any) -> Any:
    if isinstance(now, Tensor):
        can_count = structure_of(before) == structure_of(now) and now.dtype is not torch.bool
    else:
        can_count = type(before) is type(now) and now is not None
    return now + (now - before) * _MANY_CALLS if can_count else now


def _same(first: Result, second: Result | None) -> bool:
    if second is None:
        return False
    pairs = [[x for x in leaves_in(r.value) if isinstance(x, Tensor)] for r in (first, second)]
    return len(pairs[0]) == len(pairs[1]) and all(
        _is_equal(a, b, 1e-5) for a, b in zip(*pairs, strict=True)
    )


def _is_equal(a: Any, b: Any, tolerance: float) -> bool:
    """``tolerance`` is for sums that several threads add up in any order."""
    if structure_of(a) != structure_of(b):
        return False
    if not isinstance(a, Tensor) or a.is_meta:
        return True
    a, b = a.to_dense(), b.to_dense()
    if a.equal(b) or not (a.is_floating_point() or a.is_complex()):
        return a.equal(b)
    margin = tolerance * a.abs().nan_to_num(0, 0).median().item()
    return torch.allclose(a, b, tolerance, margin, equal_nan=True)
