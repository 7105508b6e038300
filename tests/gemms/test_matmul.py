"""`matmul` against recordings from a GPU, and against one step worked in exact rationals."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from golden import assert_same_bits, cases_starting, golden

from bitparity import reference as ref
from bitparity.reference.gemm.accumulations import ACCUMULATIONS
from bitparity.reference.gemm.chains import multiply_add

E4M3, BF16 = ml_dtypes.float8_e4m3fn, ml_dtypes.bfloat16
E2M1, E8M0, FNUZ = ml_dtypes.float4_e2m1fn, ml_dtypes.float8_e8m0fnu, ml_dtypes.float8_e5m2fnuz
DTYPES = {"e4m3": E4M3, "e5m2": ml_dtypes.float8_e5m2, "fp16": np.float16, "bf16": BF16}
RECORDED = cases_starting("cublas.", "triton.wgmma.", "triton.mma_sync.")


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


def slow_sum_with_c_apart(pairs, c, model, emin):
    bits, sums = model.fraction_bits, []
    for first in range(model.interleave):
        if own := [(x, y) for x, y in pairs[first :: model.interleave] if x * y]:
            top = max(exponent(x, emin) + exponent(y, emin) for x, y in own)
            sums.append((top, sum(cut(x * y, top - bits, "toward_zero") for x, y in own)))
    top = max([model.floor, *(own_top for own_top, _ in sums)])
    total = sum(cut(each, top - bits, "down") for _, each in sums)
    c_top = exponent(c, -126) if c else -126
    top = max(top, c_top)
    kept = c if top - c_top <= (model.drops_c_below or math.inf) else 0
    return cut(total, top - model.sum_bits, "down") + cut(kept, top - bits, "down")


def slow_step(pairs, c, model, emin):
    if model.sum_bits:
        return to_bits(slow_sum_with_c_apart(pairs, c, model, emin))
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
MODELS = [(model, kind) for model, kind in MODELS if not model.block_scaled]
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


@pytest.mark.parametrize(
    ("dtype", "pairs", "c", "d"),
    [
        # c is rounded down, to 24 bits below the products, which here cancel.
        (BF16, [(1, 1), (-1, 1)], -(2.0**-40), -(2.0**-24)),
        (BF16, [(1, 1), (-1, 1)], 2.0**-40, 0),
        # With FP8, only from 25 binades below.
        (FNUZ, [(1, 1), (-1, 1)], -(2.0**-25), -(2.0**-24)),
        (FNUZ, [(1, 1), (-1, 1)], -(2.0**-26), 0),
        (FNUZ, [(128, 1024)], -math.inf, -math.inf),
        # A small product is cut beside large ones at even k, and rounded down from an odd k.
        (FNUZ, [(1024, 1024), (0, 0), (-1024, 1024), (0, 0), (-0.125, 0.125)], 0, 0),
        (FNUZ, [(1024, 1024), (-0.125, 0.125), (-1024, 1024)], 0, -(2.0**-4)),
        # Beside a larger c, a sum keeps 31 bits, and the last of them breaks a tie.
        (BF16, [(1, 2.0**-24), (1, 2.0**-31)], 1, 1 + 2.0**-23),
        (BF16, [(1, 2.0**-24), (1, 2.0**-32)], 1, 1),
        (BF16, [(2.0**64, 2.0**64), (-(2.0**64), 2.0**63)], 0, math.inf),
    ],
)
def test_worked_steps_of_cdna3(dtype, pairs, c, d):
    a, b = np.array(pairs).T[:, None].astype(dtype)
    assert ref.matmul(a, b, "cdna3.mfma", c=np.float32([[c]])) == np.float32(d)


def slow_scaled_dot(a, b, a_scales, b_scales, c, model):
    def read(values):
        emin = ml_dtypes.finfo(values.dtype).minexp
        spread = values.astype(float).repeat(len(a) // len(values))
        return [(Fraction(value), exponent(value, emin)) for value in spread]

    total, columns = (
        Fraction(float(c)),
        list(zip(*map(read, (a, b, a_scales, b_scales)), strict=True)),
    )
    for start in range(0, len(columns), model.products):
        step, terms, tops = columns[start : start + model.products], {}, [model.floor]
        for k, factors in enumerate(step):
            if product := math.prod(value for value, _ in factors):
                terms[k // model.group] = terms.get(k // model.group, 0) + product
                tops.append(sum(top for _, top in factors[2 if model.group > 1 else 0 :]))
        place = max([*tops, exponent(total, -126) if total else -999]) - model.fraction_bits
        exact = sum(cut(term, place, "toward_zero") for term in [total, *terms.values()])
        total = to_bits(exact, rounding="toward_zero")
    return total


@pytest.mark.parametrize(
    ("name", "element", "block", "scale", "codes"),
    [
        ("mx", E4M3, 32, E8M0, (115, 140)),
        ("mx", ml_dtypes.float6_e2m3fn, 32, E8M0, (50, 62)),
        ("fp4", E2M1, 32, E8M0, (100, 150)),
        ("fp4", E2M1, 32, E8M0, (40, 60)),
        ("fp4", E2M1, 16, E4M3, (0, 127)),
    ],
)
def test_block_scaled_models_equal_their_definition_in_rationals(
    name, element, block, scale, codes
):
    random = np.random.default_rng(0)
    model = ref.accumulation(f"blackwell.tcgen05_{name}", element)
    a, b = np.ldexp(random.normal(size=(2, 4, 160)), random.integers(-6, 3, 160)).astype(element)
    a[0, :32] = 0
    a_scales, b_scales = random.integers(*codes, (2, 4, 160 // block), np.uint8).view(scale)
    c = np.diag(np.float32([0, 0, 3.7, -1e-3]))
    d = ref.matmul(a, b, model, c=c, block_scales=(a_scales, b_scales))
    for m, n in np.ndindex(d.shape):
        wanted = slow_scaled_dot(a[m], b[n], a_scales[m], b_scales[n], c[m, n], model)
        assert Fraction(float(d[m, n])) == wanted


@pytest.mark.parametrize(("small", "kept"), [([0, 1], 2.0**-19), ([0, 15], 2.0**-19), ([0, 16], 0)])
def test_fp4_products_are_summed_in_sixteens_before_they_are_cut(small, kept):
    """Two products of 2**-20, beside a pair that cancels under scales of 2**16."""
    a, b = np.zeros((2, 1, 64), E2M1)
    a[0, small], b[0, small] = 0.5, 0.5
    a[0, 32:34], b[0, 32:34] = [1, -1], 1
    scales = np.array([[2.0**-9, 2.0**-9, 256, 1]], E4M3)
    assert ref.matmul(a, b, "blackwell.tcgen05_fp4", block_scales=(scales, scales)) == kept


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
MX, ONE_BLOCK = {"accumulation": "blackwell.tcgen05_mx"}, np.ones((2, 1), E8M0)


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
        (ONES, {"block_scales": (ONE_BLOCK, ONE_BLOCK)}, "'exact' takes no block_scales"),
        (ONES, MX, "needs block_scales .* is given none"),
        (ONES, MX | {"block_scales": (ONE_BLOCK, ONE_BLOCK.T)}, r"needs block_scales of \[M, K"),
        (ONES, MX | {"block_scales": [np.ones((2, 2), E8M0)] * 2}, "a multiple of 32 values"),
        (ONES, MX | {"block_scales": [ONES[:, :1]] * 2}, "takes e8m0 scales"),
        (
            ONES,
            {"accumulation": "blackwell.tcgen05_fp4", "block_scales": (ONE_BLOCK, ONE_BLOCK)},
            "takes e2m1 operands",
        ),
    ],
)
def test_a_wrong_call_names_its_cause(b, options, message):
    with pytest.raises(ref.InputError, match=message):
        ref.matmul(ONES, b, **options)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"products": 8, "group": 4}, "set block_scaled too"),
        ({"products": 8, "group": 3, "block_scaled": True}, "a multiple of group"),
        ({"products": 8, "interleave": 2}, "need sum_bits"),
        ({"sum_bits": 20}, "from 23 to 40"),
        ({"block_scaled": True, "unit": "fma"}, "is a tensor core"),
    ],
)
def test_fields_that_make_no_model_are_refused(fields, message):
    with pytest.raises(ref.InputError, match=message):
        ref.Accumulation(**fields)
