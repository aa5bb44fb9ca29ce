"""What ``affine.py`` does, for the kernels. Divisions are exact, so that the codes are the same."""

import triton
import triton.language as tl

from fxquant.layers import affine, state

_SMALLEST_SCALE = tl.constexpr(affine.SMALLEST_SCALE)
_MARGIN = tl.constexpr(affine.MARGIN)
_LEAST_WEIGHT = tl.constexpr(state.LEAST_WEIGHT)
_WHOLE_FROM = tl.constexpr(2.0**23)  # in float32


@triton.jit
def read(pointer: tl.tensor) -> tl.tensor:
    return tl.load(pointer).to(tl.float32)


@triton.jit
def rounded(x: tl.tensor) -> tl.tensor:
    """Half to even. Triton's interpreter lacks CUDA's own function for that."""
    shift = tl.where(x < 0, -_WHOLE_FROM, _WHOLE_FROM)
    return tl.where(tl.abs(x) < _WHOLE_FROM, (x + shift) - shift, x)


@triton.jit
def clamped(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """A NaN stays one. As a limit, it stands for none."""
    return tl.where(x < low, low, tl.where(x > high, high, x))


@triton.jit
def is_unclipped(exact: tl.tensor, lowest: tl.tensor, highest: tl.tensor) -> tl.tensor:
    """Where a learned range lets the gradient through."""
    return (exact >= lowest - _MARGIN) & (exact <= highest + _MARGIN)


@triton.jit
def unweighted(value: tl.tensor, weight: tl.tensor) -> tl.tensor:
    return tl.div_rn(value, tl.maximum(weight, _LEAST_WEIGHT))


@triton.jit
def read_range(stored: tl.tensor) -> tuple:
    """Low, high, and whether they are set."""
    weight = read(stored + 2)
    return unweighted(read(stored), weight), unweighted(read(stored + 1), weight), weight > 0


@triton.jit
def choose_qparams(
    low: tl.tensor, high: tl.tensor, lowest: tl.float32, highest: tl.float32
) -> tuple:
    """The scale and the outer steps. ``lowest`` and ``highest`` are a format's ``step_limits``."""
    is_symmetric = lowest < 0
    reach = tl.where(is_symmetric, tl.maximum(-low, high), high - low)
    scale = tl.maximum(tl.div_rn(reach, highest), _SMALLEST_SCALE)
    first = tl.where(is_symmetric, lowest, rounded(tl.div_rn(low, scale)))
    return scale, first, first + (highest - lowest)
