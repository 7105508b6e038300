"""One correct rounding from float64 into any format. Every step before it is exact."""

from collections.abc import Callable

import numpy as np

from bitparity.reference.base.arrays import Array
from bitparity.reference.formats.table import Format

# Whether the magnitude moves away from zero, given the part of a step that was cut off,
# whether the kept significand is odd, and whether the value is negative.
_MOVES_AWAY: dict[str, Callable[[Array, Array, Array], Array]] = {
    "nearest_even": lambda cut, odd, negative: (cut > 0.5) | ((cut == 0.5) & odd),
    "ties_away": lambda cut, odd, negative: cut >= 0.5,
    "ties_toward_zero": lambda cut, odd, negative: cut > 0.5,
    "toward_zero": lambda cut, odd, negative: np.zeros_like(odd),
    "up": lambda cut, odd, negative: (cut > 0) & ~negative,
    "down": lambda cut, odd, negative: (cut > 0) & negative,
}

# Past the range of every format, and small enough that no later step overflows.
_HUGE = 2.0**200


def round_to_codes(
    x: Array, format: Format, rounding: str, overflow: str, dither: Array | None = None
) -> Array:
    """Codes of float64 `x`. Stochastic rounding adds `dither` of a step, then truncates."""
    if format.kind == "table":
        return _codes_in_table(x, format, rounding)
    is_nan = np.isnan(x)
    negative = np.signbit(x) & (format.kind != "exponent")
    magnitude = np.minimum(np.abs(np.where(is_nan, 0.0, x)), _HUGE)

    if format.kind == "integer":
        exponent = np.zeros(x.shape, np.int32)
        magnitude = np.minimum(magnitude, 2.0**format.bits)
    else:
        exponent = np.frexp(np.maximum(magnitude, 2.0**format.emin))[1] - 1
    steps = np.ldexp(magnitude, format.mantissa_bits - exponent)
    whole = np.floor(steps)
    kept = whole.astype(np.int64)
    if dither is None:
        kept += _MOVES_AWAY[rounding](steps - whole, (kept & 1) == 1, negative)
    else:
        kept += steps - whole >= 1 - dither

    if format.kind == "integer":
        codes = np.clip(np.where(negative, -kept, kept), *format.code_range)
        return np.asarray(codes, format.code_dtype)

    # A carry out of the significand lands in the exponent field, as it should.
    codes = ((exponent.astype(np.int64) - format.emin) << format.mantissa_bits) + kept
    if format.kind == "exponent":
        codes = np.maximum(codes - 1, 0)
    overflowed = codes > format.max_code
    if overflow == "saturate":
        overflowed[...] = False
    elif rounding in ("toward_zero", "up", "down"):
        # IEEE 754: a finite value that is rounded toward zero stays finite.
        outward = _MOVES_AWAY[rounding](np.ones(x.shape), overflowed, negative)
        overflowed &= outward | np.isinf(x)
    # The pattern after the largest finite value is the infinity, or else the NaN.
    codes = np.minimum(codes, format.max_code) + overflowed
    if format.specials == "fnuz":
        negative &= codes != 0
    codes |= negative * format.sign_bit
    codes[is_nan] = format.max_code if format.nan_code is None else format.nan_code
    return np.asarray(codes, format.code_dtype)


def _codes_in_table(x: Array, format: Format, rounding: str) -> Array:
    """The table's own thresholds settle every rounding to nearest. NaN gives the highest level."""
    codes, values = map(np.array, zip(*format.levels, strict=True))
    if rounding in ("nearest_even", "ties_away", "ties_toward_zero"):
        return np.asarray(codes[np.searchsorted(format.thresholds, x)], format.code_dtype)
    goes_up = {"up": True, "down": False}.get(rounding, x < 0)
    place = np.where(goes_up, np.searchsorted(values, x), np.searchsorted(values, x, "right") - 1)
    return np.asarray(codes[np.clip(place, 0, len(codes) - 1)], format.code_dtype)
