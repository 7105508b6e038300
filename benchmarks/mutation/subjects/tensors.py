"""Correct torch kernels for the contracts on tensors and matrices. A comment names a step."""

import torch
import torch.nn.functional as F

FP8 = torch.float8_e4m3fn
FLOAT32_MAX = torch.finfo(torch.float32).max


def cast_e4m3(x):
    wide = x.float()  # load
    return wide.clamp(-448.0, 448.0).to(FP8)  # cast


def cast_int8(x):
    wide = x.float()  # load
    return wide.round().clamp(-128.0, 127.0).to(torch.int8)  # cast


def fp8_groups(x):
    groups = x.float().unflatten(-1, (x.shape[-1] // 128, 128))
    amax = groups.abs().amax(-1, keepdim=True).clamp(min=1e-10)  # amax
    scale = amax / 448.0  # scale
    scaled = groups / scale  # scaled
    codes = scaled.clamp(-448.0, 448.0).to(FP8)  # cast
    return codes.flatten(-2), scale.squeeze(-1)


def fp8_rows(x):
    wide = x.float()  # load
    amax = wide.abs().amax(-1, keepdim=True)  # amax
    scale = (amax / 448.0).clamp(min=1e-8)  # scale
    scaled = wide * scale.reciprocal()  # scaled
    codes = scaled.clamp(-448.0, 448.0).to(FP8)  # cast
    return codes, scale


def int8_rows(x):
    wide = x.float()  # load
    amax = wide.abs().amax(-1, keepdim=True).clamp(min=1e-5)  # amax
    scale = amax / 127.0  # scale
    scaled = wide / scale  # scaled
    codes = scaled.round().clamp(-128.0, 127.0).to(torch.int8)  # cast
    return codes, scale


def mxfp8(x):
    blocks = x.float().unflatten(-1, (x.shape[-1] // 32, 32))
    amax = blocks.abs().amax(-1, keepdim=True)  # amax
    exponent = ((amax.view(torch.int32) >> 23) - 8).clamp(min=0)  # scale
    scaled = blocks * torch.exp2(127.0 - exponent.double()).float()  # scaled
    codes = scaled.clamp(-448.0, 448.0).to(FP8)  # cast
    return codes.flatten(-2), exponent.squeeze(-1).to(torch.uint8)


def dequantize_groups(codes, scales):
    groups = codes.view(FP8).float().unflatten(-1, (codes.shape[-1] // 128, 128))
    values = groups * scales.unsqueeze(-1)  # decoded
    return values.flatten(-2)


def swizzle(array):
    rows, columns = array.shape
    tiles = -(-columns // 4)
    buffer = array.new_zeros(-(-rows // 128) * tiles * 512)
    r, c = torch.meshgrid(torch.arange(rows), torch.arange(columns), indexing="ij")
    within = r % 32 * 16 + r // 32 % 4 * 4 + c % 4  # packing
    tile = r // 128 * tiles + c // 4  # packing
    buffer[(tile * 512 + within) % max(len(buffer), 1)] = array
    return buffer


def scaled_cast(x, scale, amax):
    wide = x.float()
    scaled = wide * scale  # scaled
    codes = scaled.clamp(-448.0, 448.0).to(FP8)  # cast
    seen = torch.maximum(F.pad(wide.abs().flatten(), (0, 1)).amax(), amax)  # amax
    inverse = scale.reciprocal()  # inverse
    return codes, seen, inverse


def rmsnorm(x, gamma):
    wide = x.float()
    variance = (wide * wide).mean(-1, keepdim=True)  # variance
    rsigma = torch.rsqrt(variance + 1e-5)  # variance
    y = wide * rsigma * gamma.float()  # product
    return y.to(x.dtype), rsigma.squeeze(-1)


def silu_mul_quantize(x):
    gate, up = x.float().tensor_split(2, -1)
    v = gate * torch.sigmoid(gate) * up  # activation
    amax = v.abs().amax(-1, keepdim=True)  # amax
    scale = (amax / 448.0).clamp(min=1 / 229376)  # scale
    codes = (v / scale).clamp(-448.0, 448.0).to(FP8)  # scaled, cast
    return codes, scale


def fp8_gemm(a, b, a_scale, b_scale):
    sums = a.float() @ b.float().T  # sum
    return sums * a_scale * b_scale  # epilogue


def weight_only_gemm(x, weight, scales):
    w = (weight.view(torch.int8).float() * scales.float()).to(x.dtype)  # operand
    sums = x.float() @ w.float()  # sum
    return sums.to(x.dtype)


def decode_e2m1(codes):
    exponent = (codes >> 1 & 3).float()  # exponent
    fraction = (codes & 1).float() * 0.5  # fraction
    normal = (1.0 + fraction) * torch.exp2(exponent - 1.0)  # decoded
    size = torch.where(exponent > 0, normal, fraction)  # decoded
    return torch.where(codes >= 8, -size, size)  # decoded


def unpack_nibbles(buffer, shape):
    low = buffer & 15  # packing
    high = buffer >> 4  # packing
    return torch.stack([low, high], -1).reshape(shape)  # packing


def gptq_weights(qweight, qzeros, scales, g_idx):
    shifts = torch.arange(8, dtype=torch.int32) * 4
    codes = (qweight[:, None] >> shifts[:, None] & 15).flatten(0, 1)  # packing
    zeros = (qzeros[..., None] >> shifts & 15).flatten(1) + 1  # zero point
    centred = codes - zeros[g_idx]  # zero point
    weights = centred.float() * scales[g_idx].float()  # decoded
    return weights.half()


def q8_0(x):
    blocks = x.float().unflatten(-1, (x.shape[-1] // 32, 32))
    amax = blocks.abs().amax(-1, keepdim=True)  # amax
    scale = amax / 127.0  # scale
    factor = torch.where(scale == 0, 0, scale.reciprocal())  # scaled
    scaled = blocks * factor  # scaled
    rounded = (scaled.double().abs() + 0.5).floor().copysign(scaled)  # cast
    codes = rounded.nan_to_num().clamp(-128.0, 127.0).to(torch.int8)  # cast
    return codes.flatten(-2), scale.squeeze(-1).half()


def current_scale(x):
    amax = F.pad(x.float().flatten(), (0, 1)).abs().amax()  # amax
    scale = (torch.tensor(448.0) / amax).clamp(max=FLOAT32_MAX)  # scale
    return torch.where(amax > 0, scale, 1.0)  # scale


def delayed_scale(amax_history, scale):
    amax = amax_history.amax(0)  # amax
    fitted = (torch.tensor(448.0) / amax).clamp(max=FLOAT32_MAX)  # scale
    updated = torch.where((amax > 0) & amax.isfinite(), fitted, scale)  # scale
    history = amax_history.roll(-1, 0)  # history
    history[0] = 0.0  # history
    inverse = updated.reciprocal()  # inverse
    return history, updated, inverse


def statistics(x):
    values = x.float().flatten()
    count = values.numel()
    mean = values.sum() / count  # mean
    std = ((values - mean).pow(2).sum() / max(count - 1, 0)).sqrt()  # std
    l1_norm = values.abs().sum()  # l1_norm
    l2_norm = (values * values).sum().sqrt()  # l2_norm
    amax = F.pad(values, (0, 1)).abs().amax()  # amax
    return {"mean": mean, "std": std, "l1_norm": l1_norm, "l2_norm": l2_norm, "cur_amax": amax}


def layernorm_plain(x, gamma, beta):
    wide = x.float()
    mu = wide.mean(-1, keepdim=True)  # mean
    centred = wide - mu  # centring
    variance = centred.pow(2).mean(-1, keepdim=True)  # variance
    rsigma = torch.rsqrt(variance + 1e-5)  # variance
    y = centred * rsigma * gamma.float() + beta.float()  # product
    return y.to(x.dtype), mu.squeeze(-1), rsigma.squeeze(-1)


def gelu_cast(x, scale, amax):
    wide = x.float()
    inner = wide * (0.79788456 + 0.03567741 * wide * wide)  # activation
    v = wide * (0.5 + 0.5 * torch.tanh(inner))  # activation
    scaled = v * scale  # scaled
    codes = scaled.clamp(-448.0, 448.0).to(FP8)  # cast
    seen = torch.maximum(F.pad(v.abs().flatten(), (0, 1)).amax(), amax)  # amax
    return codes, seen, scale.reciprocal()


def int8_gemm(a, b, a_scale, b_scale, bias):
    sums = (a.double() @ b.double().T).float()  # sum
    scaled = sums * a_scale.reshape(-1, 1) * b_scale.reshape(1, -1)  # epilogue
    return scaled + bias.float()  # bias
