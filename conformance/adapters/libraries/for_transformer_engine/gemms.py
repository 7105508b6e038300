"""TransformerEngine's `general_gemm`, which cuBLASLt computes. Its A is `b` here, and its B `a`."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bitparity.conformance.adapters.libraries.claiming import LateModule, claimer, refusing_empty
from bitparity.conformance.adapters.libraries.for_transformer_engine.tensors import (
    delayed,
    under_block_scales,
    under_one_scale,
)
from bitparity.reference.base.arrays import round_up

cpp_extensions = LateModule("transformer_engine.pytorch.cpp_extensions")


def kernels(device: str) -> Iterator[Callable[..., Any]]:
    claim = refusing_empty(claimer("te", device, contiguous=True, alignment=16))

    def gemm(function: Callable[..., Any], name: str = "general_gemm", **options: Any) -> Any:
        return claim("gemm/fp8", name, function, **options)

    yield gemm(_fp8, out_dtype="bfloat16", bias=True)
    fast = partial(_fp8, use_split_accumulator=False)
    yield gemm(fast, "general_gemm.fast", out_dtype="bfloat16")
    yield gemm(_accumulating, a_format="e5m2", b_format="e4m3fn", accumulate=True)
    yield gemm(_to_fp8, out_dtype="e4m3fn")

    wide: dict[str, Any] = {"a_format": "bf16", "out_dtype": "bfloat16", "bias": True}
    yield gemm(_gelu, activation="gelu", math="approx", **wide)
    yield gemm(_weight_gradient, form="NT", gradient=True, multiple_of=(8, 16, 16), **wide)

    for b_recipe in ("fp8_128x128.te", "fp8_1x128.te"):
        options = {"recipe": "fp8_1x128.te", "b_recipe": b_recipe, "out_dtype": "bfloat16"}
        multiply = partial(_block_scaled, b_is_tiled="128x128" in b_recipe)
        yield claim(
            "gemm/block_scaled", "general_gemm", multiply, multiple_of=(8, 16, 128), **options
        )


def _multiply(a: Any, b: Any, **settings: Any) -> Any:
    """d, the bias gradient and GELU's argument."""
    settings = {"out_dtype": torch.bfloat16, "use_split_accumulator": True, **settings}
    return cpp_extensions.general_gemm(b, a, **settings)[:3]


def _fp8(
    a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, bias: Tensor | None = None, **more: Any
) -> Any:
    return _multiply(under_one_scale(a, a_scale), under_one_scale(b, b_scale), bias=bias, **more)[0]


def _accumulating(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, c: Tensor) -> Any:
    return _fp8(a, b, a_scale, b_scale, out=c.clone(), out_dtype=c.dtype, accumulate=True)


def _to_fp8(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, d_scale: Tensor) -> Any:
    amax = d_scale.new_zeros(1)
    quantizer = delayed(d_scale, amax)
    return _fp8(a, b, a_scale, b_scale, quantization_params=quantizer)._data, amax


def _gelu(a: Tensor, b: Tensor, bias: Tensor) -> Any:
    d, _, pre_activation = _multiply(a, b, bias=bias, gelu=True)
    return d, pre_activation


def _weight_gradient(a: Tensor, b: Tensor) -> Any:
    # Any bias asks for its gradient.
    return _multiply(a, b, layout="NT", grad=True, bias=a.new_zeros(a.shape[1]))[:2]


def _block_scaled(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, b_is_tiled: bool) -> Any:
    return _multiply(_in_blocks(a, a_scale, False), _in_blocks(b, b_scale, b_is_tiled))[0]


def _in_blocks(codes: Tensor, scales: Tensor, is_tiled: bool) -> Any:
    """Rows have their scales column by column, and both kinds pad them to multiples of 4."""
    scales = scales if is_tiled else scales.T
    padded = scales.new_zeros(len(scales), round_up(scales.shape[1], 4))
    padded[:, : scales.shape[1]] = scales
    return under_block_scales(codes, padded, is_tiled)
