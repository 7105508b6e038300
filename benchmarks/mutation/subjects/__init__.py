"""Correct kernels to be mutated, with one step to a line."""
