"""What each gate lets through and what it stops, on a simulated Hopper."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from bitparity import reference as ref
from bitparity.conformance import assert_matches, check, identify
from bitparity.conformance.core.settings import Settings
from bitparity.conformance.engine.declaring import make_kernel
from bitparity.conformance.engine.run import run_check
from bitparity.conformance.judging.judge import correct_outputs, judge
from bitparity.conformance.ops.catalogue import get_contract
from bitparity.conformance.ops.gemm.sums import finding, gates, product, summation
from zoo import FAULTS

E4M3 = ml_dtypes.float8_e4m3fn
ONE = np.ones((), np.float32)
HOPPER = {"accumulation": "hopper.wgmma", "promote_every": 128}


def simulated(out_dtype=np.float32, **sums):
    return lambda a, b, a_scale, b_scale: (ref.matmul(a, b, **sums) * (a_scale * b_scale)).astype(
        out_dtype
    )


def gaussian(rows, depth, seed=0):
    return np.random.default_rng(seed).normal(size=(rows, depth)).astype(E4M3)


@pytest.fixture
def on_hopper(monkeypatch):
    """Judges `gemm/fp8` as it is judged on that GPU when nothing is declared."""
    monkeypatch.setattr(summation, "generation_of", lambda device: "hopper")
    return get_contract("gemm/fp8").specialize("cuda:0", {})


def judged(contract, a, b, d):
    (comparison,) = judge(contract, contract.signature.inputs_from([a, b, ONE, ONE]), {"d": d})
    return comparison


def test_a_declared_model_leaves_one_code_and_no_more():
    a, b = gaussian(16, 4096), gaussian(16, 4096, seed=1)
    d = ref.matmul(a, b, **HOPPER)
    contract = get_contract("gemm/fp8", HOPPER)
    assert (judged(contract, a, b, d).mismatches, judged(contract, a, b, d).open) == (0, 0)
    assert judged(contract, a, b, np.nextafter(d, np.float32(0))).mismatches == d.size


@pytest.mark.parametrize("declared", [{}, {"accumulation": "hopper.wgmma"}])
def test_another_accumulation_is_named_with_its_declaration(declared):
    a, b = gaussian(32, 512), gaussian(32, 512, seed=1)
    with pytest.raises(AssertionError, match=r'accumulation="hopper\.wgmma", promote_every=128'):
        assert_matches("gemm/fp8", (a, b, 1.0, 1.0), ref.matmul(a, b, **HOPPER), **declared)


def in_another_order(a, b):
    """Hopper's instruction on K shuffled, which no model gives."""
    order = np.random.default_rng(0).permutation(a.shape[1])
    return ref.matmul(a[:, order], b[:, order], "hopper.wgmma")


@pytest.mark.parametrize("out_dtype", [np.float32, ml_dtypes.bfloat16])
@pytest.mark.parametrize(
    "order", [{}, {"promote_every": 128}, {"split_k": 4}, {"split_k": 11, "split_k_tile": 64}]
)
def test_undeclared_on_hopper_the_model_is_found_and_leaves_one_code(on_hopper, order, out_dtype):
    contract = get_contract("gemm/fp8", {"out_dtype": out_dtype}).specialize("cuda:0", {})
    for a, b in ((gaussian(48, 2048), gaussian(48, 2048, 1)), (abs(gaussian(32, 2048)),) * 2):
        d = ref.matmul(a, b, "hopper.wgmma", **order).astype(out_dtype)
        verdict = judged(contract, a, b, d)
        assert (verdict.mismatches, verdict.open, verdict.unjudged) == (0, 0, None)


