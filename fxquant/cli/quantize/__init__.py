"""The fxquant-quantize command."""
