"""The switches that all the quantizers of one model share."""

import contextlib
import enum
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from fxquant.layers import state
from fxquant.layers.state import Flag, State
from fxquant.util.interrupts import undone_by
from fxquant.util.torch_private import BUFFERS


class Switch(enum.IntEnum):
    """The places in the tensor, which checkpoints hold."""

    QUANTIZING = 0
    OBSERVING = 1  # ranges move, in train mode
    NORMS_FROZEN = 2


@dataclass
class _Block:
    quantizing: bool
    observing: bool


@dataclass
class _Holds:
    """The blocks of ``held_at`` that are open, and what was there before the first."""

    values: Tensor
    held: tuple[bool, bool] | None
    blocks: list[_Block]


_holds: "WeakKeyDictionary[Switches, _Holds]" = WeakKeyDictionary()
_holding = threading.RLock()


class Switches(State):
    """Each is 0 or 1. In a mean of states, one is on from a half upwards.

    But a mean quantizes if any of its states does, or an EMA would long be scored in float.
    """

    values: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("values", state.zeros(len(Switch)))
        state.write(self.values, 0, (1, 1, 0))
        # Calibration and its kin listen here: to each quantizer's input, and to each layer's call.
        self.on_tensor: Callable[..., None] | None = None
        self.on_layer: Callable[..., None] | None = None
        self.held: tuple[bool, bool] | None = None  # inside `held_at` alone

    def read(self) -> tuple[Flag, Flag]:
        """Whether the model is quantizing, and whether it is observing."""
        values = self.own("values")
        if state.is_on_host(values):
            quantizing, observing, _ = values.tolist()
            return quantizing > 0, observing >= 0.5
        if self.held is not None:
            return self.held
        return values[0] > 0, values[1] >= 0.5

    @property
    def is_held_off(self) -> bool:
        """Whether a block has turned quantizing off, which the host knows on any device."""
        return self.held is not None and not self.held[0]

    @property
    def is_active(self) -> bool:
        """False if the model is known to do nothing but compute in float."""
        if self.held is None and not state.is_on_host(self.values):
            return True
        return self.on_tensor is not None or any(self.read())

    def is_on(self, switch: Switch) -> bool:
        """This waits for the device, so no forward calls it there."""
        value = self.values.tolist()[switch]
        return value > 0 if switch is Switch.QUANTIZING else value >= 0.5

    def set(self, switch: Switch, is_on: bool) -> None:
        state.write(self.values, switch, [float(is_on)])
        if switch is not Switch.NORMS_FROZEN:
            self.held = None

    def hold(self, quantizing: bool, observing: bool) -> None:
        state.write(self.values, 0, (float(quantizing), float(observing)))
        self.held = quantizing, observing

    @contextlib.contextmanager
    def held_at(self, quantizing: bool, observing: bool) -> Iterator[None]:
        """Set two switches for a block. A device then skips the work that it would throw away.

        Blocks in several threads may end in any order. The last to end restores the switches.
        """
        block = _Block(quantizing, observing)

        def release() -> None:
            with _holding:
                if (holds := _holds.get(self)) is None:
                    return
                if blocks := [other for other in holds.blocks if other is not block]:
                    holds.blocks = blocks
                    self.hold(blocks[-1].quantizing, blocks[-1].observing)
                    return
                self.held = holds.held
                if state.is_on_host(holds.values):
                    state.write(self.values, 0, holds.values.tolist())
                else:
                    self.values[:2].copy_(holds.values)
                del _holds[self]

        with undone_by(release):
            with _holding:
                holds = _holds.setdefault(self, _Holds(self.values[:2].clone(), self.held, []))
                holds.blocks.append(block)
                self.hold(quantizing, observing)
            yield

    def _lasting_values(self) -> Tensor:
        """What is saved or copied inside a block must not stay as the block has set it."""
        if (holds := _holds.get(self)) is None:
            return self.values
        return torch.cat((holds.values.to(self.values.device), self.values[2:]))

    def after_save(self, state: dict[str, Any], prefix: str) -> None:
        if self in _holds:
            state[f"{prefix}values"] = self._lasting_values()

    def _to_data(self) -> dict[str, Any]:
        data = super()._to_data() | {"on_tensor": None, "on_layer": None, "held": None}
        return data | {BUFFERS: {"values": self._lasting_values()}}
