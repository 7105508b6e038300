"""`matmul` against recordings from a GPU, and against one step worked in exact rationals."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from golden import assert_same_bits, cases_starting, golden

from bitparity import reference as ref
from bitparity.reference.accumulations import ACCUMULATIONS
from bitparity.reference.chains import multiply_add

E4M3, BF16 = ml_dtypes.float8_e4m3fn, ml_dtypes.bfloat16
DTYPES = {"e4m3": E4M3, "e5m2": ml_dtypes.float8_e5m2, "fp16": np.float16, "bf16": BF16}
RECORDED = cases_starting("cublas.", "triton.")


def test_every_recording_is_replayed():
    assert len(RECORDED) == 37


@pytest.mark.parametrize("case", RECORDED)
def test_hopper_recordings_replay_bit_for_bit(case):
    _, instruction, a_type, b_type, _, _, interval = case.split(".")
    is_widened = instruction == "mma_sync" and a_type == "e4m3"
    recorded = golden(case)
    d = ref.matmul(
        recorded["a"].view(DTYPES[a_type]),
        recorded["b"].view(DTYPES[b_type]),
        f"hopper.{instruction}{'_widened' * is_widened}",
        promote_every=int(interval[1:]),
    )
    assert_same_bits(d, recorded["d"])


WHOLE = {"toward_zero": math.trunc, "nearest_even": round, "down": math.floor, "up": math.ceil}


def exponent(value, emin):
    return max(math.frexp(value)[1] - 1, emin)


def cut(value, place, rounding):
    return WHOLE[rounding](value / Fraction(2) ** place) * Fraction(2) ** place


def to_bits(value, bits=23, rounding="nearest_even"):
    return cut(value, exponent(value, -126) - bits, rounding)


def slow_step(pairs, c, model, emin):
    exponents = [exponent(x, emin) + exponent(y, emin) for x, y in pairs if x * y]
    place = max([*exponents, model.floor, exponent(c, -126) if c else -999]) - model.fraction_bits
    total = sum(cut(term, place, model.term_rounding) for term in [c, *(x * y for x, y in pairs)])
    return to_bits(total, model.result_bits, model.result_rounding)


def slow_dot(a, b, c, model, emin):
    pairs = [(Fraction(float(x)), Fraction(float(y))) for x, y in zip(a, b, strict=True)]
    total = Fraction(float(c))
    if model.unit == "exact":
        return to_bits(total + sum(x * y for x, y in pairs))
    for start in range(0, len(pairs), model.depth):
        taken = pairs[start : start + model.depth]
        if model.unit == "fma":
            total = to_bits(total + taken[0][0] * taken[0][1])
            continue
        running = 0 if model.adds_c_last else total
        for halves in [(0, 1), (2, 3)] if model.widened else [range(4)]:
            step = [pair for k, pair in enumerate(taken) if k % 4 in halves]
            running = slow_step(step, running, model, -14 if model.widened else emin)
        total = to_bits(total + running) if model.adds_c_last else running
    return total


KIND_DTYPES = {"fp8": E4M3, "fp16": np.float16, "bf16": BF16, "tf32": np.float32}
MODELS = [(model, kind) for models in ACCUMULATIONS.values() for kind, model in models.items()]
MODELS += [
    (ref.Accumulation(products=6, fraction_bits=11, result_bits=9, **roundings), "fp8")
    for roundings in ({"term_rounding": "down"}, {"result_rounding": "nearest_even"})
]


@pytest.mark.parametrize(("model", "kind"), MODELS, ids=lambda x: getattr(x, "name", x))
def test_every_model_equals_its_definition_in_rationals(model, kind):
    random = np.random.default_rng(0)
    dtype = KIND_DTYPES[kind]
    emin = ml_dtypes.finfo(dtype).minexp
    # The second row of each is so small that 32-bit formats reach the floor.
    sizes = np.array([[0], [max(emin, -68)]]) + random.integers(-6, 5, (2, 2, 70))
    a, b = np.ldexp(random.normal(size=sizes.shape), sizes).astype(dtype)
    c = np.array([[3.7, 0], [0, 0]], np.float32)
    d = ref.matmul(a, b, model, c=c)
    if kind == "tf32" and model.unit == "tensor_core":
        a, b = ((x.view(np.uint32) >> 13 << 13).view(np.float32) for x in (a, b))
    for m, n in np.ndindex(2, 2):
        assert Fraction(float(d[m, n])) == slow_dot(a[m], b[n], c[m, n], model, emin)


def test_a_sum_just_past_a_tie_is_rounded_once():
    a = np.array([[1, 2.0**-24, 2.0**-100]], BF16)
    assert ref.matmul(a, np.ones((1, 3), BF16))[0, 0] == np.float32(1 + 2.0**-23)
    x, y = np.float32([1 + 2.0**-23]), np.float32([2.0**-24 - 2.0**-47])
    assert multiply_add(x, y, x) == x


def test_split_k_holds_its_partial_sum_in_the_dtype_given():
    a = np.zeros((1, 256), np.float16)
    a[0, [0, 1, 128]] = 2048, 1, -2048
    ones = np.ones_like(a)
    assert ref.matmul(a, ones, "hopper.wgmma", split_k=2) == 1
    assert ref.matmul(a, ones, "hopper.wgmma", split_k=2, split_k_dtype="float16") == 0


def test_a_changed_model_flushes_and_claims_no_evidence():
    model = ref.accumulation("hopper.wgmma", "e4m3fn", flushes_subnormals=True)
    assert ref.matmul(np.array([[2.0**-9, 1]], E4M3), np.ones((1, 2), E4M3), model) == 1
    assert model.evidence == "declared by its user"


def test_multiply_adds_read_no_field_of_a_tensor_core():
    generator = np.random.default_rng(0)
    a = np.ldexp(generator.standard_normal((8, 64)), generator.integers(-12, 12, (8, 64)))
    a = a.astype(DTYPES["e5m2"])
    once_widened = ref.accumulation("hopper.mma_sync", "e5m2", unit="fma")
    assert_same_bits(ref.matmul(a, a, once_widened), ref.matmul(a, a, "float32.in_order"))


def test_integers_and_empty_products():
    lowest = np.full((1, 2049), -128, np.int8)
    assert_same_bits(ref.matmul(lowest, lowest), np.int32([[2049 << 14]]))
    for m, n, k in ((0, 2, 32), (2, 0, 32), (2, 3, 0)):
        d = ref.matmul(np.ones((m, k), E4M3), np.ones((n, k), E4M3), "hopper.wgmma")
        assert_same_bits(d, np.zeros((m, n), np.float32))


ONES = np.ones((2, 32), E4M3)


@pytest.mark.parametrize(
    ("b", "options", "message"),
    [
        (ONES.T, {}, r"give \[M, K\] and \[N, K\]"),
        (ONES.view(np.uint8), {}, "View codes as their format"),
        (ONES.astype(BF16), {}, "no instruction mixes them"),
        (ONES, {"accumulation": "hopper"}, "Did you mean"),
        (ONES, {"accumulation": "volta.mma_sync"}, "takes fp16 operands, not fp8"),
        (ONES, {"accumulation": "hopper.wgmma", "promote_every": 48}, "a multiple of 32"),
        (ONES, {"split_k": 0}, "at least 1"),
        (ONES, {"c": np.zeros((2, 2))}, "give float32"),
    ],
)
def test_a_wrong_call_names_its_cause(b, options, message):
    with pytest.raises(ref.InputError, match=message):
        ref.matmul(ONES, b, **options)
