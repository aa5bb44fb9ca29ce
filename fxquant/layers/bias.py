"""Rounds a bias as an integer kernel holds it."""

from torch import Tensor

from fxquant.layers.affine import StraightThrough, next_power_of_two

LARGEST_CODE = 2.0**30


def bias_step(
    bias: Tensor, scale: Tensor, input_scale: Tensor | float | None, bits: int | None
) -> Tensor | None:
    """The accumulator's step, times the power of two that fits a narrow bias into its bits."""
    if bits is None:
        return None
    if bits == 32:
        return None if input_scale is None else scale.detach() * input_scale
    bias, limit = bias.detach().float().abs(), (1 << bits - 1) - 1
    if input_scale is None:
        return (bias.max() / limit).clamp_min(1e-12)
    step = scale.detach() * input_scale
    return step * next_power_of_two((bias / step / limit).clamp_min(1))


def rounded_bias(
    bias: Tensor | None, scale: Tensor, input_scale: Tensor | float | None, bits: int | None
) -> Tensor | None:
    if bias is None or (step := bias_step(bias, scale, input_scale, bits)) is None:
        return bias
    return StraightThrough.apply(bias.float(), (bias.detach().float() / step).round_().mul_(step))
