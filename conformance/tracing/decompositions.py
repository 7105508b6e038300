"""The operators that are traced as simpler ones, and so need no rule of their own."""

from collections.abc import Callable
from functools import cache, partial
from itertools import pairwise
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
    "_fused_rms_norm_backward",
)


@cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    aten = torch.ops.aten
    more = get_decompositions([getattr(aten, name) for name in _BEYOND_CORE if hasattr(aten, name)])
    own = {
        aten.pow.Tensor_Scalar: _from_square,
        aten.logsumexp.default: _logsumexp,
        aten.gelu.default: partial(_gelu, more[aten.gelu.default]),
        aten._softmax_backward_data.default: _softmax_gradient,
        aten.native_layer_norm_backward.default: _layer_norm_gradients,
        aten.kthvalue.default: _kth_value,
        aten.fake_quantize_per_tensor_affine_cachemask.default: _fake_quantized,
        aten._fake_quantize_per_tensor_affine_cachemask_tensor_qparams.default: (
            lambda x, scale, zero, is_on, *limits: _fake_quantized(x, scale, zero, *limits)
        ),
        aten.fake_quantize_per_channel_affine_cachemask.default: _fake_quantized_channels,
        aten._grouped_mm.default: _grouped_product,
        aten._weight_int8pack_mm.default: _product_with_int8,
    }
    return {**core_aten_decompositions(), **more, **own}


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


def _softmax_gradient(dy: Tensor, y: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    """Multiplied out, which has the larger error."""
    weighted = widened(dy) * y
    return (weighted - y * weighted.sum(dim, keepdim=True)).to(dtype)


def _layer_norm_gradients(
    dy: Tensor,
    x: Tensor,
    shape: list[int],
    mean: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    wanted: list[bool],
) -> tuple[Tensor | None, ...]:
    """With `x - mean` multiplied out, as in torch's CPU kernel. That has the larger error."""
    axes = list(range(-len(shape), 0))
    scaled = widened(dy) if weight is None else widened(dy) * weight
    average = scaled.mean(axes, keepdim=True)
    slope = (average * mean - (scaled * x).mean(axes, keepdim=True)) * rstd * rstd * rstd
    dx = scaled * rstd + slope * x - slope * mean - average * rstd
    terms = dx, widened(dy) * (widened(x) * rstd - widened(mean) * rstd), widened(dy)
    return tuple(
        each.sum_to_size(like.shape).to(like.dtype) if is_wanted and like is not None else None
        for each, like, is_wanted in zip(terms, (x, weight, bias), wanted, strict=True)
    )


def widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _kth_value(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, ...]:
    found = (each.narrow(dim, k - 1, 1) for each in x.sort(dim))
    return tuple(each if keepdim else each.squeeze(dim) for each in found)


def _fake_quantized(
    x: Tensor, scale: Tensor | float, zero_point: Tensor | int, least: int, most: int
) -> tuple[Tensor, Tensor]:
    """The values, and which of them were not clamped."""
    if isinstance(zero_point, Tensor) and zero_point.is_floating_point():
        codes = (x.float() / scale + zero_point).round()
    else:
        codes = (x.float() / scale).round() + zero_point
    held = codes.clamp(least, most)
    return ((held - zero_point) * scale).to(x.dtype), held == codes


def _fake_quantized_channels(
    x: Tensor, scales: Tensor, zero_points: Tensor, axis: int, least: int, most: int
) -> tuple[Tensor, Tensor]:
    along = (-1, *[1] * (x.ndim - 1 - axis % x.ndim))
    return _fake_quantized(x, scales.view(along), zero_points.view(along), least, most)


def _product_with_int8(x: Tensor, weights: Tensor, scales: Tensor) -> Tensor:
    """A kernel may scale the weights or the sums; scaling the weights has the larger error."""
    return (x.float() @ (weights.float() * scales.float()[:, None]).T).to(x.dtype)


def _grouped_product(
    a: Tensor, b: Tensor, offs: Tensor | None = None, bias: Any = None, out_dtype: Any = None
) -> Any:
    """Rows in groups, each with its own matrix. torch leaves the rows after the last unwritten."""
    if offs is None or (a.ndim, b.ndim) != (2, 3) or bias is not None or out_dtype is not None:
        return NotImplemented
    ends = [0, *map(int, offs)]
    groups = [a[start:end] @ each for (start, end), each in zip(pairwise(ends), b, strict=True)]
    return torch.cat([*groups, a.new_empty(len(a) - ends[-1], b.shape[-1])])
