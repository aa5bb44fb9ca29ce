"""Torch's own oneDNN integer kernels, on plain uint8 tensors and in this process."""

from pathlib import Path

import torch
from torch import nn

from fxquant.backends.x86.graphs import lower_graph
from fxquant.backends.x86.kernels import DirectLayer, can_run
from fxquant.deployment.capture import ExportOptions
from fxquant.errors import ExportError
from fxquant.ir.guards import Guards
from fxquant.prepared import header
from fxquant.prepared.program import Program
from fxquant.prepared.root import store_of
from fxquant.util.copying import structural_copy
from fxquant.util.values import Arguments


def write(model: nn.Module, path: Path, example: Arguments, options: ExportOptions) -> None:
    """Packed weights depend on the CPU, so the file holds the converted model, for ``load``."""
    recipe, state = store_of(model, "export").recipe, dict(model.state_dict())
    torch.save(
        {"fxquant_format": header.FORMAT_VERSION, "recipe": recipe, "state_dict": state}, path
    )


def lower_in_process(model: nn.Module) -> nn.Module:
    if not torch.backends.mkldnn.is_available():
        raise ExportError(
            "This build of torch has no oneDNN. Use the target 'onnxruntime' or 'xnnpack'."
        )
    model = structural_copy(model, clone=True)
    store = store_of(model, "lower")
    if store.target.weight_limit > 64 and not torch.cpu._is_vnni_supported():
        raise ExportError(
            "This CPU has no VNNI, so oneDNN's kernels would saturate on full-range weights. "
            "Prepare the model with target='x86', which is exact on any CPU."
        )
    for region in store.regions.values():
        for variant in region.variants:
            if variant.program is not None:
                variant.program = Program(lower_graph(variant.program.graph, region.module))
            # As in any other runtime, what is lowered no longer follows the model's attributes.
            variant.guards = Guards(variant.guards.answers)
    for weight in store.weights.values():
        if (layer := store.find("direct", weight.name)) is not None and can_run(layer):
            layer.__class__ = DirectLayer
    return model
