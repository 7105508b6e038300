"""vLLM's cache writers, and its RoPE in front of one."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bitparity.conformance.adapters.libraries.claiming import (
    LateModule,
    claimer,
    installed_version,
    refusing_empty,
)

ops = LateModule("vllm._custom_ops")
by_triton = LateModule("vllm.v1.attention.ops.triton_reshape_and_cache_flash")

_KINDS = {torch.float8_e4m3fn: "fp8", torch.float8_e5m2: "fp8_e5m2"}
_HALVES = ["float16", "bfloat16"]


def _stored(cache: Tensor) -> tuple[Tensor, str]:
    kind = _KINDS.get(cache.dtype)
    return (cache.view(torch.uint8), kind) if kind else (cache, "auto")


def _or_ones(scales: tuple[Tensor, ...], count: int, like: Tensor) -> tuple[Tensor, ...]:
    """A 16-bit cache takes scales too, and ignores them."""
    return scales or (like.new_empty((), dtype=torch.float32),) * count


def _write(
    k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor, *scales: Tensor, by: str
) -> None:
    (keys, kind), (values, _) = _stored(k_cache), _stored(v_cache)
    if by == "hnd":
        keys, values = keys.transpose(1, 2), values.transpose(1, 2)
    write = ops.reshape_and_cache if by == "split" else ops.reshape_and_cache_flash
    write = by_triton.triton_reshape_and_cache_flash if by == "triton" else write
    write(k, v, keys, values, slots, kind, *_or_ones(scales, 2, k))


def _turn_and_write(k: Tensor, *rest: Tensor, pairing: str) -> None:
    *others, positions, cos_sin = rest
    turned = k.clone()
    ops.rotary_embedding(positions, turned, None, k.shape[-1], cos_sin, pairing == "neox")
    _write(turned, *others, by="nhd")


def _write_mla(
    latent: Tensor, k_rope: Tensor, cache: Tensor, slots: Tensor, *scale: Tensor
) -> None:
    stored = (cache, "fp8_ds_mla") if cache.dtype == torch.uint8 else _stored(cache)
    ops.concat_and_cache_mla(
        latent, k_rope, stored[0], slots, stored[1], *_or_ones(scale, 1, slots)
    )


def _turn_and_write_mla(
    latent: Tensor, k_rope: Tensor, cache: Tensor, slots: Tensor, *rest: Tensor, pairing: str
) -> None:
    *scale, positions, cos_sin = rest
    (stored, kind), query = _stored(cache), k_rope[:, None].clone()
    ops.concat_and_cache_mla_rope_fused(
        *(positions, query, k_rope.clone(), latent, cos_sin, pairing == "neox"),
        *(slots, stored, kind, *_or_ones(tuple(scale), 1, slots)),
    )


def _write_indexer(k: Tensor, cache: Tensor, slots: Tensor, scale_format: str) -> None:
    ops.indexer_k_quant_and_cache(k, cache, slots, 128, scale_format)


def _write_by_token(k: Tensor, v: Tensor, k_cache: Tensor, *rest: Tensor) -> None:
    modes = by_triton.KVQuantMode
    mode = modes.INT8_PER_TOKEN_HEAD if k_cache.dtype == torch.int8 else modes.FP8_PER_TOKEN_HEAD
    by_triton.triton_reshape_and_cache_flash_per_token_head_quant(k, v, k_cache, *rest, mode)


def kernels(device: str) -> Iterator[Callable[..., Any]]:
    claim = refusing_empty(claimer("vllm", device, contiguous=True, alignment=16))
    write = partial(claim, "cache/write")
    exact = {"division": "exact"}
    # Head by head, a token of under 32 values has no whole warp, and its loop never ends.
    a_warp = {"multiple_of": {"heads": 2, "head_dim": 16}}
    flash: tuple[tuple[str, dict[str, Any]], ...] = (
        ("nhd", exact),
        ("nhd", exact | {"format": "e5m2", "dtypes": ["bfloat16"]}),
        ("nhd", {"format": "bf16"}),
        ("hnd", exact | a_warp | {"scales": "head", "dtypes": _HALVES}),
    )
    for layout, options in flash:
        yield write("reshape_and_cache_flash", partial(_write, by=layout), layout=layout, **options)
    for options in (exact | {"dtypes": ["bfloat16"]}, {"format": "bf16"}):
        yield write("reshape_and_cache", partial(_write, by="split"), layout="split", **options)
        yield write("concat_and_cache_mla", _write_mla, layout="mla", **options)
    yield write("triton_reshape_and_cache_flash", partial(_write, by="triton"), dtypes=["bfloat16"])
    neox: dict[str, Any] = {"rope": "neox", "table_dtype": "input", "dtypes": ["bfloat16"]}
    gptj = neox | {"rope": "gptj", "format": "bf16", "rotary_dim": 64}
    for turning in (neox, gptj):
        pairing = str(turning["rope"])
        yield write("rotary_embedding", partial(_turn_and_write, pairing=pairing), **turning)
    fused = partial(_turn_and_write_mla, pairing="gptj")
    yield write("concat_and_cache_mla_rope_fused", fused, layout="mla", **gptj)
    recipe = "mla_656.power_of_two" if installed_version("vllm") >= (0, 31) else "mla_656.vllm"
    yield write("concat_and_cache_mla", _write_mla, layout="mla.656", recipe=recipe)
    indexer = partial(write, "indexer_k_quant_and_cache", layout="indexer")
    in_floats, in_powers = (partial(_write_indexer, scale_format=f) for f in ("float32", "ue8m0"))
    yield indexer(in_floats, recipe="indexer.vllm", dtypes=_HALVES)
    yield indexer(in_powers, recipe="indexer.vllm_ue8m0", dtypes=["bfloat16"])
    # Earlier releases' function takes other arguments.
    if installed_version("vllm") >= (0, 36):
        name = "triton_reshape_and_cache_flash_per_token_head_quant"
        for recipe in ("fp8_token.vllm_triton", "int8_token.vllm_triton"):
            yield write(name, _write_by_token, recipe=recipe, dtypes=["bfloat16"])
