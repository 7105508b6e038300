"""DeepGEMM's casts, which are written in torch, and its kernels that lay out scales."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bitparity.conformance.adapters.libraries.claiming import LateModule, claimer, refusing_empty

deep_gemm = LateModule("deep_gemm")

_CASTS = {
    "fp8_1x128": "per_token_cast_to_fp8",
    "fp8_128x1": "per_channel_cast_to_fp8",
    "fp8_128x128": "per_block_cast_to_fp8",
    "fp8_1x128_ue8m0": "per_token_cast_to_fp8",
    "fp8_128x128_ue8m0": "per_block_cast_to_fp8",
}


def kernels(device: str) -> Iterator[Callable[..., Any]]:
    claim = claimer("deepgemm", device, contiguous=True, alignment=16)
    # The casts end in torch's own, which saturates only in some versions.
    saturates = torch.tensor(1e3, device=device).to(torch.float8_e4m3fn).float().isfinite()
    overflow = "saturate" if saturates else "nonfinite"
    for recipe, name in _CASTS.items():
        cast = partial(_cast, name, "ue8m0" in recipe)
        yield claim(f"quantize/{recipe}.deepgemm", name, cast, overflow=overflow)
    yield claim("quantize/mxfp4.deepgemm", "per_token_cast_to_fp4", _to_fp4)
    yield claim("dequantize/fp8_1x128.deepgemm", "cast_back_from_fp8", _cast_back)

    # Each is compiled for every number of columns. These are the scales of K = 512 to 2048.
    pack = partial(refusing_empty(claim), multiple_of=4, max_shape=16)
    yield pack("pack/deepgemm.mn_major", "tma_aligned", _mn_major, padding="any")
    yield pack("pack/deepgemm.ue8m0", "tma_aligned", _packed_ue8m0)


def _cast(name: str, use_ue8m0: bool, x: Tensor) -> Any:
    return getattr(deep_gemm.utils, name)(x, use_ue8m0)


def _to_fp4(x: Tensor) -> Any:
    return deep_gemm.utils.per_token_cast_to_fp4(x, use_ue8m0=True, gran_k=32)


def _cast_back(codes: Tensor, scales: Tensor) -> Any:
    return deep_gemm.utils.cast_back_from_fp8(codes.view(torch.float8_e4m3fn), scales)


def _mn_major(scales: Tensor) -> Any:
    return deep_gemm.get_mn_major_tma_aligned_tensor(scales.view(torch.float32))


def _packed_ue8m0(codes: Tensor) -> Any:
    powers_of_two = (codes.int() << 23).view(torch.float32)
    return deep_gemm.get_mn_major_tma_aligned_packed_ue8m0_tensor(powers_of_two)
