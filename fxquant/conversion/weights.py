"""Takes the float weights, and the folded BatchNorms, out of a converted model."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from fxquant.conversion.graphs import GraphConverter, Use
from fxquant.layers.integer import IntegerLayer
from fxquant.layers.weight_quantizer import per_row
from fxquant.layers.weighted import Layer, LayerCall
from fxquant.prepared.interception import WEIGHT_TAG
from fxquant.prepared.root import root_of
from fxquant.prepared.store import Store
from fxquant.prepared.weights import Weight
from fxquant.util.copying import Owned
from fxquant.util.subclassing import Mixin, extend

_TABLE = "_fxquant_weights"


@dataclass(eq=False)
class _Dequantized(Owned):
    path: str
    layer: IntegerLayer
    row_factor: Tensor | None  # these two are in the integers, and must be taken out again
    input_factor: Tensor | None

    def tensor(self) -> Tensor:
        rows = self.layer.rows()
        if self.row_factor is not None:
            rows = rows / per_row(self.row_factor.masked_fill(self.row_factor == 0, 1), rows).to(
                rows
            )
        if self.input_factor is not None:
            rows = self.layer.layout.scale_inputs(rows, 1 / self.input_factor.to(rows))
        weight = self.layer.layout.from_rows(rows)
        setattr(weight, WEIGHT_TAG, self.path)
        return weight


class DequantizesWeights(Mixin):
    """Python code that reads such a layer's weight gets it from the integers."""

    def __getattr__(self, name: str) -> Any:
        if name in vars(self).get(_TABLE, ()):
            return vars(self)[_TABLE][name].tensor()
        return super().__getattr__(name)  # type: ignore[misc]


def replace_float_weights(store: Store, converter: GraphConverter) -> None:
    for weight in store.weights.values():
        _convert_direct_use(weight, store, converter)
    modules = list(root_of(store).modules())
    owners = Counter(id(p) for module in modules for p in module._parameters.values())
    paths = {weight.name: path for path, weight in store.weights.items()}
    dropped_norms: set[int] = set()
    for module in modules:
        for name, parameter in list(module._parameters.items()):
            uses = converter.uses.get(id(parameter))
            if not uses or id(parameter) in converter.still_read:
                continue
            use = min(
                uses,
                key=lambda use: (use.site.norm is not None, use.layer is not _direct(store, use)),
            )
            site, row_factor = use.site, use.site.factor()
            is_alone = len(uses) == 1 and owners[id(parameter)] == 1 and site.into is None
            if is_alone and _can_drop_norm(use, module, converter):
                dropped_norms.add(id(site.norm))
                module._parameters["bias"] = nn.Parameter(use.layer.bias.to(use.layer.dtype))  # type: ignore[union-attr]
                row_factor = None
            is_balanced = site.is_balanced and site.grid is not None and site.grid.is_balanced
            balance = site.grid.balance if is_balanced else None  # type: ignore[union-attr]
            _install(
                module,
                name,
                _Dequantized(paths.get(use.layer.name, ""), use.layer, row_factor, balance),
            )
    for module in modules:
        for name, child in module._modules.items():
            if id(child) in dropped_norms:
                module._modules[name] = nn.Identity().eval()
        if isinstance(module, nn.RNNBase):
            module._init_flat_weights()


def _direct(store: Store, use: Use) -> Any:
    return store.find("direct", use.layer.name)


def _convert_direct_use(weight: Weight, store: Store, converter: GraphConverter) -> None:
    tensor, owner = weight.tensor(), store.regions.get(weight.path.rpartition(".")[0])
    grid = store.find("quantize", f"{weight.name}.input")
    # Where only weights are quantized, no run has to show which of them Python code reads.
    is_assumed = grid is None and weight.is_declared and (owner is None or not owner.variants)
    if tensor is None or not (weight.is_read or (is_assumed and id(tensor) not in converter.uses)):
        return
    layout = weight.layout = weight.layout or weight.default_layout()
    site = LayerCall(Layer(layout, store.find("weights", weight.name), store.switches), tensor)
    layer = IntegerLayer(site)
    store.provide("direct", weight.name, lambda: layer)
    converter.record(Use(site, layer))


def _can_drop_norm(use: Use, owner: nn.Module, converter: GraphConverter) -> bool:
    """Then the layer, called by itself, stands for both."""
    if not isinstance(use.site.norm, nn.Module) or "bias" not in owner._parameters:
        return False
    parts = (use.site.norm, *use.site.norm.parameters(), *use.site.norm.buffers(), owner.bias)
    is_read = any(id(part) in converter.still_read for part in parts if part is not None)
    return converter.fold_counts[id(use.site.norm)] == 1 and not is_read


def _install(module: nn.Module, name: str, weight: _Dequantized) -> None:
    parameter = module._parameters.pop(name)
    if not isinstance(module, DequantizesWeights):
        extend(module, DequantizesWeights)
    vars(module).setdefault(_TABLE, {})[name] = weight
    if parameter is not None and next(module.parameters(), None) is None:
        # Models ask next(self.parameters()) for their device and dtype.
        module._parameters["fxquant_anchor"] = nn.Parameter(parameter.new_empty(0))
