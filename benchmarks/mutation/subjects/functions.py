"""Correct torch kernels that are checked against their own unchanged text."""

import torch

FP8 = torch.float8_e4m3fn
BF16 = torch.bfloat16


def add_rmsnorm_fp8(x, residual, gamma):
    h = x.float() + residual.float()
    variance = h.pow(2).mean(-1, keepdim=True)
    r = torch.rsqrt(variance + 1e-6)
    y = h * r * gamma.float()
    amax = y.abs().amax(-1, keepdim=True)
    scale = (amax / 448.0).clamp(min=1e-10)
    codes = (y / scale).clamp(-448.0, 448.0).to(FP8)
    return codes, scale


def layernorm(x, residual, gamma):
    h = x.float() + residual.float()
    centred = h - h.mean(-1, keepdim=True)
    variance = centred.pow(2).mean(-1, keepdim=True)
    y = centred / torch.sqrt(variance + 1e-5)
    weighted = y * (gamma.float() + 1.0)
    return weighted.to(x.dtype)


def clamped_swiglu(x, residual, gamma):
    gate = x.float().clamp(max=7.0)
    up = residual.float().clamp(-7.0, 7.0)
    activation = gate * torch.sigmoid(1.702 * gate)
    y = activation * (up + 1.0)
    return y.to(x.dtype)


def gelu_mul(x, residual, gamma):
    g = x.float()
    inner = 0.7978846 * (g + 0.044715 * g * g * g)
    activation = g * torch.sigmoid(2.0 * inner)
    y = activation * residual.float()
    return y.to(x.dtype)


def rope(x, residual, gamma):
    a, b = x.float().chunk(2, -1)
    cos, sin = residual.float().chunk(2, -1)
    first = a * cos - b * sin
    second = b * cos + a * sin
    return torch.cat([first, second], -1).to(x.dtype)


def capped_softmax(x, residual, gamma):
    scores = 30.0 * torch.tanh(x.float() * 0.125)
    shifted = scores - scores.amax(-1, keepdim=True)
    weights = torch.exp(shifted)
    y = weights / weights.sum(-1, keepdim=True)
    return y.to(x.dtype)


def asymmetric_int8(x, residual, gamma):
    wide = x.float()
    low = wide.amin(-1, keepdim=True).clamp(max=0.0)
    scale = ((wide.amax(-1, keepdim=True) - low) / 255.0).clamp(min=1e-6)
    zero = (-128.0 - low / scale).round()
    codes = ((wide / scale).round() + zero).clamp(-128.0, 127.0).to(torch.int8)
    return codes, scale, zero


def cache_write(key, cache, slots, scale):
    scaled = key.float() / scale
    codes = scaled.clamp(-448.0, 448.0).to(FP8).view(torch.uint8)
    cache[slots] = codes


def combine_experts(outputs, weights, shared):
    routed = (outputs.float() * weights.unsqueeze(-1)).sum(1)
    y = routed * 2.5 + shared.float()
    return y.to(outputs.dtype)


def three_tensors(rows=8, cols=256):
    return tuple(torch.randn(shape).to(BF16) for shape in [(rows, cols), (rows, cols), (cols,)])


def cache_example(tokens=8):
    cache, slots = torch.zeros(2 * tokens, 128, dtype=torch.uint8), torch.randperm(2 * tokens)
    return torch.randn(tokens, 128).to(BF16), cache, slots[:tokens], torch.tensor(0.0123)


def experts_example(tokens=8):
    weights = torch.randn(tokens, 4).softmax(-1)
    return torch.randn(tokens, 4, 128).to(BF16), weights, torch.randn(tokens, 128).to(BF16)
