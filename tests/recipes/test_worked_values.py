"""Values worked out from the libraries' sources, above all for those that cannot run here."""

import ml_dtypes
import numpy as np
import pytest

from bitparity import reference as ref
from bitparity.reference.recipes.hadamard import transformed, with_exact_sums

NAN, INF, F32 = np.nan, np.inf, np.float32


def first_block(name, values, dtype=np.float32, **keywords):
    """The leading codes and the scale of a block that is `values` and then zeros."""
    recipe = ref.recipe(name)
    down = recipe.axis == 0
    x = np.zeros((128, 256), dtype)
    (x.T if down else x)[0, : len(values)] = values
    q = ref.quantize(x, recipe, **keywords)
    return (q.codes.T if down else q.codes)[0, : len(values)].tolist(), q.scales[0, 0], q


@pytest.mark.parametrize(
    ("name", "values", "codes", "scale"),
    [
        # A zero block.
        ("nvfp4.vllm", [0, -0.0], [0, 8], 0x00),
        ("nvfp4.modelopt", [0, -0.0], [0, 0], 0x38),
        ("nvfp4.ct", [0, -0.0], [0, 0], 0x20),
        ("fp8_tensor.te", [0], [0], 1),
        ("fp8_tensor.vllm", [0], [0x7E], 0),
        ("fp8_tensor.vllm@0.36", [0, -0.0], [0, 0x80], 0),
        ("fp8_row.vllm", [0], [0], F32(1) / F32(448 * 512)),
        ("fp8_1x128.vllm_fused", [0], [0], F32(1) / F32(448 * 512)),
        ("int8_row.vllm_fused", [0], [0], 2.0**-23),
        ("nvfp4.modelopt@0.49", [0], [0], 0x38),
        ("fp8_tensor.torchao_training", [0], [0], F32(4.48e14)),
        ("fp8_1x128_ue8m0.deepgemm", [0], [0], 105),
        ("fp8_1x128_ue8m0.vllm", [0], [0], 94),
        ("fp8_1x128_ue8m0.sglang", [0], [0], 85),
        ("int8_row.vllm", [0], [0], 0),
        ("nf4.bnb", [0], [0], 0),
        ("nf4.bnb_cpu", [0], [7], 0),
        ("int4.gptq", [0], [7], F32(2) / F32(15)),
        # NaN and inf.
        ("fp8_row.vllm", [NAN, 448], [0x7E, 0x7E], 1),
        ("fp8_1x128.vllm", [NAN, 448], [0xFE, 0x7E], 1),
        ("fp8_row.sglang", [NAN, 448], [0x7E, 0x7E], 1),
        ("int8_1x128.vllm", [NAN, 127], [-128, 127], 1),
        ("fp8_1x128_ue8m0.deepgemm", [NAN, 1], [0x7F, 0], 254),
        ("fp8_1x128.vllm_triton", [NAN, -448], [0x7E, 0xFE], 1),
        ("fp8_fnuz_row.vllm", [NAN, 224], [0x7E, 0x7E], 1),
        ("fp8_1x128.vllm@0.36", [INF, 2], [0xFE, 0], INF),
        ("fp8_1x128_ue8m0.vllm", [INF], [0xFE], 255),
        ("fp8_1x128_ue8m0.sglang", [INF], [0xFE], 255),
        ("fp8_tensor.te", [INF, 2], [0x7E, 0x40], 1),
        ("mxfp8_e4m3.te", [INF, 1], [0x7E, 0], 254),
        ("mxfp8_e4m3.te", [NAN, 448], [0x7F, 0x7E], 127),
        ("mxfp4.triton", [INF], [0], 255),
        # Ordinary values, ties and limits.
        ("nvfp4.vllm", [5, -2.5, 1, 0.2], [7, 0xD, 2, 0], 0x35),
        ("nvfp4.vllm", [2.0**-9, 0], [0, 0], 0x00),
        ("int4.ft", [1, -1, 0.5, 0.3125, -0.3125], [7, -8, 4, 3, -3], 0.125),
        ("int8_row.vllm", [127, 2.5, -2.5, 2.9], [127, 2, -2, 3], 1),
        ("int8_row.vllm_triton", [127, 2.5, -2.5, 2.9], [127, 3, -3, 3], 1),
        ("int8_1x128.vllm", [127, 2.5, -2.5, 2.9], [127, 2, -2, 2], 1),
        ("fp8_fnuz_row.vllm", [448, -448], [0x7E, 0xFE], 2),
        ("fp8_1x128.te", [3], [0x7C], 2.0**-7),
        ("fp8_128x1.te", [3.5, 3.75], [0x76, 0x77], 2.0**-6),
        ("fp8_1x128.deepgemm", [1e-5], [0x63], F32(1e-4) / F32(448)),
        ("mxfp8_e4m3.ct", [448], [0x76], 128),
        ("mxfp4.triton", [6 * 2.0**-127], [5], 1),
        ("mxfp8_e4m3.trtllm", [2.0**-120, 0], [0x70, 0], 0),
        ("int4.gptq", [12, -3, 0.5, 1.5], [15, 0, 3, 5], 1),
        ("int4_symmetric.gptq", [7.5, -7.5], [15, 0], 1),
        ("int4_symmetric.gptq", [7.5, 3], [15, 11], 1),
        ("int8_1x128.flashinfer", [127, 2.5, -2.5, -2.6], [127, 3, -2, -3], 1),
        ("nvfp4.flashinfer_kv", [5, -2.5, 1, 0.2], [7, 0xD, 2, 0], 0x35),
        ("mxfp4.deepgemm", [6.5, -2.5, -0.1], [5, 0xA, 0], 128),
        ("fp8_tensor.te_pow2", [3], [0x7C], 2.0**-7),
        ("fp8_1x128.te_fp32", [3], [0x7E], 1 / (F32(448) / F32(3))),
        ("fp8_e5m2_1x128.te", [3], [0x7A], 2.0**-14),
        # Where versions and builds part.
        ("fp8_1x128.vllm", [83, -0.97265625], [0x7E, 0xCA], F32(83) / F32(448)),
        ("fp8_1x128.vllm@0.36", [83, -0.97265625], [0x7E, 0xCB], F32(83) / F32(448)),
        ("int8_1x128.vllm", [-1.21875], [-127], F32(1.21875) / F32(127)),
        ("int8_1x128.vllm@0.36", [-1.21875], [-126], F32(1.21875) / F32(127)),
        ("fp8_1x128.sglang", [23, 17.25], [0x7E, 0x7A], F32(23) * F32(1 / 448)),
        ("fp8_1x128.sglang_fast", [23, 17.25], [0x7E, 0x7B], F32(23) * F32(1 / 448)),
        ("fp8_row.sglang", [1.640625], [0x7E], float.fromhex("0x1.ep-9")),
        ("fp8_row.sglang_fast", [1.640625], [0x7E], float.fromhex("0x1.e00002p-9")),
        ("int8_row.vllm_triton", [9], [127], float.fromhex("0x1.224488p-4")),
        ("nvfp4.modelopt", [2.0**-8], [7], 0),
        ("nvfp4.modelopt@0.49", [2.0**-8], [4], 1),
        ("fp8_1x128_ue8m0.vllm", [448.00003 * 2**10], [0x76], 138),
        ("fp8_1x128_ue8m0.vllm_log2", [448.00003 * 2**10], [0x7E], 137),
        # Fast math flushes a subnormal input and scale, but a recipe keeps what rcp would lose.
        ("fp8_row.sglang", [448 * 2.0**-126, 2.0**-127], [0x7E, 0x30], 2.0**-126),
        ("fp8_row.sglang_fast", [448 * 2.0**-126, 2.0**-127], [0x7E, 0], 2.0**-126),
        ("fp8_row.sglang_fast", [2.0**-120], [0], 0),
        ("fp8_1x128.sglang_fast", [2.0**127], [0x7E], F32(2.0**127) * F32(1 / 448)),
        ("int8_row.vllm_triton", [2.0**127], [127], F32(2.0**127) * F32(1 / 127)),
        ("int4.awq", [12, -3, 0.5, 1.5], [15, 0, 3, 5], 1),
        ("fp4.bnb", [1, -1, 0.583333, -0.583333, 0.5833331, -1e-3], [3, 11, 5, 13, 2, 8], 1),
    ],
)
def test_block(name, values, codes, scale):
    assert first_block(name, values)[:2] == (codes, scale)


