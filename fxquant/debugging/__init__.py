"""Tools for finding the layers that cost accuracy."""
