"""Compilation, array types and random numbers for numba kernels."""
