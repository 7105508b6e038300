"""Quantisers as model code has them, in torch and compiled torch. They copy no library's bits."""

import torch
import torch.nn.functional as F

FP8 = torch.float8_e4m3fn
FP8_MAX = torch.finfo(FP8).max


def per_tensor_fp8(x):
    scale = x.abs().max().float().clamp(min=1e-12) / FP8_MAX
    return (x.float() / scale).clamp(-FP8_MAX, FP8_MAX).to(FP8), scale


def to_float8(x):
    low, high = x.aminmax()
    amax = torch.maximum(low.abs(), high.abs()).float()
    scale = FP8_MAX / amax.clamp(min=1e-12)
    return (x.float() * scale).clamp(-FP8_MAX, FP8_MAX).to(FP8), scale.reciprocal()


def per_token_fp8(x):
    x = x.float()
    scale = (x.abs().amax(dim=-1, keepdim=True) / FP8_MAX).clamp(min=1e-8)
    return (x / scale).clamp(-FP8_MAX, FP8_MAX).to(FP8), scale


def per_group_fp8(x, group_size=128):
    rows, cols = x.shape
    groups = x.float().reshape(rows, cols // group_size, group_size)
    amax = groups.abs().amax(dim=-1, keepdim=True).clamp(min=1e-4)
    codes = (groups * (FP8_MAX / amax)).to(FP8)
    return codes.reshape(rows, cols), (amax / FP8_MAX).squeeze(-1)


def per_block_fp8(w, block=128):
    rows, cols = w.shape
    padded = F.pad(w.float(), (0, -cols % block, 0, -rows % block))
    tiles = padded.unflatten(1, (-1, block)).unflatten(0, (-1, block))
    scale = tiles.abs().amax(dim=(1, 3), keepdim=True) / FP8_MAX
    scale = torch.where(scale == 0, 1.0, scale)
    codes = (tiles / scale).clamp(-FP8_MAX, FP8_MAX).to(FP8)
    return codes.reshape(padded.shape)[:rows, :cols].contiguous(), scale[:, 0, :, 0]


def per_token_int8(x):
    x = x.float()
    scale = x.abs().amax(dim=-1, keepdim=True).clamp(min=1e-5) / 127
    return torch.round(x / scale).clamp(-128, 127).to(torch.int8), scale


def per_group_int8(x, group_size=128):
    groups = x.float().unflatten(-1, (-1, group_size))
    scale = (groups.abs().amax(dim=-1) / 127).clamp(min=torch.finfo(torch.float32).eps)
    codes = (groups * scale.reciprocal().unsqueeze(-1)).round().clamp(-127, 127)
    return codes.to(torch.int8).flatten(-2), scale


def nvfp4_weight(x):
    x = x.float()
    global_scale = x.abs().max().clamp(min=1e-12) / (6 * FP8_MAX)
    blocks = x.unflatten(-1, (-1, 16))
    scales = blocks.abs().amax(dim=-1, keepdim=True) / 6 / global_scale
    scales = scales.clamp(2**-9, FP8_MAX).to(FP8)
    scaled = blocks / (scales.float() * global_scale)
    return _packed_e2m1(scaled), scales.squeeze(-1), global_scale


def nvfp4_activation(x, global_scale):
    blocks = x.float().unflatten(-1, (-1, 16))
    scales = global_scale * (blocks.abs().amax(dim=-1, keepdim=True) / 6)
    scales = scales.clamp(max=FP8_MAX).to(FP8)
    factor = torch.where(scales.float() == 0, 0.0, global_scale / scales.float())
    return _packed_e2m1(blocks * factor), scales.squeeze(-1)


def _packed_e2m1(scaled):
    # Ties go to the even code, so every other midpoint belongs to the code above it.
    size = scaled.abs()
    codes = sum((size > edge).to(torch.uint8) for edge in (0.25, 1.25, 2.5, 5.0))
    codes += sum((size >= edge).to(torch.uint8) for edge in (0.75, 1.75, 3.5))
    codes = (codes | scaled.signbit().to(torch.uint8) << 3).flatten(-2)
    return codes[:, 0::2] | codes[:, 1::2] << 4
