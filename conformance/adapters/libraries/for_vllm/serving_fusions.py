"""vLLM's norms with a residual, its quantisers under `scale_ub`, and its forms of SwiGLU."""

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
from bitparity.conformance.adapters.libraries.for_vllm.quantizers import bare_operator

Tensor = torch.Tensor

ops = LateModule("vllm._custom_ops")

_GROUP, _EPS, _BOUND = 128, 1e-5, 12.0
_FP8 = torch.float8_e4m3fn
_ROUNDS_TWICE = {"factor_dtype": "input", "intermediate_dtype": "input"}
_GPT_OSS = {"limit": 7.0, "alpha": 1.702, "up_offset": 1.0}


def kernels(device: str) -> Iterator[Callable[..., Any]]:
    # Earlier releases lack some of these operators, and divide where these multiply.
    if installed_version("vllm") < (0, 36):
        return
    usual = {"contiguous": True, "alignment": 16, "dtypes": ["float16", "bfloat16"]}
    claim = refusing_empty(claimer("vllm", device, **usual))
    keeps_nan = torch.cuda.get_device_capability(device) >= (10, 0)
    to_fp8 = partial(claim, **({"nan_becomes": "nan"} if keeps_nan else {}))

    yield to_fp8("quantize/fp8_row.vllm", "scaled_fp8_quant", _bounded_rows, amax_max=_BOUND)
    stored = {"residual": True, "residual_taken": "after_rounding"}
    yield claim(
        "fused/rmsnorm_plain", "fused_add_rms_norm", _add_norm, outputs=["y", "residual"], **stored
    )
    norm = partial(to_fp8, "fused/rmsnorm_quantize", intermediate_dtype="input")
    name = "fused_add_rms_norm_static_fp8_quant"
    yield norm(name, _add_norm_static, recipe="fp8_static.vllm", **stored)
    bounded = partial(norm, factor_dtype="input", residual=True, amax_max=_BOUND)
    yield bounded("rms_norm_dynamic_per_token_quant", _add_norm_by_row, recipe="fp8_row.vllm")
    recipe = "fp8_1x128.vllm_rmsnorm@0.36"
    yield bounded("rms_norm_per_block_quant", _add_norm_by_group, recipe=recipe)

    unclamped = {"factor_dtype": "input", "up_offset": 0.0}
    forms: dict[str, tuple[tuple[float, ...], dict[str, Any]]] = {
        "silu_and_mul": ((), unclamped),
        "mul_and_silu": ((), {"gate_order": "up_first", **unclamped}),
        "silu_and_mul_with_clamp": ((7.0, 1.702, 1.0), {"factor_dtype": "input", **_GPT_OSS}),
        "swigluoai_and_mul": ((1.702, 7.0), {"gate_order": "interleaved", **_GPT_OSS}),
    }
    for name, (numbers, options) in forms.items():
        yield claim("fused/silu_mul_plain", name, partial(_swiglu, name, numbers), **options)
    masked = {"experts": True, "recipe": "fp8_1x128.vllm_masked", "dtypes": ["bfloat16"]}
    name, contract = "persistent_masked_m_silu_mul_quant", "fused/silu_mul_quantize"
    yield claim(contract, name, _masked, **masked, **_ROUNDS_TWICE)
    yield claim(contract, name, partial(_masked, limit=10.0), limit=10.0, **masked, **_ROUNDS_TWICE)


def _bound(like: Tensor) -> Tensor:
    return like.new_full((1,), _BOUND, dtype=torch.float32)


def _bounded_rows(x: Tensor) -> Any:
    return ops.scaled_fp8_quant(x, scale_ub=_bound(x), use_per_token_if_dynamic=True)


def _add_norm(x: Tensor, residual: Tensor, gamma: Tensor) -> Any:
    y = x.clone()
    ops.fused_add_rms_norm(y, residual, gamma, _EPS)
    return y, residual


def _add_norm_static(x: Tensor, residual: Tensor, gamma: Tensor, scale: Tensor) -> Any:
    codes = torch.empty_like(x, dtype=_FP8)
    operator = bare_operator("fused_add_rms_norm_static_fp8_quant")
    operator(codes, x, residual, gamma, scale.reshape(1), _EPS)
    return codes, residual


def _add_norm_by_row(x: Tensor, residual: Tensor, gamma: Tensor) -> Any:
    outputs = ops.rms_norm_dynamic_per_token_quant(x, gamma, _EPS, _FP8, _bound(x), residual)
    return *outputs, residual


def _add_norm_by_group(x: Tensor, residual: Tensor, gamma: Tensor) -> Any:
    outputs = ops.rms_norm_per_block_quant(x, gamma, _EPS, _FP8, [1, _GROUP], _bound(x), residual)
    return *outputs, residual


def _swiglu(name: str, numbers: tuple[float, ...], x: Tensor) -> Tensor:
    y = x.new_empty(len(x), x.shape[1] // 2)
    bare_operator(name)(y, x, *numbers)
    return y


def _masked(x: Tensor, counts: Tensor, limit: float | None = None) -> Any:
    """Its scales are column-major, as DeepGEMM reads them."""
    experts, rows, columns = *x.shape[:2], x.shape[2] // 2
    codes = x.new_empty(experts, rows, columns, dtype=_FP8)
    scales = x.new_empty(experts, columns // _GROUP, rows, dtype=torch.float32).mT
    bare_operator("persistent_masked_m_silu_mul_quant")(x, counts, codes, scales, False, limit)
    return codes, scales.contiguous()
