"""What bitparity says of faults that were reported in public, and that it was not developed on.

    python benchmarks/reported_faults.py [NAME ...]

Each kernel is a torch model of what its report describes, with the fault behind a switch. The
script prints the cause from the first check that fails, which the kernel must pass without the
fault. A model without a contract is checked against itself, as a torch function.
"""

import sys
from functools import partial

import torch
import torch.nn.functional as F
from mutation.scoring import first_failure

from bitparity.conformance import check
from bitparity.conformance.engine.declaring import make_kernel
from zoo import parts

FP8 = torch.float8_e4m3fn
REPORTS = {}


def reported(source, contract=None, **keywords):
    def register(model):
        values = {"dtypes": "bfloat16"} if not str(contract).startswith(("gemm", "deq")) else {}
        REPORTS[model.__name__] = source, model, contract, values | {"skip": "nonfinite"} | keywords
        return model

    return register


def normal(*shape):
    return torch.randn(shape).bfloat16()


def two_matrices(rows=8, cols=256):
    return 4 * normal(rows, cols), 4 * normal(rows, cols)


@reported("sgl-project/sglang/pull/28418", "quantize/fp8_1x128_ue8m0.deepgemm")
def scale_raised_after_quantising(x, fault=False):
    groups = parts.blocks_of(x.float(), 128)
    exact = groups.abs().amax(-1, keepdim=True).clamp(min=1e-4) / 448
    exponent = exact.view(torch.int32) + 0x7FFFFF >> 23
    codes = parts.e4m3(groups / (exact if fault else parts.pow2(exponent - 127)))
    return codes.flatten(-2), exponent.squeeze(-1).to(torch.uint8)


@reported("vllm-project/vllm/pull/43557", "quantize/mxfp4.even")
def exponent_taken_after_dividing_by_6(x, fault=False):
    def exponent(amax):
        if fault:
            return parts.exponent_field(amax / 6)
        return ((amax.view(torch.int32) + 0x200000 >> 23) - 2).clamp(min=0)

    return parts.Mx(exponent=exponent)(x)


@reported("triton-lang/triton/issues/9838", "fused/layernorm_plain", outputs="y")
def padding_counts_in_the_variance(x, gamma, beta, fault=False):
    width = x.shape[1]
    padding = (1 << max(width - 1, 0).bit_length()) - width if fault else 0
    centred = F.pad(x.float(), (0, padding)) - x.float().mean(1, keepdim=True)
    rsigma = torch.rsqrt(centred.square().sum(1, keepdim=True) / width + 1e-5)
    return (centred[:, :width] * rsigma * gamma.float() + beta.float()).to(x.dtype)


def _mean_square(x):
    return x.float().square().mean(1, keepdim=True)


@reported("flagos-ai/FlagGems/pull/5771", "fused/rmsnorm_plain")
def variance_stored_for_rsigma(x, gamma, fault=False):
    rsigma = torch.rsqrt((variance := _mean_square(x)) + 1e-5)
    return (x.float() * rsigma * gamma.float()).to(x.dtype), (variance if fault else rsigma)[:, 0]


@reported("mosaicml/llm-foundry/pull/372", "fused/rmsnorm_plain", outputs="y")
def divides_by_the_reciprocal_root(x, gamma, fault=False):
    rsigma = torch.rsqrt(_mean_square(x) + 1e-5)
    return ((x.float() / rsigma if fault else x.float() * rsigma) * gamma.float()).to(x.dtype)


@reported("ModelTC/LightLLM/issues/1467", "fused/rmsnorm_plain", outputs="y")
def second_pass_drops_the_stride(x, gamma, fault=False):
    again = x.as_strided(x.shape, (x.stride(0), 1)) if fault and x.stride(1) else x
    return (again.float() * torch.rsqrt(_mean_square(x) + 1e-5) * gamma.float()).to(x.dtype)


@reported("sgl-project/sglang/pull/39939", example=two_matrices)
def up_loses_its_offset(gate, up, fault=False):
    g, u = gate.float().clamp(max=7), up.float().clamp(-7, 7)
    return (g * torch.sigmoid(1.702 * g) * (u if fault else u + 1)).to(gate.dtype)


@reported("microsoft/onnxruntime/pull/27221", example=two_matrices)
def no_limit_is_a_limit_of_zero(gate, up, fault=False):
    g, u = gate.float(), up.float()
    if fault:
        g, u = g.clamp(max=0), u.clamp(-0.0, 0)
    return (g * torch.sigmoid(1.702 * g) * (u + 1)).to(gate.dtype)


