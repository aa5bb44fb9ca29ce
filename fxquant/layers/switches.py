"""The switches that all the quantizers of one model share."""

from dataclasses import dataclass

from fxquant.copying import Owned


@dataclass(eq=False)
class Switches(Owned):
    quantizing: bool = True
    observing: bool = True  # ranges move, in train mode
    norms_frozen: bool = False
    calibrating: bool = False

    @property
    def is_active(self) -> bool:
        return self.quantizing or self.observing or self.calibrating