@pytest.mark.parametrize("order", [{}, {"promote_every": 128}])
@pytest.mark.parametrize("depth", [256, 4096])
def test_one_output_that_leaves_the_found_model_fails(on_hopper, order, depth):
    contract = get_contract("gemm/fp8", {"out_dtype": "bfloat16"}).specialize("cuda:0", {})
    a, b = gaussian(64, depth), gaussian(64, depth, 1)
    d = ref.matmul(a, b, "hopper.wgmma", **order).astype(ml_dtypes.bfloat16)
    d.view(np.uint16)[37, 11] += 1
    assert np.argwhere(judged(contract, a, b, d).wrong).tolist() == [[37, 11]]


def test_rows_of_zeros_beside_a_faulty_band_of_columns_do_not_hide_the_model(on_hopper):
    a, b = gaussian(32, 2048), gaussian(64, 2048, 1)
    a[24:] = 0
    d = ref.matmul(a, b, **HOPPER)
    d[:, :16] = 0
    verdict = judged(on_hopper, a, b, d)
    assert verdict.wrong[:24, :16].sum() == verdict.mismatches == 24 * 16


def test_promoted_chains_may_be_joined_otherwise_in_some_tiles(on_hopper):
    a, b = gaussian(64, 2048), gaussian(64, 2048, 1)
    a[:, :128] *= E4M3(64)
    b[:, :128] *= E4M3(64)
    d = ref.matmul(a, b, **HOPPER)
    tail, head = (ref.matmul(a[:16, k], b[:, k], **HOPPER) for k in (slice(384, None), slice(384)))
    assert (d[:16] != tail + head).any()
    d[:16] = tail + head
    assert not judged(on_hopper, a, b, d).mismatches


