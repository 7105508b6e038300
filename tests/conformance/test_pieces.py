"""A huge call is judged in pieces, and gets the verdict that it would get whole."""

import numpy as np
import pytest
import torch

from bitparity.conformance.core.plan import Plan
from bitparity.conformance.core.settings import PROFILES
from bitparity.conformance.judging import judge
from bitparity.conformance.ops.catalogue import get_contract

SEPARABLE = [
    ("cast/e2m1", {}),
    ("cast/e4m3fn", {"rounding": "stochastic"}),
    ("decode/e5m2", {}),
    ("fused/transpose", {}),
    ("quantize/mxfp4.floor", {"scale_layout": "scale_128x4"}),
    ("quantize/nvfp4.trtllm", {"experts": True}),
    ("quantize/fp8_128x128.te", {}),
    ("quantize/q4_1.gguf", {}),
    ("dequantize/mxfp4.floor", {}),
]


def tall_inputs(contract):
    """Ordinary rows, then ones with NaN and inf, and a last piece that is short."""
    experts = contract.signature.experts
    plan = Plan(PROFILES["quick"], np.dtype(np.float32), experts=experts)
    shape = (*plan.plain_shape()[:-2], 640, 256)
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    x[..., 300, 5], x[..., 520, 40], x[..., 521, :] = np.nan, np.inf, 0
    return contract.from_values(x)


@pytest.mark.parametrize("is_wrong", [False, True])
@pytest.mark.parametrize(("name", "options"), SEPARABLE)
def test_the_pieces_add_up_to_the_whole(monkeypatch, name, options, is_wrong):
    contract = get_contract(name, options)
    inputs = tall_inputs(contract)
    outputs = judge.correct_outputs(contract, inputs)
    for array in outputs.values() if is_wrong else ():
        array.reshape(-1).view(np.uint8)[[array.nbytes // 2, -1]] ^= 3
    whole = judge.judge(contract, inputs, outputs)

    calls = []
    monkeypatch.setattr(judge, "compare", lambda *a, f=judge.compare: calls.append(1) or f(*a))
    monkeypatch.setattr(judge, "_HUGE", 1)
    monkeypatch.setattr(judge, "_PIECE", 1 << 16)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    joined = judge.judge(contract, inputs, outputs)

    def facts(each):
        arrays = each.expected, each.actual, each.wrong, *(each.ends or (each.expected,) * 2)
        return each.output, each.elements, each.open, [(a.shape, a.tobytes()) for a in arrays]

    assert len(calls) >= 3
    assert any(each.mismatches for each in whole) == is_wrong
    assert list(map(facts, joined)) == list(map(facts, whole))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("quantize/nvfp4.te", {"tensor_scale": "computed"}),
        ("quantize/mxfp4.floor", {"rounding": "stochastic", "random_bits": "own"}),
        ("quantize/fp8_1x128", {}),
        ("gemm/fp8", {}),
    ],
)
def test_what_is_found_from_the_whole_call_is_not_cut_up(name, options):
    assert not get_contract(name, options).is_separable
