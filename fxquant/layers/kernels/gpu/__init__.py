"""The kernels in Triton, which is imported only when the first of them is to run."""
