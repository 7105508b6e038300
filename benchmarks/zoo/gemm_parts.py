"""Correct GEMMs in torch, each with steps that a fault can replace."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import torch

Tensor = torch.Tensor


def same(x: Tensor) -> Tensor:
    return x


def in_float32(a: Tensor, b: Tensor) -> Tensor:
    return a @ b.mT


def in_slices(dtype: torch.dtype, count: int) -> Callable[[Tensor, Tensor], Tensor]:
    """Serial split-K, with the running sum stored in `dtype` between the slices."""

    def multiply(a: Tensor, b: Tensor) -> Tensor:
        total = torch.zeros(len(a), len(b))
        for left, right in zip(a.chunk(count, -1), b.chunk(count, -1), strict=True):
            total = total.to(dtype).float() + left @ right.T
        return total

    return multiply


@dataclass(frozen=True)
class Scaled:
    """`gemm/fp8` and `gemm/int8`."""

    read: Callable[[Tensor], Tensor] = Tensor.float
    multiply: Callable[[Tensor, Tensor], Tensor] = in_float32
    store: Callable[[Tensor], Tensor] = same

    def __call__(self, a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor) -> Tensor:
        sums = self.multiply(self.read(a), self.read(b))
        return self.store(sums * a_scale * b_scale.reshape(-1))


@dataclass(frozen=True)
class BlockScaled:
    """1x128 by 128x128, with experts if it is given their rows."""

    read_scales: Callable[[Tensor], Tensor] = same
    skips_empty_experts: bool = False

    def __call__(
        self, a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, rows: Tensor | None = None
    ) -> Tensor:
        if rows is None:
            return self._product(a, b, a_scale, b_scale)
        d = torch.empty(*a.shape[:2], b.shape[1])
        for expert, count in enumerate(rows.tolist()):
            if count or not self.skips_empty_experts:
                d[expert] = self._product(a[expert], b[expert], a_scale[expert], b_scale[expert])
                d[expert, count:] = 0
        return d

    def _product(self, a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor) -> Tensor:
        a_scale, b_scale = self.read_scales(a_scale), b_scale.repeat_interleave(128, 0)[: len(b)]
        d = torch.zeros(len(a), len(b))
        for block in range(a.shape[1] // 128):
            k = slice(128 * block, 128 * (block + 1))
            d += a[:, k].float() @ b[:, k].float().T * a_scale[:, block, None] * b_scale[:, block]
        return d


@dataclass(frozen=True)
class WeightOnly:
    """Row-major int8 weights, scaled as FasterTransformer scales them, or else as Marlin does."""

    multiply: Callable[[Tensor, Tensor], Tensor] = in_float32
    scales_the_output: bool = False

    def __call__(self, x: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
        if self.scales_the_output:
            return self.multiply(x.float(), weight.float().T).to(x.dtype) * scales
        return self.multiply(x.float(), (weight.to(x.dtype) * scales).float().T).to(x.dtype)


@dataclass(frozen=True)
class ZeroPoints:
    """`gemm/int8` with a zero point for a, which comes off the sums afterwards."""

    read_zero: Callable[[Tensor], Tensor] = same
    sum_type: torch.dtype = torch.float64

    def __call__(
        self, a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, zero: Tensor
    ) -> Tensor:
        a, b = a.to(self.sum_type), b.to(self.sum_type)
        sums = a @ b.T - self.read_zero(zero) * b.sum(1)
        return sums.float() * b_scale.reshape(-1) * a_scale


@dataclass(frozen=True)
class Grouped:
    """16-bit products of experts whose tokens lie end to end."""

    weights_of: Callable[[Tensor, int], Tensor] = lambda b, expert: b[expert]
    skips_empty_experts: bool = False

    def forward(self, x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
        d = torch.empty(len(x), weights.shape[1])
        for expert, (start, end) in enumerate(pairwise([0, *ends.tolist()])):
            d[start:end] = x[start:end].float() @ self.weights_of(weights, expert).float().T
        return d

    def weight_gradient(self, x: Tensor, dy: Tensor, ends: Tensor) -> Tensor:
        d = torch.empty(len(ends), x.shape[1], dy.shape[1])
        for expert, (start, end) in enumerate(pairwise([0, *ends.tolist()])):
            if end > start or not self.skips_empty_experts:
                d[expert] = x[start:end].float().T @ dy[start:end].float()
        return d


E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
INT4 = torch.arange(8.0, 24) % 16 - 8


@dataclass(frozen=True)
class FourBitWeights:
    """Each weight is looked up in `values`, scaled, and rounded to the activations' type."""

    values: Tensor
    high_first: bool = False

    def _product(self, a: Tensor, b: Tensor, b_scale: Tensor) -> Tensor:
        nibbles = [b >> 4, b & 15] if self.high_first else [b & 15, b >> 4]
        weights = self.values[torch.stack(nibbles, -1).flatten(1).long()]
        weights *= b_scale.float().repeat_interleave(a.shape[1] // b_scale.shape[1], 1)
        return a.float() @ weights.to(a.dtype).float().T

    def w4a16(self, a: Tensor, b: Tensor, b_scale: Tensor, *decode_scale: Tensor) -> Tensor:
        return math.prod(decode_scale, start=self._product(a, b, b_scale))

    def w4a8(
        self, a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, by_channel: Tensor
    ) -> Tensor:
        return self._product(a, b, b_scale) * by_channel.T * a_scale


def gptq_weights(
    qweight: Tensor, qzeros: Tensor, scales: Tensor, g_idx: Tensor, stored_less: int = 1
) -> Tensor:
    """`checkpoint/gptq` for 4 bits. Its first format stores each zero point less one."""
    shifts = torch.arange(0, 32, 4, dtype=torch.int32)
    codes = (qweight[:, None] >> shifts[:, None] & 15).flatten(0, 1)
    zero_points = (qzeros[..., None] >> shifts & 15).flatten(1) + stored_less
    return scales[g_idx] * (codes - zero_points[g_idx])
