"""FlashInfer's group quantisers, its FP4 decoders and its layouts."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bitparity.conformance.adapters.libraries.claiming import LateModule, claimer, refusing_empty

flashinfer = LateModule("flashinfer")

_ALIGNED = {"column_major_scales": True, "scale_tma_aligned": True}
_UE8M0 = {**_ALIGNED, "scale_ue8m0": True}
_INT8 = {"dst_dtype": torch.int8}
# The backend, the recipe, and what the quantiser is told.
_GROUPS: tuple[tuple[str, str, dict[str, Any]], ...] = (
    ("cuda", "fp8_1x128.vllm", {}),
    ("cuda", "fp8_1x128_ue8m0.vllm", _UE8M0),
    ("cuda", "int8_1x128.flashinfer", _INT8),
    ("cutile", "fp8_1x128.vllm@0.36", {}),
    ("cutile", "fp8_1x128.vllm", _ALIGNED),
    ("cutile", "int8_1x128.flashinfer_cutile", _INT8),
)


def kernels(device: str) -> Iterator[Callable[..., Any]]:
    claim = claimer("flashinfer", device, contiguous=True, alignment=16)
    for backend, recipe, settings in _GROUPS:
        options: dict[str, Any] = {"dtypes": ["float16", "bfloat16"]} if backend == "cuda" else {}
        if "scale_tma_aligned" in settings:
            options["scale_layout"] = "deepgemm.mn_major"
        quantize = partial(_groups, backend=backend, **settings)
        yield claim(
            f"quantize/{recipe}", f"per_token_group_quant_8bit.{backend}", quantize, **options
        )

    claim = refusing_empty(claim)
    yield claim(
        "dequantize/nvfp4.flashinfer_kv", "nvfp4_kv_dequantize", _from_kv, out_dtype="bfloat16"
    )
    yield claim("pack/scale_128x4", "block_scale_interleave", _interleave)

    on_host = claimer("flashinfer", "cpu", contiguous=True)
    decoder = partial(on_host, scale_layout="scale_128x4")
    yield decoder("dequantize/nvfp4.trtllm", "e2m1_and_ufp8sf_scale_to_float", _from_nvfp4)
    yield decoder("dequantize/mxfp4.trtllm", "mxfp4_dequantize", _from_mxfp4)
    for rows, tile in ((16, 64), (32, 128)):
        shuffle = partial(_shuffle, "shuffle_matrix_a", tile)
        yield on_host(f"pack/trtllm_gen.rows{rows}", "shuffle_matrix_a", shuffle)
        # It copies an index from the host, which no CUDA graph can hold.
        shuffle = partial(_shuffle, "shuffle_matrix_sf_a", tile)
        yield claim(
            f"pack/trtllm_gen.scales{rows}", "shuffle_matrix_sf_a", shuffle, skip=["streams"]
        )


def _groups(x: Tensor, **settings: Any) -> Any:
    quantize = flashinfer.quantization.per_token_group_quant_8bit
    return quantize(x, 128, **settings)


def _from_kv(codes: Tensor, scales: Tensor, decode_scale: Tensor) -> Any:
    return flashinfer.nvfp4_kv_dequantize(codes, scales, decode_scale.view(1))


def _from_nvfp4(codes: Tensor, scales: Tensor, decode_scale: Tensor) -> Any:
    return flashinfer.e2m1_and_ufp8sf_scale_to_float(codes, scales, decode_scale.view(1))


def _from_mxfp4(codes: Tensor, scales: Tensor) -> Any:
    return flashinfer.mxfp4_dequantize(codes, scales)


def _interleave(scales: Tensor) -> Any:
    return flashinfer.block_scale_interleave(scales)


def _shuffle(name: str, epilogue_tile_m: int, array: Tensor) -> Any:
    return getattr(flashinfer, name)(array, epilogue_tile_m)
