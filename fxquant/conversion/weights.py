"""Takes the float weights, and the folded BatchNorms, out of a converted model."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from fxquant.conversion.graphs import GraphConverter, Use
from fxquant.layers.affine import per_row
from fxquant.layers.integer import IntegerLayer
from fxquant.layers.weighted import Layer, LayerCall
from fxquant.prepared.interception import WEIGHT_TAG
from fxquant.prepared.parts import Parts
from fxquant.prepared.region import Region
from fxquant.prepared.store import DIRECT, Store
from fxquant.prepared.weights import Weight
from fxquant.stored import Stored
from fxquant.util.ownership import Owned
from fxquant.util.subclassing import Mixin, extend
from fxquant.util.torch_private import (
    child_table,
    parameter_table,
    refresh_rnn_weights,
)

_TABLE, _ANCHOR = "_fxquant_weights", "fxquant_anchor"


@dataclass(eq=False)
class _Dequantized(Owned, Stored):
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


def replace_float_weights(parts: Parts, converter: GraphConverter) -> None:
    store = parts.store
    for weight in parts.weights.all():
        owner = parts.regions.get(weight.path.rpartition(".")[0])
        _convert_direct_use(weight, owner, store, converter)
    modules = list(parts.root.modules())
    owners = Counter(id(p) for module in modules for p in parameter_table(module).values())
    paths = {weight.name: weight.path for weight in parts.weights.all()}
    dropped_norms: set[int] = set()
    for module in modules:
        for name, parameter in list(parameter_table(module).items()):
            uses = converter.uses.get(id(parameter))
            if not uses or id(parameter) in converter.still_read:
                continue
            use = min(
                uses,
                key=lambda use: (
                    use.call.norm is not None,
                    use.layer is not store.direct_layer(use.layer.name),
                ),
            )
            call, row_factor = use.call, use.call.factor()
            is_alone = len(uses) == 1 and owners[id(parameter)] == 1
            # The files of version 1 have the BatchNorm of a layer that is equalized.
            is_alone &= call.equalizer is None or converter.rules.balances_channels
            if is_alone and _can_drop_norm(use, module, converter):
                dropped_norms.add(id(call.norm))
                bias, divisors = use.layer.bias, call.output_factors()
                assert bias is not None
                bias = bias if divisors is None else bias * divisors
                parameter_table(module)["bias"] = nn.Parameter(bias.to(use.layer.dtype))
                row_factor = None if divisors is None else 1 / divisors
            _install(
                module,
                name,
                _Dequantized(
                    paths.get(use.layer.name, ""), use.layer, row_factor, call.input_factors()
                ),
            )
    for module in modules:
        for name, child in child_table(module).items():
            if id(child) in dropped_norms:
                child_table(module)[name] = nn.Identity().eval()
        if isinstance(module, nn.RNNBase):
            refresh_rnn_weights(module)


def _convert_direct_use(
    weight: Weight, owner: Region | None, store: Store, converter: GraphConverter
) -> None:
    tensor, has_quantizer = weight.tensor(), store.quantizer(f"{weight.name}.input") is not None
    # Where only weights are quantized, no run has to show which of them Python code reads.
    is_assumed = not has_quantizer and weight.is_declared and (owner is None or not owner.variants)
    is_used = store.usage.is_read(weight.index) or (is_assumed and id(tensor) not in converter.uses)
    if tensor is None or not is_used:
        return
    layout = store.usage.layout(weight.index) or weight.default_layout()
    call = LayerCall(Layer(layout, store.weight_quantizer(weight.name), store.switches), tensor)
    layer = IntegerLayer(call)
    store.provide(DIRECT, weight.name, lambda: layer)
    converter.record(Use(call, layer))


def _can_drop_norm(use: Use, owner: nn.Module, converter: GraphConverter) -> bool:
    """Whether the BatchNorm can be removed: it is folded once, and nothing else reads it."""
    if not isinstance(use.call.norm, nn.Module) or "bias" not in parameter_table(owner):
        return False
    parts = (use.call.norm, *use.call.norm.parameters(), *use.call.norm.buffers(), owner.bias)
    is_read = any(id(part) in converter.still_read for part in parts if part is not None)
    return converter.fold_counts[id(use.call.norm)] == 1 and not is_read


def _install(module: nn.Module, name: str, weight: _Dequantized) -> None:
    parameter = parameter_table(module).pop(name)
    if not isinstance(module, DequantizesWeights):
        extend(module, DequantizesWeights)
    vars(module).setdefault(_TABLE, {})[name] = weight
    if parameter is not None and next(module.parameters(), None) is None:
        # Models ask next(self.parameters()) for their device and dtype.
        parameter_table(module)[_ANCHOR] = nn.Parameter(parameter.new_empty(0))


def restore_float_weights(model: nn.Module) -> dict[str, str]:
    """Make parameters of the integers again, in a bare copy. Gives each one's layer, by path."""
    layers, tied = {}, dict[str, nn.Parameter]()
    for path, module in model.named_modules():
        parameter_table(module).pop(_ANCHOR, None)
        for name, weight in vars(module).pop(_TABLE, {}).items():
            layers[f"{path}.{name}".lstrip(".")] = weight.layer.name
            if weight.layer.name not in tied:
                tied[weight.layer.name] = nn.Parameter(weight.tensor().detach().contiguous())
            parameter_table(module)[name] = tied[weight.layer.name]
        if isinstance(module, nn.RNNBase):
            refresh_rnn_weights(module)
    return layers


def use_corrected_biases(model: nn.Module) -> None:
    """Has Python code read the biases that calibration has corrected, as graphs do. In a copy."""
    for module in model.modules():
        weight, table = vars(module).get(_TABLE, {}).get("weight"), parameter_table(module)
        bias = weight.layer.bias if weight and weight.row_factor is None else None
        if bias is not None and "bias" in table:
            table["bias"] = nn.Parameter(bias.to(weight.layer.dtype))
