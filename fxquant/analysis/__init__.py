"""Measures a prepared model: its ops, its size and its accuracy against float."""
