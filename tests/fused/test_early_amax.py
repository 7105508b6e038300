"""A fused quantiser that takes amax in float32, and casts the values that it stored in 16 bits."""

import pytest
import torch

from bitparity.conformance import assert_matches, check

X = torch.randn(8, 256, generator=torch.Generator().manual_seed(0)).bfloat16()


def assert_swiglu_matches(measures_rounded, casts_rounded, **options):
    gate, up = X.float().chunk(2, -1)
    v = torch.nn.functional.silu(gate) * up
    rounded = v.bfloat16().float()
    factor = torch.tensor(448.0) / (rounded if measures_rounded else v).abs().max()
    codes = ((rounded if casts_rounded else v) * factor).clamp(-448, 448).to(torch.float8_e4m3fn)
    options |= {"recipe": "fp8_tensor.te", "intermediate_dtype": "input"}
    assert_matches("fused/silu_mul_quantize", X, (codes, (1 / factor).view(1, 1)), **options)


def test_it_is_told_the_option_under_which_it_passes():
    with pytest.raises(AssertionError, match='amax_taken="before_rounding"'):
        assert_swiglu_matches(False, True)
    assert_swiglu_matches(False, True, amax_taken="before_rounding")


@pytest.mark.parametrize("is_rounded", [True, False])
def test_a_kernel_that_measures_what_it_casts_fails_under_the_option(is_rounded):
    with pytest.raises(AssertionError, match="differ"):
        assert_swiglu_matches(is_rounded, is_rounded, amax_taken="before_rounding")


def test_an_empty_cast_need_not_write_its_inverse_scale():
    def cast(x, scale, amax):
        codes = (x.float() * scale).clamp(-448, 448).to(torch.float8_e4m3fn)
        return codes, 1 / scale if x.numel() else scale

    assert check(cast, "fused/cast", only="shapes", outputs=["codes", "scale_inv"]).passed
