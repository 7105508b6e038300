"""References as test suites write them, each with right kernels and planted faults."""

import pytest
import torch
import torch.nn.functional as F

from bitparity.conformance import assert_matches
from bitparity.reference import InputError

FP8 = torch.float8_e4m3fn


def normal(*shape):
    return torch.randn(shape).bfloat16()


def to_fp8(y, how):
    amax = y.float().abs().amax(-1, keepdim=True)
    scale = (amax * (1 / 448) if how == "fused" else amax / 448).clamp(min=1e-12)
    scale = scale.bfloat16().float() if how == "scale in bfloat16" else scale
    scaled = y.float() * (1 / scale) if how == "fused" else y.float() / scale
    scaled = scaled.half().float() if how == "through float16" else scaled
    return scaled.clamp(-448, 448).to(FP8), scale


def add_rmsnorm_fp8(x, residual, gamma, how=""):
    h = x.float() + residual.float()
    mean = h.pow(2).sum(-1, keepdim=True) / (h.shape[-1] - (how == "n - 1"))
    r = 1 / (mean.sqrt() + 1e-3) if how == "eps outside" else torch.rsqrt(mean + 1e-3)
    y = h * (r * gamma.float()) if how == "fused" else (h * r).to(x.dtype) * gamma
    y = y.to(x.dtype) if how != "partly fused" else (h * r).to(x.dtype).float() * gamma.float()
    return *to_fp8(y, how), h.to(x.dtype)


def swiglu_fp8(x, how=""):
    gate, up = x[:, 0::2].float().clamp(max=7), x[:, 1::2].float()
    up = up if how == "up unclamped" else up.clamp(-7, 7)
    alpha = 1.7 if how == "alpha 1.7" else 1.702
    if how == "fused":
        y = gate / (1 + torch.exp(-alpha * gate)) * (up + 1)
    else:
        y = (gate * torch.sigmoid(alpha * gate) * (up + 1)).to(x.dtype)
    return to_fp8(y.view(len(x), -1, 128), how)


def rope(x, cos, sin, how=""):
    dtype = x.dtype
    if how in ("fused", "truncated"):
        x, cos, sin = x.float(), cos.float(), sin.float()
    cos = cos.to(FP8).to(dtype) if how == "coarse table" else cos
    a, b = x.chunk(2, -1)
    if how == "fused in the second half":
        return torch.cat([a * cos - b * sin, (b.float() * cos + a.float() * sin).to(dtype)], -1)
    y = torch.cat([a * cos - b * sin, b * cos + a * (-sin if how == "sign" else sin)], -1)
    return ((y.view(torch.int32) >> 16 << 16).view(y.dtype) if how == "truncated" else y).to(dtype)


def cache_write(key, cache, slots, scale, how=""):
    scaled = key.float() * (1 / scale) if how == "fused" else key.float() / scale
    scaled = scaled.bfloat16().float() if how == "through bfloat16" else scaled
    codes = scaled.clamp(-448, 448).to(FP8).view(torch.uint8)
    cache[slots.flip(0) if how == "slots reversed" else slots] = codes
    if how == "stray write":
        cache[-1, 0, 0] = 1
    return cache


def int8_gemm(a, b, zero_point, a_scale, b_scale, how=""):
    zero_point = zero_point + (how == "zero point off by one")
    if how == "fused":
        sums = a.int() @ b.int() - zero_point * b.int().sum(0)
        return (sums * (a_scale * b_scale)).bfloat16()
    sums = (a.int() - zero_point) @ b.int()
    sums = sums.bfloat16() if how == "sums in bfloat16" else sums
    return (
        sums.float() * a_scale * (b_scale.flip(0) if how == "scales reversed" else b_scale)
    ).bfloat16()


def angles():
    angle = torch.rand(16, 1, 32) * 6.28
    return angle.cos().bfloat16(), angle.sin().bfloat16()


def integers(*shape):
    return torch.randint(-128, 128, shape, dtype=torch.int8)


# The inputs, the right ways besides the reference's own, and the faults.
REFERENCES = {
    add_rmsnorm_fp8: (
        lambda: (normal(16, 1024) / 8, normal(16, 1024) / 8, normal(1024)),
        ("fused", "partly fused"),
        ("scale in bfloat16", "through float16", "n - 1", "eps outside"),
    ),
    swiglu_fp8: (
        lambda: (normal(16, 1024) * 4,),
        ("fused",),
        ("up unclamped", "alpha 1.7", "through float16"),
    ),
    rope: (
        lambda: (normal(16, 4, 64), *angles()),
        ("fused", "fused in the second half"),
        ("coarse table", "sign", "truncated"),
    ),
    cache_write: (
        lambda: (
            normal(16, 4, 64),
            integers(40, 4, 64).view(torch.uint8) | 2,
            torch.randperm(39)[:16],
            torch.tensor(0.0123),
        ),
        ("fused",),
        ("through bfloat16", "slots reversed", "stray write"),
    ),
    int8_gemm: (
        lambda: (
            integers(16, 256),
            integers(256, 64),
            integers(16, 1).int(),
            torch.rand(16, 1),
            torch.rand(64),
        ),
        ("fused",),
        ("zero point off by one", "sums in bfloat16", "scales reversed"),
    ),
}


