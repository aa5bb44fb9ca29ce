"""Codes near to real weights, where nearness is weighted by the inputs' covariance.

Weights are (parts, rows, columns) and covariances (parts, columns, columns), with a part for each
group of a convolution.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from fxquant.layers.affine import round_
from fxquant.spec.number_format import Rounding

_PANEL = 64  # columns whose effect on the others is one matrix product
_ROUNDING_HARM = 0.004  # beside that of clipping, in squared steps


class Levels(NamedTuple):
    """The values that weights may take: qparams as (parts, rows, groups of ``size`` columns)."""

    scale: Tensor
    lowest: Tensor
    highest: Tensor
    size: int
    rounding: Rounding

    def map(self, function: Callable[[Tensor], Tensor]) -> "Levels":
        return Levels(*map(function, self[:3]), self.size, self.rounding)  # type: ignore[arg-type, call-arg]

    def of_rows(self, rows: slice) -> "Levels":
        return self.map(lambda each: each[:, rows])

    def times(self, factor: Tensor | float) -> "Levels":
        return self._replace(scale=self.scale * factor)

    def for_each_column(self, columns: int) -> "Levels":
        if self.size >= columns:
            return self
        return self.map(lambda each: each.repeat_interleave(self.size, 2)[:, :, :columns])

    def nearest(self, exact: Tensor) -> Tensor:
        """``exact`` must broadcast with the qparams."""
        steps = round_(exact / self.scale, self.rounding)
        return steps.clamp_(self.lowest, self.highest).mul_(self.scale)

    def by_group(self) -> list["Levels"]:
        parts = (each.movedim(2, 0).contiguous() for each in self[:3])
        return [Levels(a, b, c, self.size, self.rounding) for a, b, c in zip(*parts, strict=True)]


def harm(weights: Tensor, levels: Levels) -> Tensor:
    """The squared error that each column will have, roughly, in steps and summed over rows."""
    levels = levels.for_each_column(weights.shape[2])
    steps = weights / levels.scale
    clipped = steps - steps.clamp(levels.lowest, levels.highest)
    # A group of zeros has no scale to speak of.
    return clipped.square_().clamp_max_(1e6).add_(_ROUNDING_HARM).sum(1)


class Rounder:
    """Rounds any rows of one layer, as GPTQ does."""

    def __init__(self, covariance: Tensor, harm: Tensor) -> None:
        self.covariance, self.variances = covariance, covariance.diagonal(dim1=1, dim2=2)
        # Columns that will do the most harm go first, while others can still make up for them.
        self.order = (self.variances * harm).sum(0).argsort(descending=True)
        backwards = self.order.flip(0)
        # The upper Cholesky factor of the inverse, without forming the inverse.
        upper = torch.linalg.cholesky(covariance[:, backwards[:, None], backwards]).flip(1, 2)
        # What a squared error in each column costs, once the later ones have made up for it.
        self.costs = upper.diagonal(dim1=1, dim2=2).square()[:, self.order.argsort()]
        identity = torch.eye(len(backwards), device=upper.device).expand_as(upper)
        self.spread = torch.linalg.solve_triangular(upper, identity, upper=True)
        self.spread /= self.spread.diagonal(dim1=1, dim2=2)[:, :, None].clone()

    def round_in_turn(self, exact: Tensor, levels: Levels) -> Tensor:
        """Round column after column, and pass each one's error on to the rest."""
        values, groups = exact.mT[:, self.order].contiguous(), levels.by_group()
        order, spread = self.order.tolist(), self.spread
        for start in range(0, len(order), _PANEL):
            stop = min(start + _PANEL, len(order))
            errors = torch.empty_like(values[:, start:stop])
            for at in range(start, stop):
                rounded = groups[order[at] // levels.size].nearest(column := values[:, at])
                errors[:, at - start] = error = column - rounded
                column.copy_(rounded)
                shares = spread[:, at, at + 1 : stop, None]
                values[:, at + 1 : stop].addcmul_(shares, error[:, None], value=-1)
            values[:, stop:].baddbmm_(spread[:, start:stop, stop:].mT, errors, alpha=-1)
        return values[:, self.order.argsort()].mT

    def polish(self, values: Tensor, exact: Tensor, levels: Levels) -> Tensor:
        """Move each weight to its best code given the others, which can only lower the error."""
        groups, values, exact = levels.by_group(), values.mT.contiguous(), exact.mT
        errors = (exact - values).contiguous()
        for start in range(0, values.shape[1], _PANEL):
            panel = slice(start, start + _PANEL)
            pulls = self.covariance[:, panel] / self.variances[:, panel, None]
            wanted, within = values[:, panel] + pulls @ errors, pulls[:, :, panel]
            for index, column in enumerate(values[:, panel].unbind(1)):
                rounded = groups[(start + index) // levels.size].nearest(wanted[:, index])
                shares = within[:, index + 1 :, index, None]
                wanted[:, index + 1 :].addcmul_(shares, (column - rounded)[:, None])
                column.copy_(rounded)
            errors[:, panel] = exact[:, panel] - values[:, panel]
        return values.mT

    def best_gains(self, values: Tensor, exact: Tensor, size: int) -> Tensor:
        """For each group in turn, the factor on its scale that leaves the least error."""
        errors, gains = exact - values, []
        for start in range(0, values.shape[2], size):
            group = slice(start, start + size)
            own, covariance = values[:, :, group], self.covariance[:, :, group]
            slope = (errors @ covariance * own).sum(2, keepdim=True)
            curvature = (own @ covariance[:, group] * own).sum(2, keepdim=True)
            change = (slope / curvature).nan_to_num_(0, 0, 0).clamp_(-0.5, 0.5)  # it stays positive
            errors[:, :, group] -= change * own
            gains.append(1 + change)
        return torch.cat(gains, 2)

    def errors(self, values: Tensor, exact: Tensor) -> Tensor:
        """In each row's output."""
        difference = values - exact
        return (difference @ self.covariance * difference).sum(2)
