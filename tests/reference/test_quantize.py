from fractions import Fraction

import ml_dtypes
import numpy as np
import oracle
import pytest
from golden import assert_same_bits, golden
from hypothesis import given
from hypothesis import strategies as st

from bitparity import reference as ref
from bitparity.conformance import strategies

MX = {
    "mxfp8_e4m3": "e4m3fn",
    "mxfp8_e5m2": "e5m2",
    "mxfp6_e2m3": "e2m3",
    "mxfp6_e3m2": "e3m2",
    "mxfp4": "e2m1",
}
RULES = ["floor", "ceil", "rceil", "even"]
POWERS = {exponent: Fraction(2) ** exponent for exponent in range(-200, 200)}


def block(*values, size=32, dtype=np.float32):
    return np.pad(np.array(values, dtype), (0, size - len(values)))[None]


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("family", MX)
def test_mx_matches_torchao(family, rule):
    case = golden(f"{family}_{rule}")
    q = ref.quantize(case["x"], f"{family}.{rule}")
    assert_same_bits(q.scales, case["scales"])
    assert_same_bits(q.codes, case["codes"])


@pytest.mark.parametrize("name", ["nvfp4", "nvfp4_global"])
def test_nvfp4_matches_torchao(name):
    case = golden(name)
    q = ref.quantize(case["x"], "nvfp4.torchao", decode_scale=case.get("global_scale"))
    assert_same_bits(q.scales, case["scales"])
    assert_same_bits(q.codes, case["codes"])


def test_computed_tensor_scale_matches_torchao():
    case = golden("nvfp4_global")
    q = ref.quantize(case["x"], "nvfp4.torchao", tensor_scale="computed")
    assert_same_bits(q.decode_scale, case["global_scale"])
    assert_same_bits(q.codes, case["codes"])


@pytest.mark.parametrize("name", ["to_blocked_130x5", "to_blocked_257x9"])
def test_interleave_matches_torchao(name):
    case = golden(name)
    assert_same_bits(ref.pack(case["x"], "scale_128x4"), case["out"])
    assert_same_bits(ref.unpack(case["out"], "scale_128x4", case["x"].shape), case["x"])


def exact_scale_exponent(amax, element, rule):
    """By search, from each rule's definition."""
    largest = oracle.magnitudes(element)[-3 if element == "mxint8" else -2]

    def floor_log2(value):
        return max(exponent for exponent, power in POWERS.items() if power <= value)

    if rule == "rceil":
        return min(exponent for exponent, power in POWERS.items() if amax <= largest * power)
    if rule == "ceil":
        return min(exponent for exponent, power in POWERS.items() if amax <= power) - floor_log2(
            largest
        )
    if rule == "even":
        step = POWERS[floor_log2(amax) - (6 if element == "mxint8" else oracle.FLOATS[element][1])]
        amax = (amax / step + Fraction(1, 2)) // 1 * step
    return floor_log2(amax) - floor_log2(largest)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize(
    ("family", "element"), [("mxfp4", "e2m1"), ("mxfp8_e5m2", "e5m2"), ("mxint8", "mxint8")]
)
@given(
    exponent=st.integers(-149, 127) | st.sampled_from([-128, -127, -126, -125, -112, 127]),
    mantissa=st.sampled_from([1, 1.5, 1.75, 1.875, 127 / 64, 255 / 128]),
    ulps=st.integers(-1, 1),
    rounding=st.sampled_from(["nearest_even", "up", "toward_zero"]),
)
def test_mx_is_exact_at_every_scale(family, element, rule, exponent, mantissa, ulps, rounding):
    amax = (
        (np.float32(mantissa * 2.0**exponent).view(np.int32) + np.int32(ulps))
        .clip(1)
        .view(np.float32)
    )
    x = block(amax, -amax / 3, amax / 16, 1e-45, -1e-45, -0.0)
    q = ref.quantize(x, ref.recipe(f"{family}.{rule}", rounding=rounding))
    wanted = min(max(exact_scale_exponent(Fraction(float(amax)), element, rule), -127), 127)
    assert q.scales.item() == wanted + 127
    located = oracle.Located(element, [abs(value) * 2.0**-wanted for value in x[0].tolist()])
    assert q.codes[0].tolist() == located.codes(np.signbit(x[0]), rounding, "saturate").tolist()