def test_scales_that_depend_on_the_dtype():
    assert first_block("fp8_row.torchao", [3], ml_dtypes.bfloat16)[1] == 0.006683349609375
    assert first_block("int8.ft", [2.0**-20], np.float16)[:2] == ([127], 0)
    assert first_block("fp8_1x128.te", [2.0**-130], ml_dtypes.bfloat16)[1] == 2.0**-127


@pytest.mark.parametrize(
    ("dtype", "code"), [(ml_dtypes.bfloat16, 0x7F), (np.float16, 0x7E), (np.float32, 0x7E)]
)
@pytest.mark.parametrize("name", ["fp8_1x128.sglang@1.0", "fp8_1x128_ue8m0.sglang@1.0"])
def test_sglang_keeps_nan_only_in_bfloat16(name, dtype, code):
    assert first_block(name, [NAN, 448], dtype)[0] == [code, 0x7E]


@pytest.mark.parametrize(
    ("changes", "values", "codes", "scale"),
    [
        ({"amax_min": 448}, [1], [0x38], 1),
        ({"scale_min": 0}, [448 * 2.0**-40], [0x7E], 2.0**-40),
        ({"nan_becomes": "nan"}, [NAN, 448], [0x7F, 0x7E], 1),
        ({"nan_becomes": "lowest"}, [NAN, 448], [0xFE, 0x7E], 1),
        ({"nan_becomes": "zero"}, [NAN, -448], [0, 0xFE], 1),
        ({"nonfinite": "propagate", "amax_min": 1}, [NAN, 448], [0x7E, 0x7E], NAN),
    ],
)
def test_the_floor_and_the_nan_rule_are_options(changes, values, codes, scale):
    np.testing.assert_equal(
        first_block(ref.recipe("fp8_row.vllm", **changes), values)[:2], (codes, scale)
    )


