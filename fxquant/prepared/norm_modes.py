"""Keeps a model's BatchNorms in eval mode while their statistics are frozen."""

from dataclasses import dataclass

import torch
from torch import nn

from fxquant.layers.switches import Switch
from fxquant.prepared.store import Store
from fxquant.stored import Stored
from fxquant.util.ownership import Owned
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

    def notice_wiped_statistics(self) -> None:
        if self.applied and not torch.compiler.is_compiling():
            first = next((m for m in self.root.modules() if isinstance(m, BatchNorm)), None)
            if first is not None and not first.training and not _has_statistics(first):
                self.apply(True)

    def follow(self, is_frozen: bool) -> None:
        if is_frozen != self.applied:
            self.apply(is_frozen)

    def apply(self, is_frozen: bool) -> None:
        self.applied = is_frozen
        for norm in self.root.modules():
            if isinstance(norm, BatchNorm):
                norm.training = self.store.training and not (is_frozen and _has_statistics(norm))


def _has_statistics(norm: BatchNorm) -> bool:
    """False if they have just been wiped to be gathered anew, as by SWA's ``update_bn``."""
    count = norm.num_batches_tracked
    return norm.momentum is not None or count is None or count.is_meta or bool(count)