@pytest.mark.parametrize(
    ("recipe", "value", "scale"),
    [
        ("mxfp8_e4m3.rceil", 1.7500001, 120),
        ("mxfp4.floor", 7.9999995, 127),
        ("mxfp4.floor", 2.0**-126, 0),
        ("mxfp4.floor", 2.98e38, 252),
        ("mxfp4.rceil", 6144.0005, 138),
        ("mxfp4.floor", np.nan, 255),
        ("mxfp4.floor", -np.inf, 255),
        ("mxfp4.floor", 0.0, 0),
    ],
)
def test_scales_that_libraries_get_wrong(recipe, value, scale):
    assert ref.quantize(block(value), recipe).scales.item() == scale


@pytest.mark.parametrize(
    ("recipe", "value"), [("mxfp8_e4m3.floor", 2.0**-120), ("mxfp8_e4m3.rceil", 2.0**-119)]
)
def test_the_lowest_scale_loses_nothing(recipe, value):
    assert_same_bits(ref.dequantize(ref.quantize(block(value), recipe)), block(value))


def test_float64_is_rounded_once():
    x = block(4.0, 2.5 + 2**-40, 1e-320, dtype=np.float64)
    assert ref.quantize(x, "mxfp4.floor").codes[0, :3].tolist() == [6, 5, 0]
    assert ref.quantize(block(8 - 2**-40, dtype=np.float64), "mxfp4.floor").scales.item() == 127
    assert (
        ref.quantize(
            block(2.0**100, 5e-324, dtype=np.float64), ref.recipe("mxfp4.floor", rounding="up")
        ).codes[0, 1]
        == 1
    )


@pytest.mark.parametrize("x", [block(size=16), block(1e-36, size=16)])
def test_nvfp4_keeps_zeros_where_torchao_does_not(x):
    values = ref.dequantize(ref.quantize(x, "nvfp4.torchao", tensor_scale="computed"))
    np.testing.assert_allclose(values, x, rtol=1e-4, atol=0)


def test_transformer_engine_edge_rules():
    x = np.concatenate(
        [block(1e-5, -1e-5, size=16), block(np.nan, 6, size=16), block(np.inf, 1, size=16)], axis=1
    )
    q = ref.quantize(x, "nvfp4.te", encode_scale=1.0)
    assert q.scales.tolist() == [[0x00, 0x38, 0x7E]]
    assert q.codes.reshape(3, 16)[:, :3].tolist() == [[7, 15, 0], [7, 7, 0], [7, 0, 0]]
    assert ref.quantize(x, "nvfp4.te", tensor_scale="computed").encode_scale == 1
    assert ref.quantize(block(size=16), "nvfp4.te", tensor_scale="computed").encode_scale == 1


def test_transformer_engine_decodes_with_the_tensor_amax():
    q = ref.quantize(block(3.7, -1.1, size=16), "nvfp4.te", tensor_scale="computed")
    step = np.float32(448) * np.float32(3.7) * np.float32(1 / 2688)
    assert_same_bits(ref.dequantize(q), block(6 * step, -2 * step, size=16))


@given(strategies.blocks("nvfp4.te", experts=True, max_rows=5))
def test_each_expert_is_quantised_alone(x):
    together = ref.quantize(x, "nvfp4.te", tensor_scale="computed")
    for expert, matrix in enumerate(x):
        alone = ref.quantize(matrix, "nvfp4.te", encode_scale=together.encode_scale[expert])
        assert_same_bits(alone.codes, together.codes[expert])
        assert_same_bits(alone.scales, together.scales[expert])


