"""A kernel that fails against a function is told the edit, and the line, that give its outputs."""

import re

import pytest
import torch
import torch.nn.functional as F

from bitparity.conformance import assert_matches, check

FP8 = torch.float8_e4m3fn


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).bfloat16()


def norm_to_fp8(x, gamma):
    h = x.float()
    r = torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-3)
    y = h * r * gamma.float()
    scale = y.abs().max(-1, keepdim=True).values / 448
    return (y / scale).clamp(-448, 448).to(FP8), scale


def norm_kernel(x, gamma, how):
    h, gamma = x.float(), gamma.float().roll(-1 if how == "next weight" else 0)
    mean = (h * h).sum(-1, keepdim=True) / (h.shape[-1] - (how == "n - 1"))
    r = 1 / (mean + {"eps": 3.7e-3, "no eps": 0}.get(how, 1e-3)).sqrt()
    r = 1 / (mean.sqrt() + 1e-3) if how == "eps outside" else r
    y = h * ((r.bfloat16() if how == "coarse root" else r) * gamma)
    amax = y[:, : y.shape[1] // 2 if how == "half" else None].abs().amax(-1, keepdim=True)
    scale = amax / (240 if how == "limit" else 448)
    scaled = y * (1 / scale)
    scaled = scaled * (scaled.abs() >= 2**-6) if how == "flush" else scaled
    scaled = scaled.half() if how == "twice" else scaled
    return scaled.clamp(-448, 448).to(FP8), scale


def swiglu(x):
    gate, up = x.chunk(2, -1)
    return F.silu(gate) * up


def lookup(table, rows):
    return (table[rows].float() * 3).round().to(torch.int8)


def cause_of(function, inputs, outputs, **options):
    with pytest.raises(AssertionError) as raised:
        assert_matches(function, inputs, outputs, **options)
    return re.search(r"^(Likely cause|Another convention|Cause): .*", str(raised.value), re.M)[0]


@pytest.mark.parametrize(
    ("how", "what", "line"),
    [
        ("eps", r"`add` has (about )?3.7e-3 in place of 1e-3", "r ="),
        ("no eps", "`add` is left out", "r ="),
        ("n - 1", "`mean` divides by n - 1", "r ="),
        ("eps outside", "1e-3 is added after the root, not under it", "r ="),
        ("coarse root", "the result of `rsqrt` is rounded to bfloat16", "r ="),
        ("limit", "`div` has 240 in place of 448", "scale ="),
        ("half", "`max` leaves out its second half", "scale ="),
        ("twice", "the result of `div` is rounded to float16", "return"),
        ("flush", "the cast has its float8_e4m3fn subnormals flushed to zero", "return"),
    ],
)
def test_the_edit_and_its_line_are_named(how, what, line):
    inputs = normal(32, 256) / 4, normal(256) ** 3
    said = cause_of(norm_to_fp8, inputs, norm_kernel(*inputs, how))
    assert re.search(rf"{what}, at test_causes.py:\d+ `{line}.*explains all", said), said


def test_an_index_that_is_off_by_one():
    inputs = normal(32, 256), normal(256)
    said = cause_of(norm_to_fp8, inputs, norm_kernel(*inputs, "next weight"))
    assert "it reads gamma at the next index along axis 0" in said
    table, rows = normal(40, 64), torch.arange(1, 33)
    assert "rows is off by -1" in cause_of(lookup, (table, rows), lookup(table, rows - 1))


def test_swapped_halves_whichever_roundings_the_kernel_keeps():
    x = normal(16, 256)
    up, gate = x.float().chunk(2, -1)
    said = cause_of(swiglu, x, (F.silu(gate) * up).bfloat16())
    assert "the last axis of x with its halves swapped" in said


def test_another_direction_of_rounding():
    table, rows = normal(40, 64), torch.arange(32)
    tripled = table[rows].float() * 3
    away = (tripled.sign() * (tripled.abs() + 0.5).floor()).to(torch.int8)
    assert "`round` rounds ties away from zero" in cause_of(lookup, (table, rows), away)


def test_a_limit_that_the_function_lacks_is_solved_for():
    x = normal(16, 256) * 4
    gate, up = x.chunk(2, -1)
    said = cause_of(swiglu, x, F.silu(gate) * up.clamp(-7, 7))
    assert "is clamped at a magnitude of 7" in said


def test_a_few_rows_of_a_large_call_show_the_edit_and_all_confirm_it():
    inputs = normal(512, 512) / 4, normal(512)
    said = cause_of(norm_to_fp8, inputs, norm_kernel(*inputs, "limit"))
    assert re.search("`div` has 240 in place of 448.*explains all", said)


@pytest.mark.slow
def test_an_edit_that_fits_only_some_rows_is_not_named():
    inputs = normal(32, 256) / 4, normal(256)
    right, wrong = (norm_kernel(*inputs, how) for how in ("", "limit"))
    rows = torch.tensor([0, 3, 4, 9, 10, 11, 14, 17, 22, 23, 27, 28, 29])
    for own, other in zip(right, wrong, strict=True):
        own.view(torch.uint8)[rows] = other.view(torch.uint8)[rows]
    assert "`" not in cause_of(norm_to_fp8, inputs, right)


def test_fast_math_is_advised_and_nothing_else_is_blamed():
    x = normal(16, 256).float() * 20
    said = cause_of(torch.exp, x, torch.exp2(x * 1.4426950408889634))
    assert said.startswith("Another convention: its errors are beyond libm's")


@pytest.mark.slow
def test_under_check_one_edit_holds_in_every_shape():
    def example(rows=4, cols=64):
        return normal(rows, cols), normal(cols)

    def kernel(x, gamma):
        return norm_kernel(x, gamma, "coarse root")

    (result,) = check(
        kernel, norm_to_fp8, example=example, dtypes="bfloat16", only="values"
    ).results
    cause = result.failure.cause
    assert (cause.id, cause.explained) == ("rsqrt:rounded-to-bfloat16", cause.examined)
