"""A function in a contract's place, under the whole engine."""

import re

import pytest
import torch

from bitparity.conformance import check, compare, implements
from bitparity.reference import InputError

FP8 = torch.float8_e4m3fn


def quantize(x, how=""):
    wide = x.float()
    amax = (wide[:, :16384] if how == "reads 16,384 columns" else wide).abs().amax(-1, keepdim=True)
    scale = (amax / 448).clamp(min=0 if how == "no floor" else 1e-10)
    scaled = wide * (1 / scale) if how == "reciprocal" else wide / scale
    if how == "ties away":
        scaled = (scaled.view(torch.int32) | 1).view(torch.float32)
    codes = scaled.clamp(-448, 448).to(FP8)
    if how == "stops at 65,535 rows":
        codes.view(torch.uint8)[65535:] = 0
    return codes, scale


def rows_of(rows=4, cols=1024):
    return torch.randn(rows, cols).bfloat16()


def as_kernel(function, how):
    return lambda *arguments, **keywords: function(*arguments, **keywords, how=how)


def failed(verdict):
    return {result.check: result for result in verdict.results if result.failed}


@pytest.mark.slow
def test_a_right_kernel_passes_in_production_sizes():
    verdict = check(as_kernel(quantize, "reciprocal"), quantize, example=rows_of)
    assert verdict, verdict
    (sizes,) = (result for result in verdict.results if result.check == "sizes")
    assert sizes.largest["rows"] > 65535
    assert sizes.largest["cols"] > 16384
    assert sizes.largest["elements"] > 1 << 22
    assert not sizes.left_out
    assert [output.name for output in sizes.outputs] == ["scale", "codes"]


@pytest.mark.sampled(every=4)
@pytest.mark.parametrize(
    ("how", "only"),
    [
        ("ties away", "boundaries"),
        ("no floor", "tiny"),
        ("reads 16,384 columns", "sizes"),
        ("stops at 65,535 rows", "sizes"),
    ],
)
def test_a_fault_that_needs_hard_values_or_sizes_is_caught(how, only):
    assert list(failed(check(as_kernel(quantize, how), quantize, example=rows_of, only=only))) == [
        only
    ]


@pytest.mark.slow
def test_a_failure_is_shrunk_and_shown_by_source_line():
    verdict = check(as_kernel(quantize, "ties away"), quantize, example=rows_of, only="boundaries")
    failure = failed(verdict)["boundaries"].failure
    assert failure.inputs[0].shape[0] == 1
    assert failure.inputs[0].nonzero == 2
    labels = [re.sub(r"\d+", "N", line.label) for line in failure.lines]
    assert labels[:2] == ["x[N, N]", "test_checking.py:N wide"]


def write(key, cache, slots, *, scale, how=""):
    codes = (key.float() / scale).clamp(-448, 448).to(FP8).view(torch.uint8)
    flat = cache.view(torch.uint8).flatten(0, 1)
    flat[slots % (len(flat) - 1) if how == "wraps the last slot" else slots] = codes
    if how == "clears the first slot":
        flat[0] = 0


def paged(tokens=5, heads=2, head_size=32, dtype=torch.bfloat16):
    pages = tokens // 4 + 2
    slots = torch.cat([torch.tensor([4 * pages - 1]), torch.randperm(4 * pages - 2) + 1])[:tokens]
    cache = torch.zeros(pages, heads, 4, head_size).transpose(1, 2).contiguous().to(FP8)
    key = torch.randn(tokens, heads, head_size).to(dtype)
    return {"key": key, "cache": cache, "slots": slots, "scale": torch.tensor(0.02)}


def test_keywords_indices_and_an_argument_that_is_updated():
    only = ["values", "boundaries", "shapes", "memory", "strides"]
    verdict = check(write, write, example=paged, only=only, dtypes=["float16"], contiguous=True)
    assert verdict, verdict
    assert {shape[1] for result in verdict.results for shape in result.shapes} == {1, 2, 3}


@pytest.mark.sampled(every=2)
@pytest.mark.parametrize("how", ["wraps the last slot", "clears the first slot"])
def test_a_wrong_write_is_caught_and_shrinking_keeps_the_indices_valid(how):
    seen = []

    def kernel(key, cache, slots, scale):
        seen.append(bool((slots < cache.shape[0] * 4).all()) and len(slots) == len(key))
        write(key, cache, slots, scale=scale, how=how)

    verdict = check(kernel, write, example=paged, only="values", dtypes=["bfloat16"])
    assert failed(verdict)["values"].failure.inputs[0].shape == [1, 1, 1]
    assert all(seen)
    assert re.search(r"(key|cache)\[[\d, ]+\]  ", str(verdict))


def test_an_argument_that_should_be_updated_must_be():
    def double(x):
        x.mul_(2)

    assert not check(lambda x: None, double, example=rows_of, only="values")
    (result,) = check(lambda x: x * 2, double, example=rows_of, only="values").results
    assert "must update in place" in result.reason


def test_plain_arguments_follow_the_sizes_and_strides_are_the_examples():
    def per_head(x, weights, head_size):
        heads = x.view(len(x), -1, head_size).float()
        return (heads * weights[0].T + weights[1]).to(x.dtype), None, (heads > 0).sum(-1)

    def example(tokens=3, head_size=16):
        gain = torch.randn(4, head_size).T
        return torch.randn(tokens, 4 * head_size).half(), [gain, torch.randn(1)], head_size

    def kernel(x, weights, head_size):
        assert weights[0].T.is_contiguous()
        return per_head(x, weights, head_size)

    verdict = check(kernel, per_head, example=example, only=["values", "shapes"])
    assert verdict, verdict


