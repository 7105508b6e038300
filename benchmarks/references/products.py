"""Matrix products with their scales."""

import torch
from torch import Tensor

from references.specimen import FP8, kernel_of, normal

Tensors = tuple[Tensor, ...]


def int8_gemm(
    a: Tensor, b: Tensor, zero_points: Tensor, a_scales: Tensor, b_scales: Tensor, bias: Tensor
) -> Tensor:
    sums = (a.int() - zero_points) @ b.int()
    return (sums.float() * a_scales * b_scales + bias).to(bias.dtype)


def int8_operands(m: int = 16, n: int = 128, k: int = 512) -> Tensors:
    a, b = (torch.randint(-128, 128, (rows, k), dtype=torch.int8) for rows in (m, n))
    zero_points = torch.randint(-20, 20, (m, 1), dtype=torch.int32)
    return a, b.T, zero_points, torch.rand(m, 1) / 50, torch.rand(n) / 50, normal(n)


@kernel_of(
    int8_gemm,
    int8_operands,
    ("column sums in bfloat16", "bias after rounding", "drops a ragged tail of K"),
    (1.0, 1e-2),
)
def _(
    how: str,
    a: Tensor,
    b: Tensor,
    zero_points: Tensor,
    a_scales: Tensor,
    b_scales: Tensor,
    bias: Tensor,
) -> Tensor:
    depth = len(b) // 16 * 16 if how == "drops a ragged tail of K" else len(b)
    totals = b.double().sum(0)
    totals = totals.bfloat16().double() if how == "column sums in bfloat16" else totals
    sums = (a[:, :depth].double() @ b[:depth].double() - zero_points * totals).float()
    y = sums * b_scales * a_scales if how == "stepwise" else sums * (a_scales * b_scales)
    return ((y.bfloat16().float() if how == "bias after rounding" else y) + bias).bfloat16()


def fp8_gemm(a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor) -> Tensor:
    return (a_scales * (a.float() @ b.float().T) * b_scales).bfloat16()


def fp8_operands(m: int = 16, n: int = 128, k: int = 512) -> Tensors:
    a, b = ((torch.randn(rows, k) * 50).to(FP8) for rows in (m, n))
    return a, b, torch.rand(m, 1) / 50, torch.rand(n) / 50


@kernel_of(
    fp8_gemm,
    fp8_operands,
    ("halves added in bfloat16", "scales in bfloat16", "first row's scale for a tail"),
    (0.15, 0.5),
    has_float_product=True,
)
def _(how: str, a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor) -> Tensor:
    parts = 1 if how == "fused" else 2
    pairs = zip(a.float().tensor_split(parts, 1), b.float().tensor_split(parts, 1), strict=True)
    products = torch.stack([x @ y.T for x, y in pairs])
    sums = (products.bfloat16().float() if how == "halves added in bfloat16" else products).sum(0)
    scales = a_scales * b_scales
    if how == "first row's scale for a tail":
        scales[len(a) // 16 * 16 :] = scales[:1]
    return (
        sums * (scales.bfloat16().float() if how == "scales in bfloat16" else scales)
    ).bfloat16()
