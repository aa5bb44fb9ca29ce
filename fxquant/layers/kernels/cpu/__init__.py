"""The code that Numba compiles. Importing it takes a second, so that waits for a large tensor."""
