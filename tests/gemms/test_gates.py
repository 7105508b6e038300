"""What each gate lets through and what it stops, on a simulated Hopper."""

import ml_dtypes
import numpy as np
import pytest

from bitparity import reference as ref
from bitparity.conformance import assert_matches, check, identify
from bitparity.conformance.contracts.catalogue import get_contract
from bitparity.conformance.gemms import gates, summation
from bitparity.conformance.gemms.sampling import patches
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
    return get_contract("gemm/fp8").fitted("cuda:0", {})


def judged(contract, a, b, d):
    (comparison,) = contract.judge(contract.inputs_from([a, b, ONE, ONE]), {"d": d})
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


@pytest.mark.parametrize("order", [{}, {"promote_every": 128}, {"split_k": 4}])
def test_undeclared_on_hopper_its_own_truncation_raises_no_alarm(on_hopper, order):
    for a, b in ((gaussian(32, 2048), gaussian(32, 2048, 1)), (abs(gaussian(32, 2048)),) * 2):
        verdict = judged(on_hopper, a, b, ref.matmul(a, b, "hopper.wgmma", **order))
        assert not verdict.mismatches
        assert "13 fraction bits, the weakest known" in verdict.notes[0]


@pytest.mark.parametrize("gain", [0.99, 1.01])
def test_a_gain_within_hoppers_bound_shows_as_bias(on_hopper, gain):
    a, b = gaussian(64, 256), gaussian(64, 256, seed=1)
    verdict = judged(on_hopper, a, b, ref.matmul(a, b, "hopper.wgmma") * np.float32(gain))
    assert verdict.mismatches > verdict.elements / 4
    assert "lean one way" in verdict.notes[-1]


def test_exact_sums_catch_on_hopper_what_its_bound_cannot(on_hopper):
    inputs = on_hopper.ordinary((16, 48, 1040), np.dtype(np.float32))
    a, b, *scales = on_hopper.arguments(inputs)
    d = simulated(accumulation="hopper.wgmma")(a[:, :1024], b[:, :1024], *scales)
    (verdict,) = on_hopper.judge(inputs, {"d": d})
    assert verdict.wrong[::3, ::3].mean() > 0.8
    assert not verdict.wrong[1::3].any()


@pytest.mark.parametrize("shape", [(8192, 8192, 8192), (1, 28672, 8192), (1000, 1008, 512)])
def test_a_sample_holds_both_edges_of_every_tile(shape):
    chosen = patches(*shape, gates.MODEL_PRODUCTS)
    count = sum(len(rows) * len(columns) for rows, columns in chosen)
    assert count < min(shape[0] * shape[1], 4 * gates.MODEL_PRODUCTS / shape[2])
    for size, indices in zip(shape, zip(*chosen, strict=True), strict=False):
        edges = {*range(0, size, 16), *range(15, size, 16), size - 1}
        assert edges <= set(np.concatenate(indices).tolist())


def test_a_sampled_product_says_so_and_still_sees_a_tiles_edge(monkeypatch):
    monkeypatch.setattr(gates, "MODEL_PRODUCTS", 1 << 16)
    monkeypatch.setattr(gates, "BOUND_PRODUCTS", 1 << 17)
    a, b = gaussian(256, 64), gaussian(256, 64, seed=1)
    d, contract = ref.matmul(a, b, **HOPPER), get_contract("gemm/fp8", HOPPER)
    verdict = judged(contract, a, b, d)
    assert not verdict.mismatches
    assert 0 < verdict.elements < d.size
    assert "the model judged a sample of" in verdict.notes[-1]
    d[127] = np.nextafter(d[127], np.float32(0))
    assert judged(contract, a, b, d).mismatches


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


def test_identify_takes_tf32_operands():
    def dot(a, b):
        return ref.matmul(a, b, "ampere.mma_sync")

    found = identify(dot, "gemm", framework="numpy", a_format="tf32")
    assert "4 products a step, 24 fraction bits" in str(found)
