"""Correct GEMMs in torch, each with steps that a fault can replace."""

from collections.abc import Callable
from dataclasses import dataclass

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


def gptq_weights(
    qweight: Tensor, qzeros: Tensor, scales: Tensor, g_idx: Tensor, stored_less: int = 1
) -> Tensor:
    """`checkpoint/gptq` for 4 bits. Its first format stores each zero point less one."""
    shifts = torch.arange(0, 32, 4, dtype=torch.int32)
    codes = (qweight[:, None] >> shifts[:, None] & 15).flatten(0, 1)
    zero_points = (qzeros[..., None] >> shifts & 15).flatten(1) + stored_less
    return scales[g_idx] * (codes - zero_points[g_idx])
