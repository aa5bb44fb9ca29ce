"""Drives the stages, from a model to a prepared model."""
