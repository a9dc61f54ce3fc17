"""Compiling shared arithmetic into CUDA kernels, and replaying them as graphs."""
