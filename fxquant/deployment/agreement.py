"""Checks promise 2 on the example: the runtime computes what was simulated."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fxquant.errors import ExportError
from fxquant.layers.integer import FixedQuantizer
from fxquant.prepared.parts import parts_of
from fxquant.util.copying import structural_copy
from fxquant.util.values import Arguments, tensors_in

# A sum that lands on a tie may round either way, and in a deep network such flips spread until
# two correct runs differ by about their rounding noise. So that noise is the measure.
_NOISE_MULTIPLE = 3.0
_FLOAT_TOLERANCE = 2e-3


def check_agreement(
    model: nn.Module, example: Arguments, got: Sequence[Tensor], runtime: str
) -> None:
    model = structural_copy(model, clone=True)
    with torch.no_grad():
        wanted = tensors_in(example.feed(model))
        for quantizer in parts_of(model, "export").store.all_of(FixedQuantizer):
            quantizer.is_rounding = False
        unrounded = tensors_in(example.feed(model))
    if len(got) != len(wanted):
        raise ExportError(
            f"{runtime} gives {len(got)} outputs, and the model {len(wanted)}. Please report this."
        )
    for index, (simulated, smooth, deployed) in enumerate(zip(wanted, unrounded, got, strict=True)):
        if simulated.shape != smooth.shape or not simulated.is_floating_point():
            continue  # a choice, such as of boxes or classes, that rounding may tip either way
        if simulated.shape != deployed.shape:
            raise ExportError(
                f"Output {index} has the shape {tuple(deployed.shape)} in {runtime}, but "
                f"{tuple(simulated.shape)} in the converted model. Please report this."
            )
        noise, error, size = (
            _norm(simulated, other) for other in (smooth, deployed, torch.zeros_like(smooth))
        )
        # Few values give a poor estimate of the noise.
        allowance = _NOISE_MULTIPLE * noise + size * (
            _FLOAT_TOLERANCE + 0.05 / simulated.numel() ** 0.5 if size else 0
        )
        if error > allowance:
            raise ExportError(
                f"Output {index} of {runtime} differs from the converted model's by "
                f"{error / (size or 1):.1%} on the example, where rounding explains "
                f"{noise / (size or 1):.1%}. Nothing was kept. If the target is your own, it may "
                "claim what the runtime does not do; if not, please report this."
            )


def _norm(first: Tensor, second: Tensor) -> float:
    first, second = (t.double().nan_to_num(1e30, 1e30, -1e30) for t in (first, second))
    return (first - second).masked_fill(first.abs().eq(1e30) & second.eq(first), 0).norm().item()