def positions_and_frequencies(rows=64):
    return torch.randint(2048, (rows,)), 1e4 ** -(torch.arange(16) / 16)


@reported("EleutherAI/gpt-neox/issues/1003", example=positions_and_frequencies, dtypes="float32")
def angles_in_float16(positions, frequencies, fault=False):
    dtype = torch.float16 if fault else torch.float32
    angles = positions.to(dtype)[:, None] * frequencies.to(dtype)
    return angles.float().cos().half()


def heads_and_tables(rows=8):
    angles = 6 * torch.rand(rows, 64)
    return normal(rows, 128), normal(rows, 128), angles.cos().bfloat16(), angles.sin().bfloat16()


@reported("hpcaitech/ColossalAI/issues/6428", example=heads_and_tables)
def q_and_k_cross_wired(q, k, cos, sin, fault=False):
    (q0, q1), (k0, k1) = q.float().chunk(2, -1), k.float().chunk(2, -1)
    new_q = [q0 * cos - q1 * sin, k0 * sin + k1 * cos if fault else q0 * sin + q1 * cos]
    new_k = [q0 * cos - q1 * sin if fault else k0 * cos - k1 * sin, k0 * sin + k1 * cos]
    return torch.cat(new_q, -1).to(q.dtype), torch.cat(new_k, -1).to(k.dtype)


@reported("tenstorrent/tt-metal/pull/56327", example=lambda rows=8: (4 * normal(rows, 256),))
def negatives_become_their_magnitude(x, fault=False):
    scaled = x.float() / 0.1
    return (scaled.abs() if fault else scaled).round().clamp(0, 255).to(torch.uint8)


def int8_codes(rows=8):
    codes = torch.randint(-128, 128, (rows, 256), dtype=torch.int8)
    return codes, torch.full((rows, 1), -20, dtype=torch.int8), torch.rand(rows, 1)


@reported("pytorch/executorch/pull/20655", example=int8_codes, dtypes="float32")
def zero_point_subtracted_in_int8(codes, zero_point, scale, fault=False):
    return (codes - zero_point if fault else codes.int() - zero_point.int()).float() * scale


def _by_blocks(a, b, a_scale, b_scale, scale_of):
    d, b_scale = torch.zeros(len(a), len(b)), b_scale.repeat_interleave(128, 0)[: len(b)]
    for block in range(blocks := a.shape[1] // 128):
        k, at = slice(128 * block, 128 * block + 128), scale_of(block, blocks)
        d += a[:, k].float() @ b[:, k].float().T * a_scale[:, at, None] * b_scale[:, at]
    return d


@reported("NVIDIA/cutlass/pull/3615", "gemm/block_scaled")
def each_slice_of_k_starts_at_the_first_scale(a, b, a_scale, b_scale, fault=False):
    return _by_blocks(a, b, a_scale, b_scale, lambda at, n: at % -(-n // 2) if fault else at)


@reported("sgl-project/sglang/pull/20819", "gemm/block_scaled")
def scale_pointers_never_advance(a, b, a_scale, b_scale, fault=False):
    return _by_blocks(a, b, a_scale, b_scale, lambda at, n: 0 if fault else at)


@reported("jundot/omlx/pull/2159", "dequantize/mxfp8_e4m3.floor")
def scale_bytes_taken_for_values(codes, scales, fault=False):
    values = scales.float() if fault else parts.mx_scale_values(scales)
    return (parts.blocks_of(parts.from_e4m3(codes), 32) * values[..., None]).flatten(-2)


def main() -> None:
    for name, (source, model, contract, keywords) in REPORTS.items():
        if sys.argv[1:] and name not in sys.argv[1:]:
            continue
        right = partial(model, fault=False)
        result = first_failure(
            make_kernel(partial(model, fault=True), contract or right, **keywords)
        )
        print(f"{name} (https://github.com/{source})")
        if result is None:
            print("  missed")
            continue
        cause = result.failure and result.failure.cause
        said = " ".join([f"{cause.text}.", *cause.details]) if cause else result.reason
        print(f"  {result.check}: {said}")
        if not check(right, contract or right, only=result.check, **keywords):
            print("  but it fails without the fault too")


if __name__ == "__main__":
    main()
