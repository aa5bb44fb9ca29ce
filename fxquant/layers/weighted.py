"""A convolution, linear layer or embedding with fake-quantized weights."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fxquant.formats import Layout, WeightFormat
from fxquant.layers import norm as batch_norm
from fxquant.layers.quantizer import Quantizer
from fxquant.layers.rounding import RoundToScale
from fxquant.layers.switches import Switches

_SMALLEST_SCALE = 1e-12
_LARGEST_BIAS_CODE = 2.0**30


class Folded(NamedTuple):
    """A layer as it is deployed, before rounding."""

    rows: Tensor
    bias: Tensor | None
    scale: Tensor  # one for each row, or one for all


def compute(layout: Layout, x: Tensor, weight: Tensor, bias: Tensor | None, options: Any) -> Tensor:
    if layout.kind == "linear":
        return F.linear(x, weight.t() if layout.transposed else weight, bias)
    if layout.kind == "embedding":
        return F.embedding(x, weight, **options)
    return getattr(F, layout.kind)(x, weight, bias, groups=layout.groups, **options)


def per_row(values: Tensor, rows: Tensor) -> Tensor:
    return values.view(-1, *[1] * (rows.dim() - 1))


class Layer(nn.Module):
    """The user's layer keeps its parameters: the graph passes them in."""

    def __init__(
        self, name: str, layout: Layout, number_format: WeightFormat, switches: Switches
    ) -> None:
        super().__init__()
        self.name, self.layout, self.format, self.switches = name, layout, number_format, switches

    def extra_repr(self) -> str:
        return f"{self.name}, {self.layout.kind}, bits={self.format.bits}"

    def forward(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        norm: Any = None,
        grid: Quantizer | None = None,
        outputs: slice | None = None,
        **options: Any,
    ) -> Tensor:
        """``grid`` is the quantizer that ``x`` lies on. ``outputs`` picks some of the rows."""
        if (
            x.is_floating_point()
            and x.dtype != weight.dtype
            and not torch.is_autocast_enabled(x.device.type)
        ):
            weight, bias = weight.to(x.dtype), None if bias is None else bias.to(x.dtype)
        if self.switches.quantizing:
            if norm is None or not (
                batch_norm.uses_batch_statistics(norm) or x.dim() != self.layout.rank
            ):
                weight, bias = self._deployed(weight, bias, norm, grid)
                norm = None
            else:
                weight = self.fake_weight(weight, norm)
        if outputs is not None:
            weight, bias = weight[outputs], None if bias is None else bias[outputs]
        y = compute(self.layout, x, weight, bias, options)
        return y if norm is None else norm(y)

    def fold(self, weight: Tensor, bias: Tensor | None, norm: Any, input_scale: Any) -> Folded:
        rows = self.layout.to_rows(weight).float()
        if norm is not None:
            factor = batch_norm.factor_of(norm)
            rows, bias = rows * per_row(factor, rows), batch_norm.folded_bias(bias, norm, factor)
        scale = self._scale(rows)
        if bias is not None and input_scale is not None:
            # A channel of almost no weight would need more than 32 bits for its bias.
            least = bias.detach().float().abs() / (input_scale * _LARGEST_BIAS_CODE)
            scale = torch.maximum(scale, least if self.format.per_channel else least.max())
        return Folded(rows, bias, scale)

    def fake_weight(self, weight: Tensor, norm: Any = None) -> Tensor:
        """The weight as rounding leaves it, for a BatchNorm that is yet to be applied."""
        rows = self.layout.to_rows(weight).float()
        if norm is None or self.format.per_channel:  # the fold's scale cancels
            scale = self._scale(rows)
        else:
            factor = batch_norm.factor_of(norm).detach().abs()
            scale = self._scale(rows * per_row(factor, rows))
            scale = torch.where(factor > 1e-12, scale / factor.clamp_min(1e-12), scale)
        return self.layout.from_rows(RoundToScale.apply(rows, per_row(scale, rows))).to(
            weight.dtype
        )

    def _deployed(
        self, weight: Tensor, bias: Tensor | None, norm: Any, grid: Quantizer | None
    ) -> tuple[Tensor, Tensor | None]:
        input_scale = None if grid is None else grid.scale()
        rows, bias, scale = self.fold(weight, bias, norm, input_scale)
        rows = RoundToScale.apply(rows, per_row(scale, rows))
        if bias is not None and input_scale is not None:
            bias = RoundToScale.apply(bias.float(), scale * input_scale)
        dtype = weight.dtype
        return self.layout.from_rows(rows).to(dtype), None if bias is None else bias.to(dtype)

    def _scale(self, rows: Tensor) -> Tensor:
        rows, number_format = rows.detach(), self.format
        axes = tuple(range(number_format.per_channel, rows.dim()))
        largest = torch.maximum(rows.amax(axes), rows.amin(axes).neg_()).view(-1)
        is_depthwise = self.layout.is_depthwise(rows)
        limit = number_format.depthwise_limit if is_depthwise else number_format.limit
        return largest.div_(limit).clamp_min_(_SMALLEST_SCALE)
