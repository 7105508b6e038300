"""Outputs as engines return them: views, float32 powers of two, batches, GGUF bytes, no rows."""

from unittest import mock

import numpy as np
import pytest
import torch
from golden import golden
from recipe_inputs import reference_kernel

from bitparity import reference as ref
from bitparity.conformance import assert_matches, check
from bitparity.conformance.calling import huge
from bitparity.conformance.calling.caller import Caller
from bitparity.conformance.engine.declaring import make_kernel
from bitparity.conformance.judging.judge import correct_outputs, judge
from bitparity.conformance.ops.catalogue import get_contract
from zoo import ordinary
from zoo.family_faults import Scaled

GROUPS, UE8M0 = "quantize/fp8_1x128", "quantize/fp8_1x128_ue8m0.vllm"
BF16 = {"dtypes": ["bfloat16"]}
X = torch.randn(6, 384, generator=torch.Generator().manual_seed(0)).bfloat16()


def column_major(scales, alignment=1):
    *experts, rows, columns = scales.shape
    aligned = -(-rows // alignment) * alignment
    strides = (*[aligned * columns] * len(experts), 1, aligned)
    view = torch.empty_strided(scales.shape, strides, dtype=scales.dtype)
    return view.copy_(scales)


def storing(store):
    def kernel(x):
        codes, scales = Scaled()(x)
        return codes, store(scales)

    return kernel


def ue8m0(x):
    """The codes, and the scales as float32."""
    q = ref.quantize(x.float().numpy(), "fp8_1x128_ue8m0.vllm")
    return torch.from_numpy(q.codes), (torch.from_numpy(q.scales).int() << 23).view(torch.float32)


@pytest.mark.parametrize("experts", [False, True])
@pytest.mark.parametrize(("layout", "alignment"), [("column_major", 1), ("deepgemm.mn_major", 4)])
def test_a_view_with_its_layouts_strides_passes(layout, alignment, experts):
    kernel = storing(lambda scales: column_major(scales, alignment))
    options = {"scale_layout": layout, "experts": experts, **BF16}
    verdict = check(kernel, GROUPS, only=["values", "shapes", "memory"], **options)
    assert verdict.passed, verdict


@pytest.mark.parametrize(
    ("layout", "store", "told"),
    [
        ("deepgemm.mn_major", column_major, r"strides \(1, 6\), but .* has strides \(1, 8\)"),
        ("deepgemm.mn_major", torch.clone, r"strides \(3, 1\)"),
        ("column_major", lambda scales: column_major(scales, 4), r"has strides \(1, 6\)"),
    ],
)
def test_other_strides_are_refused(layout, store, told):
    with pytest.raises(ref.InputError, match=told):
        assert_matches(GROUPS, X, storing(store)(X), scale_layout=layout)


def test_one_column_of_scales_needs_its_padding_too():
    x, declared = X[:, :128], {"scale_layout": "deepgemm.mn_major"}
    assert_matches(GROUPS, x, storing(lambda scales: column_major(scales, 4))(x), **declared)
    with pytest.raises(ref.InputError, match=r"has strides \(1, 8\)"):
        assert_matches(GROUPS, x, Scaled()(x), **declared)


def test_row_major_scales_do_not_pass_for_column_major():
    with pytest.raises(AssertionError, match="laid out as row_major"):
        assert_matches(GROUPS, X, Scaled()(X), scale_layout="column_major")


def test_a_transposed_buffer_is_not_taken_for_a_view_where_it_is_square():
    square = X[:3]
    for store in (torch.t, column_major):
        assert_matches(GROUPS, square, storing(store)(square), scale_layout="column_major")
    flipped = storing(lambda scales: column_major(scales.flip(0)))
    with pytest.raises(AssertionError):
        assert_matches(GROUPS, square, flipped(square), scale_layout="column_major")


def test_a_view_of_packed_ue8m0_words():
    def kernel(x):
        codes, scales = ue8m0(x)
        exponents = (scales.view(torch.int32) >> 23).to(torch.uint8)
        padded = torch.nn.functional.pad(exponents, (0, -scales.shape[1] % 4))
        return codes, column_major(padded.view(torch.int32), 4)

    assert_matches(UE8M0, X, kernel(X), scale_layout="deepgemm.ue8m0")


def test_a_huge_call_keeps_the_strides_of_a_view():
    options = {"scale_layout": "deepgemm.mn_major", "experts": True}
    kernel = make_kernel(storing(lambda scales: column_major(scales, 4)), GROUPS, **options)
    inputs = kernel.contract.ordinary((2, 6, 384), np.dtype(np.float32))
    with (
        mock.patch.object(huge, "copies_needed", return_value=3),
        mock.patch.object(torch.cuda, "synchronize"),
    ):
        outputs = huge.stacked_past_2_to_31(Caller(kernel), inputs)
    assert not any(each.mismatches for each in judge(kernel.contract, inputs, outputs))


def test_powers_of_two_in_float32_pass_up_to_inf():
    verdict = check(ue8m0, UE8M0, only=["values", "tiny", "nonfinite"], **BF16)
    assert verdict.passed, verdict
    codes, scales = ue8m0(X)
    assert_matches(UE8M0, X, (codes, column_major(scales, 4)), scale_layout="deepgemm.mn_major")


@pytest.mark.parametrize("factor", [1.5, -1.0, 2.0])
def test_any_other_float32_scale_fails(factor):
    codes, scales = ue8m0(X)
    scales[4, 1] *= factor
    with pytest.raises(AssertionError, match=r"scales\[4, 1\]"):
        assert_matches(UE8M0, X, (codes, scales))


def test_whole_zero_points_may_be_int32():
    x, name = X.float().numpy(), "int8_asymmetric_row.vllm"
    codes, scales, zero_points = reference_kernel(name)(x)
    assert_matches(f"quantize/{name}", x, (codes, scales, zero_points.astype(np.int32)))
    with pytest.raises(AssertionError, match="zero_points"):
        assert_matches(f"quantize/{name}", x, (codes, scales, zero_points.astype(np.int32) + 1))


def test_assert_matches_takes_batches():
    x = X.reshape(2, 3, -1)
    codes, scales = ordinary.per_token_fp8(x)
    for each in (scales, scales.squeeze(-1)):
        assert_matches("quantize/fp8_row", x, (codes, each))
    with pytest.raises(AssertionError, match="scales"):
        assert_matches("quantize/fp8_row", x, (codes, scales.flip(0)))


def rmsnorm_fp8(x, gamma):
    _, _, hidden = x.shape
    assert gamma.shape == (hidden,)
    v = x.float()
    return ordinary.per_token_fp8(v * torch.rsqrt(v.pow(2).mean(-1, True) + 1e-5) * gamma.float())


def test_a_batched_kernel_gets_three_dimensions():
    declared = {"recipe": "fp8_row", "batched": True, **BF16}
    verdict = check(rmsnorm_fp8, "fused/rmsnorm_quantize", only=["values", "strides"], **declared)
    assert verdict.passed, verdict


def test_a_batched_kernel_that_fills_only_its_first_batch_fails():
    def fill(batches):
        def kernel(x, codes, scales):
            new_codes, new_scales = Scaled()(x[:batches])
            codes[:batches], scales[:batches] = new_codes, new_scales

        return check(kernel, GROUPS, only="values", batched=True, fills_outputs=True, **BF16)

    assert fill(None).passed
    assert not fill(1).passed


def test_batched_needs_rows_that_are_tokens():
    with pytest.raises(ref.InputError, match="are not tokens"):
        check(Scaled(), "quantize/fp8_128x128", batched=True)


@pytest.mark.parametrize("name", ["q8_0", "q4_0", "q4_1", "mxfp4", "q4_k", "q6_k"])
def test_gguf_bytes_decode_to_the_librarys_values(name):
    case, contract = golden(f"gguf_{name}"), f"dequantize/gguf.{name}"
    assert_matches(contract, case["bytes"], case["dequant"])
    with pytest.raises(AssertionError, match="values"):
        assert_matches(contract, case["bytes"], case["dequant"][:, ::-1])
    with pytest.raises(ref.InputError, match="whole blocks"):
        assert_matches(contract, case["bytes"][:, 1:], case["dequant"])


@pytest.mark.parametrize(
    ("name", "shape", "shown"),
    [
        ("fp8_tensor.vllm", (0, 16), (1, 1)),
        ("fp8_tensor.vllm", (3, 0), (1, 1)),
        ("fp8_row.vllm", (3, 0), (3, 1)),
        ("int8.ft", (0, 16), (1, 16)),
    ],
)
def test_an_empty_input_has_the_scales_that_the_signature_shows(name, shape, shown):
    contract = get_contract(f"quantize/{name}")
    inputs = {"x": np.zeros(shape, np.float32)}
    answer = correct_outputs(contract, inputs)
    assert answer["scales"].shape == shown

    def judged(scales_shape):
        return judge(contract, inputs, answer | {"scales": np.full(scales_shape, np.nan, "f4")})

    assert not any(each.mismatches for each in (*judged(shown), *judged(0)))
    with pytest.raises(Exception, match=r"scales has shape \[5, 5\]"):
        judged((5, 5))
    decoder = get_contract(f"dequantize/{name}")
    assert decoder.signature.arguments(decoder.from_values(inputs["x"]))[1].shape == shown
