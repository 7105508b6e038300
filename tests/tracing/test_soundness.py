"""torch's own result always lies in the range, for each rule and for random graphs of them.

benchmarks/function_soundness.py runs the same trial under many more seeds, and on a GPU.
"""

from functools import cache

import pytest
import torch
from function_soundness import WITHIN, WRONG_ON_A_GPU, Trial, outcome_of
from function_steps import DTYPES, STEPS, evaluation, operands, outside, random_chain, traced

from bitparity.conformance.tracing import rules
from bitparity.conformance.tracing.nodes import name_of
from bitparity.conformance.tracing.ranges import complex_numbers
from bitparity.conformance.tracing.ranges.integers import bitwise
from bitparity.conformance.tracing.ranges.range import Range
from bitparity.conformance.tracing.settling import too_wide


@cache
def graph_of(name, dtype):
    return traced(STEPS[name], operands(0, dtype))


@pytest.mark.sampled(every=5)
@pytest.mark.parametrize("name", STEPS)
def test_each_step(name):
    for dtype in (torch.float32, DTYPES[1 + len(name) % 2]):
        for seed in range(2):
            given = operands(seed, dtype)
            assert outside(graph_of(name, dtype), given, STEPS[name](**given)) == 0


@pytest.mark.parametrize("name", STEPS)
def test_each_step_is_sharp_on_ordinary_values(name):
    """A rule that allowed anything would be sound too."""
    given = operands(0, torch.float32, hard=False)
    graph, right = graph_of(name, torch.float32), STEPS[name](**given)
    wrong = (right * 1.001 + 0.001).nan_to_num(1, 1, 1)
    each = evaluation(graph, given, wrong)
    kept = dict.fromkeys(each.optional_roundings, True)
    assert too_wide(each, kept) is None
    assert each.mismatches(kept) >= 0.97 * (wrong != right).sum() > 0


@pytest.mark.sampled(every=2)
@pytest.mark.parametrize("seed", range(40))
def test_random_graphs(seed):
    _, function = random_chain(seed)
    given = operands(seed, DTYPES[seed % 3])
    assert outside(traced(function, given), given, function(**given)) == 0


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("subject", ["bits and back", "searchsorted", 0, 1])
def test_compiled_results(subject, device):
    assert outcome_of(Trial("compiled", subject, torch.float32, range(2)), device) == WITHIN


@pytest.mark.gpu
@pytest.mark.parametrize("name", sorted(STEPS.keys() - WRONG_ON_A_GPU["eager"]))
def test_each_step_on_a_gpu(name):
    assert outcome_of(Trial("eager", name, DTYPES[len(name) % 3], range(2)), "cuda") == WITHIN


def test_fused_attention_may_flush_a_subnormal_result_but_no_other():
    given = operands(0, torch.bfloat16, hard=False)
    graph = traced(STEPS["causal attention"], given)
    for value, may_flush in (1e-39, True), (1e-37, False):
        given["y"].fill_(value)
        assert (outside(graph, given, torch.zeros_like(given["x"])) == 0) == may_flush


def test_every_rule_is_tried():
    nodes = (n for name in STEPS for n in graph_of(name, torch.float32).module.graph.nodes)
    tables = {
        *rules.ELEMENTWISE,
        *rules.OTHERS,
        *rules.WIDE_INTEGERS,
        *rules.MOVES,
        *rules.OF_CERTAIN_OPERANDS,
        *complex_numbers.RULES,
    }
    # Only some releases of torch leave these in a graph, and each shares another's rule.
    by_release = {"empty", "empty_permuted", "empty_strided", "_unsafe_view", "select_scatter"}
    by_release |= {"and", "or", "xor", "ldexp"}
    assert tables - set(map(name_of, nodes)) - by_release <= {"clamp_min"}  # tried below


def test_clamp_min_has_its_rule_where_a_release_leaves_it_in_the_graph():
    given = operands(0, torch.float32)
    graph = traced(lambda x, y: x.clamp(min=0.5), given)
    (node,) = (each for each in graph.module.graph.nodes if name_of(each) == "clamp")
    node.target, node.args = torch.ops.aten.clamp_min.default, node.args[:2]
    assert outside(graph, given, given["x"].clamp_min(0.5)) == 0
    assert outside(graph, given, given["x"].clamp_min(0.25)) > 0


def test_bitwise_operators_hold_every_result_of_a_wide_range():
    generator = torch.Generator().manual_seed(0)
    low = torch.randint(-128, 100, (4000,), generator=generator)
    high = low + torch.randint(0, 28, low.shape, generator=generator)
    masks = torch.randint(-128, 128, low.shape, generator=generator)
    is_sign = torch.arange(len(masks)) < 500
    masks[is_sign] = -128
    x = Range(low.double(), low.double(), high.double())
    for name in ("and", "or", "xor"):
        operation = getattr(torch, f"bitwise_{name}")
        for a, b in (x, Range.of(masks)), (Range.of(masks), x):
            y = bitwise(name, a, b, torch.int8)
            assert (y.high - y.low < 28)[is_sign & ((low < 0) == (high < 0))].all()
            for step in range(28):
                result = operation(torch.minimum(low + step, high), masks)
                assert ((y.low <= result) & (result <= y.high)).all(), name
