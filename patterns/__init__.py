"""fxquant's built-in patterns. They use the public API alone."""

from . import activations, blocks, layers

PATTERNS = [*layers.PATTERNS, *blocks.PATTERNS, *activations.PATTERNS]
