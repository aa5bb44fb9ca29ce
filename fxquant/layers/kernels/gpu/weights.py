"""Folds and fake-quantizes a weight and its bias, with one program for each row."""

import triton
import triton.language as tl

from fxquant.layers import bias as biases
from fxquant.layers import weight_quantizer as fitting
from fxquant.layers.kernels import sizes
from fxquant.layers.kernels.gpu.arithmetic import (
    choose_qparams,
    clamped,
    is_unclipped,
    read,
    read_range,
    rounded,
    unweighted,
)

CORRECTION, CLIP, HEAD = map(tl.constexpr, (fitting.CORRECTION, fitting.CLIP, fitting.HEAD))
LARGEST_CODE, PER_ROW = tl.constexpr(biases.LARGEST_CODE), tl.constexpr(sizes.PER_ROW)
BLOCK = tl.constexpr(512)


@triton.jit
def _input_factors(
    smoothing: tl.tensor,
    column: tl.tensor,
    columns: tl.int32,
    factors: tl.int32,
    taps: tl.int32,
    inputs: tl.int32,
    group_rows: tl.int32,
    is_on: tl.tensor,
) -> tl.tensor:
    """``taps`` columns in a row belong to one of the ``inputs`` channels of the row's group."""
    each = tl.full((BLOCK,), 1.0, tl.float32)
    if smoothing is not None:
        weight = read(smoothing + factors)
        if is_on & (weight > 0):
            channel = tl.program_id(0) // group_rows * inputs + column // taps % inputs
            each = tl.load(smoothing + channel, column < columns, 1.0).to(tl.float32)
            each = tl.div_rn(each, weight)
    return each


