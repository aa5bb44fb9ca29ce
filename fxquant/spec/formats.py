"""The number formats that a config and a target give to activations and weights."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from fxquant.spec.config import Precision
from fxquant.spec.number_format import (
    PER_CHANNEL,
    PER_TENSOR,
    PER_TOKEN,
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
    def of_gate(cls, target: Target) -> Self:
        """For the sigmoid inside a SiLU, and the like."""
        dtype = IntegerType(8, target.signed_activations)
        return cls(NumberFormat(dtype, dtype.limits), (0.0, 1.0))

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
    dynamic_input: NumberFormat | None = None  # if the layer ranges and rounds its own input

    @classmethod
    def of(cls, precision: Precision, target: Target, kind: str = "linear") -> Self:
        dtype = IntegerType(precision.weight_bits, signed=True)
        is_symmetric = precision.symmetric_weights is not False or dtype.bits == 1
        largest = target.weight_limit, target.depthwise_weight_limit
        widest = max(dtype.limits[1], 1)
        # With so few codes, the one that has no positive twin is worth using.
        uses_lowest_code = 2 <= dtype.bits <= 4 and widest < min(largest)
        block = PER_CHANNEL if target.per_channel and precision.per_channel else PER_TENSOR
        if precision.group_size and kind in ("linear", "embedding"):
            block = per_group(precision.group_size)

        def codes(limit: int) -> NumberFormat:
            limit = min(widest, limit)
            return NumberFormat(
                dtype,
                (-limit - uses_lowest_code, limit) if is_symmetric else dtype.limits,
                block,
                is_symmetric,
                target.power_of_two_scales,
                "sign" if dtype.bits == 1 else "half_even",
            )

        bias_bits = precision.bias_bits or target.bias_bits
        dynamic = None
        if precision.dynamic_activations and precision.activation_bits and kind == "linear":
            tokens = IntegerType(precision.activation_bits, signed=True)
            dynamic = NumberFormat(tokens, (-tokens.limits[1], tokens.limits[1]), PER_TOKEN, True)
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
