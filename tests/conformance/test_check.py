"""`check` and its companions, as a user calls them."""

import ml_dtypes
import numpy as np
import pytest
import torch
from command import statuses
from hypothesis import find

from bitparity import reference as ref
from bitparity.conformance import (
    assert_matches,
    check,
    identify,
    implements,
    register_contract,
    strategies,
)
from zoo import parts
from zoo.correct import nvfp4_with_reciprocals_off_by

E4M3, FP4 = "cast/e4m3fn", "quantize/mxfp4.floor"
TIES_UP = parts.Mx(encode=lambda v: parts.e2m1(v, "up"))


def test_a_failure_shows_one_block_its_bits_and_its_cause():
    verdict = check(TIES_UP, FP4, only="boundaries", dtypes=["bfloat16"], name="acme")
    (result,) = verdict.results
    assert not verdict.passed
    assert result.id == "quantize/mxfp4.floor:acme:boundaries"
    assert [(count.name, count.mismatches > 0) for count in result.outputs] == [
        ("scales", False),
        ("codes", True),
    ]
    (x,) = result.failure.inputs
    assert x.shape == [1, 32]
    assert x.nonzero <= 2
    lines = {line.label: line for line in result.failure.lines}
    assert "exactly halfway" in lines["scaled"].note
    assert int(lines["actual"].code, 16) == int(lines["expected"].code, 16) + 1
    assert result.failure.cause.kind == "convention"
    assert 'declare rounding="ties_away"' in str(verdict)
    assert check(TIES_UP, FP4, **result.failure.cause.declare).passed


def test_a_fault_that_fits_nothing_is_called_unexplained():
    def flips_some(x):
        codes = parts.e4m3(x)
        return torch.where(codes.roll(1) % 23 == 7, codes ^ 2, codes)

    failed = [result for result in check(flips_some, E4M3).results if result.failed]
    assert {result.failure.cause.kind for result in failed} == {"unexplained"}


def test_the_seed_reproduces_a_run():
    def inputs_under(seed):
        seen = []
        check(
            lambda x: (seen.append(x.tolist()), parts.e4m3(x))[1],
            E4M3,
            only="values",
            dtypes="float32",
            seed=seed,
        )
        return seen

    assert inputs_under(1) == inputs_under(1) != inputs_under(2)


@pytest.mark.parametrize(
    ("kernel", "problem"),
    [
        (lambda x, y: None, r"it takes (x, y), and is given 1 argument"),
        (lambda x: parts.Mx()(x)[0], "it returned 1 output, not 2"),
        (lambda x: (None, None), "it returned NoneType where an array belongs"),
        (lambda x: (parts.Mx()(x)[0].int(), parts.Mx()(x)[1]), "codes has dtype int32, not uint8"),
        (parts.Mx(store_codes=lambda codes: codes), "codes has shape [128, 256], not [128, 128]"),
    ],
)
def test_a_wrong_signature_is_shown_beside_the_right_one(kernel, problem):
    (result,) = check(kernel, FP4, only="values").results
    assert result.status == "error"
    assert problem in result.reason
    assert "quantize/mxfp4.floor expects (x) -> (codes, scales)" in result.reason


def test_a_refused_shape_or_view_is_unsupported_and_the_rest_is_still_tested():
    def fussy(x):
        if x.shape[0] % 128 or not x.is_contiguous():
            raise ValueError("whole tiles only")
        return parts.Mx()(x)

    verdict = check(fussy, FP4, skip="sizes")
    found = statuses(verdict.results)
    assert verdict.passed
    assert (found["values"], found["shapes"], found["strides"]) == (
        "pass",
        "unsupported",
        "unsupported",
    )
    assert "whole tiles only" in str(verdict)
    declared = check(fussy, FP4, multiple_of=(128, 32), contiguous=True, only=["shapes", "strides"])
    assert set(statuses(declared.results).values()) == {"pass"}


def test_raising_on_every_shape_is_an_error():
    def broken(x):
        raise RuntimeError("no kernel image")

    verdict = check(broken, E4M3)
    assert set(statuses(verdict.results).values()) == {"error", "skip"}
    assert "RuntimeError: no kernel image" in str(verdict)


def test_a_recipe_that_refuses_needs_the_kernel_to_refuse():
    def lenient(x):
        q = ref.quantize(np.nan_to_num(x).clip(-1000, 1000), "fp4_ue4m3.trtllm_cpu")
        return ref.pack(q.codes, "nibbles"), q.scales

    verdict = check(
        lenient,
        "quantize/fp4_ue4m3.trtllm_cpu",
        framework="numpy",
        dtypes="float32",
        only="nonfinite",
    )
    assert verdict.results[0].failure.cause.id == "missing-refusal"


def test_nothing_untested_reads_as_a_pass():
    verdict = check(parts.e4m3, E4M3, only=["values", "streams", "tensors"], skip=["values"])
    assert set(statuses(verdict.results).values()) == {"skip"}
    assert not verdict.passed
    subset = check(lambda x: parts.Mx()(x)[1], FP4, outputs=["scales"], only="values")
    assert subset.passed
    assert subset.results[0].notes == ["Not returned, so not tested: codes."]


