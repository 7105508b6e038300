"""TransformerEngine's casts under delayed scaling, its activations and its norms."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bitparity.conformance.adapters.libraries.claiming import claimer, refusing_empty
from bitparity.conformance.adapters.libraries.for_transformer_engine.tensors import (
    E4M3,
    Step,
    by_blocks,
    by_tensor,
    cast,
    delayed,
    te_dtype,
    tex,
    under_one_scale,
)

_EPS = 1e-5
# What its modules ask of any FP8 input. Only the kernels with dbias insist.
_TILE = 8, 16


def kernels(device: str) -> Iterator[Callable[..., Any]]:
    claim = claimer("te", device, contiguous=True, alignment=16)
    yield claim("fused/cast", "quantize", partial(_cast, cast))
    yield claim(
        "fused/cast", "quantize", partial(_cast, cast, format=torch.float8_e5m2), format="e5m2"
    )
    claim = refusing_empty(claim)
    yield claim("fused/gelu", "gelu", partial(_cast, _gelu))
    yield claim("fused/cast_back", "dequantize", _cast_back, out_dtype="bfloat16")
    yield claim("fused/transpose", "fp8_transpose", _transpose)
    yield claim("fused/cast_transpose", "quantize", _cast_transpose)
    yield claim("fused/cast_transpose_dbias", "bgrad_quantize", _dbias, multiple_of=_TILE)
    yield claim("fused/cast_transpose_dbias_dgelu", "dbias_dgelu", _dbias_dgelu, multiple_of=_TILE)

    # A norm is compiled for each width and dtype, so these keep to the dtype of training.
    claim = partial(claim, dtypes="bfloat16")
    yield claim("fused/layernorm", "layernorm_fwd", _layernorm_to_fp8)
    yield claim("fused/rmsnorm", "rmsnorm_fwd", _rmsnorm_to_fp8)
    yield claim("fused/layernorm_plain", "layernorm_fwd", _layernorm)
    centred = partial(_rmsnorm, zero_centered_gamma=True)
    yield claim("fused/rmsnorm_plain", "rmsnorm_fwd", centred, zero_centered_gamma=True)
    yield claim("fused/layernorm_backward", "layernorm_bwd", _layernorm_backward)
    yield claim("fused/rmsnorm_backward", "rmsnorm_bwd", _rmsnorm_backward)

    whole = partial(claim, recipe="fp8_tensor.te", intermediate_dtype="input")
    in_blocks = partial(
        whole, recipe="fp8_1x128.te", scale_layout="deepgemm.mn_major", padding="any"
    )
    yield whole("fused/rmsnorm_quantize", "rmsnorm_fwd", partial(_rmsnorm_quantize, by_tensor))
    yield in_blocks("fused/rmsnorm_quantize", "rmsnorm_fwd", partial(_rmsnorm_quantize, by_blocks))
    swiglu = partial(by_tensor, _swiglu)
    yield whole("fused/silu_mul_quantize", "swiglu", swiglu, amax_taken="before_rounding")
    yield in_blocks("fused/silu_mul_quantize", "swiglu", partial(by_blocks, _swiglu))


def _gelu(x: Tensor, quantizer: Any) -> Any:
    return tex.gelu(x, quantizer)


def _swiglu(x: Tensor, quantizer: Any) -> Any:
    return tex.swiglu(x, quantizer)


def _cast(step: Step, x: Tensor, scale: Tensor, amax: Tensor, format: torch.dtype = E4M3) -> Any:
    result = step(x, delayed(scale, amax, format))
    return result._data, amax, result._scale_inv


def _cast_back(codes: Tensor, scale_inv: Tensor) -> Any:
    return under_one_scale(codes.view(E4M3), scale_inv).dequantize(dtype=torch.bfloat16)


def _transpose(codes: Tensor) -> Any:
    return tex.fp8_transpose(codes.view(torch.uint8), te_dtype(E4M3), out=None)


def _cast_transpose(x: Tensor, scale: Tensor, amax: Tensor) -> Any:
    result = delayed(scale, amax, columnwise=True)(x)
    return result._data, result._transpose, amax, result._scale_inv


def _dbias(dy: Tensor, scale: Tensor, amax: Tensor) -> Any:
    dbias, result = tex.bgrad_quantize(dy, delayed(scale, amax, columnwise=True))
    return result._data, result._transpose, dbias, amax, result._scale_inv


def _dbias_dgelu(dy: Tensor, x: Tensor, scale: Tensor, amax: Tensor) -> Any:
    dbias, result = tex.dbias_dgelu(dy, x, delayed(scale, amax, columnwise=True))
    return result._data, result._transpose, dbias, amax, result._scale_inv


def _layernorm(x: Tensor, gamma: Tensor, beta: Tensor, quantizer: Any = None) -> Any:
    dtype = te_dtype(x.dtype)
    return tuple(tex.layernorm_fwd(x, gamma, beta, _EPS, None, quantizer, dtype, 0, False))


def _rmsnorm(
    x: Tensor, gamma: Tensor, quantizer: Any = None, zero_centered_gamma: bool = False
) -> Any:
    dtype = te_dtype(x.dtype)
    y, _, rsigma = tex.rmsnorm_fwd(x, gamma, _EPS, None, quantizer, dtype, 0, zero_centered_gamma)
    return y, rsigma


def _layernorm_to_fp8(x: Tensor, gamma: Tensor, beta: Tensor, scale: Tensor, amax: Tensor) -> Any:
    result, mu, rsigma = _layernorm(x, gamma, beta, delayed(scale, amax))
    return result._data, mu, rsigma, amax, result._scale_inv


def _rmsnorm_to_fp8(x: Tensor, gamma: Tensor, scale: Tensor, amax: Tensor) -> Any:
    result, rsigma = _rmsnorm(x, gamma, delayed(scale, amax))
    return result._data, rsigma, amax, result._scale_inv


def _rmsnorm_quantize(tail: Callable[..., Any], x: Tensor, gamma: Tensor) -> Any:
    return tail(lambda x, quantizer: _rmsnorm(x, gamma, quantizer)[0], x)


def _layernorm_backward(dz: Tensor, x: Tensor, mu: Tensor, rsigma: Tensor, gamma: Tensor) -> Any:
    return tuple(tex.layernorm_bwd(dz, x, mu, rsigma, gamma, 0, False))


def _rmsnorm_backward(dz: Tensor, x: Tensor, rsigma: Tensor, gamma: Tensor) -> Any:
    return tuple(tex.rmsnorm_bwd(dz, x, rsigma, gamma, 0, False))
