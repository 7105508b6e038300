"""DeepGEMM's FP8 GEMM for Hopper."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from bitparity.conformance.adapters.libraries.claiming import LateModule, claimer
from bitparity.conformance.ops.gemm.sums.summation import generation_of

deep_gemm = LateModule("deep_gemm")


def kernels(device: str) -> Iterator[Callable[..., Any]]:
    # Blackwell's kernels take other scales.
    if generation_of(device) != "hopper":
        return
    claim = claimer("deepgemm", device, contiguous=True, alignment=16)
    sums = {"accumulation": "hopper.wgmma", "scale_order": "product"}
    yield claim("gemm/block_scaled", "fp8_gemm_nt", _by_tiles, out_dtype="bfloat16", **sums)


def _by_tiles(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor) -> Tensor:
    d = a.new_empty(len(a), len(b), dtype=torch.bfloat16)
    # One kernel is compiled for each tile, where by default there would be one for each N and K.
    deep_gemm.fp8_gemm_nt((a, a_scale), (b, b_scale), d, compiled_dims="")
    return d
