"""The CPU engine: vector kernels compiled by Numba, run over a table of tensors."""
