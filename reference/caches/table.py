"""The table of KV cache layouts."""

from dataclasses import replace
from functools import partial

from bitparity.reference.base.errors import one_of
from bitparity.reference.base.evidence import Evidence
from bitparity.reference.caches.record import Buffer, CacheLayout, Field, Run

# The values of an MLA token that RoPE turns.
ROPE_DIM = 64

_VLLM = "vllm-project/vllm csrc/libtorch_stable/cache_kernels.cu @00eb0c8"
_VLLM_NVFP4 = "vllm-project/vllm csrc/libtorch_stable/nvfp4_kv_cache_kernels.cu @0f7546a"
_FLASHINFER = "flashinfer-ai/flashinfer flashinfer/page.py @fb28d72"
_FLASH_MLA = "deepseek-ai/FlashMLA tests/quant.py @9241ae3"

_entry = partial(CacheLayout, evidence=Evidence.SOURCE)
_keys_and_values = partial(_entry, fields=(Field("k"), Field("v")), source=_VLLM)
_mla = partial(_entry, fields=(Field("latent"), Field("k_rope", width=ROPE_DIM)))


def _in_both_orders(name: str, digits: str) -> tuple[CacheLayout, ...]:
    """`digits` are those of a token and a head, the slower first."""
    shape = f"{' '.join(digits)} *"
    page = "token by token" if digits == "BH" else "head by head"
    apart = (Buffer(f"{x}_cache", f"P {shape}", Run(f"P{digits}", x)) for x in "kv")
    halves = Run("", *(Run(f"P{digits}", x) for x in "kv"))
    paired = Run("P", *(Run(digits, x) for x in "kv"))
    return (
        _keys_and_values(name=name, buffers=tuple(apart), summary=f"each page {page}"),
        _keys_and_values(
            name=f"{name}.kv_first",
            buffers=(Buffer("kv_cache", f"2 P {shape}", halves),),
            summary=f"one tensor: all pages of keys, then all of values, {page}",
            source="vllm 0.21 v1/attention/backends/flash_attn.py",
        ),
        _keys_and_values(
            name=f"{name}.kv_in_page",
            buffers=(Buffer("kv_cache", f"P 2 {shape}", paired),),
            summary=f"one tensor: each page has its keys and then its values, {page}",
            source=_FLASHINFER,
        ),
    )


def _fp4(name: str, digits: str, summary: str, source: str, v_scales: str = "") -> CacheLayout:
    codes = (Field(x, "e2m1") for x in "kv")
    scales = (Field(f"{x}_scales", "e4m3fn", of=x, block=16) for x in "kv")
    runs = (Run(digits, each) for each in ("k", "k_scales", "v"))
    page = Run("P", *runs, Run(v_scales or digits, "v_scales"))
    return _entry(
        name=name,
        fields=(*codes, *scales),
        buffers=(Buffer("kv_cache", f"P 2 {' '.join(digits)} *", page),),
        summary=f"NVFP4: each page has K's codes, K's scales, V's codes and V's scales, {summary}",
        source=source,
    )


def _packed_mla(scale_format: str, block: int) -> tuple[Field, ...]:
    return (
        Field("latent", "e4m3fn"),
        Field("k_rope", "bf16", width=ROPE_DIM),
        Field("latent_scales", scale_format, of="latent", block=block),
    )


_ENTRIES = (
    *_in_both_orders("nhd", "BH"),
    *_in_both_orders("hnd", "HB"),
    _keys_and_values(
        name="split",
        buffers=(
            Buffer("k_cache", "P H * B x", Run("PHDBd", "k")),
            Buffer("v_cache", "P H * B", Run("PHDB", "v")),
        ),
        summary="paged attention's: keys in pieces of 16 bytes, and values transposed",
    ),
    _mla(
        name="mla",
        buffers=(Buffer("kv_cache", "P B *", Run("PB", "latent", "k_rope")),),
        summary="each token has its latent, then its 64 values of RoPE",
        source=_VLLM,
    ),
    _mla(
        name="mla.apart",
        buffers=tuple(Buffer(f"{x}_cache", "P B *", Run("PB", x)) for x in ("latent", "k_rope")),
        summary="the latents in one tensor, and the 64 values of RoPE in another",
        source=_FLASHINFER,
    ),
    _entry(
        name="mla.656",
        fields=_packed_mla("fp32", 128),
        buffers=(Buffer("kv_cache", "P B *", Run("PB", "latent", "latent_scales", "k_rope")),),
        head_dim=512,
        summary="656 bytes a token: 512 E4M3 codes, a float32 scale for each 128, and 64 bfloat16",
        source=_FLASH_MLA,
    ),
    _entry(
        name="mla.584",
        fields=_packed_mla("e8m0", 64),
        buffers=(
            Buffer(
                "kv_cache",
                "P B *",
                Run("P", Run("B", "latent", "k_rope"), Run("B", "latent_scales", "unused")),
            ),
        ),
        unused=(Field("unused", "uint8", width=1),),
        head_dim=448,
        summary="each page has rows of 448 E4M3 codes and 64 bfloat16, then rows of 7 E8M0 scales "
        "and an unused byte",
        source=_FLASH_MLA,
    ),
    _entry(
        name="indexer",
        fields=(Field("k", "e4m3fn"), Field("k_scales", "fp32", of="k", block=128)),
        buffers=(Buffer("k_cache", "P B *", Run("P", Run("B", "k"), Run("B", "k_scales"))),),
        summary="DeepSeek's indexer: a page has its E4M3 keys, then a float32 scale for each 128",
        source=_VLLM,
    ),
    _fp4("nvfp4.nhd", "BH", "token by token", _VLLM_NVFP4),
    _fp4("nvfp4.hnd", "HB", "head by head", _VLLM_NVFP4),
    _fp4(
        "nvfp4.hnd.swizzled",
        "HB",
        "head by head, with V's scales of four tokens side by side",
        _VLLM_NVFP4,
        v_scales="HBDb",
    ),
)

# Against the writers of vLLM 0.36, and then of FlashInfer 0.7.8, on Hopper.
_MATCHED = (
    *("nhd", "hnd", "split", "mla", "mla.656", "indexer"),
    *("nhd.kv_in_page", "hnd.kv_in_page", "mla.apart"),
)

CACHE_LAYOUTS: dict[str, CacheLayout] = {
    entry.name: replace(entry, evidence=Evidence.HARDWARE) if entry.name in _MATCHED else entry
    for entry in _ENTRIES
}


def cache_layout(name: str | CacheLayout) -> CacheLayout:
    if isinstance(name, CacheLayout):
        return name
    return CACHE_LAYOUTS[one_of("layout", name, CACHE_LAYOUTS)]
