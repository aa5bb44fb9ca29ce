"""The model's weights, for the Python forwards that use them directly."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fxquant.normalize.names import layer_name
from fxquant.spec.formats import WeightFormat
from fxquant.spec.layout import Layout
from fxquant.stored import Stored
from fxquant.util.ownership import Owned
from fxquant.util.torch_private import Convolution, parameter_table


@dataclass(eq=False)
class Weight(Owned, Stored):
    path: str
    owner: nn.Module
    format: WeightFormat
    # Known to be a weight, by its name or a rule: so it is quantized whatever op reads it.
    # Any other parameter is quantized only as the weight of a convolution or linear op.
    is_declared: bool
    index: int = 0  # among the model's weights

    @property
    def name(self) -> str:
        return layer_name(self.path)

    @property
    def attribute(self) -> str:
        return self.path.rpartition(".")[2]

    def tensor(self) -> Tensor | None:
        return parameter_table(self.owner).get(self.attribute)

    @property
    def shape(self) -> torch.Size:
        return self.owner.get_parameter(self.attribute).shape

    def default_layout(self) -> Layout:
        owner, rank = self.owner, len(self.shape)
        if isinstance(owner, Convolution):
            transpose = "_transpose" if owner.transposed else ""
            return Layout(f"conv{transpose}{rank - 2}d", owner.groups)
        return Layout("linear" if rank == 2 else f"conv{min(rank - 2, 3)}d")


class WeightIndex(Owned, Stored):
    """Finds a weight by its parameter's path, or by the tensor itself."""

    def __init__(self) -> None:
        self.by_path: dict[str, Weight] = {}
        self.by_id: dict[int, Weight] = {}

    def add(self, weight: Weight) -> None:
        weight.index, self.by_path[weight.path] = len(self.by_path), weight

    def clear(self) -> None:
        self.by_path, self.by_id = {}, {}

    def all(self) -> list[Weight]:
        return list(self.by_path.values())

    def under(self, path: str) -> list[Weight]:
        prefix = f"{path}." if path else ""
        return [weight for weight in self.by_path.values() if weight.path.startswith(prefix)]

    def find(self, value: object) -> Weight | None:
        weight = self.by_id.get(id(value))
        return weight if weight is not None and weight.tensor() is value else None

    def refresh(self, needed: list[Weight]) -> None:
        """Copying or sharding a model replaces its parameters, and an id may be used again."""
        if not all(self.find(weight.tensor()) for weight in needed):
            self.by_id = {id(weight.tensor()): weight for weight in reversed(self.all())}

    def _to_data(self) -> dict[str, Any]:
        return {"by_path": self.by_path}

    def _from_data(self, data: dict[str, Any]) -> None:
        self.by_path, self.by_id = data["by_path"], {}
