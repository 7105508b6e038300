"""The operators that are traced as simpler ones, and so need no rule of their own."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch._decomp import core_aten_decompositions, get_decompositions

_BEYOND_CORE = (
    "_softmax",
    "_log_softmax",
    "gelu",
    "native_layer_norm",
    "linalg_vector_norm",
    "native_group_norm",
    "_fused_rms_norm",
    "hardtanh",
    "leaky_relu",
    "elu",
)


@cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    aten = torch.ops.aten
    more = get_decompositions([getattr(aten, name) for name in _BEYOND_CORE if hasattr(aten, name)])
    own = {
        aten.pow.Tensor_Scalar: _from_square,
        aten.logsumexp.default: _logsumexp,
        aten.gelu.default: partial(_gelu, more[aten.gelu.default]),
    }
    return {**core_aten_decompositions(), **more, **own}


def _one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """torch's own reads the indices into Python, to check them."""
    count = int(tensor.max()) + 1 if num_classes < 0 else num_classes
    return (tensor[..., None] == torch.arange(count, device=tensor.device)).long()


def _as_list(tensor: Tensor) -> Any:
    """Element by element, so that the graph shows what was read."""
    return list(map(_as_list, tensor)) if tensor.ndim else tensor.item()


# Functions that are replaced before they reach ATen.
SUBSTITUTES: dict[Any, Callable[..., Any]] = {
    torch.nn.functional.one_hot: _one_hot,
    Tensor.tolist: _as_list,
}


def _from_square(x: Tensor, exponent: float) -> Any:
    """In 16 bits torch rounds the square too, so that has to be a step of its own."""
    if exponent == -2:
        return (x**2).reciprocal()
    return x**2 * x if exponent == 3 else NotImplemented


def _logsumexp(x: Tensor, dim: list[int], keepdim: bool = False) -> Tensor:
    """torch takes each of these steps in the tensor's own dtype."""
    largest = x.amax(dim, keepdim=True)
    largest = largest.masked_fill(largest.isinf(), 0)
    total = (x - largest).exp().sum(dim, keepdim)
    return total.log() + largest.view(total.shape)


def _gelu(plain: Callable[..., Tensor], x: Tensor, approximate: str = "none") -> Tensor:
    """Libraries differ on the sign of its zero, which the rule for a maximum leaves open."""
    y = plain(x, approximate)
    return torch.maximum(y, y) if approximate == "none" else y
