"""Faults that show only under a given scale far from one."""

import pytest
import torch

from bitparity.conformance import check
from zoo.gemm_parts import E2M1, BlockScaled, FourBitWeights, Scaled, WeightOnly, same

FP8 = torch.float8_e4m3fn


def to_fp8(x):
    return x.clamp(-448, 448).to(FP8)


def static_quantizer(read):
    return lambda x, scale: to_fp8((x.float() * (1 / read(scale))).nan_to_num(448))


def static_decoder(read):
    return lambda codes, scale: codes.view(FP8).float() * read(scale)


def scaled_cast(read):
    def kernel(x, scale, amax):
        sizes = torch.cat([x.float().abs().flatten(), amax[None]])
        return to_fp8(x.float() * read(scale)), sizes[~sizes.isnan()].max(), 1 / read(scale)

    return kernel


def fp8_gemm(read):
    return lambda a, b, a_scale, b_scale: Scaled()(a, b, read(a_scale), b_scale)


def int8_gemm(read):
    exact = Scaled(read=torch.Tensor.double)
    return lambda a, b, a_scale, b_scale: exact(a, b, a_scale, read(b_scale)).float()


def block_gemm(read):
    return lambda a, b, a_scale, b_scale: BlockScaled()(a, b, a_scale, read(b_scale))


def int8_weights(read):
    return lambda x, weight, scales: WeightOnly()(x, weight, read(scales))


def fp4_weights(read):
    return lambda a, b, scales, outer: FourBitWeights(E2M1).w4a16(a, b, scales, read(outer))


CLAIMS = {
    static_quantizer: ("quantize/fp8_static.vllm", {}),
    static_decoder: ("dequantize/fp8_static.vllm", {}),
    scaled_cast: ("fused/cast", {}),
    fp8_gemm: ("gemm/fp8", {}),
    int8_gemm: ("gemm/int8", {}),
    block_gemm: ("gemm/block_scaled", {}),
    int8_weights: ("gemm/weight_only", {"layout": "row_major", "dtypes": ["bfloat16"]}),
    fp4_weights: ("gemm/block_scaled", {"recipe": "bf16", "b_recipe": "nvfp4"}),
}


def pins_of(make, read):
    contract, options = CLAIMS[make]
    verdict = check(make(read), contract, only=["boundaries", "tiny"], **options)
    return {result.pin for result in verdict.results if result.status != "pass"}


@pytest.mark.parametrize("make", CLAIMS)
def test_a_kernel_that_takes_its_scale_as_it_is_passes(make):
    assert not pins_of(make, same)


@pytest.mark.parametrize(
    ("make", "read", "pin"),
    [
        (static_quantizer, lambda s: s.clamp_min(1e-10), "decode_scale-floor=1e-10"),
        (static_quantizer, lambda s: s + 1e-12, "decode_scale-epsilon=1e-12"),
        (static_decoder, lambda s: s.clamp_min(1e-8), "decode_scale-floor=1e-8"),
        (scaled_cast, lambda s: s.clamp_max(1e9), "scale-limit=1e9"),
        (fp8_gemm, lambda s: s.clamp_min(1e-12), "a_scale-floor=1e-12"),
        (int8_gemm, lambda s: s + 1e-12, "b_scale-epsilon=1e-12"),
        (block_gemm, lambda s: s.clamp_max(448), "b_scale-limit=448"),
        (int8_weights, lambda s: s.clamp_max(65536), "scales-limit=65536"),
        (fp4_weights, lambda s: s * 2.0**119 / 2.0**119, "scale-overflows"),
    ],
)
def test_a_bound_on_a_given_scale_is_named(make, read, pin):
    assert pins_of(make, read) == {pin}
