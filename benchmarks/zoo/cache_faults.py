"""Cache writers and readers with planted faults, and the correct ones that they come from."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from zoo.cache_baselines import at_vllms_tolerance
from zoo.cache_parts import (
    E4M3,
    Indexer,
    Nvfp4,
    PackedMla,
    Reader,
    Writer,
    by_gathering,
    floored,
    saturated,
    stored,
    turned,
)
from zoo.specimen import planted

WRITE, READ, PAIR = "cache/write", "cache/read", "cache/write_read"
ROPE = {"rope": "neox"}
INDEXER = {"layout": "indexer", "recipe": "indexer.vllm_ue8m0", "rotary_dim": 64, **ROPE}
NVFP4 = {"layout": "nvfp4.hnd.swizzled", "recipe": "nvfp4_cache.flashinfer"}

_planted = partial(planted, dtypes=["bfloat16"], contiguous=True)


def sixteen_bit_pages(slots: Tensor, page_size: int) -> tuple[Tensor, Tensor]:
    return slots // page_size & 0xFFFF, slots % page_size


def offset_by_mask(slots: Tensor, page_size: int) -> tuple[Tensor, Tensor]:
    return slots // page_size, slots & (page_size - 1)


def first_32_heads(cache: Tensor, pages: Tensor, offsets: Tensor, codes: Tensor) -> None:
    cache[pages, offsets, :32] = codes[:, :32]


def whole_vectors(cache: Tensor, pages: Tensor, offsets: Tensor, codes: Tensor) -> None:
    width = codes.shape[-1] // 16 * 16
    cache[pages, offsets, :, :width] = codes[..., :width]


def clearing_new_pages(cache: Tensor, pages: Tensor, offsets: Tensor, codes: Tensor) -> None:
    cache[pages[offsets == 0]] = 0
    stored(cache, pages, offsets, codes)


def head_by_head(cache: Tensor, pages: Tensor, offsets: Tensor, codes: Tensor) -> None:
    count, page_size, heads, width = cache.shape
    cache.view(count, heads, page_size, width)[pages, :, offsets] = codes


def adjacent_pairs(x: Tensor, cos_sin: Tensor, positions: Tensor) -> Tensor:
    order = torch.arange(x.shape[-1]).view(-1, 2).T.flatten()
    return turned(x[..., order], cos_sin, positions)[..., order.argsort()]


def exponent_only(scales: Tensor) -> Tensor:
    return (scales.view(torch.int32) >> 23 << 23).view(torch.float32)


def fused_indexer(
    k: Tensor, gamma: Tensor, beta: Tensor, cos_sin: Tensor, positions: Tensor
) -> tuple[Tensor, Tensor]:
    """No named contract has a norm in front of RoPE, so this is the reference."""
    normed = torch.nn.functional.layer_norm(k.float(), k.shape[1:], gamma, beta)
    keys = turned(normed, cos_sin, positions)
    scales = floored(keys.abs().amax(dim=-1))
    return scales, saturated(keys, scales, E4M3)


def narrow_weights(k: Tensor, gamma: Tensor, beta: Tensor, *rope: Tensor) -> tuple[Tensor, Tensor]:
    return fused_indexer(k, gamma.bfloat16().float(), beta.bfloat16().float(), *rope)


def indexer_example() -> tuple[Tensor, ...]:
    normal = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    angles = normal(16, 32)
    table = torch.cat([angles.cos(), angles.sin()], dim=1)
    return normal(16, 128).bfloat16(), normal(128), normal(128), table, torch.arange(16).flip(0)


def with_the_strides_of_k(k: Tensor, v: Tensor, *rest: Tensor) -> None:
    Writer()(k, v.as_strided(k.shape, k.stride()), *rest)


def cast_by(change: Callable[[Tensor], Tensor]) -> Writer:
    """`change` takes the quotients."""
    return Writer(cast=lambda x, scale, dtype: change(x.float() / scale[..., None]).to(dtype))


_OF_CONTRACTS = [
    _planted(
        "index", "cache-padding-wraps", WRITE, Writer(is_token=lambda s: s > -99), "padding-written"
    ),
    _planted(
        "index", "cache-skips-slot-0", WRITE, Writer(is_token=lambda s: s > 0), "never-written"
    ),
    _planted(
        "index",
        "cache-only-minus-one",
        WRITE,
        Writer(is_token=lambda s: s != -1),
        "padding-written",
    ),
    _planted("index", "cache-offset-by-mask", WRITE, Writer(locate=offset_by_mask), "wrong-offset"),
    _planted("index", "cache-16-bit-pages", WRITE, Writer(locate=sixteen_bit_pages), "wrong-page"),
    _planted(
        "tail/shape", "cache-first-32-heads", WRITE, Writer(store=first_32_heads), "never-written"
    ),
    _planted(
        "tail/shape", "cache-whole-vectors", WRITE, Writer(store=whole_vectors), "never-written"
    ),
    _planted(
        "memory",
        "cache-clears-new-pages",
        WRITE,
        Writer(store=clearing_new_pages),
        "other-slots-changed",
    ),
    _planted("layout", "cache-hnd-for-nhd", WRITE, Writer(store=head_by_head), "layout=hnd"),
    _planted(
        "layout", "cache-v-scales-linear", WRITE, Nvfp4(swizzles=False), "layout=nvfp4.hnd", **NVFP4
    ),
    planted(
        "memory",
        "cache-k-strides-for-v",
        WRITE,
        with_the_strides_of_k,
        "strides-ignored",
        dtypes=["bfloat16"],
        only="strides",
    ),
    _planted(
        "scale", "cache-k-scale-for-v", WRITE, Writer(scales=lambda k, v: (k, k)), "k-scale-for-v"
    ),
    _planted(
        "scale",
        "cache-first-head-scale",
        WRITE,
        Writer(scales=lambda k, v: (k[0], v[0])),
        "first-head-scale",
        scales="head",
    ),
    _planted(
        "rounding",
        "cache-divides-in-bfloat16",
        WRITE,
        cast_by(lambda q: q.bfloat16().clamp(-448, 448)),
        "division=rounded",
    ),
    _planted(
        "overflow",
        "cache-e5m2-unclamped",
        WRITE,
        cast_by(lambda q: q),
        "overflow=nonfinite",
        format="e5m2",
    ),
    _planted(
        "overflow",
        "cache-e5m2-clamped-at-448",
        WRITE,
        cast_by(lambda q: q.clamp(-448, 448)),
        "clamped-at-448",
        format="e5m2",
    ),
    _planted(
        "layout", "rope-adjacent-pairs", WRITE, Writer(turn=adjacent_pairs), "rope=gptj", **ROPE
    ),
    _planted(
        "rounding",
        "rope-table-in-bfloat16",
        WRITE,
        Writer(turn=lambda x, table, at: turned(x, table.bfloat16().float(), at)),
        "table-in-bfloat16",
        **ROPE,
    ),
    _planted(
        "index",
        "rope-position-from-1",
        WRITE,
        Writer(turn=lambda x, table, at: turned(x, table.roll(-1, 0), at)),
        "next-position",
        **ROPE,
    ),
    _planted(
        "scale",
        "indexer-scale-unrounded",
        WRITE,
        Indexer(floored),
        "recipe=indexer.vllm",
        **INDEXER,
    ),
    planted(
        "format",
        "cache-fnuz-read-as-fn",
        READ,
        Reader(decode=lambda codes: codes.view(E4M3).float()),
        "read-as-e4m3fn",
        format="e4m3fnuz",
    ),
    planted(
        "index",
        "cache-reads-next-offset",
        READ,
        Reader(locate=lambda s, n: (s // n, (s + 1) % n)),
        "wrong-offset",
    ),
    _planted(
        "scale",
        "mla-reader-truncates-scale",
        PAIR,
        PackedMla(exponent_only),
        "scale-truncated",
        layout="mla.656",
    ),
]

FAULTS = [
    *(replace(fault, usual=at_vllms_tolerance) for fault in _OF_CONTRACTS),
    planted(
        "rounding",
        "indexer-norm-weights-in-bfloat16",
        fused_indexer,
        narrow_weights,
        "each-of-gamma-beta:rounded-to-bfloat16",
        example=indexer_example(),
    ),
]

CORRECT = [
    *(
        planted("correct", f"cache-{name}{label}", WRITE, kernel, **options)
        for name, kernel in (("by-indexing", Writer()), ("by-gathering", by_gathering))
        for label, options in (("", {}), ("-rope", {"scales": "head", "rotary_dim": 48, **ROPE}))
    ),
    planted("correct", "cache-reader", READ, Reader(), format="e4m3fnuz"),
    _planted("correct", "cache-indexer", WRITE, Indexer(), **INDEXER),
    _planted("correct", "cache-nvfp4", WRITE, Nvfp4(), **NVFP4),
    _planted("correct", "cache-mla-656", PAIR, PackedMla(), layout="mla.656"),
]