WRONG_PRODUCTS = {
    "16 zeroed rows": lambda d: np.concatenate([d[:-16], 0 * d[-16:]]),
    "a zeroed tile": lambda d: np.where(np.add.outer(*[np.arange(len(d)) // 8] * 2), d, 0),
    "noise": lambda d: d + np.random.default_rng(0).normal(0, d.std(), d.shape).astype(d.dtype),
    "transposed": lambda d: d.T.copy(),
}


@pytest.mark.sampled(every=5)
@pytest.mark.parametrize("fault", WRONG_PRODUCTS)
@pytest.mark.parametrize("sums", [{"accumulation": "exact"}, {"accumulation": "hopper.wgmma"}])
def test_a_recorded_call_from_a_gpu_is_not_excused_by_a_useless_bound(on_hopper, fault, sums):
    a, b = gaussian(32, 1024), gaussian(32, 1024, 1)
    d = ref.matmul(a, b, **sums)
    assert_matches("gemm/fp8", (a, b, 1.0, 1.0), d, device="cuda")
    with pytest.raises(AssertionError):
        assert_matches("gemm/fp8", (a, b, 1.0, 1.0), WRONG_PRODUCTS[fault](d), device="cuda")


def test_a_recorded_call_that_no_model_gives_passes_only_under_a_bound_that_excludes_zero(
    on_hopper,
):
    a, b = gaussian(32, 1024), gaussian(32, 1024, 1)
    short = a[:, :128], b[:, :128]
    assert_matches("gemm/fp8", (*short, 1.0, 1.0), in_another_order(*short), device="cuda")
    with pytest.raises(AssertionError, match=r"could not be judged.*would also accept zero"):
        assert_matches("gemm/fp8", (a, b, 1.0, 1.0), in_another_order(a, b), device="cuda")


@pytest.fixture
def check_as_on_hopper(on_hopper):
    def run(function, name, **settings):
        kernel = make_kernel(function, "gemm/fp8", framework="numpy")
        return run_check(replace(kernel, contract=on_hopper), name, Settings(**settings)).result

    return run


def unknown(a, b, a_scale, b_scale):
    return in_another_order(a, b) * (a_scale * b_scale)


@pytest.mark.slow
def test_exact_sums_stand_in_where_no_model_fits(check_as_on_hopper):
    def loses_an_output(a, b, a_scale, b_scale):
        d = unknown(a, b, a_scale, b_scale)
        d[:, 7:8] *= a.shape[1] < 1024
        return d

    right = check_as_on_hopper(unknown, "shapes")
    assert right.status == "pass"
    assert "exact sums stood in" in right.left_out[0]
    assert check_as_on_hopper(loses_an_output, "shapes").failure.index[1] == 7


def test_nothing_stands_in_for_a_users_tensor(check_as_on_hopper, tmp_path):
    save_file({"x": gaussian(8, 2048).astype(np.float32)}, tmp_path / "x.safetensors")
    result = check_as_on_hopper(unknown, "tensors", tensors=str(tmp_path))
    assert result.status == "error"
    assert "could not be judged" in result.reason


@pytest.mark.parametrize("gain", [0.99, 1.01])
def test_a_gain_within_hoppers_bound_shows_as_bias(on_hopper, gain):
    a, b = gaussian(64, 256), gaussian(64, 256, seed=1)
    verdict = judged(on_hopper, a, b, ref.matmul(a, b, "hopper.wgmma") * np.float32(gain))
    assert verdict.mismatches > verdict.elements / 4
    assert "lean one way" in verdict.notes[-1]


def test_exact_sums_catch_on_hopper_what_its_bound_cannot(on_hopper):
    inputs = on_hopper.ordinary((16, 48, 1040), np.dtype(np.float32))
    a, b, *scales = on_hopper.signature.arguments(inputs)
    d = simulated(accumulation="hopper.wgmma")(a[:, :1024], b[:, :1024], *scales)
    (verdict,) = judge(on_hopper, inputs, {"d": d})
    assert verdict.wrong[::3, ::3].mean() > 0.8
    assert not verdict.wrong[1::3].any()


@pytest.mark.parametrize("declared", [{}, HOPPER, {"accumulation": "hopper.wgmma"}])
def test_a_product_too_large_for_its_model_hides_no_tile(monkeypatch, on_hopper, declared):
    monkeypatch.setattr(gates, "MODEL_PRODUCTS", 1 << 18)
    monkeypatch.setattr(product, "_TILE_SIDES", (64, 64))
    a, b = gaussian(160, 1024), gaussian(144, 1024, seed=1)
    d = ref.matmul(a, b, **(declared or HOPPER))
    contract = get_contract("gemm/fp8", declared).specialize("cuda:0", {})
    verdict = judged(contract, a, b, d)
    assert (verdict.mismatches, verdict.elements, verdict.unjudged) == (0, d.size, None)
    assert "the outputs farthest from the float64 product" in verdict.notes[-1]
    for row, column in np.random.default_rng(0).integers(0, 136, (4, 2)):
        for gain in (0, 1.1):
            tile, wrong = np.s_[row : row + 8, column : column + 8], d.copy()
            wrong[tile] *= gain
            found = judged(contract, a, b, wrong).wrong
            assert found[tile].sum() == found.sum() > 16


def test_a_fault_that_holds_all_the_farthest_outputs_does_not_hide_the_model(
    monkeypatch, on_hopper
):
    monkeypatch.setattr(gates, "MODEL_PRODUCTS", 1 << 18)
    contract = get_contract("gemm/fp8", {"out_dtype": "bfloat16"}).specialize("cuda:0", {})
    a, b = gaussian(96, 2048), gaussian(96, 2048, seed=1)
    right = ref.matmul(a, b, **HOPPER).astype(ml_dtypes.bfloat16)
    d, tile = right.copy(), np.s_[40:44, 16:20]
    d[tile] = 0
    tried, matches = [], finding.Sample.matches
    monkeypatch.setattr(finding.Sample, "matches", lambda *each: tried.append(0) or matches(*each))
    verdict = judged(contract, a, b, d)
    assert verdict.wrong[tile].sum() == verdict.mismatches == 16
    assert not np.any(verdict.unjudged)
    assert 'accumulation="hopper.wgmma", promote_every=128' in verdict.notes[0]
    assert np.array_equal(verdict.expected[tile], right[tile].view(np.uint16))
    assert len(tried) < 10


@pytest.mark.parametrize(
    "options", [{"out_dtype": "e4m3fn"}, {"gradient": True, "activation": "gelu", "bias": True}]
)
def test_outputs_that_span_the_product_are_judged_across_its_tiles(monkeypatch, options):
    monkeypatch.setattr(product, "_TILE_SIDES", (48, 48))
    contract = get_contract("gemm/fp8", options)
    inputs = contract.ordinary((700, 400, 128), np.dtype(np.float32))
    assert contract.product_of(inputs).distinct_shape[0] < 700
    answer, total = correct_outputs(contract, inputs), contract.signature.outputs[-1].name
    assert not any(each.mismatches for each in judge(contract, inputs, answer))
    (wrong,) = judge(contract, inputs, {total: answer[total] * np.float32(1.1)})
    assert wrong.mismatches > 0.9 * wrong.elements


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "declared"),
    [
        ("gemm-partial-sums-in-float16", {"split_k_dtype": "input"}),
        ("gemm-partial-sums-in-float16", {"split_k_dtype": "float16", "split_k": 4}),
        ("gemm-scales-after-rounding", {"scale_applied": "output"}),
    ],
)
def test_a_convention_passes_once_declared(name, declared):
    (fault,) = (fault for fault in FAULTS if fault.name == name)
    verdict = fault.check(only=None, **declared)
    assert verdict.passed, str(verdict)


def test_a_failure_shrinks_to_one_product():
    kernel = simulated(accumulation="exact")

    def loses_a_column(a, b, a_scale, b_scale):
        return kernel(a * (np.arange(a.shape[1]) % 16 != 5).astype(E4M3), b, a_scale, b_scale)

    (result,) = check(loses_a_column, "gemm/fp8", framework="numpy", only="shapes").results
    a, b = result.failure.inputs[:2]
    assert (a.shape, a.nonzero, b.shape, b.nonzero) == ([1, 16], 1, [16, 16], 1)
    assert result.failure.cause.kind == "unexplained"


UNNAMED = ref.Accumulation(products=16, fraction_bits=11, result_bits=11)


@pytest.mark.sampled(every=3)
@pytest.mark.parametrize(
    ("sums", "out_dtype", "words"),
    [
        (HOPPER, ml_dtypes.bfloat16, "13 fraction bits, promoted every 128"),
        ({"accumulation": UNNAMED}, np.float32, "16 products a step, 11 fraction bits, in one"),
        ({"accumulation": "ada.mma_sync", "split_k": 3}, np.float32, "K split 3 ways"),
    ],
)
def test_identify_finds_the_accumulation(sums, out_dtype, words):
    found = identify(simulated(out_dtype, **sums), "gemm", framework="numpy", out_dtype=out_dtype)
    assert words in str(found)
    (match,) = found.matches
    wanted = get_contract("gemm/fp8", sums).summation
    assert get_contract(match.contract, match.options).summation == wanted


@pytest.mark.parametrize("carry", [0, 0x1000, 0x1FFF, None])
def test_undeclared_tf32_may_round_in_any_way_but_no_further(carry):
    a, b = np.random.default_rng(0).normal(size=(2, 32, 16)).astype(np.float32)

    def cut(x):
        return x if carry is None else (x.view(np.uint32) + carry >> 13 << 13).view(np.float32)

    assert_matches("gemm/fp8", (a, b), cut(a) @ cut(b).T, a_format="tf32")
    with pytest.raises(AssertionError):
        assert_matches(
            "gemm/fp8",
            (a, b),
            a.astype(ml_dtypes.bfloat16).astype(np.float32) @ b.T,
            a_format="tf32",
        )


@pytest.mark.slow
def test_identify_takes_tf32_operands():
    def dot(a, b):
        return ref.matmul(a, b, "ampere.mma_sync")

    found = identify(dot, "gemm", framework="numpy", a_format="tf32")
    assert "4 products a step, 24 fraction bits" in str(found)
