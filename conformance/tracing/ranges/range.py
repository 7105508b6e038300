"""A range of values for each element of a tensor, and the exact operations on such ranges.

The conventions are those of `Interval`. Masks are slow on a CPU, so each operation first tries a
way without them, and looks at NaN and inf only where a tensor has any.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, reduce

import torch
from torch import Tensor

from bitparity.reference.bounds.intervals import LARGEST, UNDERFLOW, error_of

Binary = Callable[[Tensor, Tensor], Tensor]

SMALLEST_NORMAL = 2.0**-126


@dataclass(frozen=True, eq=False)
class Range:
    """`value` is the result without any error. A kernel's lies from `low` to `high`.

    -0 is below +0. Ends of NaN allow only NaN; ends of -inf and inf allow anything, NaN included.
    A `value` of NaN between other ends is one that the function leaves undefined.
    """

    value: Tensor
    low: Tensor
    high: Tensor

    @staticmethod
    def of(value: Tensor) -> "Range":
        wide = value.double()
        return Range(wide, wide, wide)

    def constant(self, value: float) -> "Range":
        """On the same device."""
        return Range.of(self.value.new_full((), value))

    @property
    def shape(self) -> torch.Size:
        return self.value.shape

    @property
    def is_point(self) -> bool:
        return self.low is self.high

    @cached_property
    def is_finite(self) -> bool:
        return math.isfinite(self.low.sum()) and (self.is_point or math.isfinite(self.high.sum()))

    @cached_property
    def keeps_sign(self) -> bool:
        """Whether the two ends of each element have the same sign bit."""
        return self.is_point or not any_of((_bits(self.low) ^ _bits(self.high)).signbit())

    @property
    def known_value(self) -> Tensor:
        """`value`, or one of the range where that is undefined or follows from one that was."""
        if self.is_point:
            return self.value
        value = self.value
        if value.sum().isnan():
            value = value.masked_fill(value.isnan() & ~self.is_open, 0)
        # `clamp` may take either of two zeros.
        return higher(lower(value, self.high), self.low)

    @property
    def is_open(self) -> Tensor:
        return (self.low == -math.inf) & (self.high == math.inf)

    @property
    def is_certain(self) -> Tensor:
        is_same = _bits(self.low) == _bits(self.high)
        return is_same if self.is_finite else is_same | self.low.isnan()

    @property
    def holds_zero(self) -> Tensor:
        return (self.low <= 0) & (self.high >= 0)

    @property
    def largest(self) -> Tensor:
        """The largest magnitude within it."""
        return self.low.abs() if self.is_point else torch.maximum(-self.low, self.high).abs_()

    @property
    def smallest(self) -> Tensor:
        if self.is_point:
            return self.low.abs()
        return torch.maximum(self.low, -self.high).clamp_(min=0).abs_()

    @property
    def finite_size(self) -> Tensor:
        """`largest` among its finite ends, since no rounding error applies to NaN and inf."""
        if self.is_finite:
            return self.largest
        return torch.maximum(*(end.abs().nan_to_num_(0, 0) for end in (self.low, self.high)))

    def admits(self, own: Tensor) -> Tensor:
        is_inside = (_bits(lower(self.low, own)) == _bits(self.low)) & (
            _bits(higher(self.high, own)) == _bits(self.high)
        )
        if self.is_finite:
            return is_inside
        has_nan = own.isnan() | self.low.isnan()
        return (is_inside & ~has_nan) | (own.isnan() & self.low.isnan()) | self.is_open

    def map(self, rising: Callable[[Tensor], Tensor]) -> "Range":
        """Through a function that never falls, or one that only selects and moves elements."""
        if self.is_point:
            return Range.of(rising(self.low))
        return Range(rising(self.value), rising(self.low), rising(self.high))

    def through(self, rising: Callable[[Tensor], Tensor]) -> "Range":
        """As `map`, but anything is allowed where only a part of the range gives NaN."""
        y = self.map(rising)
        if self.is_point or (y.is_finite and self.is_finite):
            return y
        spans_zero = (self.low < 0) & (self.high > 0)
        low, high = y.low.isnan(), y.high.isnan()
        return y.open_where((low != high) | (low & spans_zero) | self.is_open)

    def where(self, holds: Tensor, other: "Range") -> "Range":
        if self.is_point and other.is_point:
            return Range.of(self.low.where(holds, other.low))
        pairs = (self.value, other.value), (self.low, other.low), (self.high, other.high)
        return Range(*(mine.where(holds, theirs) for mine, theirs in pairs))

    def open_where(self, holds: Tensor) -> "Range":
        if not any_of(holds):
            return self
        low, high = self.low.where(~holds, -math.inf), self.high.where(~holds, math.inf)
        return Range(self.value.expand_as(low), low, high)

    def hull(self, other: "Range") -> "Range":
        low, high = lower(self.low, other.low), higher(self.high, other.high)
        both = Range(self.value.expand_as(low), low, high)
        return both if both.is_finite else both.open_where(self.low.isnan() != other.low.isnan())

    def with_either_zero(self) -> "Range":
        """For a sum, whose zero takes its sign from the order of the terms."""
        return Range(self.value, (0.0 - self.low).neg_(), self.high + 0.0)

    def widened(self, radius: Tensor) -> "Range":
        """With an error of either sign, which may cross zero. One of inf allows anything."""
        wide = Range(self.value, self.low - radius, self.high + radius)
        return wide if wide.is_finite else wide.open_where(radius.isinf() & ~self.low.isnan())

    def after(self, roundings: int, rounds: Tensor | None = None) -> "Range":
        """After up to that many roundings, which change no sign and leave zero alone.

        `rounds` is 1 for the elements that this applies to, and 0 for the others.
        """
        floor = self.value.new_full((), roundings * UNDERFLOW)
        may_overflow = False

        def radius(end: Tensor) -> Tensor:
            nonlocal may_overflow
            size = end.abs()
            if size.numel() and not size.amax() < LARGEST / 2:
                may_overflow = True
                size.nan_to_num_(0, 0)
            error = torch.add(floor, size, alpha=error_of(roundings)).clamp_max_(size)
            return error if rounds is None else error.mul_(rounds)

        below = radius(self.low)
        above = below if self.is_point else radius(self.high)
        low, high = self.low - below, above.add_(self.high).copysign_(self.high)
        if may_overflow:
            low.masked_fill_(low < -LARGEST, -math.inf)
            high.masked_fill_(high > LARGEST, math.inf)
        return Range(self.value, low, high)

    def rounded_or_not(self) -> "Range":
        """After one rounding to float32, which a kernel that computes more exactly leaves out."""
        low = as_float32(self.low)
        if self.is_point and torch.equal(low, self.low):
            return self
        high = low if self.is_point else as_float32(self.high)
        return Range(self.value, torch.minimum(low, self.low), torch.maximum(high, self.high))

    def __neg__(self) -> "Range":
        return Range.of(-self.low) if self.is_point else Range(-self.value, -self.high, -self.low)

    def __abs__(self) -> "Range":
        if self.is_point:
            return Range.of(self.low.abs())
        return Range(self.value.abs(), self.smallest, self.largest)

    def __add__(self, other: "Range") -> "Range":
        value = self.value + other.value
        if self.is_point and other.is_point:
            return Range.of(value)
        return _settled(Range(value, self.low + other.low, self.high + other.high), self, other)

    def __mul__(self, other: "Range") -> "Range":
        product = at_corners(torch.mul, self, other)
        if product.is_point or product.is_finite:
            return product
        # Zero times inf has no corner if the zero lies between the ends.
        may_be_nan = (self.holds_zero & other.largest.isinf()) | (
            other.holds_zero & self.largest.isinf()
        )
        return product.open_where(may_be_nan & ~(self.is_certain & other.is_certain))

    def __truediv__(self, other: "Range") -> "Range":
        """Anything is allowed where the divisor may have either sign."""
        quotient = at_corners(torch.div, self, other)
        if quotient.is_point or (other.keeps_sign and quotient.is_finite):
            return quotient
        has_pole = other.low.signbit() != other.high.signbit()
        may_be_nan = (self.low < 0) & (self.high > 0) & other.holds_zero
        is_nan = self.low.isnan() | other.low.isnan()
        return quotient.open_where((has_pole | may_be_nan) & ~is_nan)


def any_of(mask: Tensor) -> bool:
    """Several times faster than `mask.any()` on a CPU."""
    return bool(mask.numel() and mask.view(torch.uint8).amax())


def as_float32(x: Tensor) -> Tensor:
    return x.float().double()


def ones_where(compare: Callable[..., Tensor], a: Tensor, b: Tensor) -> Tensor:
    """A comparison, as 0 or 1 in float64."""
    return compare(a, b, out=a.new_empty(0))


def lower(a: Tensor, b: Tensor) -> Tensor:
    """torch leaves the order of the two zeros open."""
    return torch.minimum(a, b).copysign_((_bits(a) | _bits(b)).view(torch.float64))


def higher(a: Tensor, b: Tensor) -> Tensor:
    return torch.maximum(a, b).copysign_((_bits(a) & _bits(b)).view(torch.float64))


def at_corners(operation: Binary, a: Range, b: Range) -> Range:
    """For an operation whose extremes lie where both operands are at an end."""
    value = operation(a.value, b.value)
    if a.is_point and b.is_point:
        return Range.of(value)
    a_ends, b_ends = ((x.low,) if x.is_point else (x.low, x.high) for x in (a, b))
    corners = [operation(first, second) for first in a_ends for second in b_ends]
    least: Binary = torch.minimum if a.keeps_sign and b.keeps_sign else lower
    most: Binary = torch.maximum if a.keeps_sign and b.keeps_sign else higher
    return _settled(Range(value, reduce(least, corners), reduce(most, corners)), a, b)


def _bits(x: Tensor) -> Tensor:
    return x.view(torch.int64)


def _settled(result: Range, a: Range, b: Range) -> Range:
    """Keeps NaN only where it is certain, and allows anything where it is merely possible."""
    if result.is_finite:
        return result
    is_given = a.low.isnan() | b.low.isnan()
    is_known = (a.low == a.high) & (b.low == b.high)
    return result.open_where((result.low.isnan() | result.high.isnan()) & ~is_given & ~is_known)
