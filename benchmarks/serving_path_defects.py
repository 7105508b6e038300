"""Faults of vLLM's cache writers, top-k and FP4 GEMMs, shown on a GPU without bitparity.

python benchmarks/serving_path_defects.py [NAME ...]
"""

import os
import sys
import time

import torch
from defects import show_each
from vllm import _custom_ops as ops

PAGE = 16
FP8 = torch.float8_e4m3fn


def ones(*shape, dtype=torch.bfloat16):
    return torch.ones(shape, dtype=dtype, device="cuda")


def slot_zero():
    return torch.zeros(1, dtype=torch.int64, device="cuda")


def heads_unwritten():
    for kind, dtype, most in (("auto", torch.bfloat16, 32), ("fp8", torch.uint8, 64)):
        for heads in (most, most + 1):
            k, one, piece = ones(1, heads, 128), ones(dtype=torch.float32), 16 // dtype.itemsize
            k_cache = 0 * ones(1, heads, 128 // piece, PAGE, piece, dtype=dtype)
            v_cache = 0 * ones(1, heads, 128, PAGE, dtype=dtype)
            ops.reshape_and_cache(k, k, k_cache, v_cache, slot_zero(), kind, one, one)
            written = int(v_cache[0, :, 0, 0].count_nonzero())
            print(f"  a cache of {dtype}: of {heads} heads, {written} are written")


def indexer_scale():
    for dtype in (torch.bfloat16, torch.float16):
        k, cache = 0 * ones(1, 128, dtype=dtype), 0 * ones(1, PAGE, 132, dtype=torch.uint8)
        k[0, :3] = torch.tensor([1, -1, 0.05])
        ops.indexer_k_quant_and_cache(k, cache, slot_zero(), 128, "float32")
        page = cache.flatten()
        scale = page[PAGE * 128 :].view(torch.float32)[0]
        decoded = page[:3].view(FP8).float() * scale
        print(f"  {dtype}: the scale is {scale:.4g}, and 1, -1, 0.05 decode to {decoded.tolist()}")


def marlin_fp4(scales, decode_scale=None, x=1.0):
    """Weights of 1 under one scale for each column, times a row that holds only `x`."""
    from vllm.model_executor.layers.quantization.utils import marlin_utils_fp4 as fp4

    n, k, block = 64, 128, 32 if decode_scale is None else 16
    due = [each * x * (decode_scale or 1) for each in scales]
    # All codes are alike, so their order does not matter.
    weight = torch.full((k // 16, 2 * n), 0x22222222, dtype=torch.int32, device="cuda")
    by_column = torch.tensor(scales, dtype=torch.bfloat16, device="cuda").repeat(n // len(scales))
    stored = fp4.marlin_permute_scales(by_column.repeat(k // block, 1), k, n, block)
    if decode_scale is None:
        stored = fp4.mxfp4_marlin_process_scales(stored)
    else:
        stored, factor = fp4.nvfp4_marlin_process_scales(stored, a_dtype=torch.bfloat16)
        decode_scale = decode_scale * ones(1, dtype=torch.float32)
        decode_scale = fp4.nvfp4_marlin_process_global_scale(decode_scale, torch.bfloat16) / factor
    row = x * torch.eye(1, k, dtype=torch.bfloat16, device="cuda")
    y = fp4.apply_fp4_marlin_linear(row, weight, stored, decode_scale, None, n, k)
    print("  due", [f"{each:.3g}" for each in due])
    print("  got", [f"{each:.3g}" for each in y[0, : len(scales)].tolist()])


def marlin_loses_values():
    marlin_fp4([2**-126, 2**-127])
    marlin_fp4([448, 2**-6, 2**-7, 2**-9], decode_scale=1)
    marlin_fp4([448, 1], decode_scale=1, x=2**-31)
    marlin_fp4([448, 1], decode_scale=512)


def topk_offset_overflows(name="topk_softmax"):
    for tokens in (2**25, 2**25 + 8):
        logits = torch.zeros(tokens, 64, dtype=torch.float16, device="cuda")
        logits[:, 5] = 1
        weights = ones(tokens, 1, dtype=torch.float32)
        ids, sources = (ones(tokens, 1, dtype=torch.int32) for _ in range(2))
        getattr(ops, name)(weights, ids, sources, logits, False)
        print(f"  {tokens} tokens of 64 logits: {int((ids != 5).sum())} get a wrong expert")


def sigmoid_offset_overflows():
    topk_offset_overflows("topk_sigmoid")


def narrow_token_hangs():
    for head_dim in (16, 8):
        k, one = ones(1, 2, head_dim), ones(dtype=torch.float32)
        cache = ones(1, 2, PAGE, head_dim).transpose(1, 2)
        ops.reshape_and_cache_flash(k, k, cache, cache, slot_zero(), "auto", one, one)
        time.sleep(1)
        has_ended = torch.cuda.current_stream().query()
        print(f"  2 heads of {head_dim}: {'done' if has_ended else 'still running'} after a second")
    # An ordinary exit would wait for the kernel.
    sys.stdout.flush()
    os._exit(0)


if __name__ == "__main__":
    defects = heads_unwritten, indexer_scale, narrow_token_hangs
    defects += topk_offset_overflows, sigmoid_offset_overflows, marlin_loses_values
    show_each({each.__name__: each for each in defects})
