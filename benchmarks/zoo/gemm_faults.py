"""GEMMs with planted faults."""

from functools import partial

import torch

from zoo.gemm_parts import BlockScaled, Scaled, Tensor, WeightOnly, gptq_weights, in_slices
from zoo.specimen import planted

FP8, BLOCKS, WEIGHTS = "gemm/fp8", "gemm/block_scaled", "gemm/weight_only"
INT8_WEIGHTS = {"layout": "row_major", "dtypes": ["float16"]}


def whole_tiles_of_64(a: Tensor, b: Tensor) -> Tensor:
    depth = a.shape[1] // 64 * 64
    return a[:, :depth] @ b[:, :depth].T


def without_subnormals(codes: Tensor) -> Tensor:
    values = codes.float()
    return torch.where(values.abs() < 2.0**-6, 0, values)


def through_float32(a: Tensor, b: Tensor) -> Tensor:
    return (a.double() @ b.double().T).float().int()


FAULTS = [
    planted(
        "tail/shape",
        "gemm-drops-k-tail",
        FP8,
        Scaled(multiply=whole_tiles_of_64),
        "dropped-k-tail",
    ),
    planted(
        "accumulator",
        "gemm-partial-sums-in-float16",
        WEIGHTS,
        WeightOnly(multiply=in_slices(torch.float16, 4)),
        "split_k_dtype=input",
        **INT8_WEIGHTS,
    ),
    planted(
        "rounding",
        "gemm-scales-after-rounding",
        WEIGHTS,
        WeightOnly(scales_the_output=True),
        "scale_applied=output",
        **INT8_WEIGHTS,
    ),
    planted(
        "packing/layout",
        "gemm-next-block-scale",
        BLOCKS,
        BlockScaled(read_scales=lambda scales: scales.roll(-1, 1)),
        "neighbour-scale",
    ),
    planted(
        "subnormal/zero sign",
        "gemm-flushes-subnormals",
        FP8,
        Scaled(read=without_subnormals),
        "flushed-operands",
    ),
    planted(
        "scale rule",
        "gemm-gain-of-1-percent",
        FP8,
        Scaled(store=lambda d: (d * 1.01).bfloat16()),
        "gain-error",
        out_dtype="bfloat16",
    ),
    planted(
        "empty/unwritten",
        "gemm-skips-empty-experts",
        BLOCKS,
        BlockScaled(skips_empty_experts=True),
        "unwritten-output",
        experts=True,
    ),
    planted(
        "empty/unwritten",
        "gemm-all-zeros",
        FP8,
        Scaled(store=torch.zeros_like),
        "all-zero-output",
    ),
    planted(
        "accumulator",
        "gemm-int32-through-float32",
        "gemm/int8",
        through_float32,
        "sum-through-float32",
        out_dtype="int32",
    ),
    planted(
        "zero point",
        "gptq-zero-point-not-restored",
        "checkpoint/gptq",
        partial(gptq_weights, stored_less=0),
        "version=2",
    ),
]
