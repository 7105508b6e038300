"""Chains of accumulation steps along K, in float64 arrays that hold every value exactly."""

import math
from collections.abc import Callable

import numpy as np

from bitparity.reference.accumulations import Accumulation
from bitparity.reference.arrays import Array, chunks, round_up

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
    emins: tuple[int, int],
    c: Array | None = None,
) -> Array:
    """The float32 sum over each run of `length` values of k: [runs, M, N].

    `a` [M, K] and `b` [N, K] are float64, from formats whose lowest exponents are `emins`.
    The first run starts from `c`, and the others from zero.
    """
    runs = max(1, -(-a.shape[1] // length))
    sums = np.zeros((runs, len(a), len(b)))
    if c is not None:
        sums[0] = c
    a, b = (_by_run(operand, runs, length, model) for operand in (a, b))
    with np.errstate(all="ignore"):
        for rows in chunks(a.shape[2], runs * b.shape[2] * model.products):
            part = (a[:, :, rows], b, sums[:, rows])
            if model.unit == "tensor_core":
                sums[:, rows] = _on_tensor_core(*part, model, emins)
            else:
                sums[:, rows] = (_in_turn if model.unit == "fma" else _exactly)(*part)
        return sums.astype(np.float32)


def _by_run(operand: Array, runs: int, length: int, model: Accumulation) -> Array:
    """[k within a run, run, row], in the order of the steps and padded with zeros."""
    rows, depth = operand.shape
    padded = np.zeros((round_up(length, model.depth), runs, rows))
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
    doubt = (np.abs(left) @ np.abs(right) + np.abs(c)) * (len(a) + 2) * 2.0**-52
    sums: Array = near.astype(np.float32)
    unsettled = (near - doubt).astype(np.float32) != (near + doubt).astype(np.float32)
    for run, row, column in np.argwhere(unsettled & np.isfinite(near)):
        terms = [*(left[run, row] * right[run, :, column]).tolist(), c[run, row, column]]
        total = math.fsum(terms)
        sums[run, row, column] = _rounded_once(
            np.array(total), np.array(math.fsum([*terms, -total]))
        )
    return sums


def _exponents(values: Array, emin: int) -> Array:
    exponents = np.maximum(np.frexp(values)[1] - 1, emin)
    return np.where(values == 0, _EXPONENT_OF_ZERO, exponents).astype(np.int16)


def _on_tensor_core(
    a: Array, b: Array, total: Array, model: Accumulation, emins: tuple[int, int]
) -> Array:
    if model.flushes_subnormals:
        a, b = (np.where(np.abs(x) < 2.0**e, 0.0, x) for x, e in zip((a, b), emins, strict=True))
    if model.widened:
        emins = (_FLOAT16_EMIN, _FLOAT16_EMIN)
    left, right = a[..., None], b[:, :, None]
    left_exponents, right_exponents = _exponents(left, emins[0]), _exponents(right, emins[1])
    for first in range(0, len(a), model.depth):
        running = np.zeros_like(total) if model.adds_c_last else total
        for start in range(first, first + model.depth, model.products):
            step = slice(start, start + model.products)
            largest = (left_exponents[step] + right_exponents[step]).max(axis=0)
            running = _fused_step(left[step] * right[step], largest, running, model)
        if model.adds_c_last:
            running = (running + total).astype(np.float32).astype(np.float64)
        total = running
    return total


def _fused_step(products: Array, largest: Array, c: Array, model: Accumulation) -> Array:
    """Infinities and NaN need no care: they pass through the cuts and the sum as they should."""
    exponent = np.maximum(np.maximum(largest, _exponents(c, _FLOAT32_EMIN)), model.floor)
    to_units = np.ldexp(1.0, model.fraction_bits - exponent)
    cut = TO_WHOLE[model.term_rounding]
    products *= to_units
    total = (cut(products, out=products).sum(axis=0) + cut(c * to_units)) / to_units

    last_place = np.maximum(np.frexp(total)[1] - 1, _FLOAT32_EMIN) - model.result_bits
    total = np.ldexp(TO_WHOLE[model.result_rounding](np.ldexp(total, -last_place)), last_place)
    # Adding zero makes every zero positive.
    return np.asarray(np.where(np.abs(total) >= 2.0**128, total * np.inf, total + 0.0))
