"""vLLM's cache writers with a scale for each token and head, or with power-of-two scales."""

from collections.abc import Callable, Iterator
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


def kernels(device: str) -> Iterator[Callable[..., Any]]:
    claim = refusing_empty(
        claimer("vllm", device, contiguous=True, alignment=16, dtypes=["bfloat16"])
    )
    indexer = {"layout": "indexer", "recipe": "indexer.vllm_ue8m0"}
    yield claim("cache/write", "indexer_k_quant_and_cache", _write_indexer, **indexer)
    # Earlier releases' function takes other arguments.
    if installed_version("vllm") >= (0, 36):
        name = "triton_reshape_and_cache_flash_per_token_head_quant"
        for recipe in ("fp8_token.vllm_triton", "int8_token.vllm_triton"):
            yield claim("cache/write", name, _write_by_token, recipe=recipe)


def _write_indexer(k: Tensor, cache: Tensor, slots: Tensor) -> None:
    ops.indexer_k_quant_and_cache(k, cache, slots, 128, "ue8m0")


def _write_by_token(k: Tensor, v: Tensor, k_cache: Tensor, *rest: Tensor) -> None:
    modes = by_triton.KVQuantMode
    mode = modes.INT8_PER_TOKEN_HEAD if k_cache.dtype == torch.int8 else modes.FP8_PER_TOKEN_HEAD
    by_triton.triton_reshape_and_cache_flash_per_token_head_quant(k, v, k_cache, *rest, mode)
