"""FlashInfer's cache writers."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bitparity.conformance.adapters.libraries.claiming import LateModule, claimer, refusing_empty

page = LateModule("flashinfer.page")

_LATENT = {"head_dim": 512}
# One block copies all heads of a token, with up to 32 threads for each.
_MOST_HEADS = 32


def kernels(device: str) -> Iterator[Callable[..., Any]]:
    usual = {"contiguous": True, "alignment": 16, "multiple_of": {"head_dim": 64}}
    write = partial(refusing_empty(claimer("flashinfer", device, **usual)), "cache/write")
    copy = partial(write, format="bf16", padding_slots="none")
    for order in ("NHD", "HND"):
        options = {"layout": f"{order.lower()}.kv_in_page", "max_shape": {"heads": _MOST_HEADS}}
        yield copy("append_paged_kv_cache", partial(_append, order), **options)
    only_512 = {"multiple_of": _LATENT, "max_shape": _LATENT}
    yield copy("append_paged_mla_kv_cache", _append_mla, layout="mla.apart", **only_512)
    yield write(
        "nvfp4_quantize_append_paged_kv_cache_with_slot_mapping",
        _append_nvfp4,
        recipe="nvfp4_cache.flashinfer",
        dtypes=["float16", "bfloat16"],
    )


def _one_sequence(cache: Tensor, page_size: int) -> tuple[Tensor, Tensor, Tensor]:
    """The page list of a sequence that owns every page in order, so that a position is a slot."""
    pages = torch.arange(len(cache), dtype=torch.int32, device=cache.device)
    starts = torch.arange(2, dtype=torch.int32, device=cache.device) * len(cache)
    return pages, starts, pages.new_full((1,), page_size)


def _append(order: str, k: Tensor, v: Tensor, cache: Tensor, slots: Tensor) -> None:
    pages = _one_sequence(cache, cache.shape[2 + order.index("N")])
    page.append_paged_kv_cache(k, v, torch.zeros_like(slots), slots, cache, *pages, order)


def _append_mla(
    latent: Tensor, k_rope: Tensor, latents: Tensor, k_ropes: Tensor, slots: Tensor
) -> None:
    pages, sequences = _one_sequence(latents, latents.shape[1]), torch.zeros_like(slots)
    page.append_paged_mla_kv_cache(latent, k_rope, sequences, slots, latents, k_ropes, *pages)


def _append_nvfp4(k: Tensor, v: Tensor, *rest: Tensor) -> None:
    k_cache, v_cache, k_scales, v_scales, slots, k_scale, v_scale = rest
    page.nvfp4_quantize_append_paged_kv_cache_with_slot_mapping(
        k, v, slots, (k_cache, v_cache), (k_scales, v_scales), k_scale, v_scale
    )
