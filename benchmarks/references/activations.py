"""Gated activations, and what is done to logits."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from references.specimen import (
    FP8,
    divided,
    e2m1_codes,
    kernel_of,
    normal,
    rounded,
    to_fp8,
    truncated,
)

Tensors = tuple[Tensor, ...]


def swiglu_mxfp4(x: Tensor) -> Tensors:
    gate, up = x[:, 0::2].float().clamp(max=7.0), x[:, 1::2].float().clamp(-7.0, 7.0)
    y = (gate * torch.sigmoid(1.702 * gate) * (up + 1)).to(x.dtype)
    blocks = y.float().unflatten(-1, (-1, 32))
    amax = blocks.abs().amax(-1, keepdim=True).clamp(min=2.0**-100)
    exponents = (amax.view(torch.int32) >> 23) - 2
    scaled = blocks / (exponents << 23).view(torch.float32)
    midpoints = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0], device=x.device)
    codes = torch.bucketize(scaled.abs(), midpoints)
    codes = codes + (scaled.abs().unsqueeze(-1) == midpoints[1::2]).any(-1)
    codes = (codes + 8 * (scaled < 0)).to(torch.uint8).flatten(1)
    packed, scales = codes[:, 0::2] | (codes[:, 1::2] << 4), exponents.squeeze(-1).to(torch.uint8)
    return packed, scales


def gated(tokens: int = 16, width: int = 1024) -> Tensors:
    return (normal(tokens, 2 * width) * 3,)


@kernel_of(swiglu_mxfp4, gated, ("gate clamped below", "ties away", "alpha 1.7"), (0.3, 0.3))
def _(how: str, x: Tensor) -> Tensors:
    gate, up = x.float().unflatten(-1, (-1, 2)).unbind(-1)
    gate = gate.clamp(-7 if how == "gate clamped below" else -torch.inf, 7)
    growth = torch.exp(-(1.7 if how == "alpha 1.7" else 1.702) * gate)
    y = rounded(how, divided(how, gate, 1 + growth) * (1 + up.clamp(-7, 7)))
    blocks = y.unflatten(-1, (-1, 32))
    exponents = torch.frexp(blocks.abs().amax(-1).clamp(min=2.0**-100)).exponent - 3
    codes = e2m1_codes(blocks * torch.exp2(-exponents[..., None]), how == "ties away").flatten(1)
    return codes[:, 0::2] + 16 * codes[:, 1::2], (exponents + 127).to(torch.uint8)


def silu_mul_block_fp8(x: Tensor) -> Tensors:
    gate, up = x.chunk(2, -1)
    groups = (F.silu(gate) * up).float().reshape(-1, 128)
    scales = groups.abs().amax(-1, keepdim=True).clamp(min=1e-10) / 448
    codes = (groups / scales).clamp(-448, 448).to(FP8).reshape(gate.shape)
    scales = scales.reshape(len(x), gate.shape[-1] // 128)
    return codes, scales


@kernel_of(
    silu_mul_block_fp8,
    gated,
    ("floor 1e-6", "amax of 127 values", "sigmoid in float16"),
    (5e-2, 5e-2),
)
def _(how: str, x: Tensor) -> Tensors:
    gate, up = x.float().unflatten(-1, (2, -1, 128)).unbind(1)
    sigmoid = 1 / (1 + (-gate).exp())
    sigmoid = sigmoid.half().float() if how == "sigmoid in float16" else sigmoid
    y = rounded(how, rounded(how, gate * sigmoid) * up)
    amax = (y[..., 1:] if how == "amax of 127 values" else y).abs().amax(-1, keepdim=True)
    scales = divided(how, amax.clamp(min=1e-6 if how == "floor 1e-6" else 1e-10), 448)
    return to_fp8(divided(how, y, scales)).flatten(1), scales.squeeze(-1)


def gelu_tanh_and_mul(out: Tensor, x: Tensor) -> None:
    half = x.shape[-1] // 2
    out.copy_(F.gelu(x[..., :half], approximate="tanh") * x[..., half:])


def with_buffer(tokens: int = 16, width: int = 1024) -> Tensors:
    return torch.empty(tokens, width, dtype=torch.half), normal(tokens, 2 * width, dtype=torch.half)


@kernel_of(gelu_tanh_and_mul, with_buffer, ("erf", "0.7978", "skips a ragged tail"), (1e-3, 1e-3))
def _(how: str, out: Tensor, x: Tensor) -> None:
    gate, up = x.float().chunk(2, -1)
    inner = (
        (0.7978 if how == "0.7978" else 0.7978845608028654) * gate * (1 + 0.044715 * gate * gate)
    )
    rise = torch.erf(gate * 0.7071067811865476) if how == "erf" else torch.tanh(inner)
    y = rounded(how, 0.5 * gate * (1 + rise), torch.half) * up
    end = out.shape[-1] // 8 * 8 if how == "skips a ragged tail" else None
    out[:, :end] = y[:, :end]


def fatrelu_and_mul(x: Tensor, threshold: float) -> Tensor:
    gate, up = x.chunk(2, -1)
    return F.threshold(gate, threshold, 0.0) * up


def with_threshold(tokens: int = 16, width: int = 1024) -> tuple[Any, ...]:
    return normal(tokens, 2 * width), 2.625


@kernel_of(
    fatrelu_and_mul,
    with_threshold,
    ("keeps the threshold", "truncated", "16-bit row index"),
    (0, 0),
)
def _(how: str, x: Tensor, threshold: float) -> Tensor:
    rows = torch.arange(len(x), device=x.device)
    gate, up = x[rows % 65536 if how == "16-bit row index" else rows].float().chunk(2, -1)
    is_on = gate >= threshold if how == "keeps the threshold" else gate > threshold
    y = torch.where(is_on, gate, 0) * up if how == "stepwise" else up * gate.masked_fill(~is_on, 0)
    return truncated(y) if how == "truncated" else y.to(x.dtype)


def penalised_logits(logits: Tensor, seen: Tensor, penalties: Tensor) -> None:
    capped = 30 * torch.tanh(logits / 30)
    factors = torch.where(seen, penalties[:, None], 1.0)
    logits.copy_(torch.where(capped > 0, capped / factors, capped * factors))


def with_penalties(rows: int = 8, vocabulary: int = 4000) -> Tensors:
    seen = torch.rand(rows, vocabulary) < 0.3
    return torch.randn(rows, vocabulary) * 8, seen, 1 + torch.rand(rows)


@kernel_of(
    penalised_logits,
    with_penalties,
    ("always divides", "cap left out when small", "penalty in float16"),
    (1e-3, 1e-3),
)
def _(how: str, logits: Tensor, seen: Tensor, penalties: Tensor) -> None:
    capped = torch.tanh(divided(how, logits, 30)) * 30
    capped = logits.where(logits.abs() < 1, capped) if how == "cap left out when small" else capped
    penalty = (penalties.half().float() if how == "penalty in float16" else penalties)[:, None]
    is_divided = (capped > 0) | (how == "always divides")
    changed = torch.where(is_divided, divided(how, capped, penalty), penalty * capped)
    logits.copy_(changed.where(seen, capped))