@triton.jit
def _nearest_steps(
    exact: tl.tensor,
    factor: tl.tensor,
    fitted: tl.tensor,
    offsets: tl.tensor,
    column: tl.tensor,
    rows: tl.int32,
    columns: tl.int32,
    channels: tl.int32,
    refined_at: tl.int32,
) -> tl.tensor:
    """With what ``refine`` adds. Its offsets are contiguous, whatever the weight's layout is."""
    steps = rounded(exact)
    if (refined_at != 0) & (read(fitted + refined_at) > 0):
        weight = read(offsets + rows * columns)
        place = tl.program_id(0) * columns + column % channels * (columns // channels)
        stored = tl.load(offsets + place + column // channels, column < columns, 0.0)
        added = tl.where(weight > 0, rounded(unweighted(stored.to(tl.float32), weight)), 0.0)
        steps += added * tl.where(factor < 0, -1.0, tl.where(factor > 0, 1.0, 0.0))
    return steps


@triton.jit
def quantize_weight(
    weight: tl.tensor,
    bias: tl.tensor,
    gamma: tl.tensor,
    beta: tl.tensor,
    log_clip: tl.tensor,
    mean: tl.tensor,
    variance: tl.tensor,
    switches: tl.tensor,
    fitted: tl.tensor,
    offsets: tl.tensor,
    smoothing: tl.tensor,
    input_range: tl.tensor,
    input_gain: tl.tensor,
    divisors: tl.tensor,
    new_weight: tl.tensor,
    new_bias: tl.tensor,
    moving_mean: tl.tensor,
    multipliers: tl.tensor,
    saved: tl.tensor,
    rows: tl.int32,
    columns: tl.int32,
    row_stride: tl.int32,
    column_stride: tl.int32,
    channels: tl.int32,
    refined_at: tl.int32,
    factors: tl.int32,
    taps: tl.int32,
    inputs: tl.int32,
    group_rows: tl.int32,
    lowest: tl.float32,
    highest: tl.float32,
    fitted_rows: tl.int32,
    reach: tl.float32,
    eps: tl.float32,
    input_lowest: tl.float32,
    input_highest: tl.float32,
    rounds_bias: tl.int32,
    mean_share: tl.float32,
) -> None:
    """A BatchNorm is folded in if it has a ``mean``. Without, its factor is divided out again."""
    row, quantizing = tl.program_id(0), read(switches) > 0
    if divisors is not None:
        share = read(divisors + rows)
        is_divided = quantizing & (share > 0)
        divisor = tl.div_rn(
            tl.where(is_divided, read(divisors + row), 1.0), tl.where(is_divided, share, 1.0)
        )
        tl.store(multipliers + row, tl.div_rn(1.0, divisor))
    factor, inverse = tl.full((), 1.0, tl.float32), tl.full((), 1.0, tl.float32)
    if variance is not None:
        inverse = tl.div_rn(1.0, tl.sqrt_rn(read(variance + row) + eps))
        factor = inverse
        if gamma is not None:
            factor *= read(gamma + row)
        if mean is None:
            factor = tl.where(quantizing, tl.where(tl.abs(factor) > 1e-12, factor, 1e-12), 1.0)

    least, largest = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    squares = tl.zeros((BLOCK,), tl.float32)
    start = row * 0
    while start < columns:
        column = start + tl.arange(0, BLOCK)
        given = tl.load(weight + row * row_stride + column * column_stride, column < columns, 0.0)
        each = _input_factors(
            smoothing, column, columns, factors, taps, inputs, group_rows, quantizing
        )
        values = given.to(tl.float32) * each * factor
        least, largest = tl.minimum(least, values), tl.maximum(largest, values)
        squares += values * values
        start += BLOCK
    low, high = tl.min(least), tl.max(largest)
    if reach > 0:
        limit = reach * tl.sqrt_rn(tl.div_rn(tl.sum(squares), columns.to(tl.float32)))
        low, high = tl.maximum(low, -limit), tl.minimum(high, limit)
    scale, first, last = choose_qparams(low, high, lowest, highest)
    if log_clip is None:
        scale *= tl.exp(unweighted(read(fitted + HEAD + fitted_rows + row), read(fitted + CLIP)))
    else:
        scale *= tl.exp(read(log_clip + row))
    own_scale = scale

    centred = unweighted(read(fitted + HEAD + row), read(fitted + CORRECTION))
    centred = tl.where(quantizing, centred, 0.0)
    if moving_mean is not None:
        tl.store(moving_mean + row, tl.load(moving_mean + row) + mean_share * centred)
    if new_bias is not None:
        if bias is not None:
            centred += read(bias + row)
        total = centred
        if mean is not None:
            centred -= read(mean + row)
            total = factor * centred
            if beta is not None:
                total += read(beta + row)
        if input_range is not None:
            input_low, input_high, is_set = read_range(input_range)
            step, _, _ = choose_qparams(input_low, input_high, input_lowest, input_highest)
            if input_gain is not None:
                step *= tl.exp(read(input_gain))
            if is_set & quantizing:
                scale = tl.maximum(scale, tl.div_rn(tl.abs(total), step * LARGEST_CODE))
                if rounds_bias != 0:
                    total = rounded(tl.div_rn(total, scale * step)) * (scale * step)
        tl.store(new_bias + row, total)

    start = row * 0
    while start < columns:
        column = start + tl.arange(0, BLOCK)
        place = row * row_stride + column * column_stride
        given = tl.load(weight + place, column < columns, 0.0)
        each = _input_factors(
            smoothing, column, columns, factors, taps, inputs, group_rows, quantizing
        )
        values = given.to(tl.float32) * each * factor
        exact = tl.div_rn(values, scale)
        steps = _nearest_steps(
            exact, factor, fitted, offsets, column, rows, columns, channels, refined_at
        )
        values = tl.where(quantizing, clamped(steps, first, last) * scale, values)
        if variance is not None and mean is None:
            values = tl.div_rn(values, factor)
        tl.store(new_weight + place, values, column < columns)
        start += BLOCK
    if saved is not None:
        kept = saved + row * PER_ROW
        tl.store(kept, quantizing.to(tl.float32))
        tl.store(kept + 1, scale)
        tl.store(kept + 2, first)
        tl.store(kept + 3, factor)
        tl.store(kept + 4, tl.where(quantizing & (own_scale == scale), scale, 0.0))
        tl.store(kept + 5, inverse)
        tl.store(kept + 6, centred)


@triton.jit
def weight_gradients(
    grad: tl.tensor,
    new_bias_grad: tl.tensor,
    weight: tl.tensor,
    saved: tl.tensor,
    fitted: tl.tensor,
    offsets: tl.tensor,
    smoothing: tl.tensor,
    weight_grad: tl.tensor,
    bias_grad: tl.tensor,
    gamma_grad: tl.tensor,
    clip_grad: tl.tensor,
    rows: tl.int32,
    columns: tl.int32,
    row_stride: tl.int32,
    column_stride: tl.int32,
    channels: tl.int32,
    refined_at: tl.int32,
    factors: tl.int32,
    taps: tl.int32,
    inputs: tl.int32,
    group_rows: tl.int32,
    lowest: tl.float32,
    highest: tl.float32,
    is_folded: tl.int32,
    is_learned: tl.int32,
) -> None:
    """Programs beyond the rows clear the spare entries of ``clip_grad``."""
    row = tl.program_id(0)
    by_clip = tl.full((), 0.0, tl.float32)
    if row < rows:
        kept = saved + row * PER_ROW
        quantizing, scale, first = tl.load(kept) > 0, tl.load(kept + 1), tl.load(kept + 2)
        factor, last = tl.load(kept + 3), first + (highest - lowest)
        gain = tl.where(is_folded != 0, factor, 1.0)
        by_scale, by_factor = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
        start = row * 0
        while start < columns:
            column = start + tl.arange(0, BLOCK)
            place = row * row_stride + column * column_stride
            each = _input_factors(
                smoothing, column, columns, factors, taps, inputs, group_rows, quantizing
            )
            values = tl.load(weight + place, column < columns, 0.0).to(tl.float32) * each
            passed = tl.load(grad + place, column < columns, 0.0).to(tl.float32)
            if quantizing & (is_learned != 0):
                exact = tl.div_rn(values * factor, scale)
                steps = _nearest_steps(
                    exact, factor, fitted, offsets, column, rows, columns, channels, refined_at
                )
                is_inside = is_unclipped(exact, first, last)
                by_scale += passed * (clamped(steps, first, last) - tl.where(is_inside, exact, 0.0))
                passed = tl.where(is_inside, passed, 0.0)
            by_factor += passed * values
            if weight_grad is not None:
                tl.store(weight_grad + place, passed * gain * each, column < columns)
            start += BLOCK
        by_clip = tl.sum(by_scale) * tl.load(kept + 4) / tl.where(is_folded != 0, 1.0, factor)
        if bias_grad is not None:
            tl.store(bias_grad + row, read(new_bias_grad + row) * gain)
        if gamma_grad is not None:
            total = tl.sum(by_factor) + read(new_bias_grad + row) * tl.load(kept + 6)
            tl.store(gamma_grad + row, total * tl.load(kept + 5))
    if clip_grad is not None:
        tl.store(clip_grad + row, by_clip)
