"""The one submodule that fxquant adds to a model. It holds every module and all state of ours."""

import re
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor, nn

from fxquant.copying import Attachment
from fxquant.formats import ActivationFormat
from fxquant.layers.quantizer import Quantizer
from fxquant.layers.switches import Switches

if TYPE_CHECKING:
    from fxquant.runtime.region import Region
    from fxquant.runtime.weights import Weight

STORE = "fxquant"
M = TypeVar("M", bound=nn.Module)


class Store(nn.Module, Attachment):
    def __init__(self, integer_kinds: dict[str, bool]) -> None:
        super().__init__()
        self.integer_kinds = integer_kinds  # the weighted ops, and whether they may output float
        self.switches = Switches()
        self.regions: dict[str, Region] = {}
        self.weights: dict[str, Weight] = {}  # by parameter path
        self.weights_by_id: dict[int, Weight] = {}
        self.attributes: dict[tuple[Any, ...], str] = {}
        self.is_converted = False

    def forward(self, x: Any) -> Any:
        """For a model that calls all its children in turn."""
        return x

    def provide(self, role: str, name: str, build: Callable[[], nn.Module], *key: Any) -> str:
        """The attribute of the module that has this role at a call site, built on first use."""
        if (role, name, *key) not in self.attributes:
            stem = attribute = re.sub(r"\W", "_", f"{role}_{name}" if name else role)
            while attribute in self._modules:
                stem = attribute = stem + "_"
            self.attributes[role, name, *key] = attribute
            self._modules[attribute] = build().train(self.training)
        return self.attributes[role, name, *key]

    def provide_quantizer(self, name: str, number_format: ActivationFormat) -> str:
        return self.provide("quantize", name, lambda: Quantizer(name, number_format, self.switches))

    def find(self, role: str, name: str, *key: Any) -> Any:
        return self._modules.get(self.attributes.get((role, name, *key), ""))

    def all_of(self, cls: type[M]) -> Iterator[M]:
        return (module for module in self._modules.values() if isinstance(module, cls))

    def get_extra_state(self) -> Tensor:
        """The switches, and what runs have shown of the Python forwards. A tensor suits any format."""
        switches = self.switches
        flags = [switches.quantizing, switches.observing, switches.norms_frozen]
        runs = [region.runs for region in self.regions.values()]
        uses = [code for weight in self.weights.values() for code in weight.use_codes()]
        return torch.tensor([*flags, *runs, *uses], dtype=torch.int32)

    def set_extra_state(self, state: Tensor) -> None:
        values = iter(state.tolist())
        for name in ("quantizing", "observing", "norms_frozen"):
            setattr(self.switches, name, bool(next(values)))
        for region in self.regions.values():
            region.runs = next(values)
        for weight in self.weights.values():
            weight.read_use_codes(values)
