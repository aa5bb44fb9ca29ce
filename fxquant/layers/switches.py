"""The switches that all the quantizers of one model share."""

import contextlib
import enum
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from fxquant.layers import state
from fxquant.layers.state import Flag, State
from fxquant.util.interrupts import undone_by


class Switch(enum.IntEnum):
    """The places in the tensor, which checkpoints hold."""

    QUANTIZING = 0
    OBSERVING = 1  # ranges move, in train mode
    NORMS_FROZEN = 2


class Switches(State):
    """Each is 0 or 1. In a mean of states, one is on from a half upwards."""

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
            return quantizing >= 0.5, observing >= 0.5
        if self.held is not None:
            return self.held
        flags = values >= 0.5
        return flags[0], flags[1]

    @property
    def is_active(self) -> bool:
        """False if the model is known to do nothing but compute in float."""
        if self.held is None and not state.is_on_host(self.values):
            return True
        return self.on_tensor is not None or any(self.read())

    def is_on(self, switch: Switch) -> bool:
        """This waits for the device, so no forward calls it there."""
        return self.values.tolist()[switch] >= 0.5

    def set(self, switch: Switch, is_on: bool) -> None:
        state.write(self.values, switch, [float(is_on)])
        if switch is not Switch.NORMS_FROZEN:
            self.held = None

    def hold(self, quantizing: bool, observing: bool) -> None:
        state.write(self.values, 0, (float(quantizing), float(observing)))
        self.held = quantizing, observing

    @contextlib.contextmanager
    def held_at(self, quantizing: bool, observing: bool) -> Iterator[None]:
        """Set two switches for a block. A device then skips the work that it would throw away."""
        earlier, values = self.held, self.values[:2].clone()

        def release() -> None:
            self.held = earlier
            if state.is_on_host(values):
                state.write(self.values, 0, values.tolist())
            else:
                self.values[:2].copy_(values)

        with undone_by(release):
            self.hold(quantizing, observing)
            yield

    def _to_data(self) -> dict[str, Any]:
        return super()._to_data() | {"on_tensor": None, "on_layer": None, "held": None}
