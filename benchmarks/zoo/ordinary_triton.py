"""Quantisers as model code has them, in Triton. They copy no library's bits.

Without a GPU, set TRITON_INTERPRET=1 before Triton is imported.
"""

import torch
import triton
import triton.language as tl

from bitparity.conformance import implements

FP8 = torch.float8_e4m3fn
DECLARED = {"dtypes": ["bfloat16"], "device": "auto"}


@triton.jit
def _group_kernel(x, out, scales, eps, GROUP: tl.constexpr):
    offsets = tl.program_id(0).to(tl.int64) * GROUP + tl.arange(0, GROUP)
    values = tl.load(x + offsets).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values)), eps) / 448.0
    tl.store(out + offsets, tl.clamp(values / scale, -448.0, 448.0).to(out.dtype.element_ty))
    tl.store(scales + tl.program_id(0), scale)


@triton.jit
def _row_kernel(x, out, scales, cols, BLOCK: tl.constexpr):
    index = tl.arange(0, BLOCK)
    offsets = tl.program_id(0).to(tl.int64) * cols + index
    values = tl.load(x + offsets, mask=index < cols, other=0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values)) * (1.0 / 448.0), 1e-12)
    scaled = tl.minimum(tl.maximum(values * (1.0 / scale), -448.0), 448.0)
    tl.store(out + offsets, scaled.to(out.dtype.element_ty), mask=index < cols)
    tl.store(scales + tl.program_id(0), scale)


@triton.jit
def _tile_kernel(w, out, scales, rows, cols, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[:, None]
    col = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside = (row < rows) & (col < cols)
    values = tl.load(w + row * cols + col, mask=inside, other=0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values)), 1e-6) / 448.0
    tl.store(out + row * cols + col, (values / scale).to(out.dtype.element_ty), mask=inside)
    tl.store(scales + tl.program_id(0) * tl.num_programs(1) + tl.program_id(1), scale)


def _launch(kernel, grid, x, scales, *arguments):
    x = x.contiguous()
    if x.is_cuda:
        out = torch.empty_like(x, dtype=FP8)
        kernel[grid](x, out, scales, *arguments)
        return out, scales
    # The interpreter's own FP8 cast is faulty, so torch does the last step.
    out = torch.empty_like(x, dtype=torch.float32)
    kernel[grid](x.float(), out, scales, *arguments)
    return out.to(FP8), scales


@implements("quantize/fp8_1x128", **DECLARED)
def per_group_fp8(x, group_size=128, eps=1e-10):
    scales = torch.empty(x.shape[0], x.shape[1] // group_size, device=x.device)
    return _launch(_group_kernel, (scales.numel(),), x, scales, eps, group_size)


@implements("quantize/fp8_row", **DECLARED)
def per_token_fp8(x):
    rows, cols = x.shape
    scales = torch.empty(rows, 1, device=x.device)
    return _launch(_row_kernel, (rows,), x, scales, cols, triton.next_power_of_2(cols))


@implements("quantize/fp8_128x128", **DECLARED)
def per_block_fp8(w, block=128):
    grid = tuple(triton.cdiv(size, block) for size in w.shape)
    return _launch(_tile_kernel, grid, w, torch.empty(grid, device=w.device), *w.shape, block)
