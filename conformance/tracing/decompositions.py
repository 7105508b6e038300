"""The operators that are traced as simpler ones, and so need no rule of their own."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, get_decompositions

_BEYOND_CORE = ("_softmax", "_log_softmax", "gelu", "native_layer_norm", "linalg_vector_norm")


@cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    aten = torch.ops.aten
    more = get_decompositions([getattr(aten, name) for name in _BEYOND_CORE])
    return {**core_aten_decompositions(), **more, aten.pow.Tensor_Scalar: _cube}


def _cube(x: torch.Tensor, exponent: float) -> Any:
    """In 16 bits torch rounds the square too, so that has to be a step of its own."""
    return x**2 * x if exponent == 3 else NotImplemented
