"""A convolution, linear layer or embedding with fake-quantized weights."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fxquant.layers import norm as batch_norm
from fxquant.layers.quantizer import Quantizer, balanced
from fxquant.layers.rounding import StraightThrough, next_power_of_two
from fxquant.layers.switches import Switches
from fxquant.layers.weight_quantizer import WeightGrid, WeightQuantizer, per_row
from fxquant.spec.formats import Layout

_LARGEST_BIAS_CODE = 2.0**30


def compute(layout: Layout, x: Tensor, weight: Tensor, bias: Tensor | None, options: Any) -> Tensor:
    if layout.kind == "linear":
        return F.linear(x, weight.t() if layout.transposed else weight, bias)
    if layout.kind == "embedding":
        return F.embedding(x, weight, **options)
    return getattr(F, layout.kind)(x, weight, bias, groups=layout.groups, **options)


class Folded(NamedTuple):
    """A layer as it is deployed, before rounding."""

    rows: Tensor
    bias: Tensor | None
    grid: WeightGrid
    factor: Tensor | None  # by which each row has been multiplied
    input_scale: Any


@dataclass
class LayerCall:
    """A layer with the operands of one call."""

    layer: "Layer"
    weight: Tensor
    bias: Tensor | None = None
    norm: Any = None
    grid: Quantizer | None = None  # that the input lies on
    is_balanced: bool = False  # the input has been divided by the grid's balance
    into: Quantizer | None = None  # the quantizer whose balance the output must be divided by
    options: dict[str, Any] = field(default_factory=dict)
    input: Any = None

    def rows(self) -> Tensor:
        layout = self.layer.layout
        rows = layout.to_rows(self.weight).float()
        if self.is_balanced and self.grid is not None and self.grid.is_balanced:
            rows = layout.scale_inputs(rows, self.grid.balance)  # type: ignore[arg-type]
        return rows

    def corrected_bias(self, rows: Tensor) -> Tensor | None:
        quantizer = self.layer.quantizer
        if not quantizer.is_corrected or self.layer.layout.kind == "embedding":
            return self.bias
        correction = quantizer.correction[: len(rows)]
        return correction if self.bias is None else self.bias + correction

    def factor(self) -> Tensor | None:
        factor = None if self.norm is None else batch_norm.factor_of(self.norm)
        if self.into is None or not self.into.is_balanced:
            return factor
        balance: Any = self.into.balance
        return (1 if factor is None else factor) / balance

    def fold(self) -> Folded:
        rows, factor, quantizer = self.rows(), self.factor(), self.layer.quantizer
        bias = self.corrected_bias(rows)
        if self.norm is not None:
            bias = batch_norm.folded_bias(bias, self.norm)
        if self.into is not None and self.into.is_balanced and bias is not None:
            bias = bias / self.into.balance  # type: ignore[operator]
        if factor is not None:
            rows = rows * per_row(factor, rows)
        grid = quantizer.grid(rows, self.layer.layout.is_depthwise(rows))
        input_scale = None if self.grid is None else self.grid.scale()
        if bias is not None and input_scale is not None:
            # A channel of almost no weight would need more than 32 bits for its bias.
            least = bias.detach().float().abs() / (input_scale * _LARGEST_BIAS_CODE)
            least = least if quantizer.format.per_channel else least.max()
            grid = grid._replace(scale=quantizer.legal(torch.maximum(grid.scale, least)))
        return Folded(rows, bias, grid, factor, input_scale)

    def fake_rows(self) -> Tensor:
        """The rows as rounding leaves them, for a BatchNorm that is yet to be applied."""
        rows, quantizer = self.rows(), self.layer.quantizer
        factor = None if quantizer.format.commutes_with_fold else self.factor()
        if factor is None:
            return quantizer.fake(rows, quantizer.grid(rows, self.layer.layout.is_depthwise(rows)))
        factor = factor.detach()
        factor = per_row(torch.where(factor.abs() > 1e-12, factor, 1e-12), rows)
        grid = quantizer.grid(rows * factor, self.layer.layout.is_depthwise(rows))
        return quantizer.fake(rows * factor, grid, factor) / factor


def bias_step(bias: Tensor, scale: Tensor, input_scale: Any, bits: int | None) -> Tensor | None:
    """The accumulator's step, times the power of two that fits a narrow bias into its bits."""
    if bits is None or (bits == 32 and input_scale is None):
        return None
    if bits == 32:
        return scale.detach() * input_scale
    bias, limit = bias.detach().float().abs(), (1 << bits - 1) - 1
    if input_scale is None:
        return (bias.max() / limit).clamp_min(1e-12)
    step = scale.detach() * input_scale
    return step * next_power_of_two((bias / step / limit).clamp_min(1))


def rounded_bias(
    bias: Tensor | None, scale: Tensor, input_scale: Any, bits: int | None
) -> Tensor | None:
    if bias is None or (step := bias_step(bias, scale, input_scale, bits)) is None:
        return bias
    return StraightThrough.apply(bias.float(), (bias.detach().float() / step).round_().mul_(step))


class Layer(nn.Module):
    """The user's layer keeps its parameters: the graph passes them in."""

    quantizer: WeightQuantizer

    def __init__(self, layout: Layout, quantizer: WeightQuantizer, switches: Switches) -> None:
        super().__init__()
        self.name, self.layout, self.switches = quantizer.name, layout, switches
        vars(self)["quantizer"] = quantizer  # the store holds its state

    def extra_repr(self) -> str:
        return f"{self.name}, {self.layout.kind}, bits={self.quantizer.format.bits}"

    def forward(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        norm: Any = None,
        grid: Quantizer | None = None,
        balanced: bool = False,
        into: Quantizer | None = None,
        outputs: slice | None = None,
        **options: Any,
    ) -> Tensor:
        """``outputs`` picks some of the rows. The other arguments are those of a ``LayerCall``."""
        is_foreign = x.is_floating_point() and x.dtype != weight.dtype
        if is_foreign and not torch.is_autocast_enabled(x.device.type):
            weight, bias = weight.to(x.dtype), None if bias is None else bias.to(x.dtype)
        site = LayerCall(self, weight, bias, norm, grid, balanced, into, options, x)
        if self.switches.on_layer is not None:
            self.switches.on_layer(site)
        return self.run(site, self.switches.quantizing, outputs)

    def run(self, site: LayerCall, quantizing: bool, outputs: slice | None = None) -> Tensor:
        x, weight, bias, norm, into = site.input, site.weight, site.bias, site.norm, None
        if quantizing:
            if norm is None or not (
                batch_norm.uses_batch_statistics(norm) or x.dim() != self.layout.rank
            ):
                rows, bias, grid, factor, input_scale = site.fold()
                rows, norm = self.quantizer.fake(rows, grid, factor), None
                bias = rounded_bias(bias, grid.scale, input_scale, self.quantizer.format.bias_bits)
            else:
                rows = site.fake_rows()
                bias, into = site.corrected_bias(rows), site.into
            weight = self.layout.from_rows(rows).to(weight.dtype)
            bias = None if bias is None else bias.to(weight.dtype)
        if outputs is not None:
            weight, bias = weight[outputs], None if bias is None else bias[outputs]
        y = compute(self.layout, x, weight, bias, site.options)
        y = y if norm is None else norm(y)
        return (
            balanced(y, into.balance, self.layout.channel_axis)
            if into is not None and into.is_balanced
            else y
        )

    def fake_weight(self, weight: Tensor) -> Tensor:
        return self.layout.from_rows(LayerCall(self, weight).fake_rows()).to(weight.dtype)
