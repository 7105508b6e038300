"""What float32 arithmetic may give for operands in a range. docs/functions.md has the errors."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from bitparity.reference.base.arrays import Array
from bitparity.reference.bounds.intervals import LARGEST, Interval, error_of, total

_SMALLEST_NORMAL = 2.0**-126


def number(value: float) -> Interval:
    """A constant, as float32 holds it."""
    return Interval.of(np.float32(value) if isinstance(value, float) else value)


def is_certain(x: Interval) -> Array:
    is_one_value = (x.low == x.high) & (np.signbit(x.low) == np.signbit(x.high))
    return np.asarray(is_one_value | np.isnan(x.low))


def _holds_zero(x: Interval) -> Array:
    return np.asarray((x.low <= 0) & (x.high >= 0))


def _rounded(exact: Interval, roundings: int, may_be_exact: Array | bool = True) -> Interval:
    """A result that is certain, and that float32 holds, has no error."""
    is_exact = (
        (exact.low == exact.high) & (exact.low.astype(np.float32) == exact.low) & may_be_exact
    )
    if is_exact.all():
        return exact
    wide = exact.where(is_exact, exact.after(roundings))
    low, high = np.where(wide.low < -LARGEST, -np.inf, wide.low), wide.high
    return Interval(wide.value, low, np.where(high > LARGEST, np.inf, high))


def add(a: Interval, b: Interval) -> Interval:
    return _rounded(a + b, 1)


def multiply(a: Interval, b: Interval) -> Interval:
    # In another order, the product before this one may round although it is exact in this order.
    may_be_nan = (_holds_zero(a) & np.isinf(b.largest)) | (_holds_zero(b) & np.isinf(a.largest))
    return _rounded(a * b, 2).open_where(may_be_nan & ~(is_certain(a) & is_certain(b)))


def divide(a: Interval, b: Interval) -> Interval:
    # Only a power of two has an exact reciprocal.
    return _rounded(a / b, 4, np.abs(np.frexp(b.low)[0]) == 0.5)


def magnitude(x: Interval) -> Interval:
    return (
        Interval.of(np.abs(x.value))
        if x.is_point
        else Interval(np.abs(x.value), x.smallest, x.largest)
    )


def maximum(a: Interval, b: Interval) -> Interval:
    larger = Interval(*map(np.maximum, (a.value, a.low, a.high), (b.value, b.low, b.high)))
    return larger.where(~(_holds_zero(a) & _holds_zero(b)), larger.with_either_zero())


def minimum(a: Interval, b: Interval) -> Interval:
    return -maximum(-a, -b)


def less(a: Interval, b: Interval, order: np.ufunc = np.less) -> Interval:
    """A truth value is 0 or 1, and from 0 to 1 where the ranges leave it open."""
    ends = order(a.value, b.value), order(a.high, b.low), order(a.low, b.high)
    return Interval(*(np.asarray(end, np.float64) for end in ends))


def equal(a: Interval, b: Interval) -> Interval:
    return less(a, b, np.less_equal) * less(b, a, np.less_equal)


def choose(condition: Interval, a: Interval, b: Interval) -> Interval:
    def chosen(holds: Array) -> Interval:
        pairs = (a.value, b.value), (a.low, b.low), (a.high, b.high)
        return Interval(*(np.where(holds != 0, mine, other) for mine, other in pairs))

    if is_certain(condition).all():
        return chosen(condition.low)
    either = chosen(condition.low).hull(chosen(condition.high))
    return Interval(chosen(condition.value).value, either.low, either.high)


def through(x: Interval, rising: Callable[[Array], Array]) -> Interval:
    """Anything is allowed where only a part of the range gives NaN."""
    y = x.map(rising)
    if x.is_point:
        return y
    spans_zero = (x.low < 0) & (x.high > 0)
    return y.open_where((np.isnan(y.low) != np.isnan(y.high)) | (np.isnan(y.low) & spans_zero))


@dataclass(frozen=True)
class Function:
    """A rising function, with its error in roundings. `absolute` errors come on top of those."""

    exact: Callable[[Array], Array]
    roundings: int = 6
    absolute: float = 0.0
    fast_absolute: float = 0.0

    def __call__(self, x: Interval, is_fast: bool) -> Interval:
        # The fast exponentials multiply their argument by log2(e) first.
        is_rescaled = is_fast and self.exact in (np.exp, _sigmoid)
        y = through(x.after(2) if is_rescaled else x, self.exact)
        radius = max(self.absolute, self.fast_absolute * is_fast)
        y = _rounded(y, self.roundings)
        return y.where(x.largest == 0, y.widened(radius)) if radius else y


def _sigmoid(x: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-x)))


FUNCTIONS = {
    "exp": Function(np.exp, fast_absolute=_SMALLEST_NORMAL),
    "exp2": Function(np.exp2),
    "expm1": Function(np.expm1),
    "log": Function(np.log, fast_absolute=2.0**-21),
    "log2": Function(np.log2, fast_absolute=2.0**-22),
    "log1p": Function(np.log1p),
    "sqrt": Function(np.sqrt, 2),
    "tanh": Function(np.tanh, fast_absolute=2.0**-10),
    "erf": Function(np.vectorize(math.erf, [np.float64]), absolute=2.0**-21),
    "sigmoid": Function(_sigmoid, 12),
}


def sigmoid(x: Interval, is_fast: bool) -> Interval:
    """Where exp(-x) overflows it gives 0, in place of a subnormal."""
    y = FUNCTIONS["sigmoid"](x, is_fast)
    return Interval(y.value, np.where(y.low < _SMALLEST_NORMAL, 0.0, y.low), y.high)


def reciprocal_root(x: Interval) -> Interval:
    return _rounded(1 / through(x, np.sqrt), 6, False)


def wave(exact: np.ufunc, x: Interval, is_fast: bool) -> Interval:
    """Sine or cosine, whose slope is at most 1."""
    moved = np.where(is_certain(x), 0, np.maximum(x.high - x.value, x.value - x.low))
    y = Interval.of(exact(x.value)).after(6)
    if is_fast:
        moved = moved + 2.0**-21 * np.maximum(x.largest, 1)
    wide = y.widened(np.nan_to_num(moved, posinf=np.inf)).with_either_zero()
    return y.where(is_certain(x) & (moved == 0), wide)


def row_sum(terms: Interval, chain: int | None) -> Interval:
    """Along the last axis, which stays."""
    return _rounded(total(terms, -1, chain=chain), 0)


def row_maximum(x: Interval) -> Interval:
    largest = x.map(lambda end: end.max(-1, keepdims=True))
    has_negative_zero = ((x.low == 0) & np.signbit(x.low)).any(-1, keepdims=True)
    either = largest.where(~has_negative_zero, largest.with_either_zero())
    return either.open_where(np.asarray(x.is_open.any(-1, keepdims=True)))


def running_sum(terms: Interval) -> Interval:
    size = np.cumsum(np.nan_to_num(terms.largest, nan=0, posinf=0), -1)
    radius = np.where(size > LARGEST, np.inf, error_of(terms.value.shape[-1]) * size)
    sums = through(terms, lambda end: np.cumsum(end, -1))
    return sums.widened(radius).with_either_zero().open_where(np.cumsum(terms.is_open, -1) > 0)


def moments(x: Interval, correction: float, chain: int | None) -> tuple[Interval, Interval]:
    """The variance and the mean. The mean may be a running one, which is never exact."""
    count = x.value.shape[-1]
    size = np.nan_to_num(x.largest, nan=0, posinf=0).mean(-1, keepdims=True)
    drift = error_of(2 * min(chain or count, count) + 8) * size
    mean = divide(row_sum(x, chain), Interval.of(count)).widened(drift)
    deviation = magnitude(add(x, -mean))
    squares = row_sum(multiply(deviation, deviation), chain)
    return divide(squares, Interval.of(max(count - correction, 0))), mean
