"""torch functions that are replaced while a reference is traced, before they reach ATen."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from bitparity.conformance.tracing.decompositions import widened
from bitparity.conformance.tracing.lines import refusal
from bitparity.reference.base.arrays import Array


@torch.library.custom_op("bitparity::attention_weights", mutates_args=())
def _attention_weights(weights: Tensor, dtype: torch.dtype) -> Tensor:
    """The identity. Its rule gives the error that the weights have in a fused kernel."""
    return weights.clone()


@torch.library.custom_op("bitparity::may_flush", mutates_args=())
def _may_flush(x: Tensor) -> Tensor:
    """The identity. Its rule allows zero in place of a subnormal."""
    return x.clone()


def _refuse_gradient(context: Any, gradient: Tensor) -> None:
    raise refusal("The gradient of fused attention has no rule; write out the softmax.")


for _marker in (_attention_weights, _may_flush):
    _marker.register_fake(lambda x, *settings: torch.empty_like(x))
    _marker.register_autograd(_refuse_gradient)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """torch's own decomposition is more exact than any of its fused kernels."""
    if dropout_p:
        raise refusal("Dropout has no rule; write out the softmax, and pass the mask in.")
    if not key.shape[-2]:
        return query.new_zeros(*query.shape[:-1], value.shape[-1])
    q, k, v = map(widened, (query, key, value))
    if enable_gqa:
        k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        is_seen = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).tril()
        scores = scores.where(is_seen, -math.inf)
    if attn_mask is not None:
        is_additive = attn_mask.is_floating_point()
        scores = scores + attn_mask if is_additive else scores.where(attn_mask, -math.inf)
    largest = scores.amax(-1, keepdim=True)
    sees_nothing = largest == -math.inf
    weights = (scores - largest.masked_fill(sees_nothing, 0)).exp()
    weights = _attention_weights(weights, query.dtype)
    total = weights.sum(-1, keepdim=True).masked_fill(sees_nothing, 1)
    out: Tensor = _may_flush(weights @ v / total).to(query.dtype)
    return out


def _one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """torch's own reads the indices into Python, to check them."""
    count = int(tensor.max()) + 1 if num_classes < 0 else num_classes
    return (tensor[..., None] == torch.arange(count, device=tensor.device)).long()


def _as_list(tensor: Tensor) -> Any:
    """Element by element, so that the graph shows what was read."""
    return list(map(_as_list, tensor)) if tensor.ndim else tensor.item()


def _as_array(tensor: Tensor, dtype: Any = None, **options: Any) -> Array:
    if tensor.is_floating_point() or tensor.is_complex():
        raise refusal("NumPy's arithmetic cannot be traced; write this step in torch.")
    own = str(tensor.dtype).removeprefix("torch.")
    return np.array(_as_list(tensor), dtype or own).reshape(tensor.shape)


def _address(*arguments: Any, **options: Any) -> None:
    raise refusal(
        "This hands a tensor's memory to code that cannot be traced, such as a Triton kernel. "
        "Write the step in torch, or use `compare`, which demands another kernel's very bits."
    )


SUBSTITUTES: dict[Any, Callable[..., Any]] = {
    F.scaled_dot_product_attention: _attention,
    F.one_hot: _one_hot,
    Tensor.tolist: _as_list,
    **dict.fromkeys((Tensor.numpy, Tensor.__array__), _as_array),
    **dict.fromkeys((Tensor.data_ptr, Tensor.__dlpack__), _address),
}
