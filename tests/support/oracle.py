"""Rounding done the slow, obvious way: list every value as a rational, and pick a neighbour."""

from bisect import bisect_right
from fractions import Fraction
from functools import cache
from itertools import pairwise

import numpy as np

# Exponent bits, mantissa bits, bias and specials, typed again from the specifications.
FLOATS = {
    "e4m3fn": (4, 3, 7, "fn"),
    "e5m2": (5, 2, 15, "ieee"),
    "e4m3fnuz": (4, 3, 8, "fnuz"),
    "e5m2fnuz": (5, 2, 16, "fnuz"),
    "e2m1": (2, 1, 1, "none"),
    "e2m3": (2, 3, 1, "none"),
    "e3m2": (3, 2, 3, "none"),
    "bf16": (8, 7, 127, "ieee"),
    "fp16": (5, 10, 15, "ieee"),
}
# The least and greatest integer, and the step.
INTEGERS = {
    "int8": (-128, 127, 1),
    "int4": (-8, 7, 1),
    "uint8": (0, 255, 1),
    "uint4": (0, 15, 1),
    "mxint8": (-128, 127, Fraction(1, 64)),
}
NAMES = [*FLOATS, "e8m0", *INTEGERS]
TWO = Fraction(2)


@cache
def magnitudes(name):
    """The magnitude of code 0, 1, 2, ..., and last the one that would follow the largest."""
    if name == "e8m0":
        return [TWO ** (code - 127) for code in range(256)]
    if name in INTEGERS:
        _, most, step = INTEGERS[name]
        return [Fraction(count) * step for count in range(most + 3)]
    exponent_bits, mantissa_bits, bias, specials = FLOATS[name]
    finite = 2 ** (exponent_bits + mantissa_bits) - {"ieee": 2**mantissa_bits, "fn": 1}.get(
        specials, 0
    )
    values = []
    for code in range(finite + 1):
        exponent, mantissa = divmod(code, 2**mantissa_bits)
        fraction = Fraction(mantissa, 2**mantissa_bits)
        values.append(
            (1 + fraction) * TWO ** (exponent - bias) if exponent else fraction * TWO ** (1 - bias)
        )
    return values


def locate(name, magnitude):
    """The index of the listed magnitude at or below this one, and how far it is toward the next."""
    floats = _as_floats(name)
    below = max(bisect_right(floats, magnitude) - 1, 0)
    if magnitude <= floats[below] or below == len(floats) - 1:
        return below, Fraction(0)
    assert floats[below] < magnitude < floats[below + 1]
    return below, (Fraction(magnitude) - magnitudes(name)[below]) / _steps(name)[below]


@cache
def _as_floats(name):
    """Floats compare exactly, and far faster."""
    floats = [float(value) for value in magnitudes(name)]
    assert floats == magnitudes(name)
    return floats


@cache
def _steps(name):
    return [above - below for below, above in pairwise(magnitudes(name))]


class Located:
    """Many finite magnitudes, each as `locate` places it."""

    def __init__(self, name, values):
        self.name = name
        indices, self.parts = zip(*(locate(name, value) for value in values), strict=True)
        self.indices = np.array(indices)
        ratios = [part.as_integer_ratio() for part in self.parts]
        self.inexact = np.array([top > 0 for top, _ in ratios])
        self.halfway = np.array([2 * top == bottom for top, bottom in ratios])
        self.past_halfway = np.array([2 * top > bottom for top, bottom in ratios])

    def codes(self, negative, rounding, overflow, dithers=None):
        """`negative` is one sign, or one for each."""
        name, index = self.name, self.indices
        negative = np.logical_and(negative, name != "e8m0")
        inward = {"toward_zero": True, "up": negative, "down": ~negative}.get(rounding)
        if rounding == "stochastic":
            index = index + [p + d >= 1 for p, d in zip(self.parts, dithers, strict=True)]
        elif inward is not None:
            index = index + (self.inexact & np.logical_not(inward))
        else:
            to_even = name == "e8m0" or index % 2 == 1
            tie_goes_out = to_even if rounding == "nearest_even" else rounding == "ties_away"
            index = index + np.where(self.halfway, tie_goes_out, self.past_halfway)

        if name in INTEGERS:
            least, most, _ = INTEGERS[name]
            return np.where(negative, -index, index).clip(least, most)
        largest = len(magnitudes(name)) - 2
        stays_finite = overflow == "saturate" or (inward is not None and inward)
        index = np.where((index > largest) & stays_finite, largest, index)
        if name == "e8m0":
            return index
        exponent_bits, mantissa_bits, _, specials = FLOATS[name]
        sign = 2 ** (exponent_bits + mantissa_bits)
        if specials == "fnuz":
            return np.select([index == 0, index > largest], [0, sign], index + sign * negative)
        return index + sign * negative
