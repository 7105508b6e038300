from fractions import Fraction
from functools import cache

import gfloat
import gfloat.formats
import ml_dtypes
import numpy as np
import oracle
import pytest
import torch
from golden import assert_same_bits
from packaging.version import Version

from bitparity import reference as ref
from bitparity.reference.formats.table import DETERMINISTIC_ROUNDINGS, FORMATS

DTYPES = [np.float64, np.float32, np.float16, ml_dtypes.bfloat16]
ML_DTYPES = [name for name in oracle.FLOATS if name != "fp16"]


def overflows(name):
    return ["saturate"] if FORMATS[name].nan_code is None else ["saturate", "nonfinite"]


@cache
def hard_magnitudes(name, dtype):
    """Every value and midpoint of the format, and their neighbours in `dtype`."""
    grid = np.array([float(value) for value in oracle.magnitudes(name)])
    info = ml_dtypes.finfo(dtype)
    points = np.concatenate([grid, (grid[1:] + grid[:-1]) / 2, [0, float(info.max), 2 * grid[-1]]])
    centres = points[points <= float(info.max)].astype(dtype)
    unsigned = f"u{centres.itemsize}"
    below, above = np.maximum(centres.view(unsigned), 1) - 1, centres.view(unsigned) + 1
    values = np.unique(np.concatenate([below, centres.view(unsigned), above])).view(dtype)
    return values[np.isfinite(values)]


@pytest.mark.sampled(every=3)
@pytest.mark.parametrize("name", oracle.NAMES)
def test_every_code_midpoint_and_neighbour_rounds_as_in_exact_arithmetic(name):
    inputs = [hard_magnitudes(name, dtype) for dtype in DTYPES]
    distinct = np.unique(np.concatenate([x.astype(np.float64) for x in inputs]))
    places = [np.searchsorted(distinct, x.astype(np.float64)) for x in inputs]
    located = oracle.Located(name, distinct.tolist())
    for rounding in DETERMINISTIC_ROUNDINGS:
        for overflow in overflows(name):
            for negative in (False, True):
                expected = located.codes(negative, rounding, overflow)
                for x, place in zip(inputs, places, strict=True):
                    codes = ref.encode(
                        -x if negative else x, name, rounding=rounding, overflow=overflow
                    )
                    np.testing.assert_array_equal(
                        codes, expected[place], f"{rounding} {overflow} {x.dtype}"
                    )


@pytest.mark.parametrize("name", oracle.NAMES)
def test_every_finite_code_decodes_to_its_rational(name):
    grid = oracle.magnitudes(name)[: FORMATS[name].max_code + 1]
    values = ref.decode(np.arange(len(grid)), name)
    assert values.dtype == np.float32
    assert [Fraction(value) for value in values.tolist()] == grid


