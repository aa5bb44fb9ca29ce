"""Keeps a model's BatchNorms in eval mode while their statistics are frozen."""

from dataclasses import dataclass

from torch import nn

from fxquant.layers.switches import Switch
from fxquant.prepared.store import Store
from fxquant.stored import Stored
from fxquant.util.copying import Owned
from fxquant.util.torch_private import BatchNorm


@dataclass(eq=False)
class NormModes(Owned, Stored):
    """The switch says what is wanted. A BatchNorm goes by its own ``training`` flag."""

    root: nn.Module
    store: Store
    applied: bool = False  # whether those flags were last set for frozen statistics

    def freeze(self, is_frozen: bool = True) -> None:
        self.store.switches.set(Switch.NORMS_FROZEN, is_frozen)
        self.apply(is_frozen)

    def follow_switch(self) -> None:
        """Averaging or broadcasting may have written it. Reading it waits for its device."""
        if not (self.store.is_converted or self.store.switches.values.is_meta):
            self.follow(self.store.switches.is_on(Switch.NORMS_FROZEN))

    def follow(self, is_frozen: bool) -> None:
        if is_frozen != self.applied:
            self.apply(is_frozen)

    def apply(self, is_frozen: bool) -> None:
        self.applied = is_frozen
        for norm in self.root.modules():
            if isinstance(norm, BatchNorm):
                norm.training = self.store.training and not is_frozen
