"""Chains of accumulation steps along K, in float64 arrays that hold every value exactly."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from bitparity.reference.base.arrays import Array, ceil_div, chunks, round_up
from bitparity.reference.gemm.accumulations import Accumulation

TO_WHOLE: dict[str, Callable[..., Array]] = {
    "toward_zero": np.trunc,
    "nearest_even": np.rint,
    "down": np.floor,
    "up": np.ceil,
}
_FLOAT32_EMIN = -126
_FLOAT16_EMIN = -14
# Low enough that a zero never sets a step's exponent, whatever it is multiplied by.
_EXPONENT_OF_ZERO = -1000


def multiply_add(a: Array, b: Array, c: Array) -> Array:
    """a * b + c of float32 values, rounded once."""
    with np.errstate(all="ignore"):
        product = np.multiply(a, b, dtype=np.float64)
        total = np.asarray(product + c)
        from_c = total - product
        return _rounded_once(total, (product - (total - from_c)) + (c - from_c))


def _rounded_once(total: Array, remainder: Array) -> Array:
    """The float32 nearest to total + remainder. Rounding to odd first keeps ties honest."""
    moves = (np.abs(remainder) > 0) & (total.view(np.int64) & 1 == 0)
    return np.where(moves, np.nextafter(total, remainder * np.inf), total).astype(np.float32)


def run_chains(
    a: Array,
    b: Array,
    model: Accumulation,
    length: int,
    emins: Sequence[int | Array],
    c: Array | None = None,
) -> Array:
    """The float32 sum over each run of `length` values of k: [runs, M, N].

    `a` [M, K] and `b` [N, K] are float64, from formats whose lowest exponents are `emins`.
    Under block scales, both come scaled, and `emins` has an exponent for each element.
    The first run starts from `c`, and the others from zero.
    """
    runs = max(1, ceil_div(a.shape[1], length))
    sums = np.zeros((runs, len(a), len(b)))
    if c is not None:
        sums[0] = c
    a, b = (_by_run(operand, runs, length, model) for operand in (a, b))
    a_emins, b_emins = (
        _by_run(emin, runs, length, model) if isinstance(emin, np.ndarray) else emin
        for emin in emins
    )
    with np.errstate(all="ignore"):
        if on_tensor_core := model.unit == "tensor_core":
            a, a_exponents = _as_multiplied(a, a_emins, model)
            b, b_exponents = _as_multiplied(b, b_emins, model)
        for rows in chunks(a.shape[2], runs * b.shape[2] * model.products):
            part = (a[:, :, rows], b, sums[:, rows])
            if on_tensor_core:
                sums[:, rows] = _on_tensor_core(*part, model, a_exponents[:, :, rows], b_exponents)
            else:
                sums[:, rows] = (_in_turn if model.unit == "fma" else _exactly)(*part)
        return sums.astype(np.float32)


def _by_run(operand: Array, runs: int, length: int, model: Accumulation) -> Array:
    """[k within a run, run, row], in the order of the steps and padded with zeros."""
    rows, depth = operand.shape
    padded = np.zeros((round_up(length, model.depth), runs, rows), operand.dtype)
    whole = np.pad(operand, ((0, 0), (0, runs * length - depth)))
    padded[:length] = whole.reshape(rows, runs, length).T
    if not model.widened:
        return padded
    within = np.argsort(np.arange(model.depth) % 4 // 2, kind="stable")
    return padded.take((np.arange(0, len(padded), model.depth)[:, None] + within).ravel(), axis=0)


def _in_turn(a: Array, b: Array, total: Array) -> Array:
    # A product of 24 bits or fewer can be added in float64 and rounded again without harm.
    is_short = not any((operand.view(np.int64) & ((1 << 41) - 1)).any() for operand in (a, b))
    for left, right in zip(a[..., None], b[:, :, None], strict=True):
        if is_short:
            total = (left * right + total).astype(np.float32)
        else:
            total = multiply_add(left, right, total)
    return total


def _exactly(a: Array, b: Array, c: Array) -> Array:
    left, right = a.transpose(1, 2, 0), b.transpose(1, 0, 2)
    near = left @ right + c
    error = (np.abs(left) @ np.abs(right) + np.abs(c)) * (len(a) + 2) * 2.0**-52
    sums: Array = near.astype(np.float32)
    unsettled = (near - error).astype(np.float32) != (near + error).astype(np.float32)
    for run, row, column in np.argwhere(unsettled & np.isfinite(near)):
        terms = [*(left[run, row] * right[run, :, column]).tolist(), c[run, row, column]]
        total = math.fsum(terms)
        sums[run, row, column] = _rounded_once(
            np.array(total), np.array(math.fsum([*terms, -total]))
        )
    return sums


def exponents_of(values: Array, emin: int | Array) -> Array:
    """As a tensor core reads them: a subnormal has `emin`."""
    return _unless_zero(values, np.maximum(np.frexp(values)[1] - 1, emin))


def _unless_zero(values: Array, exponents: int | Array) -> Array:
    return np.where(values == 0, _EXPONENT_OF_ZERO, exponents).astype(np.int16)


def _as_multiplied(values: Array, emin: int | Array, model: Accumulation) -> tuple[Array, Array]:
    """An operand's values and exponents, as the multiplier reads them."""
    if model.flushes_subnormals:
        values = np.where(np.abs(values) < 2.0**emin, 0.0, values)
    emin = _FLOAT16_EMIN if model.widened else emin
    # A group is aligned by its scales alone. E2M1's own emin is 0, so `emin` is just those.
    return values, (_unless_zero if model.group > 1 else exponents_of)(values, emin)


