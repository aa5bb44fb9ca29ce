"""Training methods other than plain QAT."""
