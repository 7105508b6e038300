"""DeepGEMM's FP8 GEMMs for Hopper."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bitparity.conformance.adapters.libraries.claiming import LateModule, claimer, refusing_empty
from bitparity.conformance.ops.gemm.sums.summation import generation_of

deep_gemm = LateModule("deep_gemm")

# A tile is stored whole, so it must not reach into the next expert's rows.
_TILE_ROWS = 128
# One kernel is compiled for each tile, where by default there would be one for each N and K.
_ANY_SIZE = {"compiled_dims": ""}


def kernels(device: str) -> Iterator[Callable[..., Any]]:
    # Blackwell's kernels take other scales.
    if generation_of(device) != "hopper":
        return
    sums = {"accumulation": "hopper.wgmma", "scale_order": "product"}
    claim = claimer("deepgemm", device, contiguous=True, alignment=16, out_dtype="bfloat16", **sums)
    yield claim("gemm/block_scaled", "fp8_gemm_nt", _by_tiles)

    grouped = partial(refusing_empty(claim), "gemm/block_scaled", multiple_of={"M": _TILE_ROWS})
    yield grouped("m_grouped_fp8_gemm_nt_contiguous", _contiguous, experts="contiguous")
    yield grouped("m_grouped_fp8_gemm_nt_masked", _masked, experts=True, padding="any")


def _output(a: Tensor, b: Tensor) -> Tensor:
    return a.new_empty(*a.shape[:-1], b.shape[-2], dtype=torch.bfloat16)


def _by_tiles(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor) -> Tensor:
    d = _output(a, b)
    deep_gemm.fp8_gemm_nt((a, a_scale), (b, b_scale), d, **_ANY_SIZE)
    return d


def _contiguous(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, offsets: Tensor) -> Tensor:
    d, rows = _output(a, b), torch.arange(len(a), dtype=torch.int32, device=a.device)
    experts = torch.bucketize(rows, offsets, right=True, out_int32=True)
    deep_gemm.m_grouped_fp8_gemm_nt_contiguous((a, a_scale), (b, b_scale), d, experts, **_ANY_SIZE)
    return d


def _masked(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, rows: Tensor) -> Tensor:
    d, expected_rows = _output(a, b), a.shape[1] // 2
    multiply = deep_gemm.m_grouped_fp8_gemm_nt_masked
    multiply((a, a_scale), (b, b_scale), d, rows, expected_rows, **_ANY_SIZE)
    return d
