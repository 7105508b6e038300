"""Values that vLLM's and SGLang's kernels lose, shown on a GPU without bitparity.

python benchmarks/serving_defects.py [NAME ...]
"""

import sys

import torch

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


if __name__ == "__main__":
    defects = [name for name in globals().copy() if name.startswith(("vllm_", "sglang_"))]
    for name in sys.argv[1:] or defects:
        print(name, flush=True)
        globals()[name]()
