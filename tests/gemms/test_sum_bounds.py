"""The bound holds for every model in any order, and "exact in any order" is true."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

from bitparity import reference as ref
from bitparity.reference.bounds.sums import Held, Operand, bound_sums, error_in
from bitparity.reference.formats.table import get_format
from bitparity.reference.gemm.accumulations import ACCUMULATIONS

DTYPES = {"fp8": ml_dtypes.float8_e4m3fn, "fp16": np.float16, "bf16": ml_dtypes.bfloat16}
MODELS = [
    pytest.param(model, DTYPES[kind], id=f"{name}-{kind}")
    for name, models in ACCUMULATIONS.items()
    for kind, model in models.items()
    if kind in DTYPES and not name.startswith(("blackwell.mma", "rtx", "float32.", "exact"))
    if not model.block_scaled
]
DEPTH = 256


def hard_rows(dtype, random):
    """Gaussian, one-signed, swamped by their first element, subnormal, and integers."""
    lowest = float(ml_dtypes.finfo(dtype).smallest_subnormal)
    rows = [
        random.normal(size=DEPTH),
        random.uniform(1, 2, DEPTH),
        np.r_[256, np.full(DEPTH - 1, 1.875)],
        random.integers(0, 8, DEPTH) * lowest,
        *(random.integers(0, top, DEPTH) for top in (3, 15, 17, 400)),
        np.eye(DEPTH)[7] * 1.875,
    ]
    return np.array(rows).astype(dtype)


@pytest.mark.parametrize(("model", "dtype"), MODELS)
def test_no_order_of_a_model_leaves_the_bound(model, dtype):
    random = np.random.default_rng(0)
    a, b = hard_rows(dtype, random), hard_rows(dtype, random)
    bound = bound_sums(Operand(a), Operand(b), model)
    assert set((error_in(bound) == 0).ravel()) == {True, False}
    for order in ({}, {"promote_every": 32}, {"split_k": 3, "split_k_tile": 32}):
        for k in (np.arange(DEPTH), random.permutation(DEPTH)):
            errors = np.abs(ref.matmul(a[:, k], b[:, k], model, **order) - bound.value)
            assert (errors <= error_in(bound)).all()


def test_the_bound_is_within_reach_of_hopper():
    a = np.r_[256, np.full(DEPTH - 1, 1.875)][None].astype(DTYPES["fp8"])
    model = ref.accumulation("hopper.wgmma", a.dtype)
    bound = bound_sums(Operand(a), Operand(a), model)
    assert abs(ref.matmul(a, a, model) - bound.value) > error_in(bound) / 3


@pytest.mark.parametrize("steps", [1, 8])
def test_each_step_may_lose_the_last_bit_of_its_result(steps):
    model = replace(ref.accumulation("hopper.wgmma", "e4m3fn"), fraction_bits=40, result_bits=9)
    a = np.r_[256, np.full(32 * steps - 1, 1.875)][None].astype(DTYPES["fp8"])
    bound = bound_sums(Operand(a), Operand(a), model)
    assert error_in(bound) == pytest.approx(steps * 2.0**-9 * bound.value, rel=0.01)
    assert error_in(bound) / 2 < abs(ref.matmul(a, a, model) - bound.value) <= error_in(bound)


@pytest.mark.parametrize(("total", "is_exact"), [(16383, True), (16385, False)])
def test_hoppers_fp8_keeps_integers_below_2_to_14(total, is_exact):
    a = np.array([[128, *[1] * (total - 128 * 120)]], DTYPES["fp8"])
    b = np.array([[120, *[1] * (a.size - 1)]], DTYPES["fp8"])
    model = ref.accumulation("hopper.wgmma", a.dtype)
    assert (error_in(bound_sums(Operand(a), Operand(b), model)) == 0) == is_exact
    assert (ref.matmul(a, b, model) == total) == is_exact


@pytest.mark.parametrize("held", ["float16", "bfloat16"])
def test_partial_sums_in_16_bits_need_their_own_bound(held):
    random = np.random.default_rng(1)
    a, b = (hard_rows(np.float16, random) for _ in range(2))
    model, format = ref.accumulation("hopper.wgmma", a.dtype), get_format(held)
    sums = ref.matmul(a, b, model, split_k=4, split_k_tile=64, split_k_dtype=held)
    plain = bound_sums(Operand(a), Operand(b), model)
    allowance = Held(format, format.mantissa_bits + 1, 4, np.ones(()), np.zeros(()))
    wider = bound_sums(Operand(a), Operand(b), model, held=allowance)
    assert (np.abs(sums - plain.value) > error_in(plain)).any()
    assert (np.abs(sums - wider.value) <= error_in(wider)).all()
