"""torchao's eager MX, NVFP4 and FP8 quantisers, its scale interleave and its blockwise GEMM."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest import mock

import torch
from torchao import quantization
from torchao.prototype.mx_formats import constants, mx_tensor, nvfp4_tensor, utils
from torchao.prototype.mx_formats.config import ScaleCalculationMode

from bitparity.conformance.engine.declaring import implements
from bitparity.conformance.ops.gemm.sums.summation import generation_of

_ELEMENTS = {
    "mxfp8_e4m3": torch.float8_e4m3fn,
    "mxfp8_e5m2": torch.float8_e5m2,
    "mxfp6_e2m3": constants.DTYPE_FP6_E2M3,
    "mxfp6_e3m2": constants.DTYPE_FP6_E3M2,
    "mxfp4": torch.float4_e2m1fn_x2,
}


def kernels(device: str) -> Iterator[Callable[..., Any]]:
    def claim(contract: str, function: Callable[..., Any], **keywords: Any) -> Callable[..., Any]:
        # A copy, so that claims for another device do not pile up on one function.
        copy = partial(function)
        return implements(contract, name="torchao", device=device, contiguous=True, **keywords)(
            copy
        )

    dtypes = ["float32", "bfloat16"]
    for family, element in _ELEMENTS.items():
        for rule in ("floor", "ceil", "rceil", "even"):
            yield claim(f"quantize/{family}.{rule}", _to_mx(element, rule), dtypes=dtypes)
        yield claim(f"dequantize/{family}.floor", _from_mx(element))
    yield claim("quantize/nvfp4.torchao", _to_nvfp4, dtypes=dtypes)
    yield claim(
        "quantize/nvfp4.torchao",
        _to_nvfp4_with_its_own_scale,
        dtypes=dtypes,
        tensor_scale="computed",
    )
    for name, granularity in (("row", quantization.PerRow()), ("tensor", quantization.PerTensor())):
        yield claim(f"quantize/fp8_{name}.torchao", partial(_to_fp8, granularity=granularity))
    yield claim("pack/scale_128x4", lambda scales: utils.to_blocked(scales))
    yield claim("unpack/scale_128x4", lambda buffer, shape: utils.from_blocked(buffer, *shape))
    yield from gemm_kernels(device)


def _to_mx(element: object, rule: str) -> Callable[..., Any]:
    return lambda x: mx_tensor.to_mx(x, element, 32, ScaleCalculationMode[rule.upper()])[::-1]


def _from_mx(element: object) -> Callable[..., Any]:
    def dequantize(codes: torch.Tensor, scales: torch.Tensor) -> Any:
        if isinstance(element, torch.dtype) and element != torch.float4_e2m1fn_x2:
            codes = codes.view(element)
        return mx_tensor.to_dtype(
            codes, scales.view(torch.float8_e8m0fnu), element, 32, torch.float32
        )

    return dequantize


def _to_fp8(x: torch.Tensor, granularity: object) -> Any:
    quantized = quantization.Float8Tensor.from_hp(x, granularity=granularity)
    return quantized.qdata, quantized.scale


def _to_nvfp4(x: torch.Tensor, decode_scale: torch.Tensor) -> Any:
    return nvfp4_tensor.nvfp4_quantize(x, 16, decode_scale)[::-1]


def _to_nvfp4_with_its_own_scale(x: torch.Tensor) -> Any:
    decode_scale = nvfp4_tensor.per_tensor_amax_to_scale(x.abs().max())
    return (*nvfp4_tensor.nvfp4_quantize(x, 16, decode_scale)[::-1], decode_scale)


Tensor = torch.Tensor


def gemm_kernels(device: str) -> Iterator[Callable[..., Any]]:
    if not device.startswith("cuda") or torch.cuda.get_device_capability(device) < (8, 9):
        return
    from torchao.prototype.blockwise_fp8_training import kernels

    tuner = kernels.triton_fp8_gemm_1x128_128x128_kernel

    def multiply(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor) -> Any:
        by_column = a_scale.T.contiguous().as_strided(a_scale.shape, (1, len(a)))
        # It compiles every tile for every N and K, which would take minutes.
        with mock.patch.object(tuner, "configs", tuner.configs[:1]):
            return kernels.triton_fp8_gemm_1x128_128x128(a, b.T, by_column, b_scale.T)

    sums: dict[str, Any] = (
        {"accumulation": "hopper.wgmma", "scale_order": "a_first"}
        if generation_of(device) == "hopper"
        else {}
    )
    claim = implements(
        "gemm/block_scaled", name="torchao", device=device, contiguous=True, alignment=16, **sums
    )
    yield claim(multiply)
