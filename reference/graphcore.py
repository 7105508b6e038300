"""Graphcore's float8 143 and 152: casts under a power of two, and two ways to choose it."""

import math

import numpy as np
from numpy.typing import ArrayLike

from bitparity.reference.base.arrays import Array, as_array, as_floats
from bitparity.reference.base.errors import InputError, flag, whole_number
from bitparity.reference.formats import casts
from bitparity.reference.recipes.tensor_scale_rules import LOG2_SCALES, float8
from bitparity.reference.te import tensor_amax

CHOSEN_AT_MOST = 31

_BINS = np.arange(-126, 127)


def cast(
    x: ArrayLike, format: object, log2_scale: int = 0, *, nan_on_overflow: bool = True
) -> Array:
    """Return the codes of `x * 2**log2_scale`. An infinity gives NaN under either setting."""
    chosen, values = float8(format), as_floats("x", x)
    overflow = "nonfinite" if flag("nan_on_overflow", nan_on_overflow) else "saturate"
    with np.errstate(all="ignore"):
        scaled = np.where(np.isinf(values), np.nan, values.astype(np.float64) * _factor(log2_scale))
    return casts.encode(scaled, chosen, overflow=overflow)


def decode(codes: ArrayLike, format: object, log2_scale: int = 0) -> Array:
    """Return the float32 values times `2**log2_scale`. A round trip needs the scale negated."""
    return np.asarray(casts.decode(codes, float8(format)) * np.float32(_factor(log2_scale)))


def amax_scale(x: ArrayLike, format: object) -> int:
    """Return the largest log2_scale from -31 to 31 under which nothing overflows the format."""
    limit, amax = float8(format).max_value, float(tensor_amax(_narrow_floats(x)))
    scales = range(-CHOSEN_AT_MOST, CHOSEN_AT_MOST + 1)
    return max((s for s in scales if math.ldexp(amax, s) <= limit), default=-CHOSEN_AT_MOST)


def mse_scale(x: ArrayLike, format: object) -> int:
    """Return the log2_scale that PopXL's host search finds, from a histogram of exponents.

    Every scale that covers the data costs the same, so it centres the data in the range.
    """
    chosen, values = float8(format), _narrow_floats(x)
    lowest = chosen.emin - chosen.mantissa_bits
    span = chosen.emax - lowest + 1
    rounding_cost = 4.0 ** (chosen.mantissa_bits - np.finfo(values.dtype).nmant)
    shares, levels = _exponent_shares(values), 2.0**_BINS
    biases = np.arange(-CHOSEN_AT_MOST, CHOSEN_AT_MOST + 1)[:, None]
    # PopXL's clipping level lies far below the format's maximum; it is copied as it is.
    clipped = np.square(2.0 ** (biases + span - 96) - levels) * shares
    lost = np.square(levels) * shares
    terms = np.select(
        [lowest + biases > _BINS, lowest + biases + span > _BINS],
        [lost, lost * rounding_cost],
        clipped,
    )
    # Exact ties decide the result, so the terms are added in order.
    costs = np.cumsum(np.insert(terms, 0, 2.0**-254, axis=1), axis=1)[:, -1]
    best = biases[costs == costs.min(), 0]
    return -int(best[len(best) // 2])


def _exponent_shares(values: Array) -> Array:
    """Zeros and subnormals of float32 are in no bin; inf is in the last, and NaN in that of 0.5."""
    with np.errstate(invalid="ignore"):
        magnitudes = np.nan_to_num(np.abs(values.astype(np.float64)), nan=0.5)
    exponents = np.frexp(magnitudes[magnitudes >= 2.0 ** _BINS[0]])[1] - 1
    counts = np.bincount(np.minimum(exponents, _BINS[-1]) - _BINS[0], minlength=len(_BINS))
    return counts / max(values.size, 1)


def _narrow_floats(x: ArrayLike) -> Array:
    values = as_array("x", x)
    if values.dtype not in (np.float16, np.float32):
        raise InputError(f"x has dtype {values.dtype}; convert it to float16 or float32.")
    return values


def _factor(log2_scale: int) -> float:
    return 2.0 ** whole_number("log2_scale", log2_scale, *LOG2_SCALES)
