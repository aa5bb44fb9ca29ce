"""The switches that all the quantizers of one model share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fxquant.util.copying import Owned


@dataclass(eq=False)
class Switches(Owned):
    quantizing: bool = True
    observing: bool = True  # ranges move, in train mode
    norms_frozen: bool = False
    # Calibration and its kin listen here: to each quantizer's input, and to each layer's call.
    on_tensor: Callable[..., None] | None = None
    on_layer: Callable[[Any], None] | None = None

    @property
    def is_active(self) -> bool:
        return self.quantizing or self.observing or self.on_tensor is not None
