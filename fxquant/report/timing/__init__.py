"""Measurements on this machine, for ``fxquant-inspect --profile`` and ``--benchmark``."""

from fxquant.report.timing.inference import benchmark
from fxquant.report.timing.training import profile

__all__ = ["benchmark", "profile"]
