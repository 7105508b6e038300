"""How many codes have exactly one allowed value, on Gaussian data."""

import pytest
from fused_sharpness import NO_STATISTICS, share_with_one_code


@pytest.mark.parametrize("width", [512, 16384])
@pytest.mark.parametrize("op", ["gelu", "cast_transpose_dbias_dgelu", "layernorm", "rmsnorm"])
def test_nearly_every_code_is_fixed(op, width):
    assert share_with_one_code(op, width) >= 0.999


def test_silu_with_a_recipe_is_as_tight():
    assert share_with_one_code("silu_mul_quantize", 16384) >= 0.999


@pytest.mark.parametrize("width", [512, 16384])
def test_a_declared_chain_makes_up_for_missing_statistics(width):
    assert share_with_one_code("layernorm", width, NO_STATISTICS, chain=128) >= 0.995
    assert share_with_one_code("rmsnorm_quantize", width, chain=256) >= 0.995


def test_looser_declarations_show_in_the_share():
    assert share_with_one_code("gelu", 512, math="approx") < 0.99
    assert share_with_one_code("layernorm", 16384, NO_STATISTICS) < 0.95


def test_a_plain_cast_has_no_slack():
    assert share_with_one_code("cast_transpose_dbias", 512) == 1
