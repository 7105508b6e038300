"""Interval arithmetic: the range of results that float32 arithmetic with documented errors gives.

Operators are exact. Each rounding or approximation is added by a call that names it, so a step
without error stays a single point. docs/intervals.md derives the bounds.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from bitparity.reference.base.arrays import Array

# The relative error of one float32 rounding, and its absolute error among the subnormals.
ROUNDOFF = 2.0**-24
UNDERFLOW = 2.0**-150
LARGEST = float(np.finfo(np.float32).max)


def error_of(roundings: float) -> float:
    """The relative error of that many float32 roundings in a row."""
    return float(np.expm1(roundings * np.log1p(ROUNDOFF)))


@dataclass(frozen=True, eq=False)
class Interval:
    """`value` is the result without any error, in float64. A kernel's lies from `low` to `high`.

    -0 is below +0. Ends of NaN allow only NaN; ends of -inf and inf allow anything, NaN included.
    """

    value: Array
    low: Array
    high: Array

    # Keeps NumPy from treating an interval as an element when it is the right operand.
    __array_ufunc__ = None

    @staticmethod
    def of(given: "Interval | ArrayLike") -> "Interval":
        if isinstance(given, Interval):
            return given
        with np.errstate(invalid="ignore"):
            value = np.asarray(given).astype(np.float64)
            # As `quieted`, in place: widening a float16 leaves a signalling NaN as it is.
            value *= 1
        return Interval(value, value, value)

    @staticmethod
    def around(value: Array, radius: Array | float) -> "Interval":
        """A radius of NaN allows only NaN, and one of inf anything."""
        with np.errstate(all="ignore"):
            return Interval(value, value - radius, value + radius).open_where(np.isinf(radius))

    @property
    def is_point(self) -> bool:
        return self.low is self.high

    @property
    def is_open(self) -> Array:
        return np.asarray((self.low == -np.inf) & (self.high == np.inf))

    @property
    def largest(self) -> Array:
        """The largest magnitude within it."""
        return np.abs(self.low) if self.is_point else np.maximum(-self.low, self.high) + 0.0

    @property
    def smallest(self) -> Array:
        return np.asarray(np.maximum(np.maximum(self.low, -self.high), 0) + 0.0)

    def map(self, rising: Callable[[Array], Array]) -> "Interval":
        """Through a function that never falls, or one that only selects and moves elements."""
        with np.errstate(all="ignore"):
            value = np.asarray(rising(self.value))
            if self.is_point:
                return Interval(value, value, value)
            return Interval(value, np.asarray(rising(self.low)), np.asarray(rising(self.high)))

    def where(self, holds: Array, otherwise: "Interval | ArrayLike") -> "Interval":
        if holds.all():
            return self
        other = Interval.of(otherwise)
        pairs = (self.value, other.value), (self.low, other.low), (self.high, other.high)
        return Interval(*(np.where(holds, mine, theirs) for mine, theirs in pairs))

    def open_where(self, holds: Array) -> "Interval":
        if not holds.any():
            return self
        low, high = np.where(holds, -np.inf, self.low), np.where(holds, np.inf, self.high)
        return Interval(self.value, low, high)

    def hull(self, other: "Interval") -> "Interval":
        low, high = _lower(self.low, other.low), _higher(self.high, other.high)
        may_be_nan = np.isnan(self.low) != np.isnan(other.low)
        return Interval(self.value, low, high).open_where(may_be_nan)

    def with_either_zero(self) -> "Interval":
        """For a sum, whose zero takes its sign from the order of the terms."""
        return Interval(self.value, -(0.0 - self.low), self.high + 0.0)

    def within(self, relative: float, absolute: Array | float = 0.0) -> "Interval":
        """With an error that changes no sign and leaves zero alone, as that of a rounding does."""

        def moved(end: Array, outward: Array) -> Array:
            size, step = np.abs(end), 2.0 * outward - 1
            size = np.maximum(size * (1 + step * relative) + step * absolute * (size > 0), 0)
            return np.asarray(np.copysign(size, end))

        with np.errstate(all="ignore"):
            return Interval(
                self.value, moved(self.low, self.low < 0), moved(self.high, self.high > 0)
            )

    def widened(self, radius: Array | float) -> "Interval":
        """With an error of either sign, which may cross zero."""
        return self + Interval.around(np.zeros_like(radius), radius)

    def after(self, roundings: int) -> "Interval":
        """After up to that many roundings. A fused multiply-add leaves one out, and fits too."""
        return self.within(error_of(roundings), roundings * UNDERFLOW)

    def rounded(self, dtype: DTypeLike = np.float32) -> "Interval":
        """After the one rounding to float32 that surely happens, and then one to `dtype`."""
        return self.map(
            lambda end: end.astype(np.float32).astype(dtype, copy=False).astype(np.float64)
        )

    def __getitem__(self, index: Any) -> "Interval":
        return self.map(lambda end: end[index])

    def __neg__(self) -> "Interval":
        value = -self.value
        return Interval.of(value) if self.is_point else Interval(value, -self.high, -self.low)

    def __add__(self, operand: "Interval | ArrayLike") -> "Interval":
        other = Interval.of(operand)
        with np.errstate(all="ignore"):
            value = self.value + other.value
            if self.is_point and other.is_point:
                return Interval(value, value, value)
            return _settled(value, self.low + other.low, self.high + other.high, self, other)

    def __sub__(self, operand: "Interval | ArrayLike") -> "Interval":
        return self + -Interval.of(operand)

    def __mul__(self, operand: "Interval | ArrayLike") -> "Interval":
        return _at_corners(np.multiply, self, Interval.of(operand))

    def __truediv__(self, operand: "Interval | ArrayLike") -> "Interval":
        """Anything is allowed where the divisor may have either sign."""
        other = Interval.of(operand)
        has_pole = np.signbit(other.low) != np.signbit(other.high)
        # Zero over zero has no corner if the dividend's zero lies between its ends.
        may_be_nan = (self.low < 0) & (self.high > 0) & (other.smallest == 0)
        is_nan = np.isnan(self.low) | np.isnan(other.low)
        return _at_corners(np.divide, self, other).open_where((has_pole | may_be_nan) & ~is_nan)

    __radd__ = __add__
    __rmul__ = __mul__

    def __rsub__(self, operand: ArrayLike) -> "Interval":
        return Interval.of(operand) - self

    def __rtruediv__(self, operand: ArrayLike) -> "Interval":
        return Interval.of(operand) / self


def product(*factors: Interval, roundings: int) -> Interval:
    """In any order. A partial product may underflow, and the other factors then magnify that."""
    exact = reduce(Interval.__mul__, factors)
    with np.errstate(all="ignore"):
        reach = reduce(np.multiply, (np.maximum(factor.largest, 1) for factor in factors))
    may_overflow = np.isfinite(reach) & (reach > LARGEST)
    underflow = roundings * UNDERFLOW * np.fmin(reach, LARGEST)
    return exact.within(error_of(roundings), underflow).open_where(may_overflow)


def total(
    terms: Interval, axis: int, repeats: Array | int = 1, chain: int | None = None
) -> Interval:
    """A float32 sum in any order, which is a single point if every partial sum is exact.

    `repeats` says how often each term occurs, and varies along `axis` alone. `chain` is the most
    additions that any term goes through, if that is known.
    """
    with np.errstate(all="ignore"):
        sizes = terms.largest
        size = (np.where(np.isfinite(sizes), sizes, 0) * repeats).sum(axis, keepdims=True)
        count = int(np.broadcast_to(np.ravel(repeats), sizes.shape[axis]).sum())
        radius = error_of(min(max(count - 1, 0), chain or count)) * size
        radius[size > LARGEST] = np.inf
        radius[sums_exactly(terms, size, axis)] = 0
        exact = terms.map(lambda end: (end * repeats).sum(axis, keepdims=True))
    return exact.widened(radius).with_either_zero()


def sums_exactly(terms: Interval, size: Array, axis: int) -> Array:
    """Where the terms are known, and are multiples of a float32 step of their total magnitude."""
    with np.errstate(all="ignore"):
        steps = np.ldexp(terms.low, -np.maximum(np.frexp(size)[1] - 24, -149))
        on_grid = (steps == np.rint(steps)) & (terms.low == terms.high)
    return np.asarray(on_grid.all(axis, keepdims=True) & (size <= LARGEST))


def _at_corners(operation: np.ufunc, a: Interval, b: Interval) -> Interval:
    """For an operation whose extremes lie where both operands are at an end."""
    with np.errstate(all="ignore"):
        value = operation(a.value, b.value)
        if a.is_point and b.is_point:
            return Interval(value, value, value)
        a_ends, b_ends = (
            (each.low,) if each.is_point else (each.low, each.high) for each in (a, b)
        )
        corners = [operation(first, second) for first in a_ends for second in b_ends]
        return _settled(value, reduce(_lower, corners), reduce(_higher, corners), a, b)


def _lower(a: Array, b: Array) -> Array:
    lower = np.asarray(np.minimum(a, b))
    # NumPy leaves the order of the two zeros open.
    return lower if lower.all() else np.copysign(lower, 0.5 - (np.signbit(a) | np.signbit(b)))


def _higher(a: Array, b: Array) -> Array:
    higher = np.asarray(np.maximum(a, b))
    return higher if higher.all() else np.copysign(higher, 0.5 - (np.signbit(a) & np.signbit(b)))


def _settled(value: Array, low: Array, high: Array, *operands: Interval) -> Interval:
    """Keeps NaN only where it is certain, and allows anything where it is merely possible."""
    result = Interval(value, low, high)
    has_nan = np.isnan(low) | np.isnan(high)
    if not has_nan.any():
        return result
    given_nan = reduce(np.logical_or, (np.isnan(each.low) for each in operands))
    known = reduce(np.logical_and, (each.low == each.high for each in operands))
    return result.open_where(has_nan & ~given_nan & ~known)
