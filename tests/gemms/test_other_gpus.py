"""Blackwell's block-scaled instructions and CDNA3, simulated: judging, identifying and bounding."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bitparity import reference as ref
from bitparity.conformance import assert_matches, check, identify
from bitparity.conformance.judging.judge import judge
from bitparity.conformance.ops.catalogue import get_contract
from bitparity.conformance.ops.gemm.sums import summation
from bitparity.conformance.ops.gemm.sums.problem import Problem
from bitparity.reference.bounds.sums import Operand, error_in

E2M1, E4M3, E8M0 = ml_dtypes.float4_e2m1fn, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e8m0fnu
MX, FP4, CDNA3 = "blackwell.tcgen05_mx", "blackwell.tcgen05_fp4", "cdna3.mfma"
FNUZ = {"a_format": "e4m3fnuz"}


def block_scaled(model, **order):
    def gemm(a, b, a_scale, b_scale, a_decode=1, b_decode=1):
        a, b = (x.view(E2M1) if x.dtype == np.uint8 else x for x in (a, b))
        b_scale = b_scale if len(b_scale) == len(b) else b_scale.repeat(128, axis=0)[: len(b)]
        sums = ref.matmul(a, b, model, block_scales=(a_scale, b_scale), **order)
        return sums * (a_decode * b_decode)

    return gemm


def on_cdna3(a, b, a_scale, b_scale):
    return ref.matmul(a, b, CDNA3) * (a_scale * b_scale)


def of_recipe(recipe):
    return {"recipe": recipe, "code_layout": "row_major", "out_dtype": "float32"}


KERNELS = {
    "nvfp4": (block_scaled(FP4), "gemm/block_scaled", of_recipe("nvfp4"), FP4),
    "mxfp4 by 64": (block_scaled(FP4), "gemm/block_scaled", of_recipe("mxfp4"), FP4),
    "mxfp4 by 32": (block_scaled(MX), "gemm/block_scaled", of_recipe("mxfp4"), MX),
    "mxfp8": (block_scaled(MX), "gemm/block_scaled", of_recipe("mxfp8"), MX),
    "1x128": (block_scaled(MX), "gemm/block_scaled", of_recipe("fp8_1x128_ue8m0"), MX),
    "cdna3": (on_cdna3, "gemm/fp8", FNUZ, CDNA3),
}
each_kernel = pytest.mark.parametrize(
    ("kernel", "contract", "options", "model"), KERNELS.values(), ids=KERNELS
)


@pytest.mark.sampled(every=3)
@each_kernel
def test_identify_finds_the_model(kernel, contract, options, model):
    found = identify(kernel, contract, framework="numpy", **options)
    twin = model.replace("blackwell.tcgen05", "rtx_blackwell.mma_sync")
    assert {match.options["accumulation"] for match in found.matches} == {model, twin}


@pytest.mark.sampled(every=2)
@each_kernel
def test_a_declared_model_passes_and_leaves_one_code(kernel, contract, options, model):
    declared = {**options, "accumulation": model, "scale_order": "product"}
    verdict = check(kernel, contract, framework="numpy", only=["shapes", "tiny"], **declared)
    assert verdict.passed, str(verdict)
    judging = get_contract(contract, declared)
    inputs = judging.ordinary((8, 16, 512), np.dtype(np.float32))
    d = kernel(*judging.signature.arguments(inputs))
    (off_by_one,) = judge(judging, inputs, {"d": np.nextafter(d, np.float32(np.inf))})
    assert off_by_one.mismatches == d.size


def test_the_wrong_instruction_fails_and_the_right_one_is_named():
    random = np.random.default_rng(0)
    codes = random.integers(0, 16, (2, 32, 256), np.uint8)
    inputs = (*codes, *random.integers(112, 128, (2, 32, 8), np.uint8).view(E8M0))
    d, options = block_scaled(FP4)(*inputs), of_recipe("mxfp4")
    assert_matches("gemm/block_scaled", inputs, d, accumulation=FP4, **options)
    with pytest.raises(AssertionError, match=f'declare accumulation="{FP4}"'):
        assert_matches("gemm/block_scaled", inputs, d, accumulation=MX, **options)
    chains = {"promote_every": 128, "split_k": 2, "split_k_tile": 192}
    d = block_scaled(FP4, **chains)(*inputs)
    assert_matches("gemm/block_scaled", inputs, d, accumulation=FP4, **options, **chains)


@pytest.mark.parametrize(
    ("contract", "options", "message"),
    [
        ("gemm/fp8", {"accumulation": MX}, "takes e8m0 scales.*here there are none"),
        ("gemm/block_scaled", {"accumulation": MX}, "under fp32 and fp32 scales"),
        ("gemm/block_scaled", {"accumulation": MX, "recipe": "nvfp4"}, "takes e8m0 scales"),
        ("gemm/block_scaled", {"accumulation": FP4, "recipe": "mxfp8"}, "takes e2m1 operands"),
    ],
)
def test_scales_that_an_instruction_cannot_take_are_refused(contract, options, message):
    with pytest.raises(ref.InputError, match=message):
        get_contract(contract, options)


def test_each_new_model_is_explained(call):
    assert "the tensor core applies the block scales" in call("explain", FP4)[1]
    assert "read from source only" in call("explain", CDNA3)[1].partition("cdna3.mfma:")[2]


def rows_of(dtype, depth, random, spread):
    """Gaussian, one-signed and negative over `spread` binades, then sparse and dense integers."""
    info = ml_dtypes.finfo(dtype)
    top = random.integers(info.minexp, min(info.maxexp, 40))
    wide = np.ldexp(
        random.normal(size=(3, depth)), top - random.integers(0, spread + 1, (3, depth))
    )
    integers = random.integers(-3, 4, (2, depth)) * (random.random((2, depth)) < [[0.1], [1]])
    rows = np.vstack([wide[0], abs(wide[1]), -abs(wide[2]), integers])
    return rows.clip(-float(info.max), float(info.max)).astype(dtype)


def assert_within_the_bounds(problem, sums, model, generation):
    """That of the model in any order; if it is a named one, of its GPU and of an unknown GPU."""
    rules = [(model, None), (None, generation), (None, None)]
    for declared, known in rules if isinstance(model, str) else rules[:1]:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(summation, "generation_of", lambda device, known=known: known)
            rule = summation.Summation(accumulation=declared, split_k=None, device="cuda:0")
            bound = rule.bound(problem)
        assert (np.abs(sums - bound.value) <= error_in(bound)).all()


seeds, spreads = st.integers(0, 2**32), st.integers(0, 40)
orders = st.fixed_dictionaries(
    {"promote_every": st.sampled_from([None, 64]), "split_k": st.integers(1, 3)}
)


@pytest.mark.parametrize(
    "dtype", [ml_dtypes.float8_e4m3fnuz, ml_dtypes.float8_e5m2fnuz, np.float16, ml_dtypes.bfloat16]
)
@given(seed=seeds, spread=spreads, depth=st.integers(1, 300), order=orders)
def test_the_bounds_hold_for_cdna3(dtype, seed, spread, depth, order):
    random = np.random.default_rng(seed)
    a, b = (rows_of(dtype, depth, random, spread) for _ in "ab")
    sums = ref.matmul(a, b, CDNA3, **order)
    assert_within_the_bounds(Problem(Operand(a), Operand(b)), sums, CDNA3, "cdna3")


@pytest.mark.parametrize(
    ("model", "element", "block", "scale", "highest_code"),
    [
        (MX, E4M3, 32, E8M0, 170),
        (MX, ml_dtypes.float8_e5m2, 32, E8M0, 170),
        (FP4, E2M1, 32, E8M0, 170),
        (FP4, E2M1, 16, E4M3, 126),
        # So few bits that subnormal scales show.
        (ref.accumulation(FP4, E2M1, fraction_bits=4), E2M1, 16, E4M3, 7),
    ],
)
@given(seed=seeds, spread=spreads, blocks=st.integers(1, 10), order=orders)
def test_the_bounds_hold_under_block_scales(
    model, element, block, scale, highest_code, seed, spread, blocks, order
):
    random = np.random.default_rng(seed)
    a, b = (rows_of(element, blocks * block, random, spread // 4) for _ in "ab")
    tops = random.integers(0, highest_code, (2, 5, 1), endpoint=True)
    codes = np.maximum(tops - random.integers(0, 3 * spread + 1, (2, 5, blocks)), 0)
    scales = codes.astype(np.uint8).view(scale)
    sums = ref.matmul(a, b, model, block_scales=scales, **order)
    problem = Problem(
        *(Operand(x, block, s.astype(np.float32)) for x, s in zip((a, b), scales, strict=True))
    )
    assert_within_the_bounds(problem, sums, model, "blackwell")
