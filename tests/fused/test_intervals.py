"""The intervals hold what float32 arithmetic gives in any order, and little else."""

import itertools
import math
import operator
from fractions import Fraction

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from bitparity.conformance.core.allowed import Allowed
from bitparity.conformance.core.codes import codes_at
from bitparity.conformance.inputs.elementwise import every_pattern
from bitparity.reference import encode
from bitparity.reference.base.arrays import FLOAT_DTYPES, bits_of
from bitparity.reference.bounds import activations
from bitparity.reference.bounds.intervals import Interval, error_of, product, total
from bitparity.reference.formats.table import get_format

FP32 = get_format("fp32")
EDGES = [-np.inf, -3.0, -0.0, 0.0, 2.0, np.inf]


def holds(interval, values):
    return ~Allowed.within("v", FP32, interval).rejects(bits_of(np.asarray(values, np.float32)))


def spread(shape, exponents, seed=0):
    generator = np.random.default_rng(seed)
    return (generator.standard_normal(shape) * 2.0 ** generator.integers(*exponents, shape)).astype(
        np.float32
    )


def test_the_error_of_roundings_compounds():
    assert error_of(0) == 0
    assert error_of(1000) == pytest.approx(float((1 + Fraction(1, 2**24)) ** 1000 - 1), rel=1e-12)


@pytest.mark.parametrize("operation", ["__add__", "__sub__", "__mul__", "__truediv__"])
def test_an_operator_holds_every_result_of_its_members(operation):
    ranges = list(itertools.combinations_with_replacement(range(len(EDGES)), 2))
    for first, second in itertools.product(ranges, ranges):
        members = [np.array(EDGES[low : high + 1]) for low, high in (first, second)]
        a, b = (Interval(each[:1], each[:1], each[-1:]) for each in members)
        with np.errstate(all="ignore"):
            results = getattr(members[0][:, None], operation)(members[1]).ravel()
        allowed = getattr(a, operation)(b)
        assert all(holds(allowed, [result]) for result in results), (members, allowed)


def ends_of(interval):
    return interval.low.tolist(), interval.high.tolist()


@pytest.mark.parametrize("left", [8.0, np.float32(8), np.array([8.0])])
@pytest.mark.parametrize(
    ("operation", "low", "high"),
    [
        (operator.add, 10, 12),
        (operator.sub, 4, 6),
        (operator.mul, 16, 32),
        (operator.truediv, 2, 4),
    ],
)
def test_a_number_or_an_array_may_stand_on_the_left(left, operation, low, high):
    assert ends_of(operation(left, Interval.around(np.array([3.0]), 1))) == ([low], [high])


def test_a_quotient_is_open_only_if_the_divisor_may_have_either_sign():
    divisor = Interval(np.ones(3), np.array([0.5, 0.0, -0.0]), np.full(3, 2.0))
    assert ends_of(1 / divisor) == ([0.5, 0.5, -np.inf], [2, np.inf, np.inf])
    assert not holds(np.nan / divisor, [1.0] * 3).any()


def test_indexing_selects_from_both_ends_and_keeps_a_point():
    x = np.arange(6.0).reshape(2, 3)
    assert ends_of(Interval.around(x, 1)[1, ::2]) == ([2, 4], [4, 6])
    assert Interval.of(x)[x > 2].is_point


def test_nan_stays_certain_and_zero_keeps_its_sign():
    positive = Interval(np.ones(1), np.zeros(1), np.full(1, 2.0))
    assert holds(positive * np.nan, [np.nan])
    assert not holds(positive * np.nan, [1.0])
    assert holds((positive * -1.0).after(3), [-0.0])
    assert not holds((positive * -1.0).after(3), [0.0])
    assert holds((positive * -1.0).with_either_zero(), [0.0])


def test_a_product_holds_every_order_through_underflow_and_overflow():
    factors = [spread(100_000, (-90, 70), seed) for seed in range(3)]
    allowed = product(*map(Interval.of, factors), roundings=2)
    with np.errstate(all="ignore"):
        for a, b, c in itertools.permutations(factors):
            assert holds(allowed, a * b * c).all()


