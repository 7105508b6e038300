"""vLLM's quantisers, alone and behind an RMSNorm or a gated SiLU."""

import importlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from bitparity.conformance.adapters.libraries.claiming import (
    LateModule,
    claimer,
    installed_version,
    refusing_empty,
)

Tensor = torch.Tensor

ops = LateModule("vllm._custom_ops")
fp8_utils = LateModule("vllm.model_executor.layers.quantization.utils.fp8_utils")
int8_utils = LateModule("vllm.model_executor.layers.quantization.utils.int8_utils")

_GROUP, _EPS = 128, 1e-5
_FP8, _INT8 = torch.float8_e4m3fn, torch.int8
_SIXTEEN_BITS, _BFLOAT16 = ["float16", "bfloat16"], ["bfloat16"]
# The release from which each of these recipes is the kernel's, in place of the other.
_CHANGED = {
    "fp8_tensor.vllm": ((0, 34), "fp8_tensor.vllm@0.36"),
    "fp8_1x128.vllm": ((0, 33), "fp8_1x128.vllm@0.36"),
    "int8_1x128.vllm": ((0, 33), "int8_1x128.vllm@0.36"),
    "fp8_1x128.vllm_fused": ((0, 33), "fp8_1x128.vllm_rmsnorm@0.36"),
}


def _current(recipe: str) -> str:
    since, later = _CHANGED[recipe]
    return later if installed_version("vllm") >= since else recipe


def kernels(device: str) -> Iterator[Callable[..., Any]]:
    claim = refusing_empty(claimer("vllm", device, contiguous=True, alignment=16))
    is_blackwell = torch.cuda.get_device_capability(device) >= (10, 0)
    keeps_nan = is_blackwell and installed_version("vllm") >= (0, 36)
    nan: dict[str, Any] = {"nan_becomes": "nan"} if keeps_nan else {}
    yield from _fp8_quantizers(claim, nan)
    yield from _int8_quantizers(claim)
    yield from _behind_rmsnorm(claim, nan)
    yield from _behind_silu(claim, nan)


def _fp8_quantizers(claim: Callable[..., Any], nan: dict[str, Any]) -> Iterator[Any]:
    whole: dict[str, Callable[..., Any]] = {
        "fp8_static.vllm": lambda x, scale: ops.scaled_fp8_quant(x, scale.reshape(1))[0],
        _current("fp8_tensor.vllm"): lambda x: ops.scaled_fp8_quant(x),
        "fp8_row.vllm": lambda x: ops.scaled_fp8_quant(x, use_per_token_if_dynamic=True),
    }
    for recipe, function in whole.items():
        yield claim(f"quantize/{recipe}", "scaled_fp8_quant", function, **nan)

    name, groups = "per_token_group_quant_fp8", f"quantize/{_current('fp8_1x128.vllm')}"
    yield claim(groups, name, _fp8_groups)
    for_tma = partial(_fp8_groups, column_major_scales=True, tma_aligned_scales=True)
    yield claim(groups, name, for_tma, scale_layout="deepgemm.mn_major", dtypes=_BFLOAT16)
    powers = partial(_fp8_groups, use_ue8m0=True)
    yield claim("quantize/fp8_1x128_ue8m0.vllm", name, powers, dtypes=_SIXTEEN_BITS)
    yield claim("quantize/fp8_1x128_ue8m0.vllm_log2", name, powers, dtypes=["float32"])
    yield claim(
        "quantize/fp8_1x128_ue8m0.vllm",
        f"{name}_packed_for_deepgemm",
        lambda x: fp8_utils.per_token_group_quant_fp8_packed_for_deepgemm(
            x, _GROUP, use_ue8m0=True
        ),
        scale_layout="deepgemm.ue8m0",
        dtypes=_SIXTEEN_BITS,
    )
    # One row is contiguous whatever its stride.
    yield claim("quantize/fp8_1x128.vllm_triton", name, _strided_fp8_groups, multiple_of=(2, 1))


def _fp8_groups(x: Tensor, use_ue8m0: bool = False, **scale_layout: bool) -> Any:
    return fp8_utils.per_token_group_quant_fp8(x, _GROUP, use_ue8m0=use_ue8m0, **scale_layout)


def _strided_fp8_groups(x: Tensor) -> Any:
    """An input with gaps between its rows goes to the Triton kernel."""
    return _fp8_groups(torch.nn.functional.pad(x, (0, 16))[:, :-16])


