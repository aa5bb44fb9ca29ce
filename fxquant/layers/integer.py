"""The layers of a converted model: integer weights, and grids that no longer move."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fxquant.errors import ModelError
from fxquant.formats import Layout
from fxquant.layers import rounding
from fxquant.layers.quantizer import Float32State, Quantizer
from fxquant.layers.rounding import Clamp, Grid
from fxquant.layers.weighted import Layer, compute, per_row

# Under torch.export these two stay whole, for a back end to translate.
_LIBRARY = torch.library.Library("fxquant", "DEF")
_LIBRARY.define("requantize(Tensor x, float scale, int zero_point, int first, int last) -> Tensor")
_LIBRARY.define("dequantize(Tensor codes, Tensor scale) -> Tensor")


def _requantize(x: Tensor, scale: float, zero_point: int, first: int, last: int) -> Tensor:
    return rounding.snap(x.float(), Grid(scale, first - zero_point, last - zero_point)).to(x.dtype)


def _dequantize(codes: Tensor, scale: Tensor) -> Tensor:
    return codes * per_row(scale, codes)


_LIBRARY.impl("requantize", _requantize, "CompositeExplicitAutograd")
_LIBRARY.impl("dequantize", _dequantize, "CompositeExplicitAutograd")


class FixedQuantizer(Float32State):
    scale: Tensor
    zero_point: Tensor

    def __init__(self, source: Quantizer) -> None:
        super().__init__()
        grid = source.grid()
        assert grid is not None
        self.name, self.limits, self.is_symmetric = (
            source.name,
            source.limits,
            source.format.symmetric,
        )
        self.register_buffer("scale", torch.tensor(grid.scale, dtype=torch.float32))
        self.register_buffer(
            "zero_point", torch.tensor(self.limits[0] - grid.lowest, dtype=torch.int32)
        )
        self._read_buffers()

    def _read_buffers(self) -> None:
        """As Python numbers they are constants to an exporter."""
        self.numbers = float(self.scale), int(self.zero_point)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self._read_buffers()

    def extra_repr(self) -> str:
        return f"{self.name}, scale={self.numbers[0]:.4g}, zero_point={self.numbers[1]}"

    def forward(self, x: Any, clamp: Clamp | None = None, escapes: bool = False) -> Any:
        if not (isinstance(x, Tensor) and x.is_floating_point()):
            return x
        if clamp is not None and self.is_symmetric:  # otherwise the grid ends at the clamp
            x = x.clamp(*clamp)
        requantize = torch.ops.fxquant.requantize if torch.compiler.is_exporting() else _requantize
        return requantize(x, *self.numbers, *self.limits)


class IntegerLayer(Float32State):
    """Holds int8 weights, with any BatchNorm folded in, and computes in float what they mean."""

    codes: Tensor  # output channels first
    scale: Tensor
    bias: Tensor | None  # whole multiples of the input's scale times the weight's

    @torch.no_grad()
    def __init__(
        self, source: Layer, weight: Tensor, bias: Tensor | None, norm: Any, input_scale: Any
    ) -> None:
        super().__init__()
        self.name, self.layout, self.bits = source.name, source.layout, source.format.bits
        self.dtype, self.is_folded = weight.dtype, norm is not None
        rows, bias, scale = source.fold(weight, bias, norm, input_scale)
        if not (rows.isfinite().all() and (bias is None or bias.isfinite().all())):
            raise ModelError(
                f"{self.name} has weights that are not finite. Load a sound checkpoint."
            )
        self.register_buffer(
            "codes", (rows / per_row(scale, rows)).round().to(torch.int8).contiguous()
        )
        self.register_buffer("scale", scale)
        self.register_buffer("bias", self._rounded(bias, input_scale))

    def _rounded(self, bias: Tensor | None, input_scale: float | None) -> Tensor | None:
        if bias is None or input_scale is None:
            return None if bias is None else bias.detach().float().clone()
        step = self.scale * input_scale
        return (bias.float() / step).round() * step

    def extra_repr(self) -> str:
        return f"{self.name}, {self.layout.kind}, bits={self.bits}, {tuple(self.codes.shape)}"

    def rows(self, outputs: slice | None = None) -> Tensor:
        codes, scale = self.codes, self.scale
        if outputs is not None:
            codes, scale = codes[outputs], scale[outputs] if len(scale) > 1 else scale
        return self.dequantized(codes, scale)

    def dequantized(self, codes: Tensor, scale: Tensor) -> Tensor:
        exporting = torch.compiler.is_exporting()
        return (torch.ops.fxquant.dequantize if exporting else _dequantize)(codes, scale).to(
            self.dtype
        )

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
        """A Python forward passes its own ``bias``, which it may have computed."""
        if self.layout.kind == "embedding":
            scale = self.scale.view(-1, 1)
            scale = F.embedding(x, scale) if len(scale) > 1 else scale
            return (F.embedding(x, self.codes) * scale).to(self.dtype)
        if self.is_folded and x.dim() != self.layout.rank:
            raise ModelError(
                f"{self.name} has a BatchNorm folded in, which needs inputs of {self.layout.rank} "
                f"axes, but got {x.dim()}. Prepare the model with example inputs of this shape."
            )
        if bias is None:
            bias = self.bias
        elif not torch.compiler.is_exporting():  # a back end rounds it
            bias = self._rounded(bias, None if grid is None else grid.numbers[0])
        if bias is not None:
            bias = (bias if outputs is None else bias[outputs]).to(x.dtype)
        return self.run(x, bias, outputs, options)

    def run(self, x: Tensor, bias: Tensor | None, outputs: slice | None, options: Any) -> Tensor:
        rows = self.rows(outputs).to(x.dtype)
        if self.layout.kind == "linear":
            return compute(Layout("linear"), x, rows, bias, options)
        return compute(self.layout, x, self.layout.from_rows(rows), bias, options)
