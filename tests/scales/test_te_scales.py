"""TransformerEngine's delayed and current scaling."""

import numpy as np
import pytest
import torch
from golden import assert_same_bits

from bitparity import reference as ref
from bitparity.conformance import check
from bitparity.device.ops import scaling
from bitparity.reference.recipes.tensor_scale_rules import DELAYED_RULES
from bitparity.reference.te import DelayedScaling

LARGEST = float(np.finfo(np.float32).max)


def one_tensor(history, rule="delayed.te", **options):
    return DelayedScaling(np.array(history)[:, None], [8.0]).updated(rule, **options)


@pytest.mark.parametrize(
    ("rule", "history", "options", "scale"),
    [
        ("delayed.te", [2, 4, 1], {}, 112),
        ("delayed.te", [2, 4, 1], {"amax_choice": "most_recent"}, 224),
        ("delayed.te", [2, 4, 1], {"margin": 2, "format": "e5m2"}, 3584),
        ("delayed.te", [1e-40], {}, LARGEST),
        ("delayed.te", [0, 0], {}, 8),
        ("delayed.te", [np.inf, 1], {}, 8),
        ("delayed.te", [np.nan, 2], {}, 224),
        ("delayed.te", [np.nan, 2], {"amax_choice": "most_recent"}, 8),
        ("delayed.te", [0, 2], {}, 224),
        ("delayed.te_bulk", [0, 2], {}, 8),
        ("delayed.te_python", [np.nan, 2], {}, 8),
        ("delayed.te_python", [1e-40], {}, LARGEST),
        ("delayed.te_2022", [1], {}, 256),
        ("delayed.te_2022", [1000], {}, 0.25),
        ("delayed.te_2022", [1, 1000], {"margin": 3}, 32),
        ("delayed.te_2022", [np.inf], {}, 0.125),
        ("delayed.te_2022", [1e-40], {}, np.inf),
        ("delayed.te_2022", [0], {}, 8),
    ],
)
def test_the_new_scale(rule, history, options, scale):
    state = one_tensor(history, rule, **options)
    assert state.scale.tolist() == [scale]
    assert_same_bits(state.scale_inv, np.array([1 / scale], np.float32))


@pytest.mark.parametrize(
    ("rule", "before", "after"),
    [
        ("delayed.te", [5, 6, 7, 8], [0, 7, 8, 5]),
        ("delayed.te", [5], [0]),
        ("delayed.te", [0, 6, 7], [0, 7, 0]),
        ("delayed.te_bulk", [0, 6, 7], [0, 6, 7]),
        ("delayed.te_bulk", [5, 6, 7], [0, 7, 5]),
    ],
)
def test_the_roll(rule, before, after):
    assert one_tensor(before, rule).amax_history[:, 0].tolist() == after


def test_a_spike_holds_the_scale_down_for_as_many_steps_as_the_history_is_long():
    state, scales = DelayedScaling.start(2, history_length=3), []
    for amax in (1, 64, 1, 1, 1, 2):
        state = state.observed([amax, 7]).observed([0.5, 0.5]).updated()
        scales.append(state.scale.tolist())
    assert scales == [[scale, 64] for scale in (448, 7, 7, 7, 448, 224)]


def test_the_python_rule_is_what_torch_computes():
    amax = np.random.default_rng(0).uniform(0.01, 100, 1000).astype(np.float32)
    state = DelayedScaling(amax[None], np.ones(1000))
    in_torch = (448.0 / torch.from_numpy(amax) / 2**3).numpy()
    assert_same_bits(state.updated("delayed.te_python", margin=3).scale, in_torch)
    assert (state.updated("delayed.te", margin=3).scale != in_torch).any()


@pytest.mark.parametrize("rule", DELAYED_RULES)
@pytest.mark.parametrize(("amax_choice", "margin"), [("max", 0), ("most_recent", 40)])
def test_the_kernel_follows_a_long_run_on_its_own_state(rule, amax_choice, margin):
    generator, state = np.random.default_rng(1), DelayedScaling.start(37, history_length=5)
    history, scale = torch.zeros(5, 37), torch.ones(37)
    for _ in range(60):
        amax = np.exp2(generator.uniform(-149, 127, 37)).astype(np.float32)
        amax[generator.integers(0, 37, 6)] = [0, 0, 0, 0, np.inf, np.nan]
        state = state.observed(amax).updated(rule, amax_choice=amax_choice, margin=margin)
        history[0] = torch.maximum(history[0], torch.from_numpy(amax))
        history, scale, scale_inv = scaling.delayed_update(
            history, scale, rule, amax_choice=amax_choice, margin=margin
        )
        assert_same_bits(history.numpy(), state.amax_history)
        assert_same_bits(scale.numpy(), state.scale)
        assert_same_bits(scale_inv.numpy(), state.scale_inv)


@pytest.mark.parametrize(
    ("rule", "options", "cause"),
    [
        *((rule, {}, f"rule={rule}") for rule in ("delayed.te_bulk", "delayed.te_python")),
        ("delayed.te_2022", {"amax_choice": "max"}, "rule=delayed.te_2022"),
        ("delayed.te", {"margin": 1}, "margin=1"),
        ("delayed.te", {"amax_choice": "most_recent"}, "amax_choice=most_recent"),
    ],
)
def test_the_contract_tells_the_rules_apart(rule, options, cause):
    def update(amax_history, scale):
        return scaling.delayed_update(amax_history, scale, rule, **options)

    failed = [r for r in check(update, "scale/delayed.te", only="boundaries").results if r.failed]
    assert [result.failure.cause.id for result in failed] == [cause]


@pytest.mark.parametrize(
    ("x", "options", "scale"),
    [
        ([1, -7, np.nan], {}, 64),
        ([3], {"power_of_two": True}, 128),
        ([0.25], {"epsilon": 0.5, "format": "e5m2"}, 114688),
        ([0, 0], {}, 1),
        ([], {}, 1),
        ([np.inf, 1], {}, 1),
        ([1e-40], {}, LARGEST),
        ([1e-40], {"power_of_two": True}, 2.0**127),
    ],
)
def test_current_scaling(x, options, scale):
    x = np.array(x, np.float32)
    assert float(ref.te.current_scale(x, **options)) == scale
    assert float(scaling.current_scale(torch.from_numpy(x), **options)) == scale


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: DelayedScaling(np.zeros((4, 2)), np.ones(3)), r"scale \(3,\)"),
        (lambda: DelayedScaling.start(2).observed([1.0]), "one per tensor"),
        (lambda: DelayedScaling.start(2).updated(margin=-1), "margin is -1"),
        (lambda: DelayedScaling.start(2).updated(format="e2m1"), "e4m3fn, e5m2"),
        (lambda: ref.te.current_scale(np.ones(2), epsilon=-1), "epsilon is -1"),
        (lambda: scaling.delayed_update(torch.ones(4, 2), torch.ones(3)), r"\[3\]"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ref.InputError, match=message):
        call()
