"""The commands: fxquant-inspect here, and fxquant-quantize in its folder."""
