"""The numbers on which the kernels and their callers agree."""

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


def step_limits(codes: NumberFormat) -> tuple[float, float]:
    """The outer steps of a symmetric format. For any other, 0 and the count of its intervals."""
    first, last = codes.limits
    zero = codes.middle_code if codes.symmetric else first
    return float(first - zero), float(last - zero)


def has_kernel(codes: NumberFormat) -> bool:
    return codes.rounding == "half_even" and not codes.power_of_two