def test_skipping_nonfinite_keeps_nan_out_of_the_other_checks():
    assert check(lambda x: parts.e4m3(x.nan_to_num()), E4M3, skip=["nonfinite"]).passed


def test_exhaustive_tries_every_16_bit_pattern():
    seen = set()

    def watching(x):
        seen.update(x.view(torch.int16).flatten().tolist())
        return parts.e4m3(x)

    assert check(watching, E4M3, dtypes=[torch.bfloat16], only="exhaustive").passed
    assert len(seen) == 2**16


def test_declared_shapes_are_tried_in_every_dtype():
    seen = set()
    check(
        lambda x: (seen.add((x.dtype, x.shape)), parts.e4m3(x))[1],
        E4M3,
        shapes=[(77, 7168)],
        only="shapes",
    )
    assert len({dtype for dtype, shape in seen if shape == (77, 7168)}) == 3


def test_promises_of_equal_bits_are_checked_only_where_made():
    calls = iter(range(10**6))

    def unsteady(x):
        codes, scales = parts.Mx()(x)
        return codes, torch.where(scales == 0, next(calls) % 200, scales).to(torch.uint8)

    def by_batch(x, g):
        return nvfp4_with_reciprocals_off_by(1 if len(x) > 128 else -1)(x, g)

    assert check(unsteady, FP4, only="repeat").results[0].failure.cause.id == "nondeterministic"
    assert check(unsteady, FP4, only="repeat", deterministic=False).passed
    assert (
        check(by_batch, "quantize/nvfp4.trtllm", only="repeat").results[0].failure.cause.id
        == "batch-dependent"
    )
    assert check(by_batch, "quantize/nvfp4.trtllm", only="repeat", batch_invariant=False).passed


def test_a_jax_kernel_is_checked():
    jnp = pytest.importorskip("jax.numpy")
    keywords = {"framework": "jax", "only": ["boundaries", "nonfinite"], "dtypes": ["bfloat16"]}
    assert check(lambda x: x.astype(jnp.float8_e5m2), "cast/e5m2", **keywords).passed
    verdict = check(lambda x: x.astype(jnp.float8_e4m3fn), E4M3, **keywords)
    assert verdict.results[0].failure.cause.declare == {"overflow": "nonfinite"}


def test_implements_leaves_an_ordinary_function():
    @implements(E4M3, dtypes=["float16"])
    @implements(E4M3, dtypes=["float32"], name="wide")
    def cast(x):
        return parts.e4m3(x)

    assert cast(torch.ones(1)).item() == 0x38
    assert [result.kernel for result in check(cast, only="tiny").results] == ["cast", "wide"]


def test_assert_matches_takes_the_place_of_assert_close():
    x = torch.randn(64, 128, generator=torch.Generator().manual_seed(0)).bfloat16()
    codes, scales = parts.Mx()(x)
    assert_matches(FP4, inputs=(x,), outputs=(codes, scales))
    assert_matches(FP4, x, {"scales": scales.view(torch.float8_e8m0fnu)})
    assert_matches("dequantize/mxfp4.floor", (codes, scales), parts.dequantize_mxfp4(codes, scales))
    assert_matches("quantize/nvfp4.te", (x, 3), parts.Nvfp4()(x, torch.tensor(3.0)))
    assert_matches("unpack/scale_128x4", (parts.swizzle(scales), scales.shape), scales)
    with pytest.raises(AssertionError, match="ties round away from zero"):
        assert_matches(FP4, inputs=(x,), outputs=TIES_UP(x))
    with pytest.raises(ref.InputError, match=r"expects \(x\) -> \(codes, scales\)"):
        assert_matches(FP4, inputs=(x,), outputs=(codes,))
    with pytest.raises(AssertionError, match="nothing to compare"):
        assert_matches(E4M3, x[:0], codes[:0])


def test_identify_names_the_recipe_and_the_layout():
    found = identify(parts.Mx(encode=TIES_UP.encode, store_scales=parts.swizzle), "quantize")
    assert [(match.contract, match.options) for match in found.matches] == [
        (FP4, {"rounding": "ties_away", "scale_layout": "scale_128x4"})
    ]
    assert [match.contract for match in identify(parts.Nvfp4()).matches] == ["quantize/nvfp4.te"]


def test_identify_gives_no_matrix_to_a_kernel_that_takes_a_scale():
    ranks = set()

    def quantize(x, scale):
        ranks.add(scale.ndim)
        return parts.Nvfp4()(x, scale.flatten()[0])

    assert identify(quantize, dtypes="float32").matches
    assert ranks == {0}


def test_identify_lists_what_it_cannot_separate():
    found = identify(lambda x: parts.Mx()(x), dtypes=["float16"], skip=["tiny", "nonfinite"])
    assert {FP4, "quantize/fp4_ue8m0.trtllm_cpu"} <= {match.contract for match in found.matches}
    assert "no input that it takes separates" in str(found)


