"""The GPU engine: Triton kernels written from the same graphs that the CPU engine compiles."""
