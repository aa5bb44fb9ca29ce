"""The numbers on which the kernels and their callers agree."""

import ctypes

from fxquant.layers.fake_quantize import Clamp
from fxquant.spec.number_format import NumberFormat

# A program takes a tile at a time. Each byte of its mask has the bits of 8 neighbours.
MASK_BYTES = 512
TILE = 8 * MASK_BYTES
MOST_PROGRAMS = 512  # they loop over the tiles
OBSERVE, ROUND = 1, 2  # the stages that a launch is to run

# The places in an activation's workspace, in float32s. First comes the range before this batch.
SCALE, LOWEST, HIGHEST, QUANTIZING = range(4, 8)
PARTIALS = 8  # from each program: the least values, the largest, and the sums of squares
MASK = PARTIALS + 3 * MOST_PROGRAMS

PER_ROW = 8  # the floats that the backward pass needs of each row of a weight

# On the CPU:
LANES = 16  # of a vector, which has as many bits in a mask
FLOAT32, FLOAT16, BFLOAT16 = range(3)


class Job(ctypes.Structure):
    """What a CPU kernel is given. A tensor is its address, or 0; its values lie in runs."""

    _fields_ = [
        *((name, ctypes.c_int64) for name in ("next_part", "parts", "count", "run", "channels")),
        *((name, ctypes.c_int64) for name in ("x", "y", "mask", "slopes", "factors", "results")),
        ("bias", ctypes.c_int64),
        *((name, ctypes.c_float) for name in ("scale", "lowest", "highest", "floor", "ceiling")),
        ("bias_reach", ctypes.c_float),
    ]


def step_limits(codes: NumberFormat) -> tuple[float, float]:
    """The outer steps of a symmetric format. For any other, 0 and the count of its intervals."""
    first, last = codes.limits
    zero = codes.middle_code if codes.symmetric else first
    return float(first - zero), float(last - zero)


def has_kernel(codes: NumberFormat) -> bool:
    return codes.rounding == "half_even" and not codes.power_of_two


def has_kernel_for(clamp: Clamp | None) -> bool:
    """Unlike the others, clamp_min lets the gradient through at its limit."""
    return clamp is None or clamp[1] is not None or clamp[0] == 0
