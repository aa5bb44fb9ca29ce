"""fxquant's built-in patterns. They use the public API alone."""

from fxquant_patterns import activations, blocks, layers

PATTERNS = [*layers.PATTERNS, *blocks.PATTERNS, *activations.PATTERNS]