def test_div_full_flushes_neither_a_huge_nor_a_subnormal_divisor():
    recipe = ref.recipe("fp8_row.vllm", scale_rule="div_full(amax, amax)")
    x = np.array([[2.0**127], [2.0**-140]], F32)
    assert ref.quantize(x, recipe).scales.tolist() == [[1], [1]]


def test_zero_points():
    assert first_block("int4.gptq", [12, -3])[2].zero_points[0, 0] == 3
    assert first_block("int4_symmetric.gptq", [12, -3])[2].zero_points[0, 0] == 8
    q = ref.quantize(np.array([[1000, 1255, 1100]], np.float32), "int8_asymmetric_row.vllm")
    assert (q.codes.tolist(), q.zero_points.tolist()) == ([[-128, 127, -28]], [[-1128]])
    assert ref.dequantize(q).tolist() == [[1000, 1255, 1100]]


def test_a_static_scale_is_given_and_decodes():
    codes, _, q = first_block("fp8_static.vllm", [1, 1000, NAN], decode_scale=0.5)
    assert codes == [0x40, 0x7E, 0x7E]
    assert ref.dequantize(q)[0, :2].tolist() == [1, 224]


@pytest.mark.parametrize(
    ("name", "grid"),
    [
        ("fp8_128x128.te", (2, 3)),
        ("fp8_128x1.te", (2, 300)),
        ("fp8_1x128.deepgemm", (130, 3)),
        ("fp8_tensor.te", (1, 1)),
    ],
)
def test_a_ragged_edge_is_quantised_as_if_padded_with_zeros(name, grid):
    x = np.random.default_rng(0).standard_normal((130, 300), np.float32)
    q, padded = ref.quantize(x, name), ref.quantize(np.pad(x, ((0, 126), (0, 84))), name)
    assert q.scales.shape == grid
    np.testing.assert_array_equal(q.scales, padded.scales[: grid[0], : grid[1]])
    np.testing.assert_array_equal(q.codes, padded.codes[:130, :300])


