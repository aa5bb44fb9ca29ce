"""How an activation's range follows its batches."""

import math

MOMENTUM = 0.05
NARROWEST = 1e-8  # the range of a tensor of zeros
GROWTH = 1.5  # of a learned range in one step, so that no freak batch can stretch it far


def reach_per_norm(bits: int, count: int) -> float:
    """A learned range follows its tensor only if that outgrows it, as from a start at zero.

    A range that suits bell-shaped values reaches about this far, over their L2 norm, and is left
    to learning.
    """
    return min(bits / 2, 4) / math.sqrt(count)
