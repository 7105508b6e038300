"""Zero points, integer blocks, 4-bit weights beside wider activations, and experts."""

import numpy as np
import pytest
import torch

from bitparity.conformance import assert_matches, check
from bitparity.conformance.judging.judge import correct_outputs, judge
from bitparity.conformance.ops.catalogue import get_contract
from bitparity.reference import InputError
from zoo.gemm_faults import GROUPED, ZERO_POINTS
from zoo.gemm_parts import E2M1, INT4, BlockScaled, FourBitWeights, Grouped, WeightOnly, ZeroPoints

FLOAT16 = np.dtype(np.float16)


def weight_only_experts(x, weight, scales, rows):
    y = x.new_zeros(*x.shape[:2], weight.shape[2])
    for expert, count in enumerate(rows.tolist()):
        y[expert, :count] = WeightOnly()(x[expert, :count], weight[expert], scales[expert])
    return y


@pytest.mark.parametrize(
    ("contract", "kernel", "options"),
    [
        ("int8", ZeroPoints(), ZERO_POINTS),
        ("int8", ZeroPoints(sum_type=torch.float32), ZERO_POINTS | {"accumulation": "float32"}),
        ("block_scaled", BlockScaled(), {"recipe": "int8_1x128", "accumulation": "exact"}),
        ("block_scaled", FourBitWeights(INT4).w4a8, {"recipe": "fp8_row"}),
        ("block_scaled", FourBitWeights(E2M1).w4a16, {"recipe": "bf16"}),
        ("block_scaled", FourBitWeights(E2M1).w4a16, {"recipe": "fp16", "b_recipe": "nvfp4"}),
        ("fp8", Grouped().forward, GROUPED),
        ("fp8", Grouped().weight_gradient, GROUPED | {"form": "NT"}),
        (
            "weight_only",
            weight_only_experts,
            {"layout": "row_major", "experts": True, "dtypes": ["float16"]},
        ),
    ],
)
def test_a_torch_version_passes(contract, kernel, options):
    verdict = check(kernel, f"gemm/{contract}", only=["tiny", "shapes"], **options)
    assert verdict.passed, str(verdict)


def test_a_lowest_scale_that_is_shifted_into_zero_is_named():
    def kernel(a, b, b_scale):
        shifted = (b_scale.view(torch.uint8).int() << 23).view(torch.float32)
        return FourBitWeights(E2M1).w4a16(a, b, shifted)

    (result,) = check(kernel, "gemm/block_scaled", recipe="bf16", only="tiny").results
    assert result.pin == "lowest-scale-zeroes"


NVFP4_WEIGHTS = {"recipe": "bf16", "b_recipe": "nvfp4"}


def test_a_loader_that_keeps_only_15_binades_of_scales_is_named():
    def kernel(a, b, b_scale, decode_scale):
        scales = b_scale.float()
        kept = scales * (scales * 448 >= 2**-6 * scales.max())
        return FourBitWeights(E2M1).w4a16(a, b, kept, decode_scale)

    (result,) = check(kernel, "gemm/block_scaled", only="tiny", **NVFP4_WEIGHTS).results
    assert result.pin == "subnormal-scale-zeroes"


@pytest.mark.parametrize("least_scale", [0, 2**-6])
def test_sums_that_are_held_too_small_are_named(least_scale):
    """With a second fault, outputs that became zero must not pass for shifted or for missing K."""

    def kernel(a, b, b_scale, decode_scale):
        scales = b_scale.float() * (b_scale.float() >= least_scale)
        sums = FourBitWeights(E2M1 * 2.0**-111).w4a16(a, b, scales)
        return (sums * (decode_scale * 2.0**111)).bfloat16()

    only = {"only": "exhaustive", "profile": "standard", "out_dtype": "bfloat16"}
    (result,) = check(kernel, "gemm/block_scaled", **only, **NVFP4_WEIGHTS).results
    assert result.pin == "sums-underflow"


def test_zero_points_come_off_exactly():
    a, b = np.full((1, 4096), 127, np.int8), np.full((16, 4096), -127, np.int8)
    a[0, 0] = 126
    given, options = (a, b, np.int32(-128), np.int32(2)), {"out_dtype": "int32"}
    options |= {"a_zero_point": "tensor", "b_zero_point": "tensor"}
    d = np.full((1, 16), (255 * 4096 - 1) * -129, np.int32)
    assert_matches("gemm/int8", given, d, **options)
    with pytest.raises(AssertionError, match="16 of 16 elements of d differ"):
        assert_matches("gemm/int8", given, d + 1, **options)


@pytest.mark.parametrize("experts", [True, "contiguous"])
@pytest.mark.parametrize(
    "options",
    [
        {"bias": True, "activation": "gelu", "out_dtype": "e4m3fn"},
        {"a_format": "bf16", "form": "NT", "gradient": True, "bias": True},
        {"a_format": "fp16", "gradient": True, "bias": True, "activation": "gelu"},
    ],
)
def test_each_expert_has_every_output_of_one_product(experts, options):
    contract, alone = (get_contract("gemm/fp8", options | {"experts": e}) for e in (experts, False))
    inputs = contract.ordinary((3, 16, 16, 32), FLOAT16)
    answer = correct_outputs(contract, inputs)
    assert not any(each.mismatches for each in judge(contract, inputs, answer))
    for name, last in correct_outputs(alone, contract.signature.one(inputs, 2)).items():
        assert answer[name].tobytes().endswith(last.tobytes())
        spoilt = answer[name].copy()
        spoilt.reshape(-1)[-1] = 77
        assert judge(contract, inputs, {name: spoilt})[0].mismatches == 1, name


def test_contiguous_experts_keep_a_declared_multiple():
    contract = get_contract("gemm/fp8", GROUPED).specialize("cpu", {"multiple_of": (8, 16, 16)})
    assert contract.ordinary((5, 24, 16, 16), FLOAT16)["rows"].tolist() == [24, 0, 24, 8, 0]


X, WEIGHTS = torch.ones(4, 16).bfloat16(), torch.ones(2, 16, 16).bfloat16()


@pytest.mark.parametrize(
    ("experts", "given", "message"),
    [
        ("contiguous", (X, WEIGHTS, [3, 2]), "integers that rise to its number of rows"),
        ("contiguous", (X, WEIGHTS, [1, 2, 4]), "without a first axis of 3 experts"),
        (True, (X, WEIGHTS, [1, 2]), r"a has shape \[4, 16\], without a first axis"),
        (True, (X.view(2, 2, 16), WEIGHTS, [1, 3]), "not whole numbers from 0 to 2"),
    ],
)
def test_experts_that_do_not_fit_are_refused(experts, given, message):
    inputs = *given[:2], torch.tensor(given[2])
    with pytest.raises(InputError, match=message):
        assert_matches("gemm/fp8", inputs, X.float(), a_format="bf16", experts=experts)


@pytest.mark.parametrize(
    ("contract", "options", "message"),
    [
        ("fp8", {"a_zero_point": "row"}, "unknown option"),
        ("block_scaled", {"recipe": "fp8_row", "b_recipe": "fp8_row"}, "b needs blocks"),
        ("block_scaled", {"recipe": "int8_row", "b_recipe": "mxfp4"}, "int8 times e2m1"),
        ("block_scaled", {"block": 24}, "a multiple of 16"),
    ],
)
def test_options_that_mean_nothing_are_refused(contract, options, message):
    with pytest.raises(InputError, match=message):
        get_contract(f"gemm/{contract}", options)
