"""The fxquant-inspect command."""
