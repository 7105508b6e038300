"""The power-of-two scale rules of the MX family, in exact arithmetic."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from bitparity.reference.base.arrays import Array
from bitparity.reference.formats.table import Format


@dataclass(frozen=True)
class PowerOfTwoRule:
    """With amax = m * 2**e and 1 <= m < 2, the scale is 2**(e - emax), doubled if `doubles`."""

    summary: str
    doubles: Callable[[Array, Format], Array]


POWER_OF_TWO_RULES = {
    "floor": PowerOfTwoRule(
        "2**(floor(log2(amax)) - emax)",
        lambda m, element: np.zeros(m.shape, bool),
    ),
    "ceil": PowerOfTwoRule(
        "2**(ceil(log2(amax)) - emax)",
        lambda m, element: m > 1,
    ),
    "rceil": PowerOfTwoRule(
        "the least power of two with amax <= element_max * scale",
        lambda m, element: m > element.max_value / 2.0**element.emax,
    ),
    "even": PowerOfTwoRule(
        "2**(floor(log2(amax rounded to the element's mantissa, ties up)) - emax)",
        lambda m, element: m >= 2 - 2.0 ** -(element.mantissa_bits + 1),
    ),
}


def power_of_two_scale(rule: str, amax: Array, element: Format) -> Array:
    """The scale before it is limited to its format. Zero, inf and NaN pass through."""
    half_m, exponent = np.frexp(amax)
    exponent = exponent - 1 - element.emax + POWER_OF_TWO_RULES[rule].doubles(2 * half_m, element)
    # 2**128 would overflow float32, and no scale format reaches it.
    scale = np.ldexp(np.float32(1), np.minimum(exponent, 127))
    return np.where(np.isfinite(amax) & (amax != 0), scale, amax).astype(np.float32)
