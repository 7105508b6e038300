"""Torch references as kernel test suites write them, each with right kernels and planted faults."""

from references import activations, norms, positions, products, quantizers, routing  # noqa: F401
from references.specimen import SPECIMENS

__all__ = ["SPECIMENS"]
