"""The launcher of Hopper's FP8 GEMM."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from bitparity.device.ops.gemm_arguments import (
    matrix_of_rank,
    require_depth,
    require_sizes,
    scale_and_stride,
    shaped,
)
from bitparity.device.runtime import gpu
from bitparity.device.runtime.launching import Argument, device_of, launch
from bitparity.device.runtime.program import KERNEL_FOLDER, Program
from bitparity.device.runtime.tensors import value_type
from bitparity.reference.base.errors import InputError, SetupError, one_of

BLOCK = 128  # of K between promotions, and of b's rows under one block scale

_OPERAND_TYPES = {torch.float8_e4m3fn: "E4M3", torch.float8_e5m2: "E5M2"}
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
    sources: Path = KERNEL_FOLDER,
) -> Tensor:
    """a @ b.T * a_scale * b_scale + bias, for E4M3 or E5M2 a [M, K] and b [N, K].

    "fast" sums all of K in the tensor core, and "promoted" moves to float32 every 128. Each scale
    is then one float32, or one per row. "block_scaled" takes [M, K / 128] and [N / 128, K / 128].
    """
    a, b = matrix_of_rank("a", a, 2), matrix_of_rank("b", b, 2)
    for name, operand in (("a", a), ("b", b)):
        if operand.dtype not in _OPERAND_TYPES:
            raise InputError(f"{name} has dtype {operand.dtype}; use float8_e4m3fn or float8_e5m2.")
    types = _OPERAND_TYPES[a.dtype], _OPERAND_TYPES[b.dtype], value_type("out_dtype", out_dtype)
    (rows, depth), columns = a.shape, len(b)
    require_depth(depth, b.shape[1], "in the form TN")
    require_sizes(rows, columns, depth, 16)
    if a_scale is None or b_scale is None:
        raise InputError("a_scale or b_scale is missing; pass both.")
    scales: list[tuple[Argument, Argument]]
    if one_of("summing", summing, _SUMMINGS) == "block_scaled":
        blocks = -(-depth // BLOCK)
        scales = [
            (shaped("a_scale", a_scale, torch.float32, (rows, blocks)), 0),
            (shaped("b_scale", b_scale, torch.float32, (-(-columns // BLOCK), blocks)), 0),
        ]
    else:
        scales = [
            scale_and_stride("a_scale", a_scale, rows, a),
            scale_and_stride("b_scale", b_scale, columns, a),
        ]
    bias = shaped("bias", bias, out_dtype, (columns,))
    if reason := why_unavailable(device_of([a, b, *scales[0], *scales[1], bias])):
        raise SetupError(f"the Hopper GEMM cannot run here: {reason}.")

    d = torch.empty((rows, columns), dtype=out_dtype, device=a.device)
    if not d.numel():
        return d
    entry = f"fp8_wgmma<{', '.join(types)}, Summing::{summing}>"
    tiles = -(-rows // _CLUSTER_TILE) * -(-columns // _CLUSTER_TILE)
    maps = map(gpu.tensor_map, (a, b, d), (_BOX_ROWS, _BOX_ROWS, _OUT_BOX_ROWS))
    sizes = map(np.int32, (rows, columns, depth))
    launch(
        Program(sources / "gemm/fp8_wgmma.cu", (entry,)),
        entry,
        _CLUSTER * min(tiles, gpu.limits(a.device.index)[0] // _CLUSTER),
        [*maps, *scales[0], *scales[1], bias, *sizes],
        block=_THREADS,
        shared_bytes=_SHARED_BYTES,
    )
    return d
