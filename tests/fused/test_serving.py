"""The residual, the forms of SwiGLU, masked experts and the bound on amax."""

from functools import partial

import numpy as np
import pytest
import torch

from bitparity import reference as ref
from bitparity.conformance import assert_matches, check
from bitparity.conformance.ops.catalogue import get_contract
from bitparity.reference import InputError
from bitparity.reference.bounds.intervals import Interval
from zoo.fused_faults import GPT_OSS, MASKED
from zoo.fused_parts import AddNorm, GptOss, bounded_scale, in_blocks

VALUES = ["boundaries", "tiny", "nonfinite"]
ROUNDED = {"residual_taken": "after_rounding"}


def with_fused_add(x):
    """The offset joins in one multiply-add, as in Triton's own kernel."""
    gate, up = x[:, ::2].float().clamp(max=7), x[:, 1::2].float().clamp(-7, 7)
    factor = (gate / (1 + torch.exp2(-1.702 * 1.4426950408889634 * gate))).double()
    return (factor * up + factor).float().to(x.dtype)


def capped_late(x):
    up, gate = x.float().tensor_split(2, dim=1)
    return (torch.nn.functional.silu(gate).clamp(max=10) * up.clamp(-10, 10)).to(x.dtype)


def one_scale_for_each_expert(x, counts):
    v = GptOss().values(x)
    v[torch.arange(x.shape[1]) >= counts[:, None]] = 0
    codes, scales = in_blocks(v.flatten(1), None, bounded_scale)
    return codes.view(v.shape), scales[..., None]


@pytest.mark.sampled(every=2)
@pytest.mark.parametrize(
    ("op", "kernel", "options"),
    [
        ("rmsnorm_quantize", AddNorm(), {"residual": True, "residual_dtype": "float32"}),
        (
            "layernorm_quantize",
            AddNorm(normalised=lambda x, r: (x + r).float()),
            {"residual": True} | ROUNDED,
        ),
        (
            "rmsnorm_quantize",
            AddNorm(scale_of=partial(bounded_scale, bound=1200)),
            {"residual": True, "amax_max": 1200},
        ),
        ("silu_mul_plain", GptOss().plain, GPT_OSS),
        ("silu_mul_plain", with_fused_add, GPT_OSS),
        (
            "silu_mul_plain",
            capped_late,
            {"gate_order": "up_first", "limit": 10, "limit_applied": "after_activation"},
        ),
        ("silu_mul_quantize", GptOss().masked, MASKED),
        ("silu_mul_quantize", one_scale_for_each_expert, MASKED | {"recipe": "fp8_tensor"}),
    ],
)
def test_a_torch_version_passes(op, kernel, options):
    verdict = check(kernel, f"fused/{op}", only=VALUES, dtypes=["float16"], **options)
    assert verdict.passed, str(verdict)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["fp8_row", "fp8_row.vllm"])
def test_a_quantiser_takes_a_bound_on_amax(recipe):
    def bounded(x):
        return in_blocks(x.float(), None, partial(bounded_scale, bound=6))

    options = {"only": ["boundaries"], "dtypes": ["bfloat16"]}
    assert check(bounded, f"quantize/{recipe}", amax_max=6, **options).passed
    assert not check(bounded, f"quantize/{recipe}", amax_max=7, **options).passed


@pytest.mark.parametrize(
    "options",
    [{"recipe": "nvfp4.vllm", "scale_layout": "scale_128x4"}, {"recipe": "fp8_tensor.te"}],
)
def test_the_in_tree_kernels_mask_experts(options, in_tree, target):
    options = options | {"experts": True, "gate_order": "up_first"}
    x = torch.randn(3, 5, 128, generator=torch.Generator().manual_seed(0)).bfloat16()
    x[0, 2:] = 1e4
    scale = [torch.tensor([1.0, 2.0, 3.0])] if "scale_layout" in options else []
    given = [each.to(target.device) for each in (x, *scale, torch.tensor([2, 0, 5]).int())]
    outputs = in_tree("fused/silu_mul_quantize", **options)(*given)
    assert_matches("fused/silu_mul_quantize", given, outputs, **options)


def test_values_that_may_have_either_sign_still_allow_the_least_scale():
    contract = get_contract("fused/layernorm_quantize").quantizer
    x = np.array([[1, 0.1]], np.float32)
    bounds = Interval(x, np.array([[0.9, -1.5]]), np.array([[1.1, 1.7]]))
    scales = ref.quantize(x, contract.recipe).scales.view(np.uint32)
    assert not contract.call({"x": x}, {"scales": scales}, bounds).mismatches(contract.recipe)
    assert contract.call({"x": x}, {"scales": scales - 2**22}, bounds).mismatches(contract.recipe)


def test_values_beyond_the_bound_saturate():
    x = np.array([[896, -4000, 2], [448, 1, 2]], np.float32)
    q = ref.quantize(x, ref.recipe("fp8_row.vllm", amax_max=896))
    assert q.scales.tolist() == [[2], [1]]
    assert ref.decode(q.codes, "e4m3fn").tolist() == [[448, -448, 1], [448, 1, 2]]


@pytest.mark.parametrize(
    ("rule", "scale"), [("skip", 2**-9 / 448), ("skip_unless_all", 2), ("propagate", np.nan)]
)
def test_the_bound_meets_nan_as_amax_does(rule, scale):
    recipe = ref.recipe("fp8_row.vllm", amax_max=896, nonfinite=rule)
    q = ref.quantize(np.full((1, 4), np.nan, np.float32), recipe)
    np.testing.assert_array_equal(q.scales, np.float32(scale))


@pytest.mark.slow
def test_only_the_rows_that_count_are_judged():
    x, counts = torch.randn(3, 4, 256).bfloat16(), torch.tensor([2, 0, 4], dtype=torch.int32)
    codes, scales = GptOss().masked(x, counts)
    scales[0, 2:], scales[1] = torch.nan, -1
    assert_matches("fused/silu_mul_quantize", (x, counts), (codes, scales), **MASKED)
    scales[0, 1] *= 2
    with pytest.raises(AssertionError, match="scales"):
        assert_matches("fused/silu_mul_quantize", (x, counts), (codes, scales), **MASKED)
    with pytest.raises(InputError, match=r"counts is \[3, 1, 5\], not whole numbers from 0 to 4"):
        assert_matches("fused/silu_mul_quantize", (x, counts + 1), (codes, scales), **MASKED)


@pytest.mark.parametrize(
    ("op", "options", "message"),
    [
        ("rmsnorm_plain", {"residual_taken": "after_rounding"}, "unknown option"),
        ("silu_mul_plain", {"limit": 0}, "limit is 0; give a number above zero"),
        ("silu_mul_plain", {"alpha": "1.7"}, "give a finite number"),
        ("silu_mul_quantize", {"experts": True, "recipe": "fp8_128x128"}, "blocks span rows"),
        ("rmsnorm_quantize", {"amax_max": -1}, "amax_max is -1"),
        ("rmsnorm_quantize", {"amax_max": 5, "recipe": "fp8_static.vllm"}, "no amax"),
    ],
)
def test_a_bad_option_is_named(op, options, message):
    with pytest.raises(InputError, match=message):
        get_contract(f"fused/{op}", options)
