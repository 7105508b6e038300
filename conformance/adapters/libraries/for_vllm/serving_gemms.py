"""vLLM's GEMMs with zero points, mixed scales, experts, and 4-bit weights under block scales."""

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
from bitparity.device import pack, unpack

Tensor = torch.Tensor

ops = LateModule("vllm._custom_ops")
fp4 = LateModule("vllm.model_executor.layers.quantization.utils.marlin_utils_fp4")

_GROUP = 128
_OUT = torch.bfloat16
# Up to so many rows in all, the grouped kernel computes the transposed product.
_FEW_ROWS = 64


def kernels(device: str) -> Iterator[Callable[..., Any]]:
    claim = refusing_empty(
        claimer("vllm", device, contiguous=True, alignment=16, out_dtype="bfloat16")
    )
    capability = torch.cuda.get_device_capability(device)

    azp = partial(claim, "gemm/int8", "cutlass_scaled_mm_azp", _with_zero_point)
    yield azp(scales="row", a_zero_point="row", bias=True)
    yield azp(scales="tensor_row", a_zero_point="tensor")
    if capability >= (8, 9):
        for scales in ("row_tensor", "tensor_row"):
            yield claim("gemm/fp8", "cutlass_scaled_mm", _scaled, scales=scales)
    # Earlier releases' operators take other arguments.
    if installed_version("vllm") < (0, 36):
        return
    # Preparing the weights waits for the GPU, which no graph can hold.
    packed = partial(claim, "gemm/block_scaled", skip=["streams"])
    marlin = partial(packed, "apply_fp4_marlin_linear", _fp4_weights, multiple_of=(1, 64, _GROUP))
    for b_recipe in ("mxfp4", "nvfp4"):
        yield marlin(recipe="bf16", b_recipe=b_recipe)
    if capability == (9, 0):
        yield claim("gemm/fp8", "cutlass_moe_mm", _grouped, scales="row", experts="contiguous")
        yield packed("cutlass_w4a8_mm", _w4a8, recipe="fp8_row", multiple_of=(1, _GROUP, _GROUP))


def _scaled(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor) -> Any:
    return ops.cutlass_scaled_mm(a, b.T, a_scale.reshape(-1, 1), b_scale.reshape(1, -1), _OUT)


def _with_zero_point(
    a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, zero: Tensor, bias: Tensor | None = None
) -> Any:
    """It takes the sums of b's rows, which a single zero point has already multiplied."""
    sums, scales = b.sum(1, dtype=torch.int32), (a_scale.reshape(-1, 1), b_scale.reshape(1, -1))
    adjustment, by_row = (sums, zero) if zero.ndim else (sums * zero, None)
    return ops.cutlass_scaled_mm_azp(a, b.T, *scales, _OUT, adjustment, by_row, bias)


def _grouped(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, ends: Tensor) -> Tensor:
    experts, columns, depth = b.shape
    starts = torch.nn.functional.pad(ends, (1, 0))[:-1]
    sides = [ends - starts, torch.full_like(ends, columns)]
    sides = sides[::-1] if len(a) <= _FEW_ROWS else sides
    sizes = torch.stack([*sides, torch.full_like(ends, depth)], dim=1)
    strides = (ends.new_full((experts,), n, dtype=torch.int64) for n in (depth, depth, columns))
    d = a.new_empty(len(a), columns, dtype=_OUT)
    ops.cutlass_moe_mm(
        d, a, b.mT, a_scale, b_scale[..., 0], starts.long(), sizes, *strides, True, True
    )
    return d


def _w4a8(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, by_channel: Tensor) -> Any:
    weights = ops.cutlass_encode_and_reorder_int4b(b.view(torch.int32).T)
    by_group = ops.cutlass_pack_scale_fp8(b_scale.T.contiguous())
    return ops.cutlass_w4a8_mm(a, weights, by_group, _GROUP, by_channel, a_scale)


def _fp4_weights(a: Tensor, b: Tensor, b_scale: Tensor, decode_scale: Tensor | None = None) -> Any:
    """The scales go through the steps of vLLM's loader. The codes lie as Marlin's int4 do."""
    n, k = len(b), a.shape[1]
    weight = pack(unpack(b, "nibbles", (n, k)).T, "marlin.int4").view(torch.int32).view(k // 16, -1)
    scales = fp4.marlin_permute_scales(b_scale.to(a.dtype).T, k, n, k // b_scale.shape[1])
    if decode_scale is None:
        scales = fp4.mxfp4_marlin_process_scales(scales)
    else:
        scales, factor = fp4.nvfp4_marlin_process_scales(scales, a_dtype=a.dtype)
        decode_scale = fp4.nvfp4_marlin_process_global_scale(decode_scale[None], a.dtype) / factor
    return fp4.apply_fp4_marlin_linear(a, weight, scales, decode_scale, None, n, k)
