"""Observes and fake-quantizes an activation, with the smoothing and the clamp before it."""

import math

import triton
import triton.language as tl

from fxquant.layers import ranges
from fxquant.layers.kernels import sizes
from fxquant.layers.kernels.gpu.arithmetic import (
    choose_qparams,
    clamped,
    is_unclipped,
    read,
    read_range,
    rounded,
)

MASK_BYTES, TILE, MOST_PROGRAMS = map(
    tl.constexpr, (sizes.MASK_BYTES, sizes.TILE, sizes.MOST_PROGRAMS)
)
OBSERVE, ROUND, PARTIALS, MASK = map(
    tl.constexpr, (sizes.OBSERVE, sizes.ROUND, sizes.PARTIALS, sizes.MASK)
)
SCALE, LOWEST, HIGHEST, QUANTIZING = map(
    tl.constexpr, (sizes.SCALE, sizes.LOWEST, sizes.HIGHEST, sizes.QUANTIZING)
)
MOMENTUM, NARROWEST, GROWTH, INFINITY = map(
    tl.constexpr, (ranges.MOMENTUM, ranges.NARROWEST, ranges.GROWTH, math.inf)
)


@triton.jit
def _tile(tile: tl.tensor) -> tl.tensor:
    return tile * TILE + 8 * tl.arange(0, MASK_BYTES)[:, None] + tl.arange(0, 8)[None, :]


@triton.jit
def _mask_bytes(scratch: tl.tensor, tile: tl.tensor) -> tl.tensor:
    return scratch + 4 * MASK + tile * MASK_BYTES + tl.arange(0, MASK_BYTES)


