"""Values that vLLM's and SGLang's kernels lose, shown on a GPU without bitparity.

    python benchmarks/serving_defects.py [NAME ...]

Each runs in a process of its own, since an illegal memory access ends a CUDA context.
"""

import torch
from defects import show_each

FP8 = torch.float8_e4m3fn


def row(*values):
    x = torch.zeros(1, 128, dtype=torch.bfloat16, device="cuda")
    x[0, : len(values)] = torch.tensor(values)
    return x


def show(x, codes, scale, zero_point=0):
    decoded = (codes.double() - zero_point) * scale.double()
    print("  given  ", [f"{value:.3g}" for value in x[0, :3].tolist()])
    print("  decoded", [f"{value:.3g}" for value in decoded[0, :3].tolist()])


def vllm_factor_overflows():
    from vllm import _custom_ops as ops

    show(x := row(1e-37), *ops.scaled_fp8_quant(x))
    show(x := row(1e-37, -1e-38), *ops.scaled_int8_quant(x)[:2])
    show(x := row(1e-37, -1e-38), *ops.scaled_int8_quant(x, symmetric=False))


def vllm_range_overflows():
    from vllm import _custom_ops as ops

    show(x := row(3e38, -3e38), *ops.scaled_int8_quant(x, symmetric=False))


def vllm_constant_row():
    from vllm import _custom_ops as ops

    show(x := row(*[5] * 128), *ops.scaled_int8_quant(x, symmetric=False))


def vllm_swiglu_overflows():
    from vllm import _custom_ops  # noqa: F401 (registers the operators)

    x = row(-3e38, 1)
    out = x.new_empty(1, 64)
    torch.ops._C.swigluoai_and_mul(out, x, 1.702, 7.0)
    gate, up = x[0, :2]
    print(f"  {out[0, 0]:g}, where torch gives {(up + 1) * (gate * torch.sigmoid(1.702 * gate)):g}")


def vllm_scales_unwritten():
    from vllm import _custom_ops  # noqa: F401 (registers the operators)

    for dtype in (FP8, torch.int8):
        for rows, groups in ((1, 512), (1, 513), (256, 257), (257, 256), (257, 257)):
            x = torch.ones(rows, groups * 128, dtype=torch.bfloat16, device="cuda")
            scales = torch.full((rows, groups), torch.nan, device="cuda")
            codes, gamma = torch.empty_like(x, dtype=dtype), x[0]
            torch.ops._C.rms_norm_per_block_quant(
                codes, x, gamma, scales, 1e-5, None, None, 128, False
            )
            unwritten = int(scales.isnan().sum())
            print(f"  {dtype}, {rows} x {groups} groups: {unwritten} scales are not written")


def vllm_offset_overflows():
    from vllm.model_executor.layers.quantization.utils.int8_utils import per_token_quant_int8

    for rows in (2**19, 2**19 + 8):
        x = torch.ones(rows, 4096, dtype=torch.bfloat16, device="cuda")
        print(f"  {rows} x 4096 ones: the last rows' codes are", end=" ", flush=True)
        print(per_token_quant_int8(x)[0][-9:, 0].tolist())
        del x


def sglang_factor_overflows():
    from sglang.kernels.ops.quantization.fp8_kernel import scaled_fp8_quant

    show(x := row(1e-37), *scaled_fp8_quant(x))


def sglang_reciprocal_flushes():
    from sgl_kernel import sgl_per_token_group_quant_8bit
    from sglang.kernels.ops.quantization import fp8_kernel, int8_kernel

    x = row(2e38, 1e38)
    for dtype, limits in ((FP8, (-448, 448)), (torch.int8, (-128, 127))):
        codes, scale = torch.empty_like(x, dtype=dtype), torch.empty(1, 1, device="cuda")
        sgl_per_token_group_quant_8bit(x, codes, scale, 128, 1e-10, *limits)
        show(x, codes, scale)
    for_tma = {"column_major_scales": True, "scale_tma_aligned": True}
    show(x, *fp8_kernel.sglang_per_token_group_quant_fp8(x, 128, **for_tma))
    show(x, *int8_kernel.sglang_per_token_group_quant_int8(x, 128))
    # SiLU leaves a gate of 128 as it is.
    gated = torch.cat([row(128, 128), x / 128], dim=1)
    fused = {"fuse_silu_and_mul": True, **for_tma}
    show(x, *fp8_kernel.sglang_per_token_group_quant_fp8(gated, 128, **fused))


def sglang_columns_unwritten():
    from sgl_kernel import moe_sum_reduce

    for tokens, width in ((256, 24), (257, 16), (257, 24), (257, 4104)):
        outputs = torch.ones(tokens, 4, width, dtype=torch.bfloat16, device="cuda")
        sums = torch.full_like(outputs[:, 0], torch.nan)
        moe_sum_reduce(outputs, sums, 1.0)
        unwritten = sums.isnan().any(0).nonzero().flatten().tolist()
        print(f"  {tokens} tokens of width {width}: the columns not written are {unwritten}")


def sglang_tokens_unwritten():
    from sgl_kernel import moe_sum_reduce

    for dtype, most in ((torch.bfloat16, 8 * 65535), (torch.float16, 4 * 65535)):
        for tokens in (most, most + 5):
            outputs = torch.ones(tokens, 2, 16, dtype=dtype, device="cuda")
            sums = torch.full_like(outputs[:, 0], torch.nan)
            moe_sum_reduce(outputs, sums, 1.0)
            print(f"  {dtype}, {tokens} tokens: {int(sums.isnan().any(1).sum())} are not written")


if __name__ == "__main__":
    show_each({n: each for n, each in globals().items() if n.startswith(("vllm_", "sglang_"))})
