"""Measurements on this machine, for ``fxquant-inspect --profile`` and ``--benchmark``."""
