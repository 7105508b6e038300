"""A step can be followed by every recipe."""

import numpy as np
import pytest
import torch

from bitparity.conformance import assert_matches
from bitparity.conformance.calling.frameworks import tensor_from
from bitparity.conformance.judging.judge import correct_outputs, judge
from bitparity.conformance.ops.catalogue import get_contract
from bitparity.reference import InputError
from bitparity.reference.base.arrays import FLOAT_DTYPES, round_up
from bitparity.reference.recipes.table import RECIPES


def problem(op, **options):
    contract = get_contract(f"fused/{op}", options)
    shape = (
        round_up(16, contract.signature.shape_multiple[0]),
        round_up(256, contract.signature.shape_multiple[1]),
    )
    return contract, contract.ordinary(shape, FLOAT_DTYPES["bfloat16"])


@pytest.mark.sampled(every=2)
@pytest.mark.parametrize("recipe", RECIPES)
def test_any_value_within_the_interval_passes_and_a_larger_error_fails(recipe):
    contract, inputs = problem("rmsnorm_quantize", recipe=recipe)
    allowed = contract.values(inputs)["before_rounding"]

    def mismatches(values):
        given = contract.quantizer_inputs(inputs) | {"x": values.astype(np.float32)}
        outputs = correct_outputs(contract.quantizer, given)
        return sum(c.mismatches for c in judge(contract, inputs, outputs))

    generator = np.random.default_rng(0)
    for weight in (
        generator.integers(0, 2, allowed.low.shape),
        generator.random(allowed.low.shape),
    ):
        assert mismatches(allowed.low + weight * (allowed.high - allowed.low)) == 0
    assert mismatches(allowed.value * 1.01) > 0


@pytest.mark.parametrize("recipe", ["q4_1.gguf", "fp8_128x128.te", "nvfp4.te"])
def test_the_in_tree_kernels_compose(recipe, in_tree, target):
    options = {"recipe": recipe, "intermediate_dtype": "input"}
    options |= {"tensor_scale": "computed"} if RECIPES[recipe].tensor_scale else {}
    contract, inputs = problem("silu_mul_quantize", **options)
    given = [tensor_from(array).to(target.device) for array in contract.signature.arguments(inputs)]
    assert_matches(contract.name, given, in_tree(contract.name, **options)(*given), **options)


@pytest.mark.parametrize(
    ("op", "options", "message"),
    [
        ("rmsnorm_quantize", {"recipe": "mxfp4.flor"}, "mxfp4.floor"),
        ("rmsnorm_quantize", {"experts": True}, "one matrix"),
        ("layernorm", {"eps": -1e-5}, "eps is -1e-05"),
        ("layernorm", {"chain": 0}, "chain"),
        ("gelu", {"math": "fast"}, "approx"),
        ("gelu", {"eps": 1e-5}, "option of fused/gelu"),
        ("cast_transpose", {"format": "int8"}, "e4m3fn"),
    ],
)
def test_a_bad_option_is_named(op, options, message):
    with pytest.raises(InputError, match=message):
        get_contract(f"fused/{op}", options)


def test_a_misshapen_argument_is_named(in_tree, target):
    x = torch.ones(4, 7, device=target.device)
    with pytest.raises(InputError, match=r"gamma has shape \[4\], not \[7\]"):
        assert_matches("fused/rmsnorm_plain", (x, x[:, 0]), (x, x[:, 0]))
    with pytest.raises(InputError, match=r"gamma is torch.float32 \[4\]; give torch.float32 \[7\]"):
        in_tree("fused/rmsnorm_plain")(x, x[:, 0])
    with pytest.raises(InputError, match="halves"):
        in_tree("fused/silu_mul_quantize")(x)
