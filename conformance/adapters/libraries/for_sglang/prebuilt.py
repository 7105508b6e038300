"""The kernels that come compiled in the sglang-kernel package."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from bitparity.conformance.adapters.libraries.claiming import LateModule, claimer, refusing_empty
from bitparity.reference.base.arrays import ceil_div, round_up

Tensor = torch.Tensor
# A contract, the function of sgl_kernel that it calls, the call, and the claim's keywords.
Entry = tuple[str, str, Callable[..., Any], dict[str, Any]]

sgl_kernel = LateModule("sgl_kernel")

_GROUP, _EPS, _AMAX_MIN = 128, 1e-5, 1e-10
_FP8, _OUT = torch.float8_e4m3fn, torch.bfloat16
_SIXTEEN_BITS = {"dtypes": ["float16", "bfloat16"]}
# GGML's number for each type, and its bytes for 32 values.
_GGUF = {"q4_0": (2, 18), "q8_0": (8, 34)}


def kernels(device: str) -> Iterator[Callable[..., Any]]:
    claim = refusing_empty(claimer("sglang", device, contiguous=True, alignment=16))
    capability = torch.cuda.get_device_capability(device)
    for contract, name, function, keywords in (*_quantizers(capability), *_others(capability)):
        # Each release moves some of them into the sglang package.
        if hasattr(sgl_kernel, name):
            yield claim(contract, name, function, **keywords)


def _quantizers(capability: tuple[int, int]) -> Iterator[Entry]:
    # Only the library for sm_90 is built with fast math.
    build = "sglang_fast" if capability == (9, 0) else "sglang"
    yield f"quantize/fp8_row.{build}", "sgl_per_token_quant_fp8", _rows, {"multiple_of": 4}
    name = "sgl_per_token_group_quant_8bit"
    yield f"quantize/fp8_1x128.{build}", name, partial(_groups, _FP8), _SIXTEEN_BITS
    yield f"quantize/int8_1x128.{build}", name, partial(_groups, torch.int8), _SIXTEEN_BITS
    packed = {"scale_layout": "deepgemm.ue8m0", **_SIXTEEN_BITS}
    yield "quantize/fp8_1x128_ue8m0.sglang", name, partial(_groups, _FP8, ue8m0=True), packed


def _others(capability: tuple[int, int]) -> Iterator[Entry]:
    flushes = {"subnormals": "flushed"} if capability == (9, 0) else {}
    fast: dict[str, Any] = {"math": "approx", "multiple_of": 8, "dtypes": ["bfloat16"], **flushes}
    norm = fast | {"outputs": ["y"]}
    for name, gain in (("rmsnorm", {}), ("gemma_rmsnorm", {"zero_centered_gamma": True})):
        yield "fused/rmsnorm_plain", name, partial(_norm, name), norm | gain
    added = norm | {"residual": True, "outputs": ["y", "residual"]}
    yield "fused/rmsnorm_plain", "fused_add_rmsnorm", _add_norm, added
    yield "fused/silu_mul_plain", "silu_and_mul", lambda x: sgl_kernel.silu_and_mul(x), fast
    plain_sum = {"weighted": False, **flushes, **_SIXTEEN_BITS}
    yield "moe/combine", "moe_sum_reduce", _sum_of_experts, plain_sum
    for layout in _GGUF:
        decode = partial(_from_gguf, *_GGUF[layout])
        yield f"dequantize/gguf.{layout}", "ggml_dequantize", decode, {"out_dtype": "float16"}
    by_row = {"scales": "row", "bias": True, "out_dtype": "bfloat16"}
    yield "gemm/int8", "int8_scaled_mm", partial(_scaled_mm, "int8_scaled_mm"), by_row
    if capability >= (8, 9):
        yield "gemm/fp8", "fp8_scaled_mm", partial(_scaled_mm, "fp8_scaled_mm"), by_row
    if capability >= (9, 0):
        blocks = {"out_dtype": "bfloat16", "multiple_of": (1, _GROUP, _GROUP)}
        yield "gemm/block_scaled", "fp8_blockwise_scaled_mm", _blockwise_mm, blocks


def _rows(x: Tensor) -> tuple[Tensor, Tensor]:
    codes, scales = torch.empty_like(x, dtype=_FP8), x.new_empty((len(x), 1), dtype=torch.float32)
    sgl_kernel.sgl_per_token_quant_fp8(x, codes, scales)
    return codes, scales


def _groups(dtype: torch.dtype, x: Tensor, ue8m0: bool = False) -> tuple[Tensor, Tensor]:
    rows, groups = len(x), x.shape[1] // _GROUP
    if ue8m0:
        words = x.new_empty((ceil_div(groups, 4), round_up(rows, 4)), dtype=torch.int32)
        scales = words.T[:rows]
    else:
        scales = x.new_empty((rows, groups), dtype=torch.float32)
    codes = torch.empty_like(x, dtype=dtype)
    limits = (-448.0, 448.0) if dtype == _FP8 else (-128.0, 127.0)
    sgl_kernel.sgl_per_token_group_quant_8bit(x, codes, scales, _GROUP, _AMAX_MIN, *limits, ue8m0)
    return codes, scales


def _norm(name: str, x: Tensor, gamma: Tensor) -> Any:
    return getattr(sgl_kernel, name)(x, gamma, _EPS)


def _add_norm(x: Tensor, residual: Tensor, gamma: Tensor) -> tuple[Tensor, Tensor]:
    y = x.clone()
    sgl_kernel.fused_add_rmsnorm(y, residual, gamma, _EPS)
    return y, residual


def _sum_of_experts(rows: Tensor) -> Tensor:
    out = rows.new_empty((len(rows), rows.shape[2]))
    sgl_kernel.moe_sum_reduce(rows, out, 1.0)
    return out


def _from_gguf(kind: int, block_bytes: int, buffer: Tensor) -> Any:
    columns = buffer.shape[1] // block_bytes * 32
    return sgl_kernel.ggml_dequantize(buffer, kind, len(buffer), columns, torch.float16)


def _scaled_mm(
    name: str, a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, bias: Tensor
) -> Any:
    return getattr(sgl_kernel, name)(a, b.T, a_scale, b_scale, _OUT, bias)


def _blockwise_mm(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor) -> Any:
    return sgl_kernel.fp8_blockwise_scaled_mm(a, b.T, a_scale.T.contiguous().T, b_scale.T, _OUT)
