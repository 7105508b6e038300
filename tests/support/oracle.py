"""Rounding done the slow, obvious way: list every value as a rational, and pick a neighbour."""

from bisect import bisect_left
from fractions import Fraction
from functools import cache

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
    grid, exact = magnitudes(name), Fraction(magnitude)
    if exact >= grid[-1]:
        return len(grid) - 1, Fraction(0)
    if exact <= grid[0]:
        return 0, Fraction(0)
    above = bisect_left(_as_floats(name), magnitude)
    if grid[above] == exact:
        return above, Fraction(0)
    assert grid[above - 1] < exact < grid[above]
    return above - 1, (exact - grid[above - 1]) / (grid[above] - grid[above - 1])


@cache
def _as_floats(name):
    return [float(value) for value in magnitudes(name)]


def code(name, located, negative, rounding, overflow, dither=None):
    """The code of a finite value."""
    index, part = located
    negative = negative and name != "e8m0"
    outward = {"toward_zero": False, "up": not negative, "down": negative}.get(rounding)
    if rounding == "stochastic":
        index += part + dither >= 1
    elif outward is not None:
        index += bool(part.numerator) and outward
    elif 2 * part.numerator != part.denominator:
        index += 2 * part.numerator > part.denominator
    elif rounding == "nearest_even":
        index += 1 if name == "e8m0" else index % 2
    else:
        index += rounding == "ties_away"

    if name in INTEGERS:
        least, most, _ = INTEGERS[name]
        return min(max(-index if negative else index, least), most)
    largest = len(magnitudes(name)) - 2
    if index > largest and (overflow == "saturate" or outward is False):
        index = largest
    if name == "e8m0":
        return index
    exponent_bits, mantissa_bits, _, specials = FLOATS[name]
    sign = 2 ** (exponent_bits + mantissa_bits)
    if specials == "fnuz" and (index == 0 or index > largest):
        return sign if index else 0
    return index + sign * negative
