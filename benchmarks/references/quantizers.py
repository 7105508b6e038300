"""Quantisers and a dequantiser."""

import torch
from torch import Tensor

from references.specimen import FP8, divided, e2m1_codes, kernel_of, normal, to_fp8

Tensors = tuple[Tensor, ...]


def activations(tokens: int = 16, hidden: int = 2048) -> Tensors:
    return (normal(tokens, hidden),)


def per_tensor_fp8(x: Tensor) -> Tensors:
    scale = x.abs().max().float().clamp(min=1e-12) / 448
    codes = (x.float() * scale.reciprocal()).clamp(-448, 448).to(FP8)
    return codes, scale


@kernel_of(
    per_tensor_fp8,
    activations,
    ("amax of 1,024 rows", "flushes subnormal codes", "through bfloat16"),
    (1e-5, 0.12),
)
def _(how: str, x: Tensor) -> Tensors:
    read = x[:1024] if how == "amax of 1,024 rows" else x
    scale = divided(how, read.float().abs().amax(-1).amax().clamp(min=1e-12), 448)
    y = divided(how, x.float(), scale)
    y = y * (y.abs() >= 2**-6) if how == "flushes subnormal codes" else y
    return to_fp8(y.bfloat16().float() if how == "through bfloat16" else y), scale


def group_fp8_ue8m0(x: Tensor) -> Tensors:
    groups = x.float().view(len(x), x.shape[1] // 128, 128)
    amax = groups.abs().amax(-1, keepdim=True).clamp(min=1e-4)
    scales = torch.exp2(torch.ceil(torch.log2(amax / 448)))
    codes = (groups / scales).to(FP8).view(x.shape)
    return codes, scales.squeeze(-1)


@kernel_of(
    group_fp8_ue8m0, activations, ("rounds to nearest", "floor 1e-10", "ties away"), (0.15, 0.15)
)
def _(how: str, x: Tensor) -> Tensors:
    groups = x.float().unflatten(-1, (-1, 128))
    amax = groups.abs().amax(-1, keepdim=True).clamp(min=1e-10 if how == "floor 1e-10" else 1e-4)
    carry = 0x400000 if how == "rounds to nearest" else 0x7FFFFF
    scales = ((divided(how, amax, 448).view(torch.int32) + carry) >> 23 << 23).view(torch.float32)
    y = divided(how, groups, scales)
    y = (y.view(torch.int32) | 1).view(torch.float32) if how == "ties away" else y
    return to_fp8(y).flatten(1), scales.squeeze(-1)


def nvfp4_values(x: Tensor, global_scale: Tensor) -> Tensors:
    blocks = x.float().unflatten(-1, (-1, 16))
    scales = (blocks.abs().amax(-1, keepdim=True) / 6 * global_scale).clamp(max=448).to(FP8)
    factors = torch.where(scales.float() == 0, 0, global_scale / scales.float())
    y = (blocks * factors).clamp(-6, 6)
    steps = torch.where(y.abs() < 2, 0.5, torch.where(y.abs() < 4, 1.0, 2.0))
    values = (torch.round(y / steps) * steps).flatten(1).to(x.dtype)
    return values, scales.squeeze(-1)


def with_global_scale(tokens: int = 16, hidden: int = 2048) -> Tensors:
    return normal(tokens, hidden), torch.tensor(448 * 6 / 5.0)


@kernel_of(
    nvfp4_values,
    with_global_scale,
    ("scale before its rounding", "ties away", "scale not saturated"),
    (1e-3, 1.6e-2),
)
def _(how: str, x: Tensor, global_scale: Tensor) -> Tensors:
    blocks = x.float().unflatten(-1, (-1, 16))
    exact = global_scale * divided(how, blocks.abs().amax(-1, keepdim=True), 6)
    scales = to_fp8(
        exact.masked_fill(exact > 464, torch.nan) if how == "scale not saturated" else exact
    )
    used = exact if how == "scale before its rounding" else scales.float()
    y = blocks * divided(how, global_scale, used).masked_fill(used == 0, 0)
    levels = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device=x.device)
    values = levels[e2m1_codes(y.abs(), how == "ties away").long()].copysign(y)
    return values.flatten(1).to(x.dtype), scales.squeeze(-1)


def asymmetric_int8(x: Tensor) -> Tensors:
    high, low = x.float().amax(-1, keepdim=True), x.float().amin(-1, keepdim=True)
    scales = (high - low).clamp(min=1e-5) / 255
    zero_points = torch.round(-128 - low / scales).clamp(-(2**20), 2**20).to(torch.int32)
    codes = ((x.float() / scales).round() + zero_points).clamp(-128, 127).to(torch.int8)
    return codes, scales, zero_points


@kernel_of(
    asymmetric_int8,
    activations,
    ("range includes zero", "zero point floored", "adds before rounding"),
    (1, 0),
)
def _(how: str, x: Tensor) -> Tensors:
    low, high = torch.aminmax(x.float(), dim=-1, keepdim=True)
    low = low.clamp(max=0) if how == "range includes zero" else low
    scales = divided(how, (high - low).clamp(min=1e-5), 255)
    exact = (-128 - divided(how, low, scales)).clamp(-(2**20), 2**20)
    zero_points = exact.floor() if how == "zero point floored" else exact.round()
    y = divided(how, x.float(), scales)
    codes = (y + exact).round() if how == "adds before rounding" else y.round() + zero_points
    return codes.clamp(-128, 127).to(torch.int8), scales, zero_points.int()


def awq_dequantize(packed: Tensor, scales: Tensor, zeros: Tensor) -> Tensor:
    shifts = torch.tensor([0, 16, 4, 20, 8, 24, 12, 28], dtype=torch.int32, device=packed.device)
    weights, points = (((each[..., None] >> shifts) & 15).flatten(1) for each in (packed, zeros))
    return (weights - points.repeat_interleave(128, 0)) * scales.repeat_interleave(128, 0)


def awq_weights(depth: int = 256, columns: int = 512) -> Tensors:
    packed, zeros = (
        torch.randint(-(2**31), 2**31, (rows, columns // 8), dtype=torch.int32)
        for rows in (depth, depth // 128)
    )
    return packed, (torch.rand(depth // 128, columns) / 50).half(), zeros


@kernel_of(
    awq_dequantize,
    awq_weights,
    ("top nibble signed", "subtracts after scaling", "groups of 16 bits"),
    (1e-5, 1e-3),
)
def _(how: str, packed: Tensor, scales: Tensor, zeros: Tensor) -> Tensor:
    def nibbles(words: Tensor) -> Tensor:
        parts = [words >> 4 * place & 15 for place in (0, 4, 1, 5, 2, 6, 3)]
        top = words >> 28 if how == "top nibble signed" else words >> 28 & 15
        return torch.stack([*parts, top], -1).flatten(1).float()

    rows = torch.arange(len(packed), device=packed.device)
    group = (rows % 65536 if how == "groups of 16 bits" else rows) // 128
    weights, points, scale = nibbles(packed), nibbles(zeros)[group], scales[group].float()
    if how == "subtracts after scaling":
        return (weights * scale).half() - (points * scale).half()
    return (
        ((weights - points).half() * scale.half())
        if how == "stepwise"
        else ((weights - points) * scale).half()
    )