def test_rows_that_depend_on_each_other_are_not_pooled():
    def centred(x):
        return x - x.amax(0) + torch.arange(len(x))[:, None]

    def example(rows=4, cols=64):
        return torch.randn(rows, cols)

    verdict = check(centred, centred, example=example, only="shapes", shapes=[(600, 512)])
    assert verdict, verdict


def test_a_module_with_parameters_and_a_fixed_example():
    norm = torch.nn.RMSNorm(256, 1e-5).bfloat16()
    torch.nn.init.normal_(norm.weight)
    verdict = check(norm, norm, example=(rows_of(32, 256),))
    assert verdict, verdict
    assert "the example is a tuple" in str(verdict)

    def other_eps(x):
        return torch.nn.functional.rms_norm(x, (256,), norm.weight, 1e-6)

    assert "tiny" in failed(check(other_eps, norm, example=(rows_of(32, 256),), only="tiny"))


def test_a_rounding_is_kept_or_dropped_for_the_whole_run():
    def square_plus(x):
        return x * x + x

    def by_size(x):
        return square_plus(x) if len(x) > 3 else square_plus(x.float()).to(x.dtype)

    verdict = check(square_plus, square_plus, example=rows_of, only="values")
    assert re.search(r"keeps the rounding to 16 bits at test_checking.py:\d+ \(mul\)", str(verdict))
    assert not check(by_size, square_plus, example=rows_of, only="shapes")


def test_a_refused_size_is_told_its_declaration():
    def kernel(x):
        assert x.shape[1] % 16 == 0
        return x * 2

    def double(x):
        return x * 2

    (result,) = check(kernel, double, example=rows_of, only="sizes").results
    assert "declare multiple_of={'cols': 16}" in result.reason
    claimed = implements(double, example=rows_of, multiple_of={"cols": 16})(kernel)
    assert check(claimed, only="shapes")


def test_a_range_that_is_too_wide_never_passes():
    def cancels(x):
        third = x.float() / 3
        return (third * 3 - x) * 2

    for result in check(cancels, cancels, example=rows_of, only=["values", "tiny"]).results:
        assert result.status == "error"
        assert re.search(r"grew at\n.*return \(third \* 3 - x\)", result.reason)


def test_nan_and_inf_are_tried_on_request():
    def limited(x):
        return x.clamp(-7, 7)

    def drops_nan(x):
        return limited(x).nan_to_num(-7)

    assert check(drops_nan, limited, example=rows_of, only=["values", "boundaries"])
    assert not check(drops_nan, limited, example=rows_of, only="nonfinite", nonfinite=True)


def test_compare_demands_the_very_bits():
    only = ["values", "boundaries", "shapes"]
    assert compare(quantize, quantize, example=rows_of, only=only)
    verdict = compare(quantize, as_kernel(quantize, "reciprocal"), example=rows_of, only=only)
    assert "values" in failed(verdict)


@pytest.mark.parametrize(
    ("function", "keywords", "message"),
    [
        (quantize, {}, "example is missing"),
        (quantize, {"example": lambda rows: None}, "no default for rows"),
        (quantize, {"example": lambda rows=4: 1 / 0}, "The example raises ZeroDivisionError"),
        (quantize, {"example": (torch.ones(3), 1, 2)}, "The function raises TypeError"),
        (quantize, {"example": rows_of, "multiple_of": {"col": 8}}, "Did you mean 'cols'"),
        (quantize, {"example": rows_of, "maths": "approx"}, "Did you mean 'math'"),
        (quantize, {"example": (rows_of(),), "multiple_of": 8}, "no size is varied"),
        (lambda x: x if x.sum() > 0 else -x, {"example": rows_of}, "torch.where"),
        ("cast/e4m3fn", {"example": rows_of}, "makes its own inputs"),
    ],
)
def test_bad_input_is_refused_with_its_cause(function, keywords, message):
    with pytest.raises(InputError, match=message):
        check(quantize, function, **keywords)


def test_the_users_random_stream_is_left_alone():
    torch.manual_seed(5)
    check(quantize, quantize, example=rows_of, only="values")
    after = torch.rand(3)
    torch.manual_seed(5)
    assert torch.equal(after, torch.rand(3))


def test_values_on_which_the_function_is_not_finite_are_listed_as_not_tested():
    def unit_rows(x):
        return x / x.abs().amax(-1, keepdim=True)

    verdict = check(unit_rows, unit_rows, example=rows_of, only="tiny")
    assert verdict, verdict
    assert "all zeros: for these the function's own result is not finite" in str(verdict)


def test_a_loop_is_not_traced_over_thousands_of_rows():
    lengths = []

    def row_by_row(x):
        lengths.append(len(x))
        return torch.stack([row * number for number, row in enumerate(x)])

    def kernel(x):
        return x * torch.arange(len(x))[:, None]

    def example(rows=4):
        return torch.randn(rows, 8)

    (result,) = check(kernel, row_by_row, example=example, only="sizes").results
    assert result.status == "pass"
    assert max(lengths) < 1024
    assert "shape [65537], which the function is too slow to judge" in result.left_out


def test_the_multiples_that_a_function_needs_are_found():
    def block_amax(w):
        return w.view(len(w) // 128, 128, -1, 128).abs().amax((1, 3))

    def kernel(w):
        assert {size % 128 for size in w.shape} == {0}
        return block_amax(w)

    verdict = check(kernel, block_amax, example=lambda n=256, k=512: rows_of(n, k), only="shapes")
    assert [result.status for result in verdict.results] == ["pass"], verdict