def test_a_total_holds_every_order():
    terms = spread((200, 300), (-8, 8))
    allowed = total(Interval.of(terms), axis=1)
    for order in (np.argsort(terms), np.argsort(-np.abs(terms)), np.argsort(np.abs(terms))):
        in_turn = np.take_along_axis(terms, order, 1).cumsum(1, dtype=np.float32)[:, -1:]
        assert holds(allowed, in_turn).all()
    assert holds(allowed, terms[:, 1:].sum(1, keepdims=True)).mean() < 0.5


def test_a_total_is_a_point_only_if_no_order_rounds():
    allowed = total(Interval.of([[2.0**23, 2.0**23 - 2, 1], [2.0**23, 2.0**23, 1]]), axis=1)
    assert (allowed.low == allowed.high).ravel().tolist() == [True, False]


def test_the_bound_of_a_total_is_reached():
    terms = np.array([[1] + [2.0**-24] * 1000], np.float32)
    allowed = total(Interval.of(terms), axis=1)
    assert terms.cumsum(dtype=np.float32)[-1] == 1
    assert 1 - 2.0**-26 < allowed.low.item() <= 1


def derivative(x, approximate):
    return torch.ops.aten.gelu_backward(torch.ones_like(x), x, approximate=approximate)


def gelu_argument(x):
    return math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)


FORMS = [
    (activations.gelu, lambda x: F.gelu(x, approximate="tanh")),
    (activations.gelu, lambda x: F.gelu(x.double(), approximate="tanh")),
    (activations.gelu, lambda x: x * torch.sigmoid(2 * gelu_argument(x))),
    (activations.gelu, lambda x: x / 2 * (1 + torch.tanh(gelu_argument(x)))),
    (activations.erf_gelu, lambda x: x * (0.5 + 0.5 * torch.erf(x * 0.5**0.5))),
    (activations.silu, F.silu),
    (activations.silu, lambda x: x * (0.5 + 0.5 * torch.tanh(x / 2))),
    (activations.dgelu, lambda x: derivative(x, "tanh")),
    (activations.erf_dgelu, lambda x: derivative(x.double(), "none")),
]


@pytest.mark.parametrize(("reference", "form"), FORMS)
def test_an_activation_holds_torchs_in_each_form(reference, form):
    halves = [every_pattern(FLOAT_DTYPES[name], True) for name in ("float16", "bfloat16")]
    x = np.concatenate([*(each.astype(np.float32) for each in halves), spread(50_000, (-4, 4))])
    inside = holds(reference(x), form(torch.from_numpy(x)).float().numpy())
    assert inside.all(), x[~inside]


def test_erf_lies_outside_libms_gelu_and_inside_the_approximate_one():
    x = np.linspace(0.5, 1.5, 101)
    with_erf = activations.erf_gelu(x).value
    assert holds(activations.gelu(x), with_erf).mean() < 0.05
    assert holds(activations.gelu(x, "approx"), with_erf).all()


def test_an_activation_of_an_interval_holds_that_of_its_ends():
    given = Interval.around(np.linspace(-6, 6, 1001), 0.01)
    for function in (activations.gelu, activations.dgelu, activations.silu):
        assert holds(function(given), function(given.low).value).all()
        assert holds(function(given), function(given.high).value).all()


@pytest.mark.parametrize("name", ["bf16", "fp16"])
def test_the_short_cut_to_16_bits_is_the_references_rounding(name):
    x = (np.arange(1 << 20, dtype=np.uint32)[:, None] << 12 | np.uint32([0, 1])).view(np.float32)
    wanted = np.where(np.isnan(x), get_format(name).nan_code, encode(x, name))
    assert np.array_equal(codes_at(x, get_format(name)), wanted)


def test_an_error_moves_both_ends_outward_at_any_size():
    x = np.array([-4, -0.25, 0.25, 4])
    moved = Interval.of(x).within(0.5)
    assert (moved.low.tolist(), moved.high.tolist()) == (
        [-6, -0.375, 0.125, 2],
        [-2, -0.125, 0.375, 6],
    )


def test_dgelu_is_close_to_0_or_1_where_tanh_saturates():
    allowed = activations.dgelu(np.array([-10.0, 10.0]))
    for end in (allowed.low, allowed.high):
        np.testing.assert_allclose(end, [0, 1], rtol=0, atol=2.0**-20)