@pytest.mark.parametrize("width", [1, 8, 13, 32])
@pytest.mark.parametrize("name", ["e4m3fn", "e5m2fnuz", "e2m1", "e8m0", "fp16", "int4"])
def test_stochastic_rounding_follows_the_given_bits(name, width):
    generator = np.random.default_rng(width)
    x = generator.choice(hard_magnitudes(name, np.float32), 600) * generator.choice(
        [1, -1, 0.7], 600
    ).astype("f")
    bits = generator.choice(
        [0, 1, 2 ** (width - 1) - 1, 2 ** (width - 1), 2**width - 1, 2**width // 3], 600
    )
    expected = oracle.Located(name, np.abs(x).tolist()).codes(
        np.signbit(x), "stochastic", "saturate", [Fraction(r, 2**width) for r in bits.tolist()]
    )
    codes = ref.encode(
        x, name, rounding="stochastic", overflow="saturate", random_bits=bits, random_width=width
    )
    np.testing.assert_array_equal(codes, expected)


def test_stochastic_rounding_is_unbiased_over_all_bits():
    every_byte = np.arange(256, dtype=np.uint8)
    codes = ref.encode(np.full(256, -2.25), "e2m1", rounding="stochastic", random_bits=every_byte)
    assert ref.decode(codes, "e2m1").mean() == -2.25


@pytest.mark.parametrize("name", [*ML_DTYPES, "fp16"])
def test_agrees_with_ml_dtypes_on_every_class_of_float32(name):
    format = FORMATS[name]
    x = (np.arange(1 << 20, dtype=np.uint32) << 12).view(np.float32)
    x = x[~np.isnan(x)] if format.nan_code is None else x
    with np.errstate(all="ignore"):
        theirs = x.astype(format.dtype)
    ours = ref.encode(x, name, overflow=overflows(name)[-1])
    assert_same_bits(ours.view(format.dtype), theirs)
    with np.errstate(invalid="ignore"):
        assert_same_bits(ref.decode(theirs, name), theirs.astype(np.float32))


@pytest.mark.parametrize("dtype", DTYPES)
def test_fp32_agrees_with_numpy(dtype):
    x = np.array([0.1, -1 / 3, -0.0, 6e-8, 1 + 2.0**-24, 1 + 3 * 2.0**-24, np.inf]).astype(dtype)
    assert_same_bits(ref.encode(x, "fp32"), x.astype(np.float32).view(np.uint32))


def test_e8m0_agrees_with_ml_dtypes_on_positive_values():
    x = hard_magnitudes("e8m0", np.float32)[1:]
    if Version(ml_dtypes.__version__) < Version("0.7"):
        # Those releases round up whatever lies between the two least values: docs/findings.md.
        x = x[(x <= 2.0**-127) | (x >= 1.5 * 2.0**-127)]
    np.testing.assert_array_equal(
        ref.encode(x, "e8m0"), x.astype(ml_dtypes.float8_e8m0fnu).view(np.uint8)
    )


@pytest.mark.parametrize("name", ["int8", "int4", "uint8", "uint4"])
def test_integers_agree_with_numpy_and_ml_dtypes(name):
    least, most, _ = oracle.INTEGERS[name]
    x = np.arange(-300, 300, 0.25)
    theirs = np.rint(x).clip(least, most).astype(FORMATS[name].dtype)
    np.testing.assert_array_equal(ref.encode(x, name), theirs.astype(int))
    np.testing.assert_array_equal(ref.decode(theirs, name), theirs.astype(np.float32))


@pytest.mark.parametrize(
    ("rounding", "mode"),
    [
        ("nearest_even", gfloat.RoundMode.TiesToEven),
        ("ties_away", gfloat.RoundMode.TiesToAway),
        ("toward_zero", gfloat.RoundMode.TowardZero),
        ("up", gfloat.RoundMode.TowardPositive),
        ("down", gfloat.RoundMode.TowardNegative),
    ],
)
@pytest.mark.parametrize(
    ("name", "theirs"),
    [
        ("e4m3fn", "e4m3"),
        ("e5m2", "e5m2"),
        ("e2m1", "e2m1"),
        ("e2m3", "e2m3"),
        ("e3m2", "e3m2"),
        ("mxint8", "int8"),
    ],
)
def test_agrees_with_gfloat(name, theirs, rounding, mode):
    x = hard_magnitudes(name, np.float32).astype(np.float64)
    # gfloat clamps its two's complement format at -127/64, although it decodes -2.
    x = np.concatenate([x, -x[x <= FORMATS[name].max_value] if name == "mxint8" else -x])
    info = getattr(gfloat.formats, f"format_info_ocp_{theirs}")
    expected = [gfloat.round_float(info, value, mode, sat=True) for value in x.tolist()]
    np.testing.assert_array_equal(
        ref.decode(ref.encode(x, name, rounding=rounding, overflow="saturate"), name), expected
    )


@pytest.mark.parametrize(
    ("name", "overflow", "value", "code"),
    [
        ("e4m3fn", None, 1.0625 + 2**-52, 0x39),
        ("e4m3fn", None, -431.99999999999994, 0xFD),
        ("e4m3fn", None, np.inf, 0x7E),
        ("e4m3fn", "nonfinite", 464.0, 0x7E),
        ("e4m3fn", "nonfinite", 465.0, 0x7F),
        ("e4m3fn", None, -np.nan, 0x7F),
        ("e5m2", None, 61440.0, 0x7C),
        ("e5m2", "saturate", -np.inf, 0xFB),
        ("e4m3fnuz", None, -1e-7, 0x00),
        ("e4m3fnuz", None, np.inf, 0x80),
        ("e2m1", None, -np.nan, 0x7),
        ("e3m2", None, np.nan, 0x1F),
        ("e8m0", None, 3.0, 0x81),
        ("e8m0", None, -3.0, 0x81),
        ("e8m0", None, 0.0, 0x00),
        ("e8m0", None, 1.2 * 2**-127, 0x00),
        ("e8m0", None, np.inf, 0xFF),
        ("e8m0", "saturate", np.inf, 0xFE),
        ("int8", None, np.nan, 0),
        ("int4", None, -np.inf, -8),
    ],
)
def test_edge_rules(name, overflow, value, code):
    assert ref.encode(value, name, overflow=overflow) == code


def test_an_infinity_stays_one_under_every_rounding():
    for rounding in DETERMINISTIC_ROUNDINGS:
        assert ref.encode([np.inf, -np.inf], "e5m2", rounding=rounding).tolist() == [0x7C, 0xFC]


@pytest.mark.parametrize(
    "alias",
    [
        "float8_e5m2",
        "E5M2",
        ml_dtypes.float8_e5m2,
        np.dtype(ml_dtypes.float8_e5m2),
        torch.float8_e5m2,
    ],
)
def test_other_libraries_names_are_accepted(alias):
    assert ref.encode(1.0, alias) == 0x3C


def test_takes_empty_strided_swapped_and_read_only_arrays():
    x = np.linspace(-9, 9, 120, dtype=np.float32).reshape(2, 3, 20)
    x.setflags(write=False)
    expected = ref.encode(x, "e2m3")
    np.testing.assert_array_equal(ref.encode(x.T[::-3], "e2m3"), expected.T[::-3])
    np.testing.assert_array_equal(ref.encode(x.astype(">f4"), "e2m3"), expected)
    assert ref.decode(ref.encode(x[:0], "bf16"), "bf16").shape == (0, 3, 20)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ref.encode([1.0], "e4m3"), "unknown format 'e4m3'. Did you mean 'e4m3fn'"),
        (lambda: ref.encode([1], "e2m1"), "x has dtype int64; convert it"),
        (lambda: ref.encode([1.0], "e2m1", rounding="nearest"), "Did you mean 'nearest_even'"),
        (lambda: ref.encode([1.0], "e2m1", overflow="nonfinite"), "e2m1 has no infinity or NaN"),
        (lambda: ref.encode([1.0], "e2m1", rounding="stochastic"), "pass random_bits"),
        (lambda: ref.encode([], "nf4", rounding="stochastic"), "nf4 has no uniform steps"),
        (lambda: ref.encode([1.0], "e2m1", random_bits=[1]), "random_bits is given"),
        (
            lambda: ref.encode(
                [1.0], "e2m1", rounding="stochastic", random_bits=[4], random_width=2
            ),
            r"random_bits\[0\] is 4",
        ),
        (
            lambda: ref.decode([[3, 16]], "e2m1"),
            r"codes\[0, 1\] is 16, out of range: e2m1 codes run from 0 to 15",
        ),
        (lambda: ref.decode([1.0], "e2m1"), "codes has dtype float64"),
        (lambda: ref.encode([torch.ones(2, requires_grad=True)], "e2m1"), "pass a NumPy array"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ref.InputError, match=message):
        call()
