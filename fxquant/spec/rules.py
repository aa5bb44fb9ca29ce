"""The versions of the planning rules.

A stored file names the rules that planned it. They plan whatever the file does not hold itself:
every graph of a version 1 file, and any graph that a later call makes necessary. So a change to
what the planner decides goes behind a property here, and a released version never changes.
"""

from dataclasses import dataclass

from fxquant.stored import Stored

LATEST = 2


@dataclass(frozen=True)
class Rules(Stored):
    version: int = LATEST

    @property
    def matches_by_argument_name(self) -> bool:
        """Whether a pattern's ``F.max_pool2d(x, 2)`` also matches ``nn.MaxPool2d(2)``."""
        return self.version >= 2

    @property
    def late_graphs_borrow_quantizers(self) -> bool:
        """Whether a graph that is built after preparation looks further for an op's quantizer.

        It may find it under the op's name in another graph, or take its layer's spare one.
        """
        return self.version >= 2

    @property
    def spots_batch_statistics(self) -> bool:
        """Whether a BatchNorm that uses each batch's statistics in eval mode stays unfolded."""
        return self.version >= 2

    @property
    def traces_options(self) -> bool:
        """Whether a call that passes flags through ``**kwargs`` gets a graph."""
        return self.version >= 2

    @property
    def argument_variants(self) -> int:
        """For how many kinds of call, such as with or without a mask, a forward is prepared."""
        return 16 if self.version >= 2 else 8

    @property
    def repeats_kinds_of_call(self) -> bool:
        """Whether they are listed by the order of a graph's guards, which repeats some."""
        return self.version < 2

    @property
    def defers_to_run_time(self) -> bool:
        """Whether a graph can hold branches, loops and breaks. Without, the forward is Python."""
        return self.version >= 2

    @property
    def balances_channels(self) -> bool:
        """Whether factors can move between all layers, and not only as in ``plan/smoothing.py``."""
        return self.version >= 2

    @property
    def spares_fragile_values(self) -> bool:
        """Whether the operands of a norm or a log, and a gated linear unit, stay in float."""
        return self.version >= 2
