"""Model to FX graphs, without touching the model."""