def _on_tensor_core(
    a: Array, b: Array, total: Array, model: Accumulation, a_exponents: Array, b_exponents: Array
) -> Array:
    summed = _with_c_apart if model.sum_bits else _fused
    for first in range(0, len(a), model.depth):
        running = np.zeros_like(total) if model.adds_c_last else total
        for start in range(first, first + model.depth, model.products):
            k = slice(start, start + model.products)
            products = a[k, :, :, None] * b[k, :, None]
            exponents = a_exponents[k, :, :, None] + b_exponents[k, :, None]
            running = _as_result(summed(products, exponents, running, model), model)
        if model.adds_c_last:
            running = (running + total).astype(np.float32).astype(np.float64)
        total = running
    return total


def _fused(products: Array, exponents: Array, c: Array, model: Accumulation) -> Array:
    if model.group > 1:
        groups = model.products // model.group
        products = products.reshape(groups, model.group, *c.shape).sum(axis=1)
    largest = np.maximum(exponents.max(axis=0, initial=model.floor), exponents_of(c, _FLOAT32_EMIN))
    unit = _unit(largest, model.fraction_bits)
    return np.asarray(_sum_of_cut(products, unit, model) + _cut(c, unit, model.term_rounding))


def _with_c_apart(products: Array, exponents: Array, c: Array, model: Accumulation) -> Array:
    assert model.sum_bits
    products, bits = _in_range(products), model.fraction_bits
    largest, total = exponents.max(axis=0, initial=model.floor), np.zeros_like(c)
    for first in range(model.interleave):
        k = slice(first, None, model.interleave)
        own_unit = _unit(exponents[k].max(axis=0, initial=model.floor), bits)
        total += _cut(_sum_of_cut(products[k], own_unit, model), _unit(largest, bits), "down")
    # Here a zero takes part, at the exponent of a subnormal.
    c_exponent = np.maximum(exponents_of(c, _FLOAT32_EMIN), _FLOAT32_EMIN)
    largest = np.maximum(largest, c_exponent)
    if model.drops_c_below:
        c = np.where((largest - c_exponent > model.drops_c_below) & np.isfinite(c), 0, c)
    total = _cut(total, _unit(largest, model.sum_bits), "down")
    return np.asarray(total + _cut(c, _unit(largest, bits), "down"))


def _unit(exponent: Array, fraction_bits: int) -> Array:
    return np.asarray(np.ldexp(1.0, exponent - fraction_bits))


def _cut(values: Array, unit: Array, rounding: str) -> Array:
    """To a multiple of `unit`. Infinities and NaN pass through, as they should."""
    return np.asarray(TO_WHOLE[rounding](values / unit) * unit)


def _sum_of_cut(terms: Array, unit: Array, model: Accumulation) -> Array:
    """Works in place on `terms`, which take most of the time."""
    terms *= 1 / unit
    return np.asarray(TO_WHOLE[model.term_rounding](terms, out=terms).sum(axis=0) * unit)


def _as_result(total: Array, model: Accumulation) -> Array:
    unit = _unit(np.maximum(np.frexp(total)[1] - 1, _FLOAT32_EMIN), model.result_bits)
    # Adding zero makes every zero positive.
    return _in_range(_cut(total, unit, model.result_rounding) + 0.0)


def _in_range(values: Array) -> Array:
    return np.where(np.abs(values) >= 2.0**128, values * np.inf, values)