@given(strategies.blocks("mxfp6_e3m2.rceil", dtype="bfloat16", max_rows=5))
def test_blocks_along_another_axis_are_those_of_the_transpose(x):
    by_rows = ref.quantize(x, "mxfp6_e3m2.rceil")
    by_columns = ref.quantize(x.T, ref.recipe("mxfp6_e3m2.rceil", axis=0))
    assert_same_bits(by_columns.scales.T, by_rows.scales)
    assert_same_bits(ref.dequantize(by_columns).T, ref.dequantize(by_rows))


@pytest.mark.parametrize("shape", [(0, 32), (3, 0), (0, 2, 64), (64,), (2, 3, 2, 32)])
@pytest.mark.parametrize("recipe", ["mxfp4.even", "nvfp4.trtllm"])
def test_takes_any_rank_and_empty_arrays(recipe, shape):
    x = np.broadcast_to(ml_dtypes.bfloat16(-6), shape)
    q = ref.quantize(x, recipe)
    assert q.scales.shape == (*shape[:-1], shape[-1] // ref.recipe(recipe).block)
    assert_same_bits(ref.dequantize(q), x.astype(np.float32))


def test_scaled_cast_takes_amax_before_scaling_and_ignores_nan():
    codes, amax, scale_inv = ref.scaled_cast(np.array([1.0, np.nan, -300], np.float16), 3.0, 7.0)
    assert codes.tolist() == [0x44, 0x7F, 0xFE]
    assert (amax, scale_inv) == (300, np.float32(1) / np.float32(3))
    assert ref.scaled_cast(np.zeros(0, np.float32), 1.0, 7.0)[1] == 7


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: ref.quantize(block(), "mxfp4.flor"),
            "unknown recipe 'mxfp4.flor'. Did you mean 'mxfp4.floor'",
        ),
        (
            lambda: ref.quantize(block(size=33), "mxfp4.floor"),
            r"x has shape \(1, 33\).*block of 32; pad it to 64",
        ),
        (lambda: ref.quantize(np.float32(1), "mxfp4.floor"), "needs at least 1 dimension"),
        (lambda: ref.quantize(block(dtype=np.int32), "mxfp4.floor"), "x has dtype int32"),
        (lambda: ref.quantize(block(dtype=np.float64), "nvfp4.te"), "x has dtype float64.*astype"),
        (
            lambda: ref.quantize(block(), "nvfp4.te", decode_scale=2),
            "decode_scale is given, but nvfp4.te takes encode_scale",
        ),
        (
            lambda: ref.quantize(block(), "mxfp4.floor", encode_scale=2),
            "takes no tensor-wide scale",
        ),
        (lambda: ref.quantize(block(), "nvfp4.te", encode_scale=0), "encode_scale is 0.0"),
        (
            lambda: ref.quantize(block(), "nvfp4.te", encode_scale=[1, 2]),
            r"encode_scale has shape \(2,\)",
        ),
        (lambda: ref.recipe("mxfp4.floor", roundng="up"), "Did you mean 'rounding'"),
        (lambda: ref.recipe("mxfp4.floor", scale_rule="flor"), "Did you mean 'floor'"),
        (lambda: ref.recipe("mxfp4.floor", scale_rule="__import__('os')"), "unknown function"),
        (lambda: ref.recipe("mxfp4.floor", block=0), "block is 0"),
        (lambda: ref.dequantize(block()), "pass a Quantized"),
        (lambda: ref.pack([[16, 1]], "nibbles"), r"array\[0, 0\] is 16, out of range"),
        (lambda: ref.pack([[1, 2, 3]], "nibbles"), r"shape \(1, 3\)"),
        (lambda: ref.pack([1, 2], "scale_128x4"), r"shape \(2,\)"),
        (lambda: ref.unpack(np.zeros(511, np.uint8), "scale_128x4", (1, 1)), "511.*512"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ref.InputError, match=message):
        call()
