"""Correct torch kernels for caches, attention and mixtures of experts. A comment names a step."""

import torch
import torch.nn.functional as F

FP8 = torch.float8_e4m3fn


def write_pages(k, v, k_cache, v_cache, slots, k_scale, v_scale):
    page_size = k_cache.shape[1]
    real = slots >= 0  # slots
    pages = slots[real] // page_size  # slots
    offsets = slots[real] % page_size  # slots
    keys = k[real].float() / k_scale  # keys
    values = v[real].float() / v_scale  # values
    k_codes = keys.clamp(-448.0, 448.0).to(FP8)  # cast
    v_codes = values.clamp(-448.0, 448.0).to(FP8)
    k_cache.view(torch.uint8)[pages, offsets] = k_codes.view(torch.uint8)
    v_cache.view(torch.uint8)[pages, offsets] = v_codes.view(torch.uint8)


def read_pages(k_cache, v_cache, slots, k_scale, v_scale):
    page_size = k_cache.shape[1]
    pages = slots // page_size  # slots
    offsets = slots % page_size  # slots
    keys = k_cache[pages, offsets].float() * k_scale  # keys
    values = v_cache[pages, offsets].float() * v_scale  # values
    return keys.bfloat16(), values.bfloat16()


def attention(q, k_cache, v_cache, block_table, query_starts, kv_lengths, k_scale, v_scale, scale):
    out, heads = torch.empty_like(q), q.shape[1]
    kv_head = torch.arange(heads) // (heads // k_cache.shape[2])  # heads
    for sequence, length in enumerate(kv_lengths.tolist()):
        start, end = query_starts[sequence : sequence + 2].tolist()
        pages = block_table[sequence]  # pages
        keys = k_cache[pages].flatten(0, 1)[:length].float() * k_scale  # keys
        values = v_cache[pages].flatten(0, 1)[:length].float() * v_scale  # values
        dots = torch.einsum("qhd,khd->hqk", q[start:end].float(), keys[:, kv_head])  # scores
        last_key = torch.arange(end - start) + length - (end - start)  # mask
        future = torch.arange(length) > last_key[:, None]  # mask
        scores = (dots * scale).masked_fill(future, -torch.inf)  # scores
        weights = torch.exp(scores - scores.amax(-1, keepdim=True))  # softmax
        shares = weights / weights.sum(-1, keepdim=True)  # softmax
        out[start:end] = torch.einsum("hqk,khd->qhd", shares, values[:, kv_head])  # mixing
    return out


def route(logits, bias):
    scores = torch.sigmoid(logits.float())  # scoring
    keys = scores + bias  # choice
    ids = keys.argsort(dim=-1, descending=True, stable=True)[:, :2]  # choice
    chosen = scores.gather(-1, ids)  # routing weights
    weights = chosen / chosen.sum(-1, keepdim=True) * 2.5  # routing weights
    return weights, ids


def align(topk_ids):
    experts = topk_ids.flatten().long()
    order = experts.argsort(stable=True)
    counts = torch.bincount(experts, minlength=64)
    blocks = (counts + 15) // 16  # runs
    padding = blocks * 16 - counts  # runs
    places = torch.arange(len(order)) + (padding.cumsum(0) - padding)[experts[order]]  # places
    sorted_ids = torch.full((len(order) + 64 * 16,), len(order))
    sorted_ids[places] = order  # places
    expert_ids = torch.arange(64).repeat_interleave(blocks)  # block experts
    padded_total = blocks.sum(0, keepdim=True) * 16  # runs
    return sorted_ids.int(), expert_ids.int(), padded_total.int()


def expert_layer(x, w13, w2, topk_weights, topk_ids):
    out = torch.zeros(x.shape)
    for expert in range(len(w13)):
        tokens, slots = torch.where(topk_ids == expert)  # dispatch
        gate, up = (x[tokens].float() @ w13[expert].float().T).chunk(2, dim=1)  # first product
        h = gate * F.sigmoid(gate) * up  # activation
        rows = h @ w2[expert].float().T  # second product
        weighted = rows * topk_weights[tokens, slots, None]  # combining
        out.index_add_(0, tokens, weighted)  # combining
    return out.to(x.dtype)
