"""The references of routing and of sorting, against worked answers and brute force."""

from itertools import combinations, permutations

import numpy as np
import pytest

from bitparity.reference.moe.alignment import Alignment
from bitparity.reference.moe.routing import Router, Routing
from bitparity.reference.moe.table import GATE_UP_ORDERS


def routing(logits, bias=None, **options):
    bias = None if bias is None else np.array(bias, np.float32)
    return Routing(Router(**options), np.array(logits, np.float32), bias)


def permitted(one_token, count):
    sets = list(combinations(range(one_token.logits.shape[1]), count))
    many = Routing(one_token.router, one_token.logits.repeat(len(sets), 0), one_token.bias)
    return [each for each, fits in zip(sets, many.permits(np.array(sets)), strict=True) if fits]


def test_weights_are_the_unbiased_scores_renormalised_and_scaled():
    # The scores are 1/2, 3/4, 1/4 and 1/2. The bias lifts expert 2 over the first and the last.
    chosen = routing(
        [[0, np.log(3), -np.log(3), 0]],
        [0, 0, 0.3, 0],
        top_k=2,
        scoring="sigmoid",
        scaling_factor=2.0,
    )
    assert chosen.ids.tolist() == [[1, 2]]
    weights = chosen.weights(chosen.ids)
    assert ((weights.low <= [1.5, 0.5]) & (weights.high >= [1.5, 0.5])).all()
    assert (weights.high - weights.low < 1e-5).all()


@pytest.mark.parametrize(
    ("ties", "sets"),
    [
        ("lower_index", [(0, 2)]),
        ("higher_index", [(2, 3)]),
        ("any", [(0, 2), (1, 2), (2, 3)]),
    ],
)
def test_equal_logits_tie(ties, sets):
    assert permitted(routing([[0.0, -0.0, 1, 0, -1]], top_k=2, ties=ties), 2) == sets


def test_only_scores_within_the_error_of_float32_may_change_places():
    assert permitted(routing([[1, 1 + 2**-23, 0]], top_k=1), 1) == [(0,), (1,)]
    assert permitted(routing([[1, 1 + 2**-16, 0]], top_k=1), 1) == [(1,)]


def test_a_group_is_ranked_by_its_best_two_or_by_its_best():
    logits = [[3, -3, 1, 1, -1, -1]]
    options = {"top_k": 2, "scoring": "sigmoid", "groups": 3, "top_groups": 1}
    assert permitted(routing(logits, group_score="top2", **options), 2) == [(2, 3)]
    assert permitted(routing(logits, group_score="max", **options), 2) == [(0, 1)]


def test_under_any_ties_just_the_choices_of_some_order_of_the_ties_are_permitted():
    generator, options = np.random.default_rng(0), {"top_k": 2, "groups": 3, "top_groups": 2}
    for logits in generator.integers(0, 3, (40, 6)).tolist():
        reachable = set()
        for order in permutations(range(3)):
            kept = sorted(order, key=lambda group: -max(logits[2 * group : 2 * group + 2]))[:2]
            for members in permutations([2 * group + n for group in kept for n in (0, 1)]):
                reachable.add(tuple(sorted(sorted(members, key=lambda e: -logits[e])[:2])))
        assert permitted(routing([logits], ties="any", **options), 2) == sorted(reachable), logits


def test_a_token_with_nan_may_have_any_experts_that_exist_and_are_distinct():
    chosen = routing([[np.nan, 0, 1]] * 4, top_k=2)
    ids = np.array([[0, 1], [1, 1], [0, 3], [-1, 2]])
    assert chosen.permits(ids).tolist() == [True, False, False, False]


def test_pairs_are_sorted_by_expert_and_padded():
    alignment = Alignment(np.array([3, 0, 3, -1, 3, 0]), block_size=2)
    assert alignment.sorted_ids.tolist() == [1, 5, 0, 2, 4, 6]
    assert alignment.block_experts.tolist() == [0, 3, 3]


def test_exactly_the_orders_within_each_expert_are_valid():
    alignment = Alignment(np.array([1, 0, 1, 1, 0]), block_size=2)
    orders = np.array([*permutations(range(6)), (1, 1, 0, 2, 3, 5), (1, 4, 0, 2, -1, 5)])
    valid = [o for o in orders if np.array_equal(alignment.in_rising_order(o), [1, 4, 0, 2, 3, 5])]
    assert len(valid) == 2 * 6
    assert all(set(order[:2]) == {1, 4} and order[5] == 5 for order in valid)


def test_a_stray_pair_counts_once():
    alignment = Alignment(np.zeros(4, int), block_size=4)
    assert alignment.in_rising_order(np.array([3, 3, 2, 1])).tolist() == [3, 1, 2, 3]


@pytest.mark.parametrize(
    ("order", "gate", "up"),
    [("gate_first", [0, 1], [2, 3]), ("up_first", [2, 3], [0, 1]), ("interleaved", [0, 2], [1, 3])],
)
def test_the_rows_of_gate_and_up(order, gate, up):
    assert [list(range(4)[rows]) for rows in GATE_UP_ORDERS[order].rows(2)] == [gate, up]
