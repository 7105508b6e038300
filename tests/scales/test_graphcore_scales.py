"""Graphcore's casts and scale rules: PopXL's own test values, for the reference and the kernels."""

import numpy as np
import pytest
import torch
from golden import golden

from bitparity.conformance import check
from bitparity.device.ops import scaling
from bitparity.reference import InputError, graphcore

FORMATS = ("float8_143", "float8_152")
DTYPES = ("float16", "float32")


@pytest.mark.parametrize(
    ("format", "value", "dtypes", "log2_scale", "saturated", "with_nan"),
    [
        ("float8_143", 0.75, DTYPES, 0, 0x3C, 0x3C),
        ("float8_143", 0.75, DTYPES, 1, 0x44, 0x44),
        ("float8_143", 250, DTYPES, 0, 0x7F, 0x80),
        ("float8_152", 0.25, DTYPES, 0, 0x38, 0x38),
        ("float8_152", 0.25, DTYPES, -3, 0x2C, 0x2C),
        ("float8_152", 70000, ["float32"], 0, 0x7F, 0x80),
        ("float8_152", np.inf, DTYPES, 0, 0x80, 0x80),
        ("float8_143", -3e38, ["float32"], 31, 0xFF, 0x80),
    ],
)
def test_casts(format, value, dtypes, log2_scale, saturated, with_nan):
    for x in (np.array([value], dtype) for dtype in dtypes):
        for nan, code in ((False, saturated), (True, with_nan)):
            on_device = scaling.graphcore_cast(
                torch.from_numpy(x), format, log2_scale, nan_on_overflow=nan
            )
            assert graphcore.cast(x, format, log2_scale, nan_on_overflow=nan).tolist() == [code]
            assert on_device.tolist() == [code]


def test_both_directions_multiply():
    codes = graphcore.cast(np.array([0.75]), "float8_143", 3)
    assert graphcore.decode(codes, "float8_143", 3).tolist() == [48]
    assert scaling.graphcore_decode(torch.from_numpy(codes), "float8_143", -3).tolist() == [0.75]


def chosen(rule, x):
    """For each format, on both sides."""
    scales = [getattr(graphcore, f"{rule}_scale")(x, format) for format in FORMATS]
    kernel = getattr(scaling, f"{rule}_log2_scale")
    assert [int(kernel(torch.from_numpy(x), format)) for format in FORMATS] == scales
    return scales


@pytest.mark.parametrize("dtype", DTYPES)
def test_chosen_scales(dtype):
    x = np.random.RandomState(0).uniform(-32, -64, 10).astype(dtype)
    assert chosen("amax", x) == [1, 9]
    assert chosen("mse", x) == [-7, -6]
    assert chosen("mse", np.ones(4, dtype)) == [-2, -1]
    assert chosen("mse", np.zeros(4, dtype)) == [0, 0]


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_mse_search_matches_popxls(dtype):
    case = golden(f"mse_{dtype}")
    recorded = np.stack([case[format] for format in FORMATS], axis=1)
    assert [chosen("mse", x) for x in case["x"]] == recorded.tolist()


def test_a_negated_scale_is_named():
    def divides(x, log2_scale):
        return scaling.graphcore_cast(x, "float8_143", -log2_scale)

    failed = [r for r in check(divides, "scale/cast.graphcore", only="values").results if r.failed]
    assert {result.failure.cause.id for result in failed} == {"log2-scale-negated"}


@pytest.mark.parametrize(("rule", "other"), [("amax", "mse"), ("mse", "amax")])
def test_one_rule_fails_the_others_contract(rule, other):
    def kernel(x):
        return getattr(scaling, f"{other}_log2_scale")(x, "float8_143")

    skipped = ["boundaries", "shapes", "strides", "memory"]
    verdict = check(kernel, f"scale/{rule}.graphcore", skip=skipped)
    assert {r.status for r in verdict.results if r.check == "values"} == {"fail"}


def test_bad_arguments():
    with pytest.raises(InputError, match="log2_scale is 32"):
        graphcore.cast(np.ones(1), "float8_143", 32)
    with pytest.raises(InputError, match="float8_152"):
        graphcore.cast(np.ones(1), "e4m3fn")
    with pytest.raises(InputError, match="dtype float64"):
        graphcore.mse_scale(np.ones(1), "float8_143")
