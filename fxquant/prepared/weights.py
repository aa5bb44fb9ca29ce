"""The model's weights, for the Python forwards that use them directly."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fxquant.ir.op import WEIGHTED
from fxquant.normalize.names import layer_name
from fxquant.spec.formats import Layout, WeightFormat
from fxquant.util.copying import Owned

_KINDS = sorted(WEIGHTED)  # checkpoints hold indices into this


@dataclass(eq=False)
class Weight(Owned):
    path: str
    owner: nn.Module
    format: WeightFormat
    # Known to be a weight, by its name or a rule: so it is quantized whatever op reads it.
    # Any other parameter is quantized only as the weight of a convolution or linear op.
    is_declared: bool
    is_read: bool = False  # by a Python forward
    layout: Layout | None = None  # of the op in which that forward used it as the weight

    @property
    def name(self) -> str:
        return layer_name(self.path)

    @property
    def attribute(self) -> str:
        return self.path.rpartition(".")[2]

    def tensor(self) -> Tensor | None:
        return self.owner._parameters.get(self.attribute)

    @property
    def shape(self) -> torch.Size:
        return self.owner.get_parameter(self.attribute).shape

    def default_layout(self) -> Layout:
        owner, tensor = self.owner, self.tensor()
        assert tensor is not None
        if isinstance(owner, nn.modules.conv._ConvNd):
            kind = f"conv{'_transpose' * owner.transposed}{tensor.dim() - 2}d"
            return Layout(kind, owner.groups)
        return Layout("linear" if tensor.dim() == 2 else f"conv{min(tensor.dim() - 2, 3)}d")

    def use_codes(self) -> list[int]:
        if self.layout is None:
            return [-1, 0, 0, self.is_read]
        layout = self.layout
        return [_KINDS.index(layout.kind), layout.groups, layout.transposed, self.is_read]

    def read_use_codes(self, values: Iterator[int]) -> None:
        kind, groups, transposed, is_read = (next(values) for _ in range(4))
        self.layout = None if kind < 0 else Layout(_KINDS[kind], groups, bool(transposed))
        self.is_read = bool(is_read)
