"""An MXFP4 quantiser in Triton. Without a GPU it runs in Triton's interpreter.

bitparity check examples/triton_mxfp4.py
"""

import os

import torch

from bitparity.conformance import implements

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
if DEVICE == "cpu":
    os.environ["TRITON_INTERPRET"] = "1"

import triton  # noqa: E402
import triton.language as tl  # noqa: E402

BLOCKS_PER_PROGRAM = 64 if DEVICE == "cuda" else 2048


@triton.jit
def e2m1(scaled):
    v = tl.abs(scaled)
    code = (v > 0.25).to(tl.int32) + (v >= 0.75) + (v > 1.25) + (v >= 1.75)
    code = code + (v > 2.5) + (v >= 3.5) + (v > 5.0)
    return code | (scaled.to(tl.int32, bitcast=True) >> 28 & 8)


@triton.jit
def quantize_blocks(x, codes, scales, count, BLOCKS: tl.constexpr):
    block = tl.program_id(0).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS)[:, None]
    pair = block * 16 + tl.arange(0, 16)[None, :]
    even = tl.load(x + 2 * pair, mask=block < count, other=0.0).to(tl.float32)
    odd = tl.load(x + 2 * pair + 1, mask=block < count, other=0.0).to(tl.float32)

    # Taken on the bits, the maximum keeps NaN, which tl.max would drop.
    even_bits = even.to(tl.int32, bitcast=True) & 0x7FFFFFFF
    odd_bits = odd.to(tl.int32, bitcast=True) & 0x7FFFFFFF
    exponent = tl.max(tl.maximum(even_bits, odd_bits), axis=1, keep_dims=True) >> 23
    scale = tl.maximum(exponent - 2, 0)
    factor = ((254 - scale) << 23).to(tl.float32, bitcast=True)

    packed = e2m1(even * factor) | e2m1(odd * factor) << 4
    tl.store(codes + pair, packed.to(tl.uint8), mask=block < count)
    tl.store(scales + block, tl.where(exponent == 255, 255, scale).to(tl.uint8), mask=block < count)


@implements(
    "quantize/mxfp4.floor",
    device=DEVICE,
    dtypes=["float32", "float16"],
    fills_outputs=True,
    contiguous=True,
)
def quantize(x, codes, scales):
    grid = (triton.cdiv(scales.numel(), BLOCKS_PER_PROGRAM),)
    quantize_blocks[grid](x, codes, scales, scales.numel(), BLOCKS_PER_PROGRAM)
