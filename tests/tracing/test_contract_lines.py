"""The contracts' arithmetic in torch: it agrees with them, and its edits name a kernel's fault."""

from functools import partial

import numpy as np
import pytest
import torch
from reported_faults import REPORTS

from bitparity.conformance import check
from bitparity.conformance.calling.examination import Examination
from bitparity.conformance.core.plan import Case
from bitparity.conformance.core.settings import Settings
from bitparity.conformance.core.suspect import Probe
from bitparity.conformance.engine.declaring import make_kernel
from bitparity.conformance.inputs.shapes import shapes_for
from bitparity.conformance.judging.judge import correct_outputs, judge
from bitparity.conformance.judging.solving import numbers_of
from bitparity.conformance.tracing.suspects.screening import Screen
from bitparity.conformance.tracing.suspects.twins import Twin

FP8 = torch.float8_e4m3fn
CONTRACTS = [
    ("cast/e2m1", {}),
    ("decode/e4m3fn", {}),
    ("quantize/q8_0.gguf", {}),
    ("quantize/mxfp4.floor", {}),
    ("dequantize/mxfp4.floor", {}),
    ("checkpoint/gptq", {}),
    ("scale/current.te", {}),
    ("scale/delayed.te", {}),
    ("stats/tensor", {}),
    ("fused/layernorm", {}),
    ("fused/silu_mul_quantize", {}),
    ("gemm/fp8", {"bias": True, "activation": "gelu", "accumulate": True}),
    ("gemm/int8", {"a_zero_point": "row", "b_zero_point": "row", "scales": "row"}),
    ("gemm/block_scaled", {"recipe": "nvfp4.te"}),
    ("gemm/weight_only", {"group": 64, "zero_points": "integer", "bias": True}),
    ("cache/write", {"scales": "token"}),
    ("cache/write", {"scales": "head", "rope": "neox"}),
    ("cache/write", {"rope": "gptj", "rotary_dim": 32}),
    ("cache/read", {"layout": "mla.656"}),
    ("attention/paged", {"window": 32, "softcap": 30, "scales": "head"}),
    ("attention/paged", {"layout": "mla.656"}),
    ("moe/route", {"scoring": "sigmoid", "bias": True, "scaling_factor": 2.5}),
    ("moe/combine", {"remote": True}),
    ("moe/layer", {"bias": True, "activation": "gelu", "gate_up": "interleaved"}),
]


@pytest.mark.parametrize(("name", "options"), CONTRACTS, ids=[name for name, _ in CONTRACTS])
def test_the_lines_give_what_the_contract_expects(name, options):
    kernel = make_kernel(lambda *_: None, name, **options)
    contract, plan = kernel.contract, next(Examination(kernel, Settings()).plans())
    inputs = contract.ordinary(shapes_for(contract, plan).plain(), plan.dtype)
    outputs = correct_outputs(contract, inputs)
    probe, twin = Probe(Case("", inputs), outputs, judge(contract, inputs, outputs)), Twin(contract)
    sample = twin.sample(next(twin.parts(inputs)), probe)
    assert sample.verdicts
    for output, each in sample.verdicts.items():
        due = numbers_of(each.format, each.expected)
        got = Screen(sample, output).rounding_as_written().result({})
        is_close = np.isclose(got, due, rtol=2**-6, atol=2**-10 * np.abs(due).mean())
        assert is_close.mean() > 0.99, output


def cause_of(kernel, contract, **options):
    (result,) = check(kernel, contract, only="values", skip="nonfinite", **options).results
    cause = result.failure.cause
    assert cause.explained == cause.examined
    return cause


def test_a_rounding_between_a_gemms_scales_and_its_bias():
    def kernel(a, b, a_scale, b_scale, bias):
        scaled = (a.double() @ b.double().T).float() * a_scale * b_scale
        return scaled.half().float() + bias

    cause = cause_of(kernel, "gemm/int8", bias=True)
    assert cause.text.startswith("the result of `mul` is rounded to float16, in `scaled = sums *")


def routed(logits, narrow):
    scores = logits.float().softmax(-1)
    ids = scores.argsort(dim=-1, descending=True, stable=True)[:, :2]
    chosen = scores.gather(-1, ids)
    return narrow(chosen / chosen.sum(-1, keepdim=True)).float(), ids


def test_a_wider_range_does_not_hide_the_step_that_rounds():
    cause = cause_of(lambda x: routed(x, torch.Tensor.bfloat16), "moe/route", dtypes="bfloat16")
    assert cause.text.startswith("the result of `div` is rounded to bfloat16, in `topk_weights =")
    assert (cause.declare, cause.remaining) == ({"score_dtype": "input"}, "")


@pytest.mark.slow
def test_an_expert_without_its_gate_lacks_no_row():
    def kernel(x, w13, w2, topk_weights, topk_ids):
        out = torch.zeros(x.shape)
        for expert in range(len(w13)):
            tokens, slots = torch.where(topk_ids == expert)
            _, up = (x[tokens].float() @ w13[expert].float().T).chunk(2, dim=1)
            out.index_add_(0, tokens, up @ w2[expert].float().T * topk_weights[tokens, slots, None])
        return out.to(x.dtype)

    assert (
        "is left out, and operand 2 goes on, in `h ="
        in cause_of(kernel, "moe/layer", dtypes="bfloat16").text
    )


def quantized(x):
    wide = x.float()
    scale = wide.abs().amax(-1, keepdim=True).clamp(min=1e-10) / 448
    return (wide / scale).clamp(-448, 448).to(FP8), scale


def test_an_amax_that_skips_its_last_partial_tile():
    def kernel(x):
        whole = torch.nn.functional.pad(x[:, : x.shape[1] // 256 * 256].float(), (0, 1))
        scale = whole.abs().amax(-1, keepdim=True).clamp(min=1e-10) / 448
        return (x.float() / scale).clamp(-448, 448).to(FP8), scale

    def example(rows=16, cols=1024):
        return (torch.randn(rows, cols).bfloat16(),)

    cause = cause_of(kernel, quantized, example=example, dtypes="bfloat16")
    assert cause.text.startswith("`amax` leaves out its last partial tile of 256")


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("variance_stored_for_rsigma", "it stores `variance` in place of `rsigma`"),
        ("angles_in_float16", "it computes in float16"),
        ("negatives_become_their_magnitude", "loses its sign"),
        ("zero_point_subtracted_in_int8", "`sub` wraps around in int8"),
    ],
)
def test_a_reported_fault_that_adds_something(name, said):
    _, model, contract, keywords = REPORTS[name]
    kernel, right = (partial(model, fault=fault) for fault in (True, False))
    (result,) = check(kernel, contract or right, only="values", **keywords).results
    assert said in result.failure.cause.text
