"""Correct torch kernels from which seed 0 draws no edit. A comment names a step.

The diagnosis was developed with the other subjects in view, and its own lines of torch resemble
them. These show what it makes of a kernel that is written in another way.
"""

import torch
import torch.nn.functional as F

FP8 = torch.float8_e4m3fn
LOG2_E = 1.4426950408889634
E2M1 = torch.tensor([0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0])


def widen_e4m3(codes):
    byte = codes.view(torch.uint8).int()
    fields = byte & 127  # exponent, fraction
    size = (fields * 1048576).view(torch.float32) * 2.0**120  # exponent, fraction, decoded
    finite = torch.where(fields == 127, torch.nan, size)  # decoded
    return torch.where(byte > 127, -finite, finite)  # decoded


def mxfp4(x):
    blocks = x.float().unflatten(-1, (x.shape[-1] // 32, 32))
    amax = blocks.abs().amax(-1, keepdim=True)  # amax
    exponent = (amax.double().log2().floor() - 2.0).clamp(min=-127.0)  # scale
    scaled = blocks * torch.exp2(-exponent).float()  # scaled
    size = scaled.abs().clamp(max=6.0)  # cast
    binade = size.clamp(min=1.0).double().log2().floor().float()  # cast
    level = (size * torch.exp2(1.0 - binade)).round() + 2.0 * binade  # cast
    codes = level.to(torch.uint8) + 8 * scaled.signbit().to(torch.uint8)  # cast
    return codes.flatten(-2), (exponent.squeeze(-1) + 127).to(torch.uint8)


def fp8_tiles(x):
    rows, cols = x.shape
    tiles = x.float().reshape(rows // 128, 128, cols // 128, 128).transpose(1, 2).flatten(2)
    amax = tiles.abs().amax(-1, keepdim=True).clamp(min=1e-4)  # amax
    factor = torch.tensor(448.0) / amax  # scale, scaled
    scaled = tiles * factor  # scaled
    codes = scaled.clamp(-448.0, 448.0).to(FP8)  # cast
    scale = factor.reciprocal()  # scale
    return codes.unflatten(2, (128, 128)).transpose(1, 2).reshape(rows, cols), scale.squeeze(-1)


def from_nvfp4(codes, scales, decode_scale):
    levels = torch.cat([E2M1, -E2M1])[codes.long()]  # decoded
    blocks = levels.unflatten(-1, (codes.shape[-1] // 16, 16))
    block_scale = scales.view(FP8).float() * decode_scale  # block scale
    values = blocks * block_scale.unsqueeze(-1)  # decoded
    return values.flatten(-2)


def pack_fp6(array):
    a, b, c, d = array.int().unflatten(-1, (array.shape[-1] // 4, 4)).unbind(-1)
    word = a + b * 64 + c * 4096 + d * 262144  # packing
    parts = [word & 255, word >> 8 & 255, word >> 16]  # packing
    return torch.stack(parts, -1).flatten(-2).to(torch.uint8)


def rmsnorm_to_fp8(x, gamma):
    wide = x.float()
    rms = torch.sqrt(wide.pow(2).sum(-1, keepdim=True) / x.shape[-1] + 1e-5)  # variance
    y = wide / rms * gamma.float()  # product
    amax = y.abs().amax(-1, keepdim=True)  # amax
    scale = (amax / 448.0).clamp(min=1 / 229376)  # scale
    codes = (y / scale).clamp(-448.0, 448.0).to(FP8)  # scaled, cast
    return codes, scale


def rmsnorm_backward(dz, x, rsigma, gamma):
    normed = x.float() * rsigma.unsqueeze(-1)  # normed
    dy = dz.float() * gamma.float()  # dx
    along = (dy * normed).mean(-1, keepdim=True)  # dx
    dx = (dy - normed * along) * rsigma.unsqueeze(-1)  # dx
    dgamma = (dz.float() * normed).sum(0)  # dgamma
    return dx.to(x.dtype), dgamma.to(gamma.dtype)


def blockwise_gemm(a, b, a_scale, b_scale):
    d = torch.zeros(len(a), len(b))
    for block in range(a_scale.shape[1]):
        own = slice(block * 128, (block + 1) * 128)  # sum
        sums = a[:, own].float() @ b[:, own].float().T  # sum
        of_columns = b_scale[torch.arange(len(b)) // 128, block]  # epilogue
        d = d + sums * (a_scale[:, block, None] * of_columns)  # sum, epilogue
    return d


def write_heads_first(k, v, k_cache, v_cache, slots, k_scale, v_scale):
    _, heads, page_size, width = k_cache.shape
    tokens = torch.nonzero(slots >= 0)[:, 0]  # slots
    slot = slots[tokens, None]  # slots
    rows = (slot // page_size * heads + torch.arange(heads)) * page_size + slot % page_size  # slots
    keys = k[tokens].float() * k_scale.reciprocal()[:, None]  # keys
    values = v[tokens].float() * v_scale.reciprocal()[:, None]  # values
    for cache, scaled in ((k_cache, keys), (v_cache, values)):
        codes = scaled.clamp(-448.0, 448.0).to(FP8).view(torch.uint8)
        cache.view(torch.uint8).view(-1, width)[rows] = codes


def online_attention(
    q, k_cache, v_cache, block_table, query_starts, kv_lengths, k_scale, v_scale, softmax_scale
):
    out, page_size = torch.empty_like(q), k_cache.shape[1]
    for sequence, length in enumerate(kv_lengths.tolist()):
        start, end = query_starts[sequence : sequence + 2].tolist()
        queries = q[start:end].float().unflatten(1, (k_cache.shape[2], -1))
        position = torch.arange(length - len(queries), length).reshape(-1, 1, 1, 1)  # mask
        top, total, summed = torch.tensor(-torch.inf), 0, 0
        for keys in torch.arange(length).split(128):
            page = block_table[sequence, keys // page_size]  # pages, slots
            offset = keys % page_size  # slots
            dots = torch.einsum("qhgd,khd->qhgk", queries, k_cache[page, offset].float())  # scores
            scores = dots * (k_scale * softmax_scale * LOG2_E)  # scores, keys
            seen = scores.masked_fill(keys > position, -torch.inf)  # mask
            higher = torch.maximum(top, seen.amax(-1, keepdim=True))  # softmax
            decay, weights = torch.exp2(top - higher), torch.exp2(seen - higher)  # softmax
            total = total * decay + weights.sum(-1, keepdim=True)  # softmax
            part = torch.einsum("qhgk,khd->qhgd", weights, v_cache[page, offset].float())  # mixing
            summed = summed * decay + part  # softmax, mixing
            top = higher
        out[start:end] = (summed / total * v_scale).flatten(1, 2)  # softmax, values, mixing
    return out


def softmax_of_the_best(logits):
    best, ids = logits.float().sort(dim=-1, descending=True, stable=True)  # choice
    chosen = best[:, :2]
    weights = torch.exp(chosen - chosen[:, :1])  # scoring, routing weights
    shares = weights / weights.sum(-1, keepdim=True)  # scoring, routing weights
    return shares, ids[:, :2]


def gated_norm_int8(x, residual, gamma):
    gated = x.float() * F.silu(residual.float())
    heads = gated.unflatten(-1, (-1, 16))
    normed = heads * torch.rsqrt(heads.square().mean(-1, keepdim=True) + 1e-5)
    y = normed.flatten(-2) * gamma.float()
    return (y * 20.0).round().clamp(-127.0, 127.0).to(torch.int8)