def _int8_quantizers(claim: Callable[..., Any]) -> Iterator[Any]:
    whole: dict[str, Callable[..., Any]] = {
        "int8_static.vllm": lambda x, scale: ops.scaled_int8_quant(x, scale.reshape(1))[0],
        "int8_row.vllm": lambda x: ops.scaled_int8_quant(x)[:2],
        "int8_asymmetric_row.vllm": lambda x: ops.scaled_int8_quant(x, symmetric=False),
    }
    for recipe, function in whole.items():
        yield claim(f"quantize/{recipe}", "scaled_int8_quant", function)
    yield claim(
        f"quantize/{_current('int8_1x128.vllm')}",
        "per_token_group_quant_int8",
        lambda x: int8_utils.per_token_group_quant_int8(x, _GROUP),
    )
    yield claim(
        "quantize/int8_row.vllm_triton",
        "per_token_quant_int8",
        lambda x: int8_utils.per_token_quant_int8(x),
        dtypes=_BFLOAT16,
    )


def _behind_rmsnorm(claim: Callable[..., Any], nan: dict[str, Any]) -> Iterator[Any]:
    def by_row(dtype: torch.dtype, x: Tensor, gamma: Tensor) -> Any:
        return ops.rms_norm_dynamic_per_token_quant(x, gamma, _EPS, dtype)

    def by_group(dtype: torch.dtype, x: Tensor, gamma: Tensor) -> Any:
        return ops.rms_norm_per_block_quant(x, gamma, _EPS, dtype, [1, _GROUP])

    yield claim("fused/rmsnorm_plain", "rms_norm", _rms_norm, outputs=["y"], dtypes=_BFLOAT16)
    fused = partial(claim, "fused/rmsnorm_quantize", intermediate_dtype="input", dtypes=_BFLOAT16)
    yield fused("rms_norm_static_fp8_quant", _rms_norm_static, recipe="fp8_static.vllm", **nan)
    # The dynamic ones also round before gamma.
    fused = partial(fused, factor_dtype="input")
    name = "rms_norm_dynamic_per_token_quant"
    yield fused(name, partial(by_row, _FP8), recipe="fp8_row.vllm", **nan)
    yield fused(name, partial(by_row, _INT8), recipe="int8_row.vllm_fused")
    name = "rms_norm_per_block_quant"
    yield fused(name, partial(by_group, _FP8), recipe=_current("fp8_1x128.vllm_fused"), **nan)
    yield fused(name, partial(by_group, _INT8), recipe="int8_row.vllm_fused", block=_GROUP)


def _rms_norm(x: Tensor, gamma: Tensor) -> Tensor:
    y = torch.empty_like(x)
    ops.rms_norm(y, x, gamma, _EPS)
    return y


def bare_operator(name: str) -> Any:
    """One that only vLLM's fusion pass calls, and that has no function of its own."""
    importlib.import_module("vllm._custom_ops")
    return getattr(torch.ops._C, name)


def _rms_norm_static(x: Tensor, gamma: Tensor, scale: Tensor) -> Tensor:
    codes = torch.empty_like(x, dtype=_FP8)
    bare_operator("rms_norm_static_fp8_quant")(codes, x, gamma, scale.reshape(1), _EPS)
    return codes


def _silu_static(x: Tensor, scale: Tensor) -> Tensor:
    codes = x.new_empty((len(x), x.shape[1] // 2), dtype=_FP8)
    bare_operator("silu_and_mul_quant")(codes, x, scale.reshape(1))
    return codes


def _behind_silu(claim: Callable[..., Any], nan: dict[str, Any]) -> Iterator[Any]:
    def by_group(dtype: torch.dtype, x: Tensor) -> Any:
        return ops.silu_and_mul_per_block_quant(x, _GROUP, dtype)

    fused = partial(claim, "fused/silu_mul_quantize", dtypes=_BFLOAT16)
    rounded = {"factor_dtype": "input", "intermediate_dtype": "input"}
    name = "silu_and_mul_quant"
    yield fused(name, _silu_static, recipe="fp8_static.vllm", multiple_of=8, **rounded, **nan)
    name = "silu_and_mul_per_block_quant"
    yield fused(name, partial(by_group, _FP8), recipe="fp8_1x128.vllm_fused", **nan)
    yield fused(name, partial(by_group, _INT8), recipe="int8_1x128.vllm_fused")
    yield fused(
        "silu_mul_per_token_group_quant_fp8_colmajor",
        lambda x: fp8_utils.silu_mul_per_token_group_quant_fp8_colmajor(x, use_ue8m0=False),
        recipe="fp8_1x128.vllm_triton",
        scale_layout="column_major",
        math="approx",
        up_offset=0.0,
        multiple_of=(_GROUP, _GROUP),
        **rounded,
    )
