"""A cause claims no more than the evidence shows."""

import re

import pytest
import torch

from bitparity.conformance import assert_matches, check
from zoo import parts
from zoo.fused_parts import Te
from zoo.later_faults import odd_rows_negated

NO_ACCUMULATOR_FAULTS = {
    "first row left out": lambda v: v[1:].sum(0),
    "a gain": lambda v: v.sum(0) * 1.01,
    "truncated": lambda v: (v.sum(0).view(torch.int32) & -65536).view(torch.float32),
}


@pytest.mark.parametrize("fault", NO_ACCUMULATOR_FAULTS)
def test_other_faults_of_a_sum_are_not_blamed_on_its_accumulator(fault):
    kernel = Te(summed=lambda v, *_: NO_ACCUMULATOR_FAULTS[fault](v)).cast_transpose_dbias
    verdict = check(kernel, "fused/cast_transpose_dbias", dtypes="bfloat16", only="values")
    assert verdict.results[0].failure.cause.kind == "unexplained"


def test_a_column_sum_is_not_blamed_on_a_lane_of_rows():
    kernel = Te(summed=lambda v, *_: v[: len(v) // 32 * 32].sum(0)).cast_transpose_dbias
    verdict = check(kernel, "fused/cast_transpose_dbias", dtypes="bfloat16", only="values")
    assert verdict.results[0].failure.cause.id != "one-lane"


def large(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).bfloat16()


def account_of(contract, inputs, outputs, **options):
    with pytest.raises(AssertionError) as raised:
        assert_matches(contract, inputs, outputs, **options)
    return str(raised.value)


def ties_up(v):
    return parts.e2m1(v, "up")


def test_a_cause_found_in_an_excerpt_is_counted_on_the_whole_call():
    x = large(640, 1024)
    x[:400] = 1
    wrong, right = (
        parts.Mx(encode=each, store_codes=lambda c: c)(x) for each in (ties_up, parts.e2m1)
    )
    said = account_of("quantize/mxfp4.floor", x, wrong, code_layout="row_major")
    count = int((wrong[0] != right[0]).sum())
    assert f"ties round away from zero. That explains all {count:,} mismatches." in said


def test_an_excerpt_follows_the_layout_of_each_suspect():
    x = large(640, 1024)
    outputs = parts.Mx(store_scales=lambda s: s.t().contiguous().view(s.shape))(x)
    assert "the scales are laid out as col" in account_of("quantize/mxfp4.floor", x, outputs)


def test_a_second_cause_outside_the_first_excerpt_is_found():
    x = large(600_000).float()
    x[-1] = 1000
    # The lowest bit moves a tie outward, and no other value across one.
    codes = parts.e4m3((x.view(torch.int32) | 1).view(torch.float32))
    codes[-1] = 0x7F
    said = account_of("cast/e4m3fn", x, codes)
    assert re.search(r"ties round away from zero; and overflow gives NaN.* explains all", said)


def test_a_cause_that_fits_only_the_excerpt_is_not_reported():
    x = large(640, 1024)
    codes, scales = parts.Mx()(x)
    codes[:256] = parts.Mx(encode=ties_up)(x[:256])[0]
    assert "ties round away" not in account_of("quantize/mxfp4.floor", x, (codes, scales))


def test_an_excerpt_leaves_out_what_sums_up_the_whole_call():
    given = large(640, 1024), torch.tensor(3.0), torch.tensor(0.0)
    outputs = Te(encode=lambda v: v.to(torch.float8_e5m2).view(torch.uint8)).cast_transpose_dbias(
        *given
    )
    said = account_of("fused/cast_transpose_dbias", given, outputs)
    assert "it writes e5m2. That explains all" in said


def test_a_right_start_is_no_cause_if_later_stretches_are_right_too():
    verdict = check(odd_rows_negated, "cast/e4m3fn", dtypes="float32", only="strides")
    assert verdict.results[0].failure.cause.id in ("one-lane", "unexplained")


def overflows_at_both_ends(x):
    """As vLLM's INT8 quantiser with a zero point does."""

    def to_int32(values):
        return values.double().nan_to_num(0).round().clamp(-(2**31), 2**31 - 1).int()

    x, largest = x.float(), torch.finfo(torch.float32).max
    low = torch.where(x.isnan(), largest, x).amin(1, keepdim=True).clamp(max=largest)
    high = torch.where(x.isnan(), -largest, x).amax(1, keepdim=True).clamp(min=-largest)
    scale = (high - low) / torch.tensor([255.0])
    zero_point = to_int32(-128 - low / scale)
    codes = to_int32(x * (1 / scale)) + zero_point
    return codes.clamp(-128, 127).to(torch.int8), scale, zero_point


@pytest.mark.slow
def test_a_second_fault_is_named_after_another_check_and_outside_the_first_excerpt():
    verdict = check(
        overflows_at_both_ends,
        "quantize/int8_asymmetric_row.vllm",
        only=["boundaries", "tiny", "exhaustive"],
        profile="standard",
    )
    assert [set(result.pin.split("+")) for result in verdict.results] == [
        {"range-overflows"},
        {"factor-overflows"},
        {"range-overflows", "factor-overflows"},
    ]
