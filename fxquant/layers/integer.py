"""The layers of a converted model: integer weights, and grids that no longer move."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fxquant.errors import ModelError
from fxquant.layers import rounding
from fxquant.layers.quantizer import Quantizer, balanced, clamped, covers
from fxquant.layers.rounding import Clamp, Grid
from fxquant.layers.state import State
from fxquant.layers.weight_quantizer import per_row
from fxquant.layers.weighted import LayerCall, compute, rounded_bias
from fxquant.spec.formats import Layout

# Under torch.export these two stay whole, for a back end to translate.
_LIBRARY = torch.library.Library("fxquant", "DEF")
_LIBRARY.define(
    "requantize(Tensor x, float scale, int zero_point, int first, int last, str rounding) -> Tensor"
)
_LIBRARY.define("dequantize(Tensor codes, Tensor scale, Tensor? zero_point) -> Tensor")


def _requantize(
    x: Tensor, scale: float, zero_point: int, first: int, last: int, mode: str
) -> Tensor:
    grid = Grid(scale, first - zero_point, last - zero_point, mode)
    return rounding.snap(x.float(), grid).to(x.dtype)


def _dequantize(codes: Tensor, scale: Tensor, zero_point: Tensor | None) -> Tensor:
    steps = codes if zero_point is None else codes.float() - per_row(zero_point, codes)
    return steps * per_row(scale, codes)


_LIBRARY.impl("requantize", _requantize, "CompositeExplicitAutograd")
_LIBRARY.impl("dequantize", _dequantize, "CompositeExplicitAutograd")

torch.library.register_fake("fxquant::requantize", lambda x, *_: torch.empty_like(x), lib=_LIBRARY)
torch.library.register_fake(
    "fxquant::dequantize", lambda codes, scale, *_: scale.new_empty(codes.shape), lib=_LIBRARY
)


class FixedQuantizer(State):
    scale: Tensor
    zero_point: Tensor
    balance: Tensor | None

    def __init__(self, source: Quantizer) -> None:
        super().__init__()
        grid = source.grid()
        assert grid is not None
        self.name, self.limits, self.rounding = source.name, source.limits, grid.rounding
        self.is_rounding = True  # off only to measure how much rounding matters
        zero_point = self.limits[0] - grid.lowest
        self.register_buffer("scale", torch.tensor(grid.scale, dtype=torch.float32))
        self.register_buffer("zero_point", torch.tensor(zero_point, dtype=torch.int32))
        self.register_buffer("balance", source.balance if source.is_balanced else None)
        self.refresh()

    def refresh(self) -> None:
        self.numbers = float(self.scale), int(self.zero_point)  # constants, to an exporter

    def grid(self) -> Grid:
        scale, zero_point = self.numbers
        return Grid(scale, self.limits[0] - zero_point, self.limits[1] - zero_point, self.rounding)

    def extra_repr(self) -> str:
        return f"{self.name}, scale={self.numbers[0]:.4g}, zero_point={self.numbers[1]}"

    def forward(
        self, x: Any, clamp: Clamp | None = None, escapes: bool = False, balance: int | None = None
    ) -> Any:
        if not (isinstance(x, Tensor) and x.is_floating_point()):
            return x
        if balance is not None and self.balance is not None:
            x = balanced(x, self.balance, balance)
        if not self.is_rounding:
            return clamped(x, clamp)
        return self.requantized(
            x if clamp is None or covers(self.grid(), clamp) else clamped(x, clamp)
        )

    def requantized(self, x: Tensor) -> Tensor:
        requantize = torch.ops.fxquant.requantize if torch.compiler.is_exporting() else _requantize
        return requantize(x, *self.numbers, *self.limits, self.rounding)


class IntegerLayer(State):
    """Holds int8 weights, with any BatchNorm folded in, and computes in float what they mean."""

    codes: Tensor  # output channels first
    scale: Tensor
    zero_point: Tensor | None
    bias: Tensor | None  # already rounded
    rounds_given_bias = True  # unless a back end does

    @torch.no_grad()
    def __init__(self, site: LayerCall) -> None:
        super().__init__()
        quantizer = site.layer.quantizer
        self.name, self.layout, self.format = quantizer.name, site.layer.layout, quantizer.format
        self.dtype, self.is_folded = site.weight.dtype, site.norm is not None
        rows, bias, grid, factor, input_scale = site.fold()
        if not (rows.isfinite().all() and (bias is None or bias.isfinite().all())):
            raise ModelError(
                f"{self.name} has weights that are not finite. Load a sound checkpoint."
            )
        steps, zero_point = quantizer.steps(rows, grid, factor), None
        if not self.format.symmetric:
            zero_point = (-(1 << self.format.bits - 1) - grid.lowest).to(torch.int8)
            steps += per_row(zero_point, rows)
        bias = rounded_bias(bias, grid.scale, input_scale, self.format.bias_bits)
        self.register_buffer("codes", steps.to(torch.int8).contiguous())
        self.register_buffer("scale", grid.scale.clone())
        self.register_buffer("zero_point", zero_point)
        self.register_buffer("bias", None if bias is None else bias.detach().float().clone())

    def extra_repr(self) -> str:
        return (
            f"{self.name}, {self.layout.kind}, bits={self.format.bits}, {tuple(self.codes.shape)}"
        )

    def rows(self, outputs: slice | None = None) -> Tensor:
        parts = self.codes, self.scale, self.zero_point
        if outputs is not None:
            parts = tuple(p if p is None or len(p) == 1 else p[outputs] for p in parts)  # type: ignore[assignment]
        return self.dequantized(*parts)

    def dequantized(self, codes: Tensor, scale: Tensor, zero_point: Tensor | None) -> Tensor:
        dequantize = torch.ops.fxquant.dequantize if torch.compiler.is_exporting() else _dequantize
        return dequantize(codes, scale, zero_point).to(self.dtype)

    def weight(self) -> Tensor:
        return self.layout.from_rows(self.rows())

    def forward(
        self,
        x: Tensor,
        bias: Tensor | None = None,
        grid: FixedQuantizer | None = None,
        outputs: slice | None = None,
        **options: Any,
    ) -> Tensor:
        """A Python forward passes its ``grid``, and a ``bias`` that it may have computed."""
        if self.layout.kind == "embedding":
            return self._look_up(x)
        if self.is_folded and x.dim() != self.layout.rank:
            raise ModelError(
                f"{self.name} has a BatchNorm folded in, which needs inputs of {self.layout.rank} "
                f"axes, but got {x.dim()}. Prepare the model with example inputs of this shape."
            )
        if bias is None:
            bias = self.bias
        else:
            bias = bias if self.bias is None else bias + self.bias
            if self.rounds_given_bias:
                bias = rounded_bias(
                    bias, self.scale, grid and grid.numbers[0], self.format.bias_bits
                )
        if bias is not None:
            bias = (bias if outputs is None else bias[outputs]).to(x.dtype)
        return self.run(x, bias, outputs, options)

    def run(self, x: Tensor, bias: Tensor | None, outputs: slice | None, options: Any) -> Tensor:
        rows = self.rows(outputs).to(x.dtype)
        if self.layout.kind == "linear":
            return compute(Layout("linear"), x, rows, bias, options)
        return compute(self.layout, x, self.layout.from_rows(rows), bias, options)

    def _look_up(self, ids: Tensor) -> Tensor:
        def of_each(values: Tensor) -> Tensor:
            return F.embedding(ids, values.view(-1, 1)) if len(values) > 1 else values

        steps = F.embedding(ids, self.codes).float()
        steps = steps if self.zero_point is None else steps - of_each(self.zero_point)
        return (steps * of_each(self.scale)).to(self.dtype)
