"""GEMMs with planted faults."""

from functools import partial

import torch

from zoo.gemm_parts import (
    E2M1,
    INT4,
    BlockScaled,
    FourBitWeights,
    Grouped,
    Scaled,
    Tensor,
    WeightOnly,
    ZeroPoints,
    gptq_weights,
    in_slices,
)
from zoo.specimen import planted

FP8, BLOCKS, WEIGHTS = "gemm/fp8", "gemm/block_scaled", "gemm/weight_only"
INT8_WEIGHTS = {"layout": "row_major", "dtypes": ["float16"]}
ZERO_POINTS = {"scales": "row", "a_zero_point": "row"}
GROUPED = {"a_format": "bf16", "experts": "contiguous"}


def whole_tiles_of_64(a: Tensor, b: Tensor) -> Tensor:
    depth = a.shape[1] // 64 * 64
    return a[:, :depth] @ b[:, :depth].T


def without_subnormals(codes: Tensor) -> Tensor:
    values = codes.float()
    return torch.where(values.abs() < 2.0**-6, 0, values)


def through_float32(a: Tensor, b: Tensor) -> Tensor:
    return (a.double() @ b.double().T).float().int()


def overlapping_runs(a: Tensor, b: Tensor) -> Tensor:
    """Two workers share K in blocks of 32, and the first goes on to a whole step of four blocks."""
    split = a.shape[1] // 64 * 32
    overshot = -(-split // 128) * 128
    return a[:, :overshot] @ b[:, :overshot].T + a[:, split:] @ b[:, split:].T


def padded_weight_gradient(x: Tensor, dy: Tensor, rows: Tensor) -> Tensor:
    return x.float().mT @ dy.float()


def with_one_scale_of_a(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor) -> Tensor:
    return Scaled()(a, b, a_scale[:1], b_scale)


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
    planted(
        "zero point",
        "gemm-adds-zero-point",
        "gemm/int8",
        ZeroPoints(torch.neg),
        "zero-point-added",
        **ZERO_POINTS,
    ),
    planted(
        "zero point",
        "gemm-zero-point-in-8-bits",
        "gemm/int8",
        ZeroPoints(Tensor.char),
        "zero-point-wraps",
        **ZERO_POINTS,
    ),
    planted(
        "zero point",
        "gemm-first-rows-zero-point",
        "gemm/int8",
        ZeroPoints(lambda zero: zero[:1]),
        "neighbour-a-zero-point",
        **ZERO_POINTS,
    ),
    planted(
        "scale rule",
        "gemm-row-scales-read-as-one",
        FP8,
        with_one_scale_of_a,
        "neighbour-scale",
        scales="row_tensor",
    ),
    planted(
        "packing/layout",
        "gemm-int8-next-block-scale",
        BLOCKS,
        BlockScaled(read_scales=lambda scales: scales.roll(-1, 1)),
        "neighbour-scale",
        recipe="int8_1x128",
    ),
    planted(
        "packing/layout",
        "gemm-int4-without-sign",
        BLOCKS,
        FourBitWeights(INT4 % 16).w4a8,
        "int4-read-as-unsigned",
        recipe="fp8_row",
    ),
    planted(
        "packing/layout",
        "gemm-fp4-high-nibble-first",
        BLOCKS,
        FourBitWeights(E2M1, high_first=True).w4a16,
        "code_layout=nibbles_high_first",
        recipe="bf16",
    ),
    planted(
        "packing/layout",
        "gemm-previous-experts-weights",
        FP8,
        Grouped(lambda weights, expert: weights[expert - 1]).forward,
        "neighbour-expert-weights",
        **GROUPED,
    ),
    # As in a public stream-K kernel, which was right wherever its runs ended on a step.
    planted(
        "tail/shape", "gemm-runs-of-k-overlap", FP8, Scaled(multiply=overlapping_runs), "k-range"
    ),
    # As in a public grouped GEMM: an expert without tokens still owns a matrix of the gradient.
    planted(
        "empty/unwritten",
        "gemm-gradient-of-empty-expert",
        FP8,
        Grouped(skips_empty_experts=True).weight_gradient,
        "unwritten-output",
        form="NT",
        **GROUPED,
    ),
    planted(
        "tail/shape",
        "gemm-gradient-sums-padding",
        FP8,
        padded_weight_gradient,
        "expert-counts-ignored",
        a_format="bf16",
        form="NT",
        experts=True,
    ),
]
