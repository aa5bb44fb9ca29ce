"""The CPU's kernels. Each does one part of a job, and is built for one dtype.

An activation's runs each have one factor, if the job has ``channels``, or else one for each value.
"""

import math
from collections.abc import Callable
from typing import Any

import numba
import numpy

from fxquant.layers.affine import MARGIN, SMALLEST_SCALE
from fxquant.layers.kernels.cpu.vectors import (
    at_least,
    at_most,
    full,
    in_precision,
    is_at_most,
    largest,
    load,
    load_bits,
    load_one,
    magnitude,
    multiply_add,
    next_part,
    only,
    power_of_two,
    quotient,
    rounded,
    store,
    store_bits,
)
from fxquant.layers.kernels.sizes import FLOAT32, LANES, Job

_JOB = numpy.dtype(Job)
_ALL = (1 << LANES) - 1
_LN_2, _EXP_SERIES = math.log(2), tuple(1 / math.factorial(n) for n in range(7, -1, -1))
_jit = numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)
Loop = Callable[[Any, int], None]


def compiled(name: str, dtype: int) -> Any:
    """The C function that each thread calls. It takes parts of the job until none is left."""
    kernel = _jit(globals()[name](dtype))

    def work(shared: Any) -> None:
        job = numba.carray(shared, 1, _JOB)[0]
        while True:
            part = next_part(shared)
            if part >= job.parts:
                break
            kernel(job, part)

    return numba.cfunc("void(voidptr)", error_model="numpy")(work)


