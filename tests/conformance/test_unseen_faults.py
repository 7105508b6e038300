"""Faults of kinds that no suspect lists, each with what it must be told."""

import os
import re
import subprocess
import sys
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch

from bitparity.conformance import assert_matches, check, cuda_kernel, identify
from bitparity.conformance.calling.examination import Observation
from bitparity.conformance.calling.memory import can_fence
from bitparity.conformance.calling.modes import PLAIN
from bitparity.conformance.core.plan import Case
from bitparity.conformance.core.suspect import suspects_for
from bitparity.conformance.diagnosis import search
from bitparity.conformance.diagnosis.evidence import Call
from bitparity.conformance.diagnosis.leftovers import Leftover
from bitparity.conformance.judging.judge import correct_outputs, judge
from bitparity.conformance.judging.solving import Solved
from bitparity.conformance.ops.catalogue import get_contract
from bitparity.conformance.ops.quantize import suspects
from bitparity.reports.views.summary import distinct_failures

FP8 = torch.float8_e4m3fn
GROUPS = "quantize/fp8_1x128.vllm"


def cause_of(kernel, contract, only="values", **options):
    (result,) = check(kernel, contract, only=only, **options).results
    return result.failure.cause


def by_groups(
    x, limit=448.0, floor=1e-10, seen=128, scale=None, scaled=None, stored=None, spoil=None
):
    groups = x.float().unflatten(-1, (x.shape[-1] // 128, 128))
    scales = groups[..., :seen].abs().amax(-1).clamp(min=floor) / limit
    scales = scale(scales) if scale else scales
    values = groups / scales[..., None]
    codes = (scaled(values) if scaled else values).clamp(-448, 448).to(FP8).flatten(-2)
    if spoil:
        spoil(codes.view(torch.uint8))
    return codes, stored(scales) if stored else scales


def cause_in_groups(only="values", **fault):
    kernel = partial(by_groups, **fault)
    return cause_of(kernel, GROUPS, only, dtypes="bfloat16", skip="nonfinite")


def late_columns_zeroed(codes):
    codes[:, torch.arange(codes.shape[1]) % 64 >= 32] = 0


GROUP_FAULTS = {
    "it scales amax to 224, not to 448": {"limit": 224.0},
    "it scales amax to 417, not to 448": {"limit": 417.0},
    "amax is never below 3e-7": {"floor": 3e-7},
    "the scale is never below 2**-20": {"scale": lambda s: s.clamp(min=2**-20)},
    "the scale is rounded to bfloat16": {"scale": lambda s: s.bfloat16().float()},
    "the scaled value is first rounded to float16": {"scaled": lambda v: v.half().float()},
    "the scaled value is clamped at about 240": {"scaled": lambda v: v.clamp(-240, 240)},
    "the scales are inverted": {"stored": torch.reciprocal},
    "amax overlooks position 64 to 127": {"seen": 64},
    "only the last 32 of every 64 columns are wrong; there the codes are 0": {
        "spoil": late_columns_zeroed
    },
}


@pytest.mark.sampled(every=5)
@pytest.mark.parametrize("said", GROUP_FAULTS)
def test_a_fault_of_a_quantiser_is_named(said):
    cause = cause_in_groups(**GROUP_FAULTS[said])
    assert said in cause.text
    assert cause.explained == cause.examined


def test_doubled_scales_are_not_outvoted_by_the_codes():
    def kernel(x):
        groups = x.float().unflatten(-1, (x.shape[-1] // 128, 128))
        amax = groups.abs().amax(-1, keepdim=True).clamp(min=1e-10)
        codes = (groups * (torch.tensor(224.0) / amax)).clamp(-224, 224).to(FP8)
        return codes.flatten(-2), amax.squeeze(-1) * (1 / 224)

    cause = cause_of(kernel, "quantize/fp8_1x128.sglang", dtypes="bfloat16", skip="nonfinite")
    assert (cause.id, cause.declare) == ("limit=224", {})


def test_a_range_from_zero():
    def kernel(x):
        groups = x.float().unflatten(0, (len(x) // 128, 128))
        top = groups.abs().amax(1, keepdim=True)
        bottom = -top * (groups < 0).any(1, keepdim=True)
        scale = torch.where((top - bottom).isinf(), top / 15 - bottom / 15, (top - bottom) / 15)
        scale = scale.where(top != 0, torch.tensor(2.0) / 15)
        codes = ((groups / scale).round() + 8).nan_to_num(0).clamp(0, 15).to(torch.uint8)
        return codes.flatten(0, 1), scale[:, 0], torch.full_like(codes[:, 0], 8)

    options = {"code_layout": "row_major", "dtypes": "bfloat16", "skip": "nonfinite"}
    cause = cause_of(kernel, "quantize/int4_symmetric.gptq", "boundaries", **options)
    assert cause.id == "range-from-zero"


def normalised(x, eps=1e-5):
    return x.float() * torch.rsqrt(x.float().square().mean(-1, keepdim=True) + eps)


def test_the_limit_of_another_format():
    def kernel(x, gamma, scale, amax):
        return (normalised(x) * gamma.float() * scale).clamp(-448, 448).to(torch.float8_e5m2)

    cause = cause_of(kernel, "fused/rmsnorm", format="e5m2", outputs="codes", dtypes="bfloat16")
    assert cause.text == "the codes are clamped at a magnitude of 448"


@pytest.mark.parametrize("runs_over", [True, False])
def test_a_wrong_first_column_is_an_overrun_only_if_it_depends_on_the_row_before(runs_over):
    def kernel(x, gamma):
        y = (normalised(x) * gamma.float()).to(x.dtype)
        if x.shape[1] % 2:
            y[1:, 0] = (y[:-1, -1] if runs_over else y[1:, -1]) + 1
        return y

    cause = cause_of(kernel, "fused/rmsnorm_plain", "shapes", outputs="y", dtypes="bfloat16")
    assert cause.id == ("row-overrun" if runs_over else "first-columns")
    assert cause.details == ["Of the shapes tried, it fails only where cols is odd."]


@pytest.mark.slow
def test_three_conventions_at_once():
    def llama(x, gamma):
        y = (normalised(x, 1e-6).to(x.dtype) * gamma).float()
        scale = (y.abs().amax(-1, keepdim=True) / 448).clamp(min=1 / (448 * 512))
        return (y / scale).clamp(-448, 448).to(FP8), scale

    cause = cause_of(llama, "fused/rmsnorm_quantize", dtypes="bfloat16", skip="nonfinite")
    assert cause.declare == {"eps": 1e-6, "factor_dtype": "input", "intermediate_dtype": "input"}
    assert cause.remaining == ""


def evaluated(said, pattern):
    """The shape in a cause, and its formula for every element of that."""
    rows, columns, formula = re.search(rf"shape \[(\d+), (\d+)\].* {pattern} (.*)", said).groups()
    row, col = torch.meshgrid(torch.arange(int(rows)), torch.arange(int(columns)), indexing="ij")
    return row, col, eval(formula, {"row": row, "col": col})


def test_an_interleave_without_its_row_shuffle_is_given_as_offsets():
    def kernel(array):
        padded = torch.nn.functional.pad(array, (0, -array.shape[1] % 4, 0, -len(array) % 128))
        tiles = padded.view(len(padded) // 128, 128, padded.shape[1] // 4, 4)
        return tiles.transpose(1, 2).flatten()

    cause = cause_of(kernel, "pack/scale_128x4")
    assert (cause.id, cause.declare) == ("unknown-layout", {})
    row, col, offsets = evaluated(cause.text, "lies at offset")
    numbered = row * row.shape[1] + col
    assert torch.equal(kernel(numbered)[offsets], numbered)


OFFSETS = {
    "`row % 32 * 17` in place of `row % 32 * 16`": lambda r, c: (
        r % 32 * 17 + r // 32 % 4 * 4 + c % 4
    ),
    "`row // 32 % 3 * 4` in place of `row // 32 % 4 * 4`": (
        lambda r, c: r % 32 * 16 + r // 32 % 3 * 4 + c % 4
    ),
    "no `col % 4`": lambda r, c: r % 32 * 16 + r // 32 % 4 * 4,
}


@pytest.mark.parametrize("said", OFFSETS)
def test_offsets_that_overwrite_elements_are_given_as_arithmetic(said):
    def offsets(row, col):
        tiles = -(-row.shape[1] // 4)
        size = -(-len(row) // 128) * tiles * 512
        return size, ((row // 128 * tiles + col // 4) * 512 + OFFSETS[said](row, col)) % max(
            size, 1
        )

    def kernel(array):
        size, at = offsets(*torch.meshgrid(*map(torch.arange, array.shape), indexing="ij"))
        return array.new_zeros(size).index_put_((at,), array)

    cause = cause_of(kernel, "pack/scale_128x4")
    assert said in cause.text
    assert "are lost" in cause.text
    row, col, told = evaluated(cause.text, "lies at offset")
    assert torch.equal(told, offsets(row, col)[1])


def test_an_xor_swizzle_is_given_as_index_arithmetic():
    def swizzled(array):
        columns = torch.arange(array.shape[1]) ^ (torch.arange(len(array))[:, None] % 8 * 4)
        return array.gather(1, columns)

    x = torch.randn(64, 128, generator=torch.Generator().manual_seed(0))
    with pytest.raises(AssertionError) as raised:
        assert_matches("cast/e4m3fn", x, swizzled(x).to(FP8))
    said = re.search(r"Likely cause: (.*\])\. That explains all", str(raised.value))[1]
    *_, places = evaluated(said, "lies at")
    assert torch.equal(swizzled(x)[tuple(places)], x)


def test_prepacked_codes_that_are_read_as_rows():
    def prepacked(array):
        rows, columns = array.shape
        return array.view(rows // 32, 32, columns // 2, 2).transpose(1, 2).reshape(rows, columns)

    def kernel(codes, scales):
        spread = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)
        return prepacked(codes.view(torch.uint8).contiguous()).view(FP8).float() * spread

    cause = cause_of(kernel, "dequantize/fp8_128x128.deepgemm", multiple_of=(128, 128))
    row, col, places = evaluated(cause.text, "is taken for")
    numbered = row * row.shape[1] + col
    assert torch.equal(prepacked(numbered)[tuple(places)], numbered)


def operands(rows, depth):
    generator = torch.Generator().manual_seed(0)
    a, b = torch.randn(2, rows, depth, generator=generator).to(FP8)
    return a, b, torch.tensor(1.0), torch.tensor(1.0)


def account_of(contract, inputs, outputs, **options):
    with pytest.raises(AssertionError) as raised:
        assert_matches(contract, inputs, outputs, **options)
    return str(raised.value)


@pytest.mark.parametrize(("times", "words"), [(-1, "is missing"), (1, "is counted twice")])
def test_the_range_of_k_that_a_tile_miscounts(times, words):
    a, b, *_ = inputs = operands(64, 256)
    d = a.float() @ b.float().T
    d[32:] += times * a[32:, 96:160].float() @ b[:, 96:160].float().T
    assert f"k from 96 to 159 {words}" in account_of("gemm/fp8", inputs, d)


def test_stream_k_runs_that_overshoot_their_tile():
    def kernel(x, weight, scales):
        w = (weight.view(torch.int8).to(x.dtype) * scales.repeat_interleave(32, 0)).float()
        y = x.float() @ w
        if x.shape[1] % 128:
            y[128:] += x[128:, 32:128].float() @ w[32:128]
        return y.to(x.dtype)

    options = {"layout": "row_major", "group": 32, "dtypes": "float16", "multiple_of": 32}
    cause = cause_of(kernel, "gemm/weight_only", "shapes", **options)
    assert cause.id == "k-range"
    assert re.search(r"in rows 128 to .* k from 32 to \d+ is counted twice", cause.text)


UNMASKED_LOADS = """
#include <cstdint>
__global__ void gemm(const volatile int8_t* a, const int8_t* b, int32_t* d, int M, int N, int K) {
  const int row = blockIdx.x * 64 + threadIdx.x;
  for (int n = 0; n < N; ++n) {
    int sum = 0;
    for (int k = 0; k < K; ++k) sum += (MASK ? a[row * K + k] : 0) * b[n * K + k];
    if (row < M) d[row * N + n] = sum;
  }
}
"""


@pytest.mark.slow
@pytest.mark.skipif(not can_fence(), reason="this system calls every page present")
@pytest.mark.parametrize(
    ("mask", "said"), [("row < M", None), ("true", "it reads past the end of its input a")]
)
def test_a_gemm_that_masks_its_stores_but_not_its_loads(tmp_path, mask, said):
    (source := tmp_path / "gemm.cu").write_text(UNMASKED_LOADS.replace("MASK", mask))
    launch = "gemm<<<ceil_div(M, 64), 64>>>(a, b, d, M, N, K)"
    kernel = cuda_kernel(source, "gemm/int8", launch, device="cpu", out_dtype="int32")
    (result,) = check(kernel, only="memory").results
    assert (result.failure and result.failure.cause.text) == said


def test_a_zeroed_tile_is_found_and_no_order_of_summing_is_advised():
    a, b, *_ = inputs = operands(96, 1024)
    d = a.float() @ b.float().T
    d[40:48, 72:80] = 0
    said = account_of("gemm/fp8", inputs, d, device="cuda")
    assert "cause: only one patch is wrong: rows 40 to 47, columns 72 to 79; there d is 0." in said
    assert "split_k" not in said


def test_a_difference_in_only_the_sign_of_zero():
    x = torch.randn(8, 64, generator=torch.Generator().manual_seed(0)).round()
    assert "only the sign of zero differs" in account_of("cast/e4m3fn", x, (x + 0.0).to(FP8))


@pytest.mark.slow
def test_unexplained_says_what_is_known():
    def noisy(scales):
        return scales * (1 + (scales.view(torch.int32) % 7) / 100)

    cause = cause_in_groups(scale=noisy)
    known = " ".join(cause.details)
    assert cause.kind == "unexplained"
    assert "first stage that goes wrong is scales; there is no mismatch in codes" in known
    assert re.search(r"0% are too near zero.*from 1.01\d* to 1.06\d* times.*Tried", known)


def test_a_search_that_reaches_its_limit_says_so():
    with mock.patch.object(search, "_MOST_WORK", 1e5):
        cause = cause_in_groups(scaled=lambda v: v * 0.9)
    assert "reached its limit of work" in cause.details[-1]
    assert "multiplied by 0.9" in cause_in_groups(scaled=lambda v: v * 0.9).text.replace(
        "about ", ""
    )


def test_a_fault_that_explains_only_a_part_is_a_guess():
    def kernel(x):
        wide = x.float()
        spoilt = torch.where(wide.view(torch.int32) % 97 == 0, -wide, wide)
        return spoilt.bfloat16().float().clamp(-448, 448).to(FP8)

    x = torch.randn(64, 256, generator=torch.Generator().manual_seed(0))
    said = account_of("cast/e4m3fn", x, kernel(x))
    assert "unexplained" in said
    assert re.search(r"A guess that explains only \d+ of \d+: it rounds twice", said)


def test_what_an_experiment_shows_is_kept_beside_what_it_leaves():
    def kernel(x):
        codes = torch.empty(x.shape, dtype=FP8)
        codes[:1] = x[-1:].float().clamp(-448, 448).to(FP8)
        return codes

    assert cause_of(kernel, "cast/e4m3fn", dtypes="float32").id == "unwritten-output"


@pytest.mark.slow
def test_advice_says_what_would_remain():
    def spoil(codes):
        codes[:, 5::128] = 0x7F

    cause = cause_in_groups("tiny", floor=1e-3, spoil=spoil)
    assert cause.declare == {"amax_min": 1e-3}
    assert re.fullmatch(r"mismatches: [\d,]+ in codes", cause.remaining)


@pytest.mark.slow
def test_advice_that_does_not_help_is_withdrawn():
    kernel = partial(by_groups, floor=1e-6)
    assert cause_of(kernel, GROUPS, "tiny", dtypes="bfloat16", skip="nonfinite").declare == {
        "amax_min": 1e-6
    }
    useless = suspects._with_floor(get_contract(GROUPS), "amax_min", Solved(1e-6, "", ""))
    useless = replace(useless, declare={"amax_min": 1e-3})
    with mock.patch.object(suspects, "_floor_suspects", return_value=[useless]):
        cause = cause_of(kernel, GROUPS, "tiny", dtypes="bfloat16", skip="nonfinite")
    assert (cause.kind, cause.declare) == ("fault", {})


@pytest.mark.slow
def test_a_kernel_has_one_story():
    kernel = partial(by_groups, floor=1e-6, scaled=lambda v: v.half().float())
    options = {"dtypes": "bfloat16", "skip": "nonfinite", "only": ["repeat", "strides", "tiny"]}
    results = check(kernel, GROUPS, **options).results
    assert len({result.failure.cause.id for result in results}) == 2
    ((first, *_),) = distinct_failures(results)
    assert set(first.failure.cause.id.split("+")) == {"amax_min=1e-6", "scaled-through-float16"}


INTERPRETED = """
import torch, triton, triton.language as tl
from bitparity.conformance import check

@triton.jit
def convert(source, target, count, factor, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + at, (tl.load(source + at, at < count) * factor).to(tl.float8e4nv), at < count)

for factor in (1.0, 2.0):
    def cast(x):
        codes = torch.empty(x.shape, dtype=torch.float8_e4m3fn)
        convert[(triton.cdiv(x.numel(), 16384),)](x, codes, x.numel(), factor, 16384)
        return codes

    options = {"overflow": "saturate", "dtypes": "float32", "skip": "nonfinite", "only": "repeat"}
    print(check(cast, "cast/e4m3fn", **options).results[0].failure.cause.id)
"""


@pytest.mark.slow
def test_the_triton_interpreter_is_blamed_for_its_own_cast_only(tmp_path):
    pytest.importorskip("triton")
    (script := tmp_path / "interpreted.py").write_text(INTERPRETED)
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    own, other = subprocess.check_output(
        [sys.executable, script], env=environment, text=True
    ).split()
    assert own == "triton-interpreter-cast" != other


@pytest.mark.slow
def test_identify_fits_the_block_and_the_floor():
    def kernel(x):
        groups = x.float().unflatten(-1, (x.shape[-1] // 64, 64))
        scales = groups.abs().amax(-1, keepdim=True).clamp(min=0.03) / 448
        return (groups / scales).clamp(-448, 448).to(FP8).flatten(-2), scales.squeeze(-1)

    (match,) = identify(kernel, dtypes="bfloat16", skip="nonfinite").matches
    assert match.options == {"block": 64, "amax_min": 0.03}


@pytest.mark.slow
def test_a_step_inside_a_fused_operation_is_named_from_its_arithmetic_in_torch():
    def kernel(x, gamma):
        variance = x.float().square().mean(-1, keepdim=True).bfloat16().float()
        return (x.float() * torch.rsqrt(variance + 1e-5) * gamma.float()).to(x.dtype)

    cause = cause_of(kernel, "fused/rmsnorm_plain", "repeat", outputs="y", dtypes="bfloat16")
    assert cause.text.startswith("the result of `mean` is rounded to bfloat16, in `variance =")
    assert cause.explained == cause.examined


@pytest.mark.parametrize(("fault", "line"), [("sum", "along = "), ("sign", "dx = ")])
def test_a_step_of_a_backward_norm_is_named(fault, line):
    def backward(dz, x, rsigma, gamma):
        normed, d = x.float() * rsigma[:, None], dz.float() * gamma.float()
        along = (torch.sum if fault == "sum" else torch.mean)(d * normed, -1, keepdim=True)
        dx = (d + normed * along if fault == "sign" else d - normed * along) * rsigma[:, None]
        return dx.to(x.dtype), (dz.float() * normed).sum(0).to(gamma.dtype)

    cause = cause_of(backward, "fused/rmsnorm_backward", dtypes="bfloat16")
    assert cause.explained == cause.examined
    assert line in " ".join([cause.text, *cause.alternatives])


def test_a_theory_that_does_not_fit_some_shapes_leaves_their_inputs_alone():
    contract = get_contract("dequantize/mxfp4.floor", {})
    inputs = contract.ordinary((3, 96), contract.signature.dtypes[0])
    outputs = correct_outputs(contract, inputs)
    case = Case("ordinary", inputs)
    call = Call(Observation(case, PLAIN, outputs, judge(contract, inputs, outputs)), own=True)
    (padded,) = (s for s in suspects_for(contract) if s.id == "scale_layout=scale_128x4")
    assert Leftover.of(search.Theory(contract, (padded,)), call).inputs is inputs


def mxfp4_by_thresholds(x, thresholds, spoil=lambda codes: codes):
    blocks = x.float().unflatten(-1, (x.shape[-1] // 32, 32))
    scales = ((blocks.abs().amax(-1, keepdim=True).view(torch.int32) >> 23) - 2).clamp(min=0)
    scaled = torch.ldexp(blocks.double(), 127 - scales).flatten(-2)
    is_past = (scaled.abs() >= t if n % 2 else scaled.abs() > t for n, t in enumerate(thresholds))
    codes = spoil(sum(is_past) + 8 * scaled.signbit())
    return codes.to(torch.uint8), scales.squeeze(-1).to(torch.uint8)


def cause_of_encoder(*fault):
    how = {"dtypes": "bfloat16", "code_layout": "row_major", "skip": "nonfinite"}
    return cause_of(lambda x: mxfp4_by_thresholds(x, *fault), "quantize/mxfp4.floor", **how)


def test_a_wrong_threshold_of_an_encoder_is_given_as_a_range_of_values():
    cause = cause_of_encoder([0.25, 0.75, 1.25, 1.75, 2.25, 3.5, 5])
    assert cause.id == "wrong-encoding"
    assert "2.266 to 2.5 become 3, not 2" in cause.text


def test_an_encoder_is_not_blamed_for_what_depends_on_more_than_the_value():
    def after_its_neighbour(codes):
        return torch.where((codes == 4) & (codes.roll(1, -1) > 7), 5, codes)

    cause = cause_of_encoder([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5], after_its_neighbour)
    assert cause.id != "wrong-encoding"


def test_codes_of_another_format_under_the_right_scales():
    def kernel(x):
        blocks = x.float().unflatten(-1, (-1, 32))
        scales = (blocks.abs().amax(-1, keepdim=True).view(torch.int32) >> 23) - 8
        codes = torch.ldexp(blocks, 127 - scales).to(torch.float8_e5m2).flatten(-2)
        return codes.view(torch.uint8), scales.squeeze(-1).to(torch.uint8)

    x = torch.randn(64, 256, generator=torch.Generator().manual_seed(0)).bfloat16()
    assert "encoded as e5m2, not as e4m3fn" in account_of("quantize/mxfp8_e4m3.floor", x, kernel(x))