def test_hadamard_is_sylvesters_matrix_after_the_signs():
    sylvester = np.ones((1, 1))
    for _ in range(4):
        sylvester = np.kron([[1, 1], [1, -1]], sylvester)
    signs = np.array([1, 1, 1, -1, 1, -1, -1, -1, -1, -1, -1, 1, -1, 1, -1, -1])
    x = np.random.default_rng(0).integers(-8, 8, (4, 16)).astype(np.float32)
    rotated = (x * signs @ sylvester / 4).astype(np.float32)
    q = ref.quantize(x, "nvfp4_hadamard.te", tensor_scale="computed")
    plain = ref.quantize(rotated, "nvfp4.te", tensor_scale="computed")
    assert q.tensor_amax == np.abs(rotated).max()
    np.testing.assert_array_equal(q.codes, plain.codes)
    np.testing.assert_array_equal(q.scales, plain.scales)


def test_a_contracts_hadamard_inputs_sum_exactly_in_float32():
    generator = np.random.default_rng(0)
    spread = generator.standard_normal((4096, 16)) * 2.0 ** generator.integers(-20, 20, (4096, 16))
    x = spread.astype(np.float32)

    def is_exact(values):
        return (values.cumsum(axis=1) == values.astype(np.float64).cumsum(axis=1)).all()

    assert not is_exact(x)
    assert is_exact(with_exact_sums(x))
    assert is_exact(np.abs(with_exact_sums(x))[:, ::-1])
    assert transformed(x, ref.recipe("nvfp4.te")) is x


def test_stochastic_rounding_turns_where_the_bits_fill_the_step():
    x = np.zeros((1, 16), np.float32)
    x[0, :5] = 6, 4.5, 4.5, -0.125, -0.125
    bits = np.zeros(x.shape, np.uint8)
    bits[0, :5] = 255, 191, 192, 191, 192
    q = ref.quantize(x, "nvfp4_stochastic.te", random_bits=bits)
    assert q.codes[0, :5].tolist() == [7, 6, 7, 8, 9]


def test_float32_max_is_the_largest_finite_value():
    recipe = ref.recipe("fp8_row.vllm", scale_rule="min(inf, float32_max)")
    assert ref.quantize(np.ones((1, 1), F32), recipe).scales.view(np.uint32) == 0x7F7FFFFF


def test_an_asymmetric_range_past_float32_still_has_fifteen_steps():
    codes, scale, _ = first_block("int4_asymmetric.ct", [15 * 2.0**124, -15 * 2.0**123])
    assert (codes, scale) == ([7, -8], 3 * 2.0**123)


def test_a_name_that_is_taken_is_not_registered_again():
    floor = ref.recipe("mxfp4.floor")
    assert ref.register_recipe(floor) is floor
    with pytest.raises(ref.InputError, match="already named"):
        ref.register_recipe(ref.recipe(floor, rounding="up"))
    assert ref.recipe("mxfp4.floor") is floor


@pytest.mark.parametrize(
    ("statistic", "zeros", "is_negative"),
    [
        ("lowest", [[0.0, -0.0, 1], [-0.0, 0.0, 1], [0.0, 0.0, 1]], [True, True, False]),
        ("highest", [[0.0, -0.0, -1], [-0.0, 0.0, -1], [-0.0, -0.0, -1]], [False, False, True]),
    ],
)
def test_negative_zero_is_the_lower_zero(statistic, zeros, is_negative):
    recipe = ref.recipe("fp8_row.vllm", scale_rule=statistic, scale_min=0)
    assert (
        np.signbit(ref.quantize(np.array(zeros, F32), recipe).scales[:, 0]).tolist() == is_negative
    )


def test_vllms_zero_points_are_whole_numbers_under_nan_and_inf():
    x = np.float32([[np.nan, np.nan], [-np.inf, 1], [np.inf, 1], [np.inf, np.inf]])
    q = ref.quantize(x, "int8_asymmetric_row.vllm")
    assert q.scales[:, 0].tolist() == [-np.inf, np.inf, np.inf, np.inf]
    assert q.zero_points[:, 0].tolist() == [-128, 0, -128, -128]
