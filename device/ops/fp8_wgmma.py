"""The launcher of Hopper's FP8 GEMM."""

import numpy as np
import torch
from torch import Tensor

from bitparity.device.ops.gemm_arguments import (
    FP8_TYPES,
    operand,
    require_depth,
    require_sizes,
    scale_and_stride,
)
from bitparity.device.runtime import gpu
from bitparity.device.runtime.launching import Argument, Entry, device_of
from bitparity.device.runtime.tensors import dense_like, optional_like, value_type
from bitparity.reference.base.arrays import ceil_div
from bitparity.reference.base.errors import InputError, SetupError, one_of

BLOCK = 128  # of K between promotions, and of b's rows under one block scale

_SUMMINGS = ("fast", "promoted", "block_scaled")
# As in fp8_wgmma.cu: the stages, the boxes of d, the barriers, and room to align them all.
_SHARED_BYTES = 4 * 3 * 128 * 128 + 8 * 2 * 16 * 128 + 64 + 1024
_CLUSTER, _CLUSTER_TILE, _THREADS = 2, 256, 384
_BOX_ROWS, _OUT_BOX_ROWS = 128, 16


def why_unavailable(device: torch.device) -> str:
    """Empty if the kernel runs there."""
    architecture = gpu.architecture_of(device)
    if architecture == "sm_90a":
        return ""
    return f"it needs Hopper's wgmma, and the target is {architecture}"


def hopper_gemm(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    bias: Tensor | None = None,
    *,
    summing: str = "promoted",
    out_dtype: torch.dtype = torch.float32,
) -> Tensor:
    """Compute a @ b.T * a_scale * b_scale + bias, for E4M3 or E5M2 a [M, K] and b [N, K].

    "fast" sums all of K in the tensor core, and "promoted" moves to float32 every 128. Each scale
    is then one float32, or one per row. "block_scaled" takes [M, K / 128] and [N / 128, K / 128].
    """
    a, b = operand("a", a), operand("b", b)
    for name, matrix in (("a", a), ("b", b)):
        if matrix.dtype not in FP8_TYPES:
            raise InputError(f"{name} has dtype {matrix.dtype}; use float8_e4m3fn or float8_e5m2.")
    types = FP8_TYPES[a.dtype], FP8_TYPES[b.dtype], value_type("out_dtype", out_dtype)
    (rows, depth), columns = a.shape, len(b)
    require_depth(depth, b.shape[1], "in the form TN")
    require_sizes(rows, columns, depth, 16)
    if a_scale is None or b_scale is None:
        raise InputError("a_scale or b_scale is missing; pass both.")
    scales: list[Argument]
    if one_of("summing", summing, _SUMMINGS) == "block_scaled":
        blocks = ceil_div(depth, BLOCK)
        a_scale = dense_like("a_scale", a_scale, (rows, blocks), torch.float32)
        b_scale = dense_like("b_scale", b_scale, (ceil_div(columns, BLOCK), blocks), torch.float32)
        scales = [a_scale, 0, b_scale, 0]
    else:
        scales = [*scale_and_stride("a_scale", a_scale, rows, a)]
        scales += scale_and_stride("b_scale", b_scale, columns, a)
    bias = optional_like("bias", bias, (columns,), out_dtype)
    if reason := why_unavailable(device_of([a, b, *scales, bias])):
        raise SetupError(f"the Hopper GEMM cannot run here: {reason}.")

    d = torch.empty((rows, columns), dtype=out_dtype, device=a.device)
    if not d.numel():
        return d
    entry = f"fp8_wgmma<{', '.join(types)}, Summing::{summing}>"
    tiles = ceil_div(rows, _CLUSTER_TILE) * ceil_div(columns, _CLUSTER_TILE)
    maps = map(gpu.tensor_map, (a, b, d), (_BOX_ROWS, _BOX_ROWS, _OUT_BOX_ROWS))
    sizes = map(np.int32, (rows, columns, depth))
    Entry("gemm/fp8_wgmma.cu", entry).launch(
        _CLUSTER * min(tiles, gpu.limits(a.device.index)[0] // _CLUSTER),
        [*maps, *scales, bias, *sizes],
        block=_THREADS,
        shared_bytes=_SHARED_BYTES,
    )
    return d
