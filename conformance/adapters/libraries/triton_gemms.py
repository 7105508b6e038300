"""Triton's `tl.dot`, in the usual loop over tiles of K."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from triton.runtime.interpreter import InterpretedFunction

from bitparity.conformance.engine.declaring import implements
from bitparity.conformance.ops.gemm.sums.summation import generation_of

_COLUMNS, _DEPTH = 64, 128
# By name: the operands' format, a tile's rows, `max_num_imprecise_acc`, and the sums on Hopper.
_VARIANTS: list[tuple[str, str, int, int | None, dict[str, Any]]] = [
    ("triton.dot", "fp16", 64, None, {"accumulation": "hopper.wgmma"}),
    ("triton.dot", "bf16", 64, None, {"accumulation": "hopper.wgmma"}),
    ("triton.dot", "tf32", 64, None, {"accumulation": "hopper.wgmma"}),
    ("triton.dot", "e4m3fn", 64, None, {"accumulation": "hopper.wgmma"}),
    ("triton.dot.64", "e4m3fn", 64, 64, {"accumulation": "hopper.wgmma", "promote_every": 64}),
    ("triton.dot.16_rows", "fp16", 16, None, {"accumulation": "hopper.mma_sync"}),
    ("triton.dot.16_rows", "tf32", 16, None, {"accumulation": "hopper.mma_sync"}),
    ("triton.dot.16_rows", "e4m3fn", 16, None, {"accumulation": "hopper.mma_sync_widened"}),
]


def _multiply(  # type: ignore[no-untyped-def]
    a, b, d, rows, columns, depth, TILE: tl.constexpr, INTERVAL: tl.constexpr
):
    m = tl.program_id(0) * TILE[0] + tl.arange(0, TILE[0])[:, None]
    n = tl.program_id(1) * TILE[1] + tl.arange(0, TILE[1])[None, :]
    total = tl.full((TILE[0], TILE[1]), 0.0, tl.float32)
    for first in range(0, depth, TILE[2]):
        k = first + tl.arange(0, TILE[2])
        left = tl.load(a + m * depth + k[None, :], (m < rows) & (k[None, :] < depth), 0.0)
        right = tl.load(b + n * depth + k[:, None], (n < columns) & (k[:, None] < depth), 0.0)
        total = tl.dot(left, right, total, max_num_imprecise_acc=INTERVAL)
    tl.store(d + m * columns + n, total, (m < rows) & (n < columns))


def gemm_kernels(device: str) -> Iterator[Callable[..., Any]]:
    on_gpu = device.startswith("cuda")
    compiled = triton.jit(_multiply, do_not_specialize=["rows"])
    program = compiled if on_gpu else InterpretedFunction(_multiply)

    def launcher(tile_rows: int, interval: int | None) -> Callable[..., torch.Tensor]:
        def dot(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
            d = torch.empty(len(a), len(b), device=a.device)
            grid = triton.cdiv(len(a), tile_rows), triton.cdiv(len(b), _COLUMNS)
            tile = tile_rows, _COLUMNS, _DEPTH // a.element_size()
            # The interpreter multiplies in NumPy, which warns of NaN.
            with np.errstate(all="ignore"):
                program[grid](a, b, d, *d.shape, a.shape[1], tile, interval)
            return d

        return dot

    has_fp8 = on_gpu and torch.cuda.get_device_capability(device) >= (8, 9)
    for name, format, tile_rows, interval, sums in _VARIANTS if on_gpu else _VARIANTS[:1]:
        if has_fp8 or format != "e4m3fn":
            claim = implements(
                "gemm/fp8",
                name=name if on_gpu else "triton.interpreter",
                device=device,
                a_format=format,
                scales="none",
                contiguous=True,
                alignment=16,
                batch_invariant=on_gpu,
                **sums if generation_of(device) == "hopper" else {},
            )
            yield claim(launcher(tile_rows, interval))
