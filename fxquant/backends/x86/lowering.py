"""A copy of a converted model whose graphs and direct weights call oneDNN's kernels."""

import torch
from torch import nn

from fxquant.backends.float_inputs import layers_on_float_inputs
from fxquant.backends.x86 import products
from fxquant.backends.x86.graphs import lower_graph
from fxquant.backends.x86.kernels import DirectLayer, Kernel, can_run
from fxquant.errors import ExportError
from fxquant.ir.guards import Guards
from fxquant.prepared.parts import parts_of
from fxquant.prepared.program import Program
from fxquant.util.copying import structural_copy
from fxquant.util.torch_private import cpu_has_vnni


def lower_in_process(model: nn.Module) -> nn.Module:
    if not torch.backends.mkldnn.is_available():
        raise ExportError(
            "This build of torch has no oneDNN. Use the target 'onnxruntime' or 'xnnpack'."
        )
    model = structural_copy(model, clone=True)
    parts = parts_of(model, "lower")
    if parts.target.weight_limit > 64 and not cpu_has_vnni():
        raise ExportError(
            "This CPU has no VNNI, so oneDNN's kernels would saturate on full-range weights. "
            "Prepare the model with target='x86', which is exact on any CPU."
        )
    for region in parts.regions.values():
        for variant in region.variants:
            if variant.program is not None:
                variant.program = Program(lower_graph(variant.program.graph, region.module))
            # As in any other runtime, what is lowered no longer follows the model's attributes.
            variant.guards = Guards(variant.guards.answers)
    for weight in parts.weights.all():
        if (layer := parts.store.direct_layer(weight.name)) is not None and can_run(layer):
            layer.__class__, vars(layer)["kernels"] = DirectLayer, {}
    for layer in layers_on_float_inputs(model):
        if products.can_run(layer):
            layer.__class__ = products.Product
    model.register_load_state_dict_pre_hook(Kernel.load_hook)
    return model
