"""The bound holds for kernels that tile, split and round in other ways, and is sharp."""

import math

import numpy as np
import pytest
import torch

from bitparity.conformance import assert_matches, check
from bitparity.conformance.core.allowed import Observed
from bitparity.conformance.ops.attention.cases import PATTERNS, PLAIN
from bitparity.conformance.ops.catalogue import get_contract
from bitparity.reference.base.arrays import FLOAT_DTYPES
from zoo.attention_parts import Tiled, by_sdpa

CONTRACT = "attention/paged"
TILINGS = {
    "forward": (Tiled(tile=16), {}),
    "backward and split": (Tiled(tile=48, splits=5, backward=True), {}),
    "a lagging maximum": (Tiled(tile=32, lag=8), {}),
    "float32 weights": (Tiled(weight_dtype=torch.float32), {"weight_format": "fp32"}),
    "int8 dequantised to 16 bits": (by_sdpa, {"format": "int8"}),
    "e5m2 dequantised to 16 bits": (by_sdpa, {"format": "e5m2"}),
    "a cap, sinks and the sum": (
        Tiled(tile=32, splits=2, softcap=5, returns_lse=True),
        {"softcap": 5, "sinks": True, "lse": "ln"},
    ),
}


@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("tiling", TILINGS)
def test_any_tiling_lies_within_the_bound(call, tiling, dtype, pattern):
    kernel, options = TILINGS[tiling]
    arguments = tuple(call(pattern=pattern, dtype=dtype, **options).values())
    assert_matches(CONTRACT, arguments, kernel(*arguments), **options)


@pytest.mark.parametrize("pattern", [name for name in PATTERNS if name != "Gaussian"])
@pytest.mark.parametrize("kernel", [Tiled(tile=32), Tiled(tile=32, lag=4, offset=4)])
def test_fp8_weights_pass_the_exact_inputs(call, kernel, pattern):
    arguments = tuple(call(pattern=pattern, q_format="e4m3fn").values())
    assert_matches(CONTRACT, arguments, kernel(*arguments), q_format="e4m3fn")


@pytest.mark.parametrize("kernel", [by_sdpa, Tiled(tile=48, splits=3, backward=True)])
def test_a_torch_version_passes(kernel):
    """benchmarks/attention.py tries every check, and ten seeds."""
    verdict = check(kernel, CONTRACT, dtypes=["bfloat16"], only=["values", "nonfinite"], seed=3)
    assert verdict.passed, str(verdict)


@pytest.mark.slow
def test_products_that_are_rounded_only_without_groups_are_found():
    """SGLang's kernel for decoding has such a path."""

    def rounded_products(q, k):
        return (q[..., None] * k[:, None]).bfloat16().float().sum(2)

    def kernel(q, k_cache, *rest):
        dot = rounded_products if q.shape[1] == k_cache.shape[2] else torch.matmul
        return Tiled(dot=dot, returns_lse=True)(q, k_cache, *rest)

    options = {"lse": "ln", "only": "boundaries", "dtypes": ["bfloat16"]}
    assert check(kernel, CONTRACT, **options).results[0].pin == "score_dtype=input"
    assert check(kernel, CONTRACT, score_dtype="input", **options).passed


def test_a_worked_example():
    # Two keys weigh 1 and 3, and a third, which the sequence does not have, would outweigh them.
    q, k, v = torch.zeros(1, 1, 16), torch.zeros(2, 2, 1, 16), torch.zeros(2, 2, 1, 16)
    q[0, 0, 0], k[1, 1, 0, 0], k[0, 0, 0, 0] = 1, 1, 100
    v[1, :, 0, 0], v[0, 0, 0, 0] = torch.tensor([8.0, 4.0]), 1000
    tables = [[1, 0]], [0, 1], [2]
    arguments = (q.half(), k.half(), v.half(), *map(np.array, tables), math.log(3))
    out = torch.zeros(1, 1, 16, dtype=torch.float16)
    out[0, 0, 0] = (1 * 8 + 3 * 4) / 4
    options = {"format": "input", "lse": "log2"}
    assert_matches(CONTRACT, arguments, (out, torch.tensor([[2.0]])), **options)
    with pytest.raises(AssertionError, match="1 of 16 elements of out differs"):
        assert_matches(CONTRACT, arguments, (out * 1.002, torch.tensor([[2.0]])), **options)
    with pytest.raises(AssertionError, match="lse is ln of the sum"):
        assert_matches(CONTRACT, arguments, (out, torch.tensor([[math.log(4)]])), **options)


