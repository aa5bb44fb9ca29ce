"""Fused kernels for the training step. The torch ops in the folder above are their reference.

The files here allocate, launch and differentiate. Those in ``gpu/`` and ``cpu/`` are compiled.
"""
