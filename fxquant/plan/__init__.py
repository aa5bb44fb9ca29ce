"""Decides, as pure data, what happens to each op of a graph."""
