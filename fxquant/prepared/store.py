"""The one submodule that fxquant adds to a model. It holds every module and all state of ours."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from torch import Tensor, nn

from fxquant.ir.op import WEIGHTED
from fxquant.layers.quantizer import Quantizer
from fxquant.layers.switches import Switches
from fxquant.layers.weight_quantizer import WeightQuantizer
from fxquant.layers.weighted import Layer
from fxquant.prepared import header
from fxquant.spec.config import Config
from fxquant.spec.formats import ActivationFormat, Layout, WeightFormat
from fxquant.spec.targets import Target
from fxquant.util.copying import Attachment

if TYPE_CHECKING:
    from fxquant.prepared.region import Region
    from fxquant.prepared.weights import Weight

STORE = "fxquant"
M = TypeVar("M", bound=nn.Module)


class Store(nn.Module, Attachment):
    def __init__(self, target: Target, config: Config) -> None:
        super().__init__()
        self.format_version, self.target, self.config = header.FORMAT_VERSION, target, config
        supports = {kind: target.support(kind, {}) for kind in WEIGHTED - {"embedding"}}
        # The weighted ops that run in integers, and whether each may give a float result.
        self.integer_kinds = {
            k: s.float_output for k, s in supports.items() if s.support == "integer"
        }
        self.recipe: dict[str, Any] = {}  # what it takes to prepare and convert the model again
        self.switches = Switches()
        self.regions: dict[str, Region] = {}
        self.weights: dict[str, Weight] = {}  # by parameter path
        self.weights_by_id: dict[int, Weight] = {}
        self.attributes: dict[tuple[Any, ...], str] = {}
        self.is_stepping = False
        self.optimizer_watch: Any = None
        self.is_open = True  # it may still gain state_dict keys
        self.is_converted = False

    def __setstate__(self, state: dict[str, Any]) -> None:
        header.check_version(state["format_version"], "The pickled model")
        super().__setstate__(state)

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

    def provide_weight_quantizer(
        self, name: str, number_format: WeightFormat, shape: Sequence[int], groups: int
    ) -> WeightQuantizer:
        rows = max(shape[0], shape[1] * groups)  # whichever axis an op takes for its output

        def build() -> WeightQuantizer:
            quantizer = WeightQuantizer(name, number_format, rows)
            return quantizer if self.is_open else quantizer.without_state()

        return self._modules[self.provide("weights", name, build)]  # type: ignore[return-value]

    def provide_layer(self, layout: Layout, quantizer: WeightQuantizer) -> str:
        return self.provide(
            layout.kind, quantizer.name, lambda: Layer(layout, quantizer, self.switches), layout
        )

    def find(self, role: str, name: str, *key: Any) -> Any:
        return self._modules.get(self.attributes.get((role, name, *key), ""))

    def all_of(self, cls: type[M]) -> Iterator[M]:
        return (module for module in self._modules.values() if isinstance(module, cls))

    def set_norm_modes(self) -> None:
        for norm in self.regions[""].module.modules():
            if isinstance(norm, nn.modules.batchnorm._BatchNorm):
                norm.training = self.training and not self.switches.norms_frozen

    def header(self) -> dict[str, Any]:
        return header.describe(self.target, self.config, self.is_converted)

    def get_extra_state(self) -> Tensor:
        """The switches, and what runs have shown of Python forwards. A tensor suits any format."""
        switches = self.switches
        flags = [switches.quantizing, switches.observing, switches.norms_frozen]
        runs = [region.ran_graph + 2 * region.ran_python for region in self.regions.values()]
        uses = [code for weight in self.weights.values() for code in weight.use_codes()]
        return header.pack(self.header(), [*flags, *runs, *uses])

    def set_extra_state(self, state: Tensor) -> None:
        values = iter(header.unpack(state)[1])
        for name in ("quantizing", "observing", "norms_frozen"):
            setattr(self.switches, name, bool(next(values)))
        if self.switches.norms_frozen:
            self.set_norm_modes()
        for region in self.regions.values():
            region.ran_python, region.ran_graph = map(bool, divmod(next(values), 2))
        for weight in self.weights.values():
            weight.read_use_codes(values)
