"""Measurements on this machine, for ``fxquant-inspect --profile`` and ``--benchmark``."""

from fxquant.timing.inference import benchmark
from fxquant.timing.training import profile

__all__ = ["benchmark", "profile"]