def matches(function, how, seed=0, **options):
    torch.manual_seed(seed)
    inputs = REFERENCES[function][0]()
    assert_matches(function, inputs, function(*(x.clone() for x in inputs), how), **options)


@pytest.mark.sampled(every=5)
@pytest.mark.parametrize("function", REFERENCES)
def test_right_kernels_pass_under_ten_seeds(function):
    for seed in range(10):
        for how in ("", *REFERENCES[function][1]):
            matches(function, how, seed)


@pytest.mark.sampled(every=4)
@pytest.mark.parametrize(
    ("function", "how"), [(f, how) for f in REFERENCES for how in REFERENCES[f][2]]
)
def test_a_fault_fails(function, how):
    with pytest.raises(AssertionError, match="differ"):
        matches(function, how)


@pytest.mark.slow
def test_a_compiled_function_passes():
    inputs = REFERENCES[add_rmsnorm_fp8][0]()
    assert_matches(add_rmsnorm_fp8, inputs, torch.compile(add_rmsnorm_fp8)(*inputs))


def test_a_rounding_is_kept_or_dropped_for_the_whole_call():
    x, tables = normal(16, 4, 64), angles()
    mixed = torch.cat([rope(x, *tables)[:8], rope(x, *tables, "fused")[8:]])
    with pytest.raises(AssertionError, match="differ"):
        assert_matches(rope, (x, *tables), mixed)


def test_every_rounding_can_be_demanded():
    matches(rope, "", roundings="all")
    with pytest.raises(AssertionError, match="differ"):
        matches(rope, "fused", roundings="all")


def test_a_failure_shows_the_values_by_source_line():
    with pytest.raises(AssertionError, match=r"(?s)At \w+\[.*test_references.py:\d+ .*expected"):
        matches(add_rmsnorm_fp8, "n - 1", chain=64)


def test_a_module_and_arguments_by_name():
    norm, x = torch.nn.LayerNorm(256).bfloat16(), normal(8, 256)
    torch.nn.init.normal_(norm.weight)
    assert_matches(norm, x, norm(x))
    assert_matches(F.softmax, {"input": x, "dim": 0}, F.softmax(x, 0))
    with pytest.raises(AssertionError, match="differ"):
        assert_matches(norm, x, F.layer_norm(x, (256,)))


@pytest.mark.parametrize("join", [lambda a, b: a | b << 4, lambda a, b: a + b * 16])
def test_a_tie_in_one_nibble_does_not_free_the_other(join):
    def packed(x):
        codes = (x / 3).round().to(torch.uint8)
        return join(codes[:, 0::2], codes[:, 1::2]).T.contiguous()

    x = torch.full((1, 64), 12.0)
    x[0, 1] = 3 * 6.5
    for byte in (0x64, 0x74, 0x54, 0x65, 0x68, 0x70, 0x84):
        got = packed(x)
        got[0] = byte
        if byte in (0x64, 0x74):
            assert_matches(packed, x, got)
        else:
            with pytest.raises(AssertionError, match="differ"):
                assert_matches(packed, x, got)


def test_fast_math_must_be_declared():
    x = torch.randn(64, 256) * 20
    fast = torch.exp2(x * 1.4426950408889634)
    assert_matches(torch.exp, x, fast, math="approx")
    with pytest.raises(AssertionError, match="differ"):
        assert_matches(torch.exp, x, fast)


def test_one_wrong_element_of_a_large_call_fails():
    x = normal(1024, 1024)
    y = x * x
    y[700, 3] = 0
    with pytest.raises(
        AssertionError, match=r"1 of 1,048,576 elements of output differs(.|\n)*output\[700, 3\]"
    ):
        assert_matches(lambda x: x * x, x, y)


def test_a_range_that_is_too_wide_never_passes():
    def cancels(x):
        third = x / 3
        return (third * 3 - x) * 2

    x = torch.randn(8, 64)
    with pytest.raises(AssertionError, match=r"too wide. It grew at\n.*return \(third \* 3 - x\)"):
        assert_matches(cancels, x, cancels(x))


def branches(x):
    return x if x.sum() > 0 else -x


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (branches, r"references.py:\d+: return x if x.sum\(\) > 0 else -x\n.*torch.where"),
        (
            lambda x: x.lgamma(),
            r"references.py:\d+: .*x.lgamma.*\n.*no rule; write it with simpler",
        ),
        (lambda x: x + torch.rand(8), "no rule; make the random numbers outside"),
        (lambda x: x.double(), "float64"),
        (lambda x: x.view(3), "raises RuntimeError"),
        (lambda x: None, "return or change"),
        (lambda x: (x + 1, x + 2), r"returned 1 output, not 2"),
        (lambda x: x.half(), "output has dtype float32, not float16"),
        (lambda x: x.mul_(2), "x was updated in place"),
    ],
)
def test_what_cannot_be_judged_is_refused_with_the_reason(function, message):
    x = torch.randn(8, 8)
    with pytest.raises(InputError, match=message):
        assert_matches(function, x, x)
