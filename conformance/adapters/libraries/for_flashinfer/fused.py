"""FlashInfer's norms and its SwiGLU."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bitparity.conformance.adapters.libraries.claiming import LateModule, claimer, refusing_empty
from bitparity.reference.base.arrays import round_up

flashinfer = LateModule("flashinfer")
triton_norm = LateModule("flashinfer.triton.norm")
triton_activation = LateModule("flashinfer.triton.activation")

_EPS = 1e-5
_E4M3 = torch.float8_e4m3fn
_SIXTEEN_BITS = ["float16", "bfloat16"]
# A norm's block has up to 1024 threads, and ten levels in its reduction.
_WIDEST = 1 << 16
_CHAIN = _WIDEST // 1024 + 10
# These hold a row of float32 in shared memory.
_WIDEST_WITH_RESIDUAL = 1 << 15


def kernels(device: str) -> Iterator[Callable[..., Any]]:
    usual = {"contiguous": True, "alignment": 16, "dtypes": "bfloat16", "math": "approx"}
    claim = refusing_empty(claimer("flashinfer", device, **usual))
    fast_math = partial(claim, subnormals="flushed")
    sums = {"chain": _CHAIN, "max_shape": _WIDEST}
    norm = partial(fast_math, **sums)
    adding = partial(norm, residual=True, max_shape=_WIDEST_WITH_RESIDUAL)

    plain = partial(norm, outputs=["y"])
    yield plain("fused/rmsnorm_plain", "rmsnorm", _rmsnorm, dtypes=_SIXTEEN_BITS)
    yield plain("fused/rmsnorm_plain", "gemma_rmsnorm", _gemma, zero_centered_gamma=True)
    yield plain("fused/layernorm_plain", "layernorm", _layernorm, weight_dtype="float32")
    yield adding(
        "fused/rmsnorm_plain", "fused_add_rmsnorm", _add_rmsnorm, outputs=["y", "residual"]
    )
    yield fast_math(
        "fused/silu_mul_plain", "silu_and_mul", _silu_mul, multiple_of=8, dtypes=_SIXTEEN_BITS
    )

    static = {"recipe": "fp8_static.sglang_triton", "nan_becomes": "highest"}
    yield norm("fused/rmsnorm_quantize", "rmsnorm_quant", _rmsnorm_quant, **static)
    yield adding("fused/rmsnorm_quantize", "fused_add_rmsnorm_quant", _add_rmsnorm_quant, **static)
    yield adding(
        "fused/rmsnorm_quantize",
        "fused_add_rmsnorm_fp8_block_quant",
        _add_rmsnorm_block_quant,
        recipe="fp8_1x128.sglang_fast",
        amax_min=1e-4,
        nan_becomes="nan",
        intermediate_dtype="input",
        scale_layout="deepgemm.mn_major",
        multiple_of=512,
        max_shape=1 << 14,
    )

    in_triton = partial(claim, recipe="fp8_static.vllm")
    yield in_triton("fused/rmsnorm_quantize", "triton.rms_norm", _triton_rmsnorm, **sums)
    yield in_triton("fused/silu_mul_quantize", "triton.silu_and_mul", _triton_silu_mul)


def _rmsnorm(x: Tensor, gamma: Tensor) -> Any:
    return flashinfer.norm.rmsnorm(x, gamma, _EPS, backend="cuda")


def _by_cuda_norm(name: str, out: Tensor, *arguments: Any) -> Tensor:
    """These wrappers have no `backend`, and take other kernels wherever CuTe DSL is installed."""
    getattr(flashinfer.norm.get_norm_module(), name)(out, *arguments)
    return out


def _gemma(x: Tensor, gamma: Tensor) -> Tensor:
    return _by_cuda_norm("gemma_rmsnorm", torch.empty_like(x), x, gamma, _EPS, False)


def _layernorm(x: Tensor, gamma: Tensor, beta: Tensor) -> Tensor:
    return _by_cuda_norm("layernorm", torch.empty_like(x), x, gamma, beta, _EPS)


def _rmsnorm_quant(x: Tensor, gamma: Tensor, decode_scale: Tensor) -> Tensor:
    codes = torch.empty_like(x, dtype=_E4M3)
    return _by_cuda_norm("rmsnorm_quant", codes, x, gamma, decode_scale.view(1), _EPS, False)


def _add_rmsnorm(x: Tensor, residual: Tensor, gamma: Tensor) -> Any:
    return _by_cuda_norm("fused_add_rmsnorm", x.clone(), residual, gamma, _EPS, False), residual


def _add_rmsnorm_quant(x: Tensor, residual: Tensor, gamma: Tensor, decode_scale: Tensor) -> Any:
    codes, scale = torch.empty_like(x, dtype=_E4M3), decode_scale.view(1)
    _by_cuda_norm("fused_add_rmsnorm_quant", codes, x, residual, gamma, scale, _EPS, False)
    return codes, residual


def _add_rmsnorm_block_quant(x: Tensor, residual: Tensor, gamma: Tensor) -> Any:
    codes, normed = torch.empty_like(x, dtype=_E4M3), torch.empty_like(x)
    scales = x.new_empty(x.shape[1] // 128, round_up(len(x), 4), dtype=torch.float32)
    quantize = flashinfer.norm.fused_add_rmsnorm_fp8_block_quant
    quantize(codes, scales, normed, x, residual, gamma, _EPS)
    return codes, scales.T[: len(x)], residual


def _silu_mul(x: Tensor) -> Any:
    return flashinfer.silu_and_mul(x)


def _triton_rmsnorm(x: Tensor, gamma: Tensor, decode_scale: Tensor) -> Tensor:
    codes = torch.empty_like(x, dtype=_E4M3)
    triton_norm.rms_norm(x, gamma, codes, _EPS, out_scale=1 / decode_scale)
    return codes


def _triton_silu_mul(x: Tensor, decode_scale: Tensor) -> Any:
    return triton_activation.silu_and_mul(x, o_scale=1 / decode_scale, dtype=_E4M3)
