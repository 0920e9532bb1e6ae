"""Checks of the real CUDA build: what nvcc makes of the kernels, and what needs a GPU."""
