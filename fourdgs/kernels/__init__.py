"""Arithmetic that is written once for any kind of number, and the means to compile it for a CPU or a GPU."""