def test_identify_does_not_force_a_match():
    found = identify(lambda x: parts.e4m3(x.half()), "cast")
    assert (found.matches, found.nearest.contract) == ([], E4M3)
    assert "rounds twice" in str(found)
    assert "Smallest failing input" in str(found)


def test_strategies_shrink_to_one_block():
    x = find(strategies.blocks("nvfp4.te", dtype="bfloat16"), lambda x: (np.abs(x) > 100).any())
    assert (x.shape, x.dtype) == ((1, 16), ml_dtypes.bfloat16)


@pytest.mark.usefixtures("own_tables")
def test_users_register_a_recipe_and_a_layout():
    ref.register_recipe(
        ref.Recipe(
            name="fp8.acme",
            element="e4m3fn",
            scale_format="fp32",
            block=64,
            scale_rule="max(amax, 1e-4) / 448",
            scaled="x / scale",
        )
    )
    ref.register_layout(ref.Layout(name="acme.pairs", rows="R r:2", order="R C r"))

    def quantize(x):
        blocks = parts.blocks_of(x.float(), 64)
        scales = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-4) / 448
        return parts.e4m3(blocks / scales).flatten(1), scales.squeeze(-1).unflatten(
            0, (len(x) // 2, 2)
        ).mT.flatten()

    verdict = check(quantize, "quantize/fp8.acme", scale_layout="acme.pairs", skip="nonfinite")
    assert verdict.passed, str(verdict)
    assert "acme.pairs" in str(check(quantize, "quantize/fp8.acme", only="boundaries"))


@pytest.mark.usefixtures("own_tables")
def test_users_register_a_contract():
    register_contract(
        "acme/abs_fp8", lambda x: ref.encode(np.abs(x), "e4m3fn"), {"codes": "e4m3fn"}
    )
    assert check(lambda x: parts.e4m3(x.abs()), "acme/abs_fp8").passed
    verdict = check(lambda x: parts.e4m3(torch.where(x < 0, -x, x)), "acme/abs_fp8", only="tiny")
    assert [line.value for line in verdict.results[0].failure.lines] == ["0.0", "-0.0"]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"contract": "quantise/mxfp4.floor"}, "Did you mean 'quantize/mxfp4.floor'"),
        ({"contract": None}, "contract is missing"),
        ({"scale_layuot": "row_major"}, "Did you mean 'scale_layout'"),
        ({"dtype": "float32"}, "Did you mean 'dtypes'"),
        ({"dtypes": ["int8"]}, "unknown dtype 'int8'"),
        ({"dtypes": []}, "dtypes is empty"),
        ({"skip": ["nonfinit"]}, "Did you mean 'nonfinite'"),
        ({"profile": "fast"}, "Choose from: quick, standard, exhaustive"),
        ({"seed": -1}, "seed is -1"),
        ({"device": "gpu"}, "device is 'gpu'"),
        ({"device": "cuda:99"}, "device is 'cuda:99', but"),
        ({"shapes": [(3, 33)]}, "multiples of 1 x 32"),
        ({"shapes": [(2**20, 2**20)]}, "the limit is"),
        ({"scale_layout": "nibbles"}, "nibbles"),
    ],
)
def test_a_bad_call_is_refused_at_once(keywords, message):
    with pytest.raises(ref.BitparityError, match=message):
        check(parts.Mx(), **{"contract": FP4, **keywords})


@pytest.mark.parametrize("bad_calls", [{2}, {2, 7, 8}], ids=["once", "now and then"])
def test_a_race_is_not_blamed_on_the_view_that_it_struck(bad_calls):
    calls = []

    def unsteady(x):
        calls.append(x)
        return (x * 2 if len(calls) in bad_calls else x).to(torch.float8_e5m2)

    (result,) = check(unsteady, "cast/e5m2", only="strides", dtypes=["float32"]).results
    assert result.pin == "nondeterministic"


@pytest.mark.parametrize("dirty_calls", [{2}, range(2, 99, 2)], ids=["once", "in turn"])
def test_an_unwritten_zero_is_not_blamed_on_a_race_or_a_view(dirty_calls):
    calls = []

    def skips_zeros(x):
        """Memory that nothing has poisoned holds the right zeros, but for some calls."""
        calls.append(x)
        y = torch.empty(len(x), 2 * x.shape[1])
        if torch._C._len_torch_dispatch_stack() == 0:
            y.fill_(len(calls) in dirty_calls)
        y[:, : x.shape[1]] = x
        return y

    def padded(x):
        return torch.cat([x, torch.zeros_like(x)], 1)

    verdict = check(skips_zeros, padded, example=lambda: (torch.randn(8, 16),), only="strides")
    assert verdict.results[0].pin == "unwritten-output"


def test_a_decoder_without_block_scales_is_diagnosed():
    def loses_nan(codes, scale):
        return np.nan_to_num(codes.view(ml_dtypes.float8_e4m3fn).astype(np.float32)) * scale

    verdict = check(loses_nan, "dequantize/fp8_static.vllm", only="nonfinite", framework="numpy")
    assert verdict.results[0].failure.cause.id == "nan-code"