@pytest.mark.parametrize("pattern", [name for name in PATTERNS if name != "Gaussian"])
def test_the_exact_inputs_leave_one_value(pattern):
    contract = get_contract(CONTRACT)
    builder = contract.cases_in(FLOAT_DTYPES["bfloat16"]).builder(
        PLAIN, patterns=[PATTERNS[pattern]]
    )
    (allowed,) = contract.allowed(builder.inputs(), Observed())
    assert allowed.unjudged is None
    assert allowed.open <= allowed.expected.size / 1000


@pytest.mark.parametrize(
    ("dtype", "options"), [("float16", {}), ("bfloat16", {"q_format": "e4m3fn"})]
)
@pytest.mark.parametrize("pattern", ["uniform", "dyadic", "late-maximum"])
def test_quotients_are_kept_away_from_ties(pattern, dtype, options):
    contract = get_contract(CONTRACT, options)
    builder = contract.cases_in(FLOAT_DTYPES[dtype]).builder(PLAIN, patterns=[PATTERNS[pattern]])
    (allowed,) = contract.allowed(builder.inputs(), Observed())
    assert allowed.open <= allowed.expected.size / 1000


def test_a_bound_that_zeros_would_fit_passes_nothing(call):
    arguments = tuple(call([(2, 600)], "Gaussian", q_format="e4m3fn").values())
    with pytest.raises(AssertionError, match="could not be judged"):
        assert_matches(CONTRACT, arguments, Tiled()(*arguments), q_format="e4m3fn")


def test_scores_too_large_for_float32_to_subtract_pass_nothing(call):
    arguments = call(pattern="large-scores")
    arguments["softmax_scale"] *= 1e7
    with pytest.raises(AssertionError, match="could not be judged"):
        assert_matches(CONTRACT, tuple(arguments.values()), arguments["q"] * 0)


def test_nan_among_the_keys_passes_nothing(call):
    arguments = call([(1, 16)], format="input")
    arguments["k_cache"][arguments["block_table"][0, 0], 3] = math.nan
    with pytest.raises(AssertionError, match="could not be judged: they meet NaN"):
        assert_matches(CONTRACT, tuple(arguments.values()), arguments["q"] * 0, format="input")


def test_a_kernel_for_one_size_of_head_and_page_is_told_what_to_declare():
    def picky(q, k_cache, *rest):
        assert k_cache.shape[1::2] == (16, 128)
        return Tiled()(q, k_cache, *rest)

    shapes = [(1, 1, 20, 1, 1, 64, 16)]
    verdict = check(picky, CONTRACT, only="shapes", dtypes=["float16"], shapes=shapes)
    declaration = "multiple_of={'head_dim': 128} and max_shape={'head_dim': 128, 'page_size': 16}"
    assert f"declare {declaration}" in verdict.results[0].reason


def test_every_sequence_heeds_what_the_kernel_declares():
    seen = set()

    def decoding(q, k_cache, v_cache, block_table, query_starts, kv_lengths, *scales):
        seen.update((n, *k_cache.shape[1::2]) for n in query_starts.diff().tolist())
        return Tiled()(q, k_cache, v_cache, block_table, query_starts, kv_lengths, *scales)

    verdict = check(
        decoding,
        CONTRACT,
        only=["values", "shapes", "nonfinite"],
        dtypes=["float16"],
        multiple_of={"head_dim": 64, "page_size": 32},
        max_shape={"queries": 1, "head_dim": 64, "page_size": 32},
    )
    assert verdict.passed, str(verdict)
    assert seen == {(1, 32, 64)}
