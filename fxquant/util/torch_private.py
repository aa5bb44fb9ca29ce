"""The one door to torch's private names."""

from typing import Any

from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm


def rebuilt_by(hook: Any) -> str | None:
    if isinstance(hook, BasePruningMethod):
        return hook._tensor_name
    return hook.name if isinstance(hook, (SpectralNorm, WeightNorm)) else None
