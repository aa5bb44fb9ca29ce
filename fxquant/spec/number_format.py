"""One value that says how a tensor is held in integers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

from fxquant.stored import Stored

# "sign" is for one bit, whose codes are -1 and 1.
Rounding = Literal["half_even", "half_up", "half_away", "floor", "sign"]
WHOLE = None  # a block's size on an axis that it spans


@dataclass(frozen=True)
class IntegerType:
    bits: int = 8
    signed: bool = False

    @property
    def limits(self) -> tuple[int, int]:
        lowest = -(1 << self.bits - 1) if self.signed else 0
        return lowest, lowest + (1 << self.bits) - 1


@dataclass(frozen=True)
class Block:
    """The shape of the values that share a scale, for a tensor with any number of axes.

    Block            Tensor         One block      The scales
    PER_TENSOR       (8, 3, 5, 5)   (8, 3, 5, 5)   ()
    PER_CHANNEL      (8, 3, 5, 5)   (1, 3, 5, 5)   (8,)
    per_group(32)    (8, 80)        (1, 32)        (8, 3)
    PER_TOKEN        (2, 7, 80)     (1, 1, 80)     (2, 7)
    """

    first: int | None = WHOLE
    middle: int | None = WHOLE  # on each axis between the first and the last
    last: int | None = WHOLE

    def sizes(self, rank: int) -> tuple[int | None, ...]:
        return (self.first, *[self.middle] * (rank - 2), self.last)[-rank:] if rank else ()

    def counts(self, shape: Sequence[int]) -> list[int]:
        """The shape of a tensor's scales: the blocks along each axis, up to the last split one."""
        sizes = self.sizes(len(shape))
        counts = [1 if s is WHOLE else -(-n // s) for n, s in zip(shape, sizes, strict=True)]
        while counts and sizes[len(counts) - 1] is WHOLE:
            counts.pop()
        return counts

    @property
    def separates_rows(self) -> bool:
        """Whether no two output channels of a weight share a scale."""
        return self.first == 1

    @property
    def spans_rows(self) -> bool:
        """Whether all the weights of an output channel share a scale."""
        return self.middle is WHOLE and self.last is WHOLE


PER_TENSOR = Block()
PER_CHANNEL = Block(first=1)
PER_TOKEN = Block(first=1, middle=1)


def per_group(size: int) -> Block:
    """A scale for each ``size`` inputs of a row. The last group may be shorter."""
    return Block(first=1, last=size)


@dataclass(frozen=True)
class NumberFormat(Stored):
    """A code ``q`` within ``limits`` means ``scale * (q - zero_point)``, with its block's scale."""

    dtype: IntegerType
    limits: tuple[int, int]  # the dtype's, or narrower ones
    block: Block = PER_TENSOR
    symmetric: bool = False  # the zero point is the middle code
    power_of_two: bool = False  # each scale is one
    rounding: Rounding = "half_even"
    bfloat16_scales: bool = False

    @property
    def middle_code(self) -> int:
        return 0 if self.dtype.signed else 1 << self.dtype.bits - 1

    @property
    def has_free_scales(self) -> bool:
        """Whether each row of a weight can take any scale."""
        return self.block.separates_rows and not (self.power_of_two or self.bfloat16_scales)

    @property
    def commutes_with_fold(self) -> bool:
        """Whether scaling a row only scales its rounded values, so BatchNorm may come after."""
        is_lopsided = self.symmetric and sum(self.limits) != 0  # which a negative factor mirrors
        return self.has_free_scales and not is_lopsided

    def to_list(self) -> list[Any]:
        dtype, block = self.dtype, self.block
        numbers = dtype.bits, dtype.signed, *self.limits, block.first, block.middle, block.last
        later = [True] if self.bfloat16_scales else []
        return [*numbers, self.symmetric, self.power_of_two, self.rounding, *later]

    @classmethod
    def from_list(cls, data: Sequence[Any]) -> Self:
        return cls(IntegerType(*data[:2]), (data[2], data[3]), Block(*data[4:7]), *data[7:])

    def _to_data(self) -> dict[str, Any]:
        return {"format": self.to_list()}

    def _from_data(self, data: dict[str, Any]) -> None:
        vars(self).update(vars(self.from_list(data["format"])))
