"""vLLM's scaled GEMMs in CUTLASS and Triton, and its weight-only ones."""

from collections.abc import Callable, Iterator
from functools import cache, partial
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
scalar_type = LateModule("vllm.scalar_type")
fp8_utils = LateModule("vllm.model_executor.layers.quantization.utils.fp8_utils")

_GROUP = 128
_OUT = torch.bfloat16


def kernels(device: str) -> Iterator[Callable[..., Any]]:
    claim = refusing_empty(claimer("vllm", device, contiguous=True, alignment=16))
    capability = torch.cuda.get_device_capability(device)

    scaled = partial(claim, out_dtype="bfloat16")
    yield scaled("gemm/int8", "cutlass_scaled_mm", _cutlass, scales="row", bias=True)
    if capability >= (8, 9):
        yield scaled("gemm/fp8", "cutlass_scaled_mm", _cutlass)
        yield scaled("gemm/fp8", "cutlass_scaled_mm", _cutlass, scales="row", bias=True)
        yield scaled("gemm/block_scaled", "w8a8_triton_block_scaled_mm", _triton_blocks)
    if capability >= (9, 0):
        units = (4, _GROUP, _GROUP)
        yield scaled("gemm/block_scaled", "cutlass_scaled_mm", _cutlass_blocks, multiple_of=units)

    weights = partial(claim, "gemm/weight_only", group=_GROUP, dtypes=["bfloat16"])
    if capability == (9, 0):
        yield weights("machete_mm", _machete, layout="gptq.int4", multiple_of=(1, 128, _GROUP))
    # Earlier releases' marlin_gemm takes other arguments.
    if installed_version("vllm") >= (0, 36):
        # Weights with one group have their scales in another order.
        marlin = partial(weights, scale_layout="marlin.scales", multiple_of=(1, 64, 2 * _GROUP))
        yield marlin("marlin_gemm", partial(_marlin, "uint4b8"), layout="marlin.int4")
        yield marlin("marlin_gemm", partial(_marlin, "uint8b128"), layout="marlin.int8")
        zeros = {"zero_points": "integer", "zero_layout": "marlin.int4.zeros"}
        yield marlin("marlin_gemm", partial(_marlin, "uint4"), layout="marlin.int4", **zeros)


def _cutlass(
    a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, bias: Tensor | None = None
) -> Any:
    scales = a_scale.reshape(-1, 1), b_scale.reshape(1, -1)
    return ops.cutlass_scaled_mm(a, b.T, *scales, _OUT, bias)


def _cutlass_blocks(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor) -> Any:
    return ops.cutlass_scaled_mm(a, b.T, a_scale.T.contiguous().T, b_scale.T, _OUT)


def _triton_blocks(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor) -> Any:
    return fp8_utils.w8a8_triton_block_scaled_mm(a, b, a_scale, b_scale, [_GROUP, _GROUP], _OUT)


def _machete(x: Tensor, weight: Tensor, scales: Tensor) -> Any:
    """Its layout is private, so vLLM's own packer is given a GPTQ checkpoint's words."""
    codes = scalar_type.scalar_types.uint4b8
    packed = ops.machete_prepack_B(weight.T.contiguous().T, x.dtype, codes, x.dtype)
    return ops.machete_mm(x, packed, codes, b_group_scales=scales, b_group_size=_GROUP)


@cache
def _locks(device: torch.device) -> Tensor:
    """Marlin leaves its workspace zeroed, so a layer of vLLM makes one and keeps it."""
    processors = torch.cuda.get_device_properties(device).multi_processor_count
    return torch.zeros(processors, dtype=torch.int32, device=device)


def _marlin(
    codes: str, x: Tensor, weight: Tensor, scales: Tensor, zeros: Tensor | None = None
) -> Any:
    (m, k), groups = x.shape, x.shape[1] // _GROUP
    return ops.marlin_gemm(
        a=x,
        c=None,
        b_q_weight=weight.view(k // 16, -1),
        b_bias=None,
        b_scales=scales.view(groups, -1),
        global_scale=None,
        b_zeros=None if zeros is None else zeros.view(groups, -1),
        workspace=_locks(x.device),
        b_q_type=getattr(scalar_type.scalar_types, codes),
        size_m=m,
        size_n=scales.numel() // groups,
        size_k=k,
        use_fp32_reduce=True,
    )