@_jit
def _runs_of(job: Any, part: int) -> range:
    runs = (job.count + job.run - 1) // job.run
    return range(runs * part // job.parts, runs * (part + 1) // job.parts)


@_jit
def _factor_of(job: Any, run: int) -> Any:
    return full(load_one(job.factors, run % job.channels) if job.channels else 1)


def extremes(dtype: int) -> Loop:
    """For each part, the least value and the largest, with zero among them. NaN if there is one."""

    def kernel(job: Any, part: int) -> None:
        x, factors, has_columns = job.x, job.factors, job.channels == 0
        low, high, is_number = full(0), full(0), _ALL
        for run in _runs_of(job, part):
            start, factor = run * job.run, _factor_of(job, run)
            length = min(job.run, job.count - start)
            for i in range(0, length, LANES):
                values = load(x, start + i, length - i, dtype)
                if factors:
                    each = load(factors, i, length - i, FLOAT32) if has_columns else factor
                    values = in_precision(values * each, dtype)
                low, high = at_most(low, values), at_least(high, values)
                is_number &= is_at_most(values, values)
        least = -largest(full(0) - low) if is_number == _ALL else math.nan
        store(job.results, 2 * part, 1, FLOAT32, full(least))
        store(job.results, 2 * part + 1, 1, FLOAT32, full(largest(high)))

    return kernel


def round_activation(dtype: int) -> Loop:
    """The mask says where the gradient passes. The slopes are LSQ's derivatives by the scale."""

    def kernel(job: Any, part: int) -> None:
        x, y, mask, slopes, factors = job.x, job.y, job.mask, job.slopes, job.factors
        scale, lowest, highest = full(job.scale), full(job.lowest), full(job.highest)
        floor, has_columns = in_precision(full(job.floor), dtype), job.channels == 0
        ceiling = in_precision(full(job.ceiling), dtype)
        least = at_least(full(job.lowest - 1) * scale, floor)  # and so finite
        most = at_most(full(job.highest + 1) * scale, ceiling)
        below, above = full(job.lowest - MARGIN), full(job.highest + MARGIN)
        for run in _runs_of(job, part):
            start, factor = run * job.run, _factor_of(job, run)
            length, word = min(job.run, job.count - start), run * -(-job.run // LANES)
            for i in range(0, length, LANES):
                values = load(x, start + i, length - i, dtype)
                if factors:
                    each = load(factors, i, length - i, FLOAT32) if has_columns else factor
                    values = in_precision(values * each, dtype)
                is_stopped = is_at_most(values, floor) | is_at_most(ceiling, values)
                exact = quotient(at_most(at_least(values, least), most), scale)
                nearest = rounded(exact)
                steps = at_most(at_least(nearest, lowest), highest)
                store(y, start + i, length - i, dtype, steps * scale)
                if slopes:
                    is_inside = is_at_most(below, exact) & is_at_most(exact, above)
                    slope = steps - only(is_inside, exact)
                    store(slopes, start + i, length - i, FLOAT32, slope)
                else:
                    is_inside = is_at_most(lowest, nearest) & is_at_most(nearest, highest)
                store_bits(mask, word, is_inside & ~is_stopped)
                word += 1

    return kernel


def activation_gradient(dtype: int) -> Loop:
    def kernel(job: Any, part: int) -> None:
        x, y, mask, factors, has_columns = job.x, job.y, job.mask, job.factors, job.channels == 0
        for run in _runs_of(job, part):
            start, factor = run * job.run, _factor_of(job, run)
            length, word = min(job.run, job.count - start), run * -(-job.run // LANES)
            for i in range(0, length, LANES):
                values = load(x, start + i, length - i, dtype)
                if factors:
                    each = load(factors, i, length - i, FLOAT32) if has_columns else factor
                    values = values * each
                store(y, start + i, length - i, dtype, only(load_bits(mask, word), values))
                word += 1

    return kernel


def rounded_hardswish(dtype: int) -> Loop:
    return _gated(dtype, _jit(_hardsigmoid))


def rounded_silu(dtype: int) -> Loop:
    return _gated(dtype, _jit(_sigmoid))


def _hardsigmoid(x: Any) -> Any:
    return quotient(at_most(at_least(x + full(3), full(0)), full(6)), full(6))


def _sigmoid(x: Any) -> Any:
    # Beyond 20, the rounded gate is 0 or 1 anyway.
    x = at_most(at_least(full(0) - x, full(-20)), full(20))
    octaves = rounded(x * full(1 / _LN_2))
    rest, power = multiply_add(octaves, full(-_LN_2), x), full(0)
    for coefficient in _EXP_SERIES:
        power = multiply_add(power, rest, full(coefficient))
    return full(1) / multiply_add(power, power_of_two(octaves), full(1))


def _gated(dtype: int, gate_of: Any) -> Loop:
    def kernel(job: Any, part: int) -> None:
        x, y, scale, runs = job.x, job.y, full(job.scale), _runs_of(job, part)
        end = min(runs.stop * job.run, job.count)
        for i in range(runs.start * job.run, end, LANES):
            values = load(x, i, end - i, dtype)
            gate = rounded(quotient(gate_of(values), scale)) * scale
            store(y, i, end - i, dtype, gate * values)

    return kernel


def round_weight(dtype: int) -> Loop:
    """Symmetrically, with a run for each row. The factors widen the rows' ranges.

    The scale is that of the input. A row's own is widened until its bias has a code.
    """

    def kernel(job: Any, part: int) -> None:
        x, y, length, lowest, highest = job.x, job.y, job.run, full(job.lowest), full(job.highest)
        for row in _runs_of(job, part):
            start, reach = row * length, full(0)
            for i in range(0, length, LANES):
                reach = at_least(reach, magnitude(load(x, start + i, length - i, dtype)))
            scale = at_least(full(largest(reach)) / highest, full(SMALLEST_SCALE))
            if job.factors:
                scale = scale * full(load_one(job.factors, row))
            if job.bias:
                bias = full(load_one(job.bias, row))
                scale = at_least(scale, magnitude(bias) / full(job.bias_reach))
                step = scale * full(job.scale)
                store(job.bias, row, 1, FLOAT32, rounded(bias / step) * step)
            for i in range(0, length, LANES):
                steps = rounded(quotient(load(x, start + i, length - i, dtype), scale))
                steps = at_most(at_least(steps, lowest), highest)
                store(y, start + i, length - i, dtype, steps * scale)

    return kernel