@triton.jit
def _smoothed(
    x: tl.tensor,
    index: tl.tensor,
    smoothing: tl.tensor,
    is_on: tl.tensor,
    factors: tl.int32,
    channels: tl.int32,
    stride: tl.int32,
) -> tl.tensor:
    """In float32, but rounded to the dtype of ``x`` wherever torch's ops would be."""
    y = x.to(tl.float32)
    if smoothing is not None:
        weight = read(smoothing + factors)
        if is_on & (weight > 0):
            each = tl.div_rn(read(smoothing + index // stride % channels), weight)
            y = (y * tl.div_rn(1.0, each).to(x.dtype).to(tl.float32)).to(x.dtype).to(tl.float32)
    return y


@triton.jit
def _moved_range(
    workspace: tl.tensor,
    floor: tl.float32,
    ceiling: tl.float32,
    multiple: tl.float32,
    is_learned: tl.constexpr,
) -> tuple:
    """As ``Quantizer._observe``. Returns the range, whether it is set, and whether it has moved."""
    old_low, old_high, is_set = read_range(workspace)
    each = workspace + PARTIALS + tl.arange(0, MOST_PROGRAMS)
    is_written = tl.arange(0, MOST_PROGRAMS) < tl.num_programs(0)
    least = tl.min(tl.load(each, is_written, 0.0))
    largest = tl.max(tl.load(each + MOST_PROGRAMS, is_written, 0.0))
    is_finite = (least > -INFINITY) & (largest < INFINITY)
    low = clamped(least, floor, ceiling)
    high = clamped(tl.maximum(largest, NARROWEST), floor, ceiling)
    if old_high - old_low > 2 * NARROWEST:
        if is_learned:
            squares = tl.sum(tl.load(each + 2 * MOST_PROGRAMS, is_written, 0.0))
            reach = tl.maximum(-old_low, old_high)
            reach = tl.where(reach < multiple * tl.sqrt(squares), GROWTH * reach, 0.0)
            low = tl.minimum(old_low, tl.maximum(low, -reach))
            high = tl.maximum(old_high, tl.minimum(high, reach))
        else:
            low = old_low + MOMENTUM * (low - old_low)
            high = old_high + MOMENTUM * (high - old_high)
    low, high = tl.where(is_finite, low, old_low), tl.where(is_finite, high, old_high)
    return low, high, is_set | is_finite, is_finite


@triton.jit
def _tie_break(low: tl.tensor, scale: tl.tensor, first: tl.tensor, lowest: tl.float32) -> tl.tensor:
    """What the first step lacks of ``convert``'s, which divides in float64.

    For a range from -a to a, the quotient often rounds to a tie in float32.
    """
    step = scale.to(tl.float64)
    excess = 2 * (low.to(tl.float64) - first.to(tl.float64) * step)
    return tl.where(
        lowest < 0, 0.0, tl.where(excess > step, 1.0, tl.where(excess < -step, -1.0, 0.0))
    )


@triton.jit
def quantize_activation(
    x: tl.tensor,
    switches: tl.tensor,
    smoothing: tl.tensor,
    log_gain: tl.tensor,
    y: tl.tensor,
    stored_range: tl.tensor,
    scratch: tl.tensor,
    slopes: tl.tensor,
    count: tl.int32,
    factors: tl.int32,
    channels: tl.int32,
    stride: tl.int32,
    floor: tl.float32,
    ceiling: tl.float32,
    lowest: tl.float32,
    highest: tl.float32,
    multiple: tl.float32,
    may_observe: tl.int32,
    is_divided: tl.int32,
    keeps_mask: tl.int32,
    stages: tl.int32,
) -> None:
    """Rounding needs the extremes from all programs. So only a lone one may run both stages."""
    program = tl.program_id(0)
    workspace = scratch.to(tl.pointer_type(tl.float32))
    observing = (may_observe != 0) & (read(switches + 1) >= 0.5)
    quantizing = read(switches) > 0
    if observing & ((stages & OBSERVE) != 0):
        least, largest = tl.zeros((MASK_BYTES,), tl.float32), tl.zeros((MASK_BYTES,), tl.float32)
        squares = tl.zeros((MASK_BYTES,), tl.float32)
        tile = program
        while tile * TILE < count:
            index = _tile(tile)
            given = tl.load(x + index, index < count, 0.0)
            divides = (is_divided == 0) | (quantizing == 0)
            values = _smoothed(given, index, smoothing, divides, factors, channels, stride)
            values = tl.where(values == values, values, INFINITY)  # min and max pass over a NaN
            least = tl.minimum(least, tl.min(values, 1))
            largest = tl.maximum(largest, tl.max(values, 1))
            if log_gain is not None:
                values = clamped(values, floor, ceiling)
                squares += tl.sum(values * values, 1)
            tile += tl.num_programs(0)
        tl.store(workspace + PARTIALS + program, tl.min(least))
        tl.store(workspace + PARTIALS + MOST_PROGRAMS + program, tl.max(largest))
        if log_gain is not None:
            tl.store(workspace + PARTIALS + 2 * MOST_PROGRAMS + program, tl.sum(squares))
        if program == 0:  # it will overwrite the range while the others still need the old one
            three = tl.arange(0, 4)
            tl.store(workspace + three, tl.load(stored_range + three, three < 3), three < 3)
    tl.debug_barrier()
    if (stages & ROUND) != 0:
        if observing:
            low, high, is_set, has_moved = _moved_range(
                workspace, floor, ceiling, multiple, log_gain is not None
            )
            if has_moved & (program == 0):
                tl.store(stored_range, low)
                tl.store(stored_range + 1, high)
                tl.store(stored_range + 2, 1.0)
        else:
            low, high, is_set = read_range(stored_range)
        scale, first, last = choose_qparams(low, high, lowest, highest)
        if log_gain is None:
            shift = _tie_break(low, scale, first, lowest)
            first, last = first + shift, last + shift
        else:
            scale *= tl.exp(read(log_gain))
        is_on = quantizing & is_set
        if (keeps_mask != 0) & (program == 0):
            tl.store(workspace + SCALE, tl.where(is_on, scale, 0.0))
            tl.store(workspace + LOWEST, first)
            tl.store(workspace + HIGHEST, last)
            tl.store(workspace + QUANTIZING, quantizing.to(tl.float32))
        tile = program
        while tile * TILE < count:
            index = _tile(tile)
            given = tl.load(x + index, index < count, 0.0)
            divides = quantizing & (is_divided == 0)
            values = _smoothed(given, index, smoothing, divides, factors, channels, stride)
            is_stopped = (values <= floor) | (values >= ceiling)
            values = clamped(values, floor, ceiling).to(given.dtype).to(tl.float32)
            exact = tl.div_rn(values, scale)
            nearest = rounded(exact)
            steps = clamped(nearest, first, last)
            tl.store(y + index, tl.where(is_on, steps * scale, values), index < count)
            if slopes is None:
                is_inside = steps == nearest
            else:
                # LSQ's derivative by the scale. Where it is an outer step, -1 or 1 stands for it.
                is_inside = is_unclipped(exact, first, last)
                slope = tl.where(is_inside, steps - exact, tl.where(exact < first, -1.0, 1.0))
                tl.store(slopes + index, slope, index < count)
            if keeps_mask != 0:
                passes = tl.where(is_stopped, 0, tl.where(is_on, is_inside.to(tl.int32), 1))
                bits = tl.sum(passes << tl.arange(0, 8)[None, :], 1)
                tl.store(_mask_bytes(scratch, tile), bits.to(tl.uint8))
            tile += tl.num_programs(0)


@triton.jit
def activation_gradient(
    grad: tl.tensor,
    scratch: tl.tensor,
    smoothing: tl.tensor,
    slopes: tl.tensor,
    x_grad: tl.tensor,
    gain_grads: tl.tensor,
    count: tl.int32,
    factors: tl.int32,
    channels: tl.int32,
    stride: tl.int32,
) -> None:
    """Each program writes its share of the gain's gradient."""
    workspace = scratch.to(tl.pointer_type(tl.float32))
    quantizing, total = tl.load(workspace + QUANTIZING) > 0, tl.zeros((MASK_BYTES,), tl.float32)
    tile = tl.program_id(0)
    while tile * TILE < count:
        index = _tile(tile)
        given = tl.load(grad + index, index < count, 0.0)
        bits = tl.load(_mask_bytes(scratch, tile)).to(tl.int32)
        passes = (bits[:, None] >> tl.arange(0, 8)[None, :]) & 1
        values = _smoothed(given, index, smoothing, quantizing, factors, channels, stride)
        tl.store(x_grad + index, tl.where(passes != 0, values, 0.0), index < count)
        if slopes is not None:
            slope = tl.load(slopes + index, index < count, 0.0).to(tl.float32)
            outer = tl.where(slope < 0, tl.load(workspace + LOWEST), tl.load(workspace + HIGHEST))
            total += tl.sum(given.to(tl.float32) * tl.where(tl.abs(slope) == 1, outer, slope), 1)
        tile += tl.num_programs(0)
    if slopes is not None:
        scale = tl.load(workspace + SCALE)
        tl.store(gain_grads + tl.program_id(0), tl.where(scale > 0, tl.sum(total) * scale, 0.0))


@triton.jit
def apply_rounded_gate(
    x: tl.tensor, switches: tl.tensor, y: tl.tensor, count: tl.int32, is_hard: tl.int32
) -> None:
    index = _tile(tl.program_id(0))
    values = tl.load(x + index, index < count, 0.0).to(tl.float32)
    if is_hard != 0:
        gate = tl.div_rn(clamped(values + 3.0, 0.0, 6.0), 6.0)
    else:
        gate = tl.div_rn(1.0, 1.0 + tl.exp(-values))
    if read(switches) > 0:
        gate = rounded(tl.div_rn(gate, 1 / 255)) * (1 / 255)
    tl.store(y + index, gate * values, index < count)
