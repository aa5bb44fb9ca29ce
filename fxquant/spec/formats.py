"""The number formats that a config and a target give to activations and weights."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from fxquant.spec.config import Precision
from fxquant.spec.kernels import float_input_reason
from fxquant.spec.number_format import (
    PER_CHANNEL,
    PER_TENSOR,
    PER_TOKEN,
    Block,
    IntegerType,
    NumberFormat,
    per_group,
)
from fxquant.spec.targets import Target
from fxquant.stored import Stored


@dataclass(frozen=True)
class ActivationFormat(Stored):
    codes: NumberFormat
    fixed_range: tuple[float, float] | None = None
    learned: bool = False

    @classmethod
    def of(
        cls, precision: Precision, target: Target, fixed_range: tuple[float, float] | None = None
    ) -> Self:
        dtype = IntegerType(precision.activation_bits or 8, target.signed_activations)
        codes = NumberFormat(
            dtype,
            dtype.limits,
            PER_TENSOR,
            target.symmetric_activations or precision.symmetric_activations,
            target.power_of_two_scales,
            target.rounding,
        )
        return cls(codes, fixed_range, precision.learn_ranges and fixed_range is None)

    @classmethod
    def of_gate(cls, target: Target, kind: str) -> Self:
        """For the sigmoid inside a SiLU, and the like. ``kind`` is the gated op's."""
        own = target.support("sigmoid", {}).fixed_range if kind == "silu" else None
        dtype = IntegerType(8, target.signed_activations)
        return cls(NumberFormat(dtype, dtype.limits), (0.0, own[1] if own else 1.0))

    def to_list(self) -> list[Any]:
        return [self.codes.to_list(), self.fixed_range and list(self.fixed_range), self.learned]

    @classmethod
    def from_list(cls, data: Sequence[Any]) -> Self:
        codes, fixed_range, learned = data
        return cls(NumberFormat.from_list(codes), fixed_range and tuple(fixed_range), learned)


@dataclass(frozen=True)
class WeightFormat(Stored):
    codes: NumberFormat
    depthwise_codes: NumberFormat  # the same, but for its limits
    bias_bits: int | None = 32  # None: the bias stays float
    learned: bool = False
    dynamic_input: NumberFormat | None = None  # how a linear layer rounds its own input

    @classmethod
    def of(cls, precision: Precision, target: Target, kind: str = "linear") -> Self:
        dtype = IntegerType(precision.weight_bits, signed=True)
        is_symmetric = precision.symmetric_weights is not False or dtype.bits == 1
        # A table has the format of a linear layer, since the two may be one weight.
        is_matrix = kind in ("linear", "embedding")
        group_size = precision.group_size if is_matrix else None
        largest = target.weight_limit, target.depthwise_weight_limit
        if group_size and "static" not in target.group_activations:
            largest = 127, 127  # the limits are those of the static kernels
        widest = max(dtype.limits[1], 1)
        # With so few codes, the one that has no positive twin is worth using.
        uses_lowest_code = 2 <= dtype.bits <= 4 and widest < min(largest)
        block = PER_CHANNEL if target.per_channel and precision.per_channel else PER_TENSOR
        block = per_group(group_size) if group_size else block

        def codes(limit: int) -> NumberFormat:
            limit = min(widest, limit)
            return NumberFormat(
                dtype,
                (-limit - uses_lowest_code, limit) if is_symmetric else dtype.limits,
                block,
                is_symmetric,
                target.power_of_two_scales,
                "sign" if dtype.bits == 1 else "half_even",
                bool(group_size) and target.bfloat16_group_scales,
            )

        bias_bits = precision.bias_bits or target.bias_bits
        dynamic = _dynamic_format(precision, target) if is_matrix else None
        return cls(codes(largest[0]), codes(largest[1]), bias_bits, precision.learn_ranges, dynamic)

    @property
    def bits(self) -> int:
        return self.codes.dtype.bits

    def to_list(self) -> list[Any]:
        limits = list(self.depthwise_codes.limits)
        dynamic = [self.dynamic_input.to_list()] if self.dynamic_input else []
        return [self.codes.to_list(), limits, self.bias_bits, self.learned, *dynamic]

    @classmethod
    def from_list(cls, data: Sequence[Any]) -> Self:
        codes, (low, high) = NumberFormat.from_list(data[0]), data[1]
        dynamic = NumberFormat.from_list(data[4]) if len(data) > 4 else None
        return cls(codes, dataclasses.replace(codes, limits=(low, high)), data[2], data[3], dynamic)


def _dynamic_format(precision: Precision, target: Target) -> NumberFormat | None:
    """How a linear layer rounds its own input, if it does."""
    if not (precision.dynamic_activations and target.support("linear", {}).support == "integer"):
        return None
    if precision.activation_bits is None or float_input_reason(precision, target, "linear"):
        return None
    dtype, is_symmetric = IntegerType(precision.activation_bits, True), target.symmetric_dynamic
    is_grouped = precision.group_size and target.dynamic_per_group
    return NumberFormat(
        dtype,
        (-dtype.limits[1], dtype.limits[1]) if is_symmetric else dtype.limits,
        Block(first=1, middle=1, last=precision.group_size) if is_grouped else PER_TOKEN,
        is_symmetric,
        target.power_of_two_scales,
        target.rounding,
    )
