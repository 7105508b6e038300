"""DeepGEMM's GEMMs for Hopper."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from bitparity.conformance.adapters.libraries.claiming import LateModule, claimer
from bitparity.conformance.ops.gemm.sums.summation import generation_of
from bitparity.reference.base.arrays import round_up

deep_gemm = LateModule("deep_gemm")

# One kernel is compiled for each tile, where by default there would be one for each N and K.
_ANY_SIZE = {"compiled_dims": ""}


def kernels(device: str) -> Iterator[Callable[..., Any]]:
    claim = claimer("deepgemm", device, contiguous=True, alignment=16)
    # Blackwell's kernels take other scales.
    if generation_of(device) != "hopper":
        return
    sums = {"accumulation": "hopper.wgmma", "scale_order": "product"}
    tiled = {"out_dtype": "bfloat16", **sums}
    yield claim("gemm/block_scaled", "fp8_gemm_nt", _by_tiles, **tiled)
    yield claim("gemm/block_scaled", "fp8_gemm_nt", _by_rows, b_recipe="fp8_1x128.deepgemm", **sums)
    grouped: dict[str, Any] = {"experts": True, "padding": "any", **tiled}
    yield claim("gemm/block_scaled", "m_grouped_fp8_gemm_nt_masked", _masked, **grouped)
    grouped["multiple_of"] = 128, 16, 128
    yield claim("gemm/block_scaled", "m_grouped_fp8_gemm_nt_contiguous", _contiguous, **grouped)
    wide = {"a_format": "bf16", "out_dtype": "bfloat16", "accumulation": "hopper.wgmma"}
    yield claim("gemm/fp8", "bf16_gemm_nt", _bf16, **wide)


def _tma_aligned(scales: Tensor) -> Tensor:
    """As engines pass them. DeepGEMM's own transposition is compiled for every K."""
    *experts, rows, blocks = scales.shape
    view = scales.new_zeros(*experts, blocks, round_up(rows, 4)).mT[..., :rows, :]
    return view.copy_(scales)


def _by_tiles(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor) -> Tensor:
    d = a.new_empty(len(a), len(b), dtype=torch.bfloat16)
    deep_gemm.fp8_gemm_nt((a, _tma_aligned(a_scale)), (b, b_scale), d, **_ANY_SIZE)
    return d


def _by_rows(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor) -> Tensor:
    """The kernel for weight gradients, which always adds to d."""
    d = a.new_zeros(len(a), len(b), dtype=torch.float32)
    left, right = (a, _tma_aligned(a_scale)), (b, _tma_aligned(b_scale))
    deep_gemm.fp8_gemm_nt(left, right, d, d, recipe=(1, 1, 128), **_ANY_SIZE)
    return d


def _masked(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, rows: Tensor) -> Tensor:
    experts, most, _ = a.shape
    d = a.new_empty(experts, most, b.shape[1], dtype=torch.bfloat16)
    deep_gemm.m_grouped_fp8_gemm_nt_masked(
        (a, _tma_aligned(a_scale)), (b, b_scale), d, rows, most, **_ANY_SIZE
    )
    return d


def _contiguous(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, rows: Tensor) -> Tensor:
    """The experts' rows lie end to end in whole tiles. Each names its expert, or -1 for none."""
    experts, most, _ = a.shape
    d = a.new_empty(experts, most, b.shape[1], dtype=torch.bfloat16)
    counts = torch.arange(most, device=a.device) < rows[:, None]
    owners = torch.arange(experts, device=a.device, dtype=torch.int32)[:, None].where(counts, -1)
    stacked = a.flatten(0, 1), _tma_aligned(a_scale.flatten(0, 1))
    deep_gemm.m_grouped_fp8_gemm_nt_contiguous(
        stacked, (b, b_scale), d.flatten(0, 1), owners.flatten(), **_ANY_SIZE
    )
    return d


def _bf16(a: Tensor, b: Tensor) -> Tensor:
    d = a.new_empty(len(a), len(b))
    deep_gemm.bf16_gemm_nt(a, b, d, **_ANY_SIZE)
    return d
