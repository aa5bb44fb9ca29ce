"""Integers near to real weights, where nearness is weighted by the inputs' covariance."""

from typing import NamedTuple

import torch
from torch import Tensor

from fxquant.layers.affine import round_
from fxquant.spec.number_format import NumberFormat

_BLOCK = 64
_POLISHING_ROUNDS = 2
_ROUNDING_HARM = 0.004  # beside that of clipping, in squared steps


class Codes(NamedTuple):
    lowest: Tensor
    highest: Tensor
    format: NumberFormat

    def nearest(self, exact: Tensor) -> Tensor:
        return round_(exact.clone(), self.format.rounding).clamp_(self.lowest, self.highest)


def round_in_turn(steps: Tensor, covariance: Tensor, codes: Codes) -> Tensor:
    """Round column after column, and pass each one's error on to the rest, as in GPTQ."""
    # Columns that will do the most harm go first, while others can still make up for them.
    clipped = steps - steps.clamp(codes.lowest[..., None], codes.highest[..., None])
    harm = covariance.diagonal(dim1=1, dim2=2) * (clipped.square().mean(1) + _ROUNDING_HARM)
    order = harm.sum(0).argsort(descending=True)
    covariance, steps = covariance[:, order][:, :, order], steps[:, :, order].mT.contiguous()
    # The upper Cholesky factor of the inverse, without forming the inverse.
    upper = torch.linalg.cholesky(covariance.flip(1, 2)).flip(1, 2)
    identity = torch.eye(len(order), device=steps.device).expand_as(upper)
    spread = torch.linalg.solve_triangular(upper, identity, upper=True)
    spread /= spread.diagonal(dim1=1, dim2=2)[:, :, None].clone()
    for start in range(0, len(order), _BLOCK):
        stop = min(start + _BLOCK, len(order))
        errors = torch.empty_like(steps[:, start:stop])
        for column in range(start, stop):
            exact = steps[:, column]
            rounded = codes.nearest(exact)
            errors[:, column - start] = error = exact - rounded
            steps[:, column] = rounded
            steps[:, column + 1 : stop] -= (
                spread[:, column, column + 1 : stop, None] * error[:, None]
            )
        steps[:, stop:] -= spread[:, start:stop, stop:].mT @ errors
    return steps.mT[:, :, order.argsort()]


def polish(steps: Tensor, exact: Tensor, covariance: Tensor, codes: Codes) -> Tensor:
    """Move each weight to its best code given all the others, which can only lower the error."""
    steps, exact = steps.mT.contiguous(), exact.mT
    pulls = covariance / covariance.diagonal(dim1=1, dim2=2)[:, :, None]
    for start in list(range(0, steps.shape[1], _BLOCK)) * _POLISHING_ROUNDS:
        block = slice(start, start + _BLOCK)
        wanted, within = steps[:, block] + pulls[:, block] @ (exact - steps), pulls[:, block, block]
        for index in range(wanted.shape[1]):
            change = codes.nearest(wanted[:, index]) - steps[:, start + index]
            steps[:, start + index] += change
            wanted.addcmul_(within[:, :, index, None], change[:, None], value=-1)
    return steps.mT
