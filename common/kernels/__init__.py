"""Numba kernels that stand in for torch's on x86 CPUs, with the same weights and results."""
