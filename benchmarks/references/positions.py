"""Rotary embeddings, cache writes, and the merging of attention's parts."""

from typing import Any

import torch
from torch import Tensor

from references.specimen import (
    FP8,
    divided,
    kernel_of,
    normal,
    rounded,
    to_fp8,
    truncated,
)

Tensors = tuple[Tensor, ...]


def rope_neox(positions: Tensor, query: Tensor, table: Tensor) -> None:
    cos, sin = table.index_select(0, positions).unsqueeze(1).chunk(2, -1)
    rotated = query[..., : table.shape[-1]]
    first, second = rotated.chunk(2, -1)
    rotated.copy_(torch.cat([first * cos - second * sin, second * cos + first * sin], -1))


def at_positions(tokens: int = 16, heads: int = 8, head_size: int = 128) -> Tensors:
    pairs = max(head_size // 4, 1)
    angles = torch.arange(4096)[:, None] * 10000 ** (-torch.arange(pairs) / pairs)
    table = torch.cat([angles.cos(), angles.sin()], -1).bfloat16()
    return torch.randint(4096, (tokens,)), normal(tokens, heads, head_size), table


@kernel_of(
    rope_neox,
    at_positions,
    ("last pair not turned", "truncated", "sixteen heads at most"),
    (1e-3, 1.6e-2),
)
def _(how: str, positions: Tensor, query: Tensor, table: Tensor) -> None:
    pairs = table.shape[-1] // 2
    cos, sin = table[positions, None].float().split(pairs, -1)
    query = query[:, :16] if how == "sixteen heads at most" else query
    a, b = query[..., :pairs].float(), query[..., pairs : 2 * pairs].float()
    end = pairs - (how == "last pair not turned")
    for start, x, y in ((0, a, -b), (pairs, b, a)):
        turned = rounded(how, x * cos) + rounded(how, y * sin)
        query[..., start : start + end] = (truncated(turned) if how == "truncated" else turned)[
            ..., :end
        ]


def rope_interleaved_fp8(x: Tensor, cos: Tensor, sin: Tensor, scale: Tensor) -> Tensor:
    h = x.float()
    swapped = torch.stack([-h[..., 1::2], h[..., 0::2]], -1).flatten(-2)
    y = h * cos.repeat_interleave(2, -1) + swapped * sin.repeat_interleave(2, -1)
    return (y.to(x.dtype).float() / scale).clamp(-448, 448).to(FP8)


def with_angles(tokens: int = 16, heads: int = 16, head_size: int = 64) -> Tensors:
    angles = torch.rand(tokens, 1, head_size // 2) * 6.28
    return normal(tokens, heads, head_size), angles.cos(), angles.sin(), torch.tensor(0.013)


@kernel_of(
    rope_interleaved_fp8,
    with_angles,
    ("table in bfloat16", "stops at 240", "turns backwards"),
    (2**-9, 2**-3),
)
def _(how: str, x: Tensor, cos: Tensor, sin: Tensor, scale: Tensor) -> Tensor:
    if how == "table in bfloat16":
        cos, sin = cos.bfloat16().float(), sin.bfloat16().float()
    sin = -sin if how == "turns backwards" else sin
    even, odd = x.float().unflatten(-1, (-1, 2)).unbind(-1)
    turned = torch.stack(
        [torch.addcmul(even * cos, odd, -sin), torch.addcmul(even * sin, odd, cos)], -1
    )
    y = divided(how, rounded(how, turned.flatten(-2)), scale)
    return to_fp8(y.clamp(-240, 240) if how == "stops at 240" else y)


def cache_write(
    key: Tensor, value: Tensor, caches: list[Tensor], slots: Tensor, scales: Tensor
) -> None:
    pages, offsets = slots // 16, slots % 16
    for x, cache, scale in zip((key, value), caches, scales, strict=True):
        codes = (x.float() / scale).clamp(-448, 448).to(FP8)
        cache.view(torch.uint8)[pages, offsets] = codes.view(torch.uint8)


def paged(tokens: int = 37, heads: int = 4, head_size: int = 64) -> tuple[Any, ...]:
    pages = tokens // 16 + 3
    key, value = (normal(tokens, heads, head_size) for _ in range(2))
    caches = [normal(pages, 16, heads, head_size).to(FP8) for _ in range(2)]
    return key, value, caches, torch.randperm(pages * 16)[:tokens], torch.tensor([0.021, 0.022])


@kernel_of(
    cache_write, paged, ("key's scale for both", "16-bit slots", "divides in bfloat16"), (1e-3, 0.1)
)
def _(
    how: str, key: Tensor, value: Tensor, caches: list[Tensor], slots: Tensor, scales: Tensor
) -> None:
    slots = slots % 65536 if how == "16-bit slots" else slots
    for number, x in enumerate((key, value)):
        y = divided(how, x.float(), scales[0 if how == "key's scale for both" else number])
        codes = to_fp8(y.bfloat16().float() if how == "divides in bfloat16" else y)
        caches[number].view(torch.uint8).index_put_(
            (slots >> 4, slots & 15), codes.view(torch.uint8)
        )


def mla_cache_write(latent: Tensor, rotary: Tensor, cache: Tensor, slots: Tensor) -> None:
    cache[slots // 8, slots % 8] = torch.cat([latent, rotary], -1)


def latent_pages(tokens: int = 21, rank: int = 512, rotary: int = 64) -> Tensors:
    pages = tokens // 8 + 2
    cache = torch.zeros(pages, 8, rank + rotary, dtype=torch.bfloat16)
    return normal(tokens, rank), normal(tokens, rotary), cache, torch.randperm(pages * 8)[:tokens]


@kernel_of(
    mla_cache_write,
    latent_pages,
    ("clears the first slot", "through float16", "rotary part at 512"),
    (1e-5, 1.6e-2),
)
def _(how: str, latent: Tensor, rotary: Tensor, cache: Tensor, slots: Tensor) -> None:
    if how == "clears the first slot":
        cache[0, 0] = 0
    rank, pages, offsets = latent.shape[1], slots >> 3, slots & 7
    start = min(rank, 512) if how == "rotary part at 512" else rank
    for at, part in ((0, latent), (start, rotary))[:: -1 if how == "stepwise" else 1]:
        stored = part.half().bfloat16() if how == "through float16" else part
        cache[pages, offsets, at : at + part.shape[1]] = stored


def merge_states(prefix: Tensor, prefix_lse: Tensor, suffix: Tensor, suffix_lse: Tensor) -> Tensors:
    most = torch.maximum(prefix_lse, suffix_lse)
    first, second = torch.exp(prefix_lse - most), torch.exp(suffix_lse - most)
    total = first + second
    merged = prefix * (first / total).T[..., None] + suffix * (second / total).T[..., None]
    out, lse = merged.to(prefix.dtype), torch.log(total) + most
    return out, lse


def two_parts(tokens: int = 16, heads: int = 8, head_size: int = 128) -> Tensors:
    first, second = (torch.randn(heads, tokens) * 3 for _ in range(2))
    first[torch.rand(heads, tokens) < 0.1] = -torch.inf
    return normal(tokens, heads, head_size), first, normal(tokens, heads, head_size), second


@kernel_of(
    merge_states,
    two_parts,
    ("weights in bfloat16", "no maximum taken off", "drops a light part"),
    (1e-3, 1e-2),
)
def _(how: str, prefix: Tensor, prefix_lse: Tensor, suffix: Tensor, suffix_lse: Tensor) -> Tensors:
    both = torch.stack([prefix_lse, suffix_lse])
    most = both.amax(0) * (how != "no maximum taken off")
    terms = (both - most).exp()
    weights = divided(how, terms, terms.sum(0)).mT[..., None]
    weights = weights.bfloat16().float() if how == "weights in bfloat16" else weights
    weights = weights * (weights > 1e-4) if how == "drops a light part" else weights
    merged = torch.addcmul(suffix.float() * weights[1], prefix.float(), weights[0])
    return merged.to(prefix.dtype), most + terms.sum(0).log()
