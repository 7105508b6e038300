"""Norms, alone and in front of a quantiser."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from references.specimen import (
    FP8,
    divided,
    kernel_of,
    normal,
    rounded,
    summed,
    to_fp8,
    truncated,
)

Tensors = tuple[Tensor, ...]


def add_rmsnorm_fp8(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensors:
    h = x.float() + residual.float()
    residual.copy_(h)
    y = (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + eps)).to(x.dtype) * weight
    scale = (y.float().abs().amax(-1, keepdim=True) / 448).clamp(min=1 / (448 * 512))
    codes = (y.float() / scale).clamp(-448, 448).to(FP8)
    return codes, scale


def with_residual(tokens: int = 16, hidden: int = 2048) -> tuple[Any, ...]:
    return normal(tokens, hidden), normal(tokens, hidden), 1 + normal(hidden) / 8, 1e-6


@kernel_of(
    add_rmsnorm_fp8,
    with_residual,
    ("eps 1e-5", "residual truncated", "scale in bfloat16"),
    (2e-3, 0.125),
)
def _(how: str, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensors:
    h = residual.float() + x.float()
    residual.copy_(truncated(h) if how == "residual truncated" else h)
    variance = divided(how, summed(how, h * h), x.shape[-1])
    inverse = torch.rsqrt(variance + (1e-5 if how == "eps 1e-5" else eps))
    y = rounded(how, rounded(how, h * inverse) * weight.float())
    scale = divided(how, y.abs().amax(-1, keepdim=True), 448).clamp(min=1 / (448 * 512))
    scale = scale.bfloat16().float() if how == "scale in bfloat16" else scale
    return to_fp8(divided(how, y, scale)), scale


def gemma_rmsnorm(x: Tensor, weight: Tensor) -> Tensor:
    h = x.float()
    h = h * torch.rsqrt(h.square().mean(-1, keepdim=True) + 1e-6)
    return (h * (1.0 + weight.float())).to(x.dtype)


def with_small_weight(tokens: int = 16, hidden: int = 2304) -> Tensors:
    return normal(tokens, hidden), normal(hidden) / 8


@kernel_of(
    gemma_rmsnorm,
    with_small_weight,
    ("gain in bfloat16", "mean over n - 1", "reads 8,192 columns"),
    (1e-2, 1e-2),
)
def _(how: str, x: Tensor, weight: Tensor) -> Tensor:
    h, gain = x.float(), weight.float() + 1
    squares = summed(how, (h[:, :8192] if how == "reads 8,192 columns" else h) ** 2)
    count = max(x.shape[-1] - (how == "mean over n - 1"), 1)
    gain = gain.bfloat16().float() if how == "gain in bfloat16" else gain
    return (divided(how, h, (squares / count + 1e-6).sqrt()) * gain).to(x.dtype)


def layernorm_int8(x: Tensor, weight: Tensor, bias: Tensor, scale: Tensor) -> Tensor:
    y = F.layer_norm(x.float(), x.shape[-1:], weight.float(), bias.float(), 1e-5)
    return (y / scale).round().clamp(-128, 127).to(torch.int8)


def with_bias(tokens: int = 16, hidden: int = 768) -> Tensors:
    x, weight, bias = (
        normal(*s, dtype=torch.half) for s in ((tokens, hidden), (hidden,), (hidden,))
    )
    return x, weight, bias, torch.tensor(0.031)


@kernel_of(
    layernorm_int8, with_bias, ("eps outside the root", "stops at -127", "through float16"), (1, 0)
)
def _(how: str, x: Tensor, weight: Tensor, bias: Tensor, scale: Tensor) -> Tensor:
    count = x.shape[-1]
    centred = x.float() - divided(how, summed(how, x.float()), count)
    variance = divided(how, summed(how, centred * centred), count)
    spread = variance.sqrt() + 1e-5 if how == "eps outside the root" else (variance + 1e-5).sqrt()
    y = divided(how, centred, spread) * weight.float() + bias.float()
    y = y.half().float() if how == "through float16" else y
    return divided(how, y, scale).clamp(-128 + (how == "stops at -127"), 127).round().to(torch.int8)


def qk_norm(qkv: Tensor, q_weight: Tensor, k_weight: Tensor, heads: int, kv_heads: int) -> None:
    size = len(q_weight)
    q, k, _ = qkv.split([heads * size, kv_heads * size, kv_heads * size], -1)
    for part, weight in ((q, q_weight), (k, k_weight)):
        h = part.unflatten(-1, (-1, size)).float()
        h = h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6)
        part.copy_((h.to(qkv.dtype) * weight).flatten(1))


def fused_qkv(
    tokens: int = 16, heads: int = 8, kv_heads: int = 2, head_size: int = 128
) -> tuple[Any, ...]:
    qkv = normal(tokens, (heads + 2 * kv_heads) * head_size)
    return qkv, 1 + normal(head_size) / 8, 1 + normal(head_size) / 8, heads, kv_heads


@kernel_of(
    qk_norm, fused_qkv, ("no eps", "inverse in bfloat16", "two KV heads at most"), (1e-2, 1e-2)
)
def _(how: str, qkv: Tensor, q_weight: Tensor, k_weight: Tensor, heads: int, kv_heads: int) -> None:
    size = len(q_weight)
    normed = min(kv_heads, 2) if how == "two KV heads at most" else kv_heads
    view = qkv.unflatten(-1, (-1, size))[:, : heads + normed]
    h, gains = view.float(), torch.stack([q_weight] * heads + [k_weight] * normed).float()
    inverse = (summed(how, h * h) / size + (0 if how == "no eps" else 1e-6)).rsqrt()
    inverse = inverse.bfloat16().float() if how == "inverse in bfloat16" else inverse
    view.copy_(rounded(how, h * inverse) * gains)
