"""Fixed-point arithmetic, and the packing of narrow weights."""

import torch
import torch.nn.functional as F
from torch import Tensor


def fixed_point(ratio: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """A multiplier below ``2**bits`` and a right shift, whose quotient is ``ratio``."""
    _, exponent = torch.frexp(ratio.double())
    shift = (bits - exponent).clamp(1, 62).long()
    multiplier = torch.ldexp(ratio.double(), shift).round().clamp_max(2**bits - 1)
    return multiplier.long(), shift


def shift_right(x: Tensor, shift: Tensor | int, rounding: str) -> Tensor:
    """``x / 2**shift``, rounded."""
    if rounding == "floor":
        return x >> shift
    half = torch.ones_like(torch.as_tensor(shift)) << (shift - 1)
    if rounding == "half_away":
        return (x + half - (x < 0).long()) >> shift
    if rounding == "half_even":
        return (x + half - 1 + ((x >> shift) & 1)) >> shift
    return (x + half) >> shift


def pack(codes: Tensor) -> Tensor:
    """Two 4-bit two's-complement numbers to a byte, the earlier one in the low half."""
    halves = F.pad(codes.flatten(), (0, codes.numel() % 2)).view(torch.uint8) & 15
    return halves[0::2] | halves[1::2] << 4


def unpack(packed: Tensor, shape: list[int]) -> Tensor:
    halves = torch.stack((packed & 15, packed >> 4), 1).flatten()[: torch.Size(shape).numel()]
    return ((halves.long() ^ 8) - 8).view(shape)
