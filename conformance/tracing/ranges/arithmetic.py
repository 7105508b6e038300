"""What float32 arithmetic may give for operands in a range. docs/rules.md derives the errors."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from bitparity.conformance.tracing.ranges.range import (
    SMALLEST_NORMAL,
    Range,
    any_of,
    as_float32,
    at_corners,
    ones_where,
)
from bitparity.reference.bounds.intervals import error_of

# The largest finite power has a logarithm of 89, and the smallest one of -104.
_LARGEST_LOGARITHM = 104


def rounded(exact: Range, roundings: int, always: Tensor | None = None) -> Range:
    """A result that is certain, and that float32 holds, has no error, except where `always` is."""
    rounds = ones_where(torch.ne, as_float32(exact.high), exact.low)
    if not exact.is_point:
        rounds.clamp_min_(ones_where(torch.ne, exact.high, exact.low))
    if always is not None:
        rounds.clamp_min_(always.double())
    return exact.after(roundings, rounds) if rounds.sum() else exact


def add(a: Range, b: Range) -> Range:
    return (a + b).rounded_or_not()


def multiply(a: Range, b: Range, earlier: int = 0) -> Range:
    """In another order, the `earlier` products may round although they are exact in this one."""
    return rounded(a * b, 1 + max(earlier, 1))


def square(x: Range) -> Range:
    return rounded(abs(x).map(torch.square), 2)


def divide(a: Range, b: Range, earlier: int = 0) -> Range:
    # Only a power of two has an exact reciprocal.
    return rounded(a / b, 3 + max(earlier, 1), b.low.frexp()[0].abs() != 0.5)


def maximum(a: Range, b: Range) -> Range:
    value = torch.maximum(a.value, b.value)
    larger = Range.of(value)
    if not (a.is_point and b.is_point):
        larger = Range(value, torch.maximum(a.low, b.low), torch.maximum(a.high, b.high))
    if not any_of(b.holds_zero) or not any_of(both := a.holds_zero & b.holds_zero):
        return larger
    return larger.with_either_zero().where(both, larger)


def minimum(a: Range, b: Range) -> Range:
    return -maximum(-a, -b)


def clamp(x: Range, least: Range | None, most: Range | None) -> Range:
    limits = [each for each in (least, most) if each is not None]
    if all(each.is_point and not any_of(each.holds_zero) for each in limits):
        low, high = (None if each is None else each.low for each in (least, most))
        return x.map(lambda end: end.clamp(low, high))
    x = x if least is None else maximum(x, least)
    return x if most is None else minimum(x, most)


def ignoring_nan(extreme: Callable[[Range, Range], Range], a: Range, b: Range) -> Range:
    return b.where(a.low.isnan(), a.where(b.low.isnan(), extreme(a, b)))


def less(a: Range, b: Range, order: Callable[..., Tensor] = torch.lt) -> Range:
    """A truth value is 0 or 1, and from 0 to 1 where the ranges leave it open."""
    value = ones_where(order, a.value, b.value)
    if a.is_point and b.is_point:
        return Range.of(value)
    return Range(value, ones_where(order, a.high, b.low), ones_where(order, a.low, b.high))


def equal(a: Range, b: Range) -> Range:
    return less(a, b, torch.le) * less(b, a, torch.le)


def negation(x: Range) -> Range:
    return x.constant(1) + -truth(x)


def truth(x: Range) -> Range:
    """NaN is true."""
    return abs(x).map(lambda end: ones_where(torch.ne, end, end.new_zeros(())))


def sign_bit(x: Range) -> Range:
    """That of a NaN depends on the machine."""
    return (-x).map(lambda end: (~end.signbit()).double()).open_where(x.low.isnan())


def with_sign_of(x: Range, other: Range) -> Range:
    is_negative = sign_bit(other).map(lambda end: end.clamp(0, 1))
    return choose(is_negative, -abs(x), abs(x))


def choose(condition: Range, a: Range, b: Range) -> Range:
    chosen = a.where(condition.known_value != 0, b)
    if condition.is_point:
        return chosen
    return chosen.hull(a.where(condition.low != 0, b)).hull(a.where(condition.high != 0, b))


@dataclass(frozen=True)
class Function:
    """A rising function, with its error in roundings. `absolute` errors come on top of those.

    The fast form of one that is `rescaled` multiplies its argument by log2(e) first.
    """

    exact: Callable[[Tensor], Tensor]
    roundings: int = 6
    absolute: float = 0.0
    fast_absolute: float = 0.0
    rescaled: bool = False

    def __call__(self, x: Range, is_fast: bool) -> Range:
        argument = x.after(2) if is_fast and self.rescaled else x
        y = rounded(argument.through(self.exact), self.roundings)
        radius = max(self.absolute, self.fast_absolute * is_fast)
        return y.where(x.largest == 0, y.widened(y.value.new_full((), radius))) if radius else y


FUNCTIONS = {
    "exp": Function(torch.exp, rescaled=True),
    "exp2": Function(torch.exp2),
    "expm1": Function(torch.expm1),
    "log": Function(torch.log, fast_absolute=2.0**-21),
    "log2": Function(torch.log2, fast_absolute=2.0**-22),
    "log10": Function(torch.log10, fast_absolute=2.0**-22),
    "log1p": Function(torch.log1p),
    "sqrt": Function(torch.sqrt, 2),
    "tanh": Function(torch.tanh, fast_absolute=2.0**-10),
    "atan": Function(torch.atan),
    "erf": Function(torch.erf, absolute=2.0**-21),
    "sigmoid": Function(torch.sigmoid, 12, rescaled=True),
}


def sigmoid(x: Range, is_fast: bool) -> Range:
    """Where exp(-x) overflows it gives 0, in place of a subnormal."""
    y = FUNCTIONS["sigmoid"](x, is_fast)
    is_tiny = y.low < SMALLEST_NORMAL
    return Range(y.value, y.low.masked_fill(is_tiny, 0), y.high) if any_of(is_tiny) else y


def or_flushed(x: Range) -> Range:
    """With either zero in place of a subnormal."""
    size = x.smallest
    is_tiny = (size < SMALLEST_NORMAL) & (size > 0)
    return x.hull(x.constant(0)).with_either_zero().where(is_tiny, x) if any_of(is_tiny) else x


def negated(x: Range) -> Range:
    """Triton subtracts from zero, which gives +0 for +0."""
    y = -x
    return y.hull(x.constant(0) + y) if any_of(x.low == 0) else y


def binary_logarithm(x: Range, is_fast: bool) -> Range:
    """It is exact at a power of two, and its error never carries it past one, unless it is fast."""
    y, exact = FUNCTIONS["log2"](x, is_fast), x.through(torch.log2)
    if is_fast:
        return y.hull(exact.after(FUNCTIONS["log2"].roundings))
    low, high = torch.maximum(y.low, exact.low.floor()), torch.minimum(y.high, exact.high.ceil())
    return Range(y.value, low, high)


def reciprocal_root(x: Range) -> Range:
    return (x.constant(1) / x.through(torch.sqrt)).after(6)


def wave(exact: Callable[[Tensor], Tensor], x: Range, is_fast: bool) -> Range:
    """Sine or cosine, whose slope is at most 1."""
    centre = x.known_value
    moved = torch.maximum(x.high - centre, centre - x.low).masked_fill_(x.is_certain, 0)
    y = Range.of(exact(centre)).after(6)
    if is_fast:
        moved += 2.0**-21 * x.finite_size.clamp_(min=1)
    is_unknown = ~x.is_certain & ~moved.isfinite()
    wide = y.widened(moved.nan_to_num_(0, 0)).with_either_zero().open_where(is_unknown)
    return y.where(x.is_certain & (moved == 0), wide)


def power(x: Range, exponent: Range, is_fast: bool) -> Range:
    """By `pow`, or as exp(exponent * log(x)), which magnifies the errors of that product."""
    exact = at_corners(torch.pow, x, exponent)
    logarithm = (
        exact.known_value.abs().log().abs_().nan_to_num_(0, 0).clamp_(max=_LARGEST_LOGARITHM)
    )
    share = error_of(8) * logarithm
    if is_fast:
        share += 2.0**-21 * exponent.finite_size.clamp_(max=2.0**20)
    low, high = (
        end * (1 + outward * share.copysign(end))
        for end, outward in ((exact.low, -1), (exact.high, 1))
    )
    # The corners hold the extremes only on one side of zero.
    is_irregular = x.low.signbit() & ~(x.high.signbit() & exponent.is_certain)
    # 1 to any power is 1, and so is anything to the power 0, NaN included.
    is_irregular = is_irregular | x.low.isnan() | exponent.low.isnan()
    is_known = x.is_certain & exponent.is_certain
    return Range(exact.value, low, high).after(10).open_where(is_irregular & ~is_known)


def remainder(exact: Callable[[Tensor, Tensor], Tensor], a: Range, b: Range) -> Range:
    """It rises with `a` until it wraps round."""
    y = Range(*(exact(end, b.value) for end in (a.value, a.low, a.high)))
    size = b.largest.expand_as(y.value)
    rises = b.is_certain & (a.high - a.low < size / 2) & (y.low <= y.high)
    is_known = a.is_certain & b.is_certain
    y = y.where(rises | is_known, Range(y.value, -size, size)).rounded_or_not().with_either_zero()
    may_be_nan = ~a.largest.isfinite() | ~size.isfinite() | b.holds_zero
    # torch's own is NaN where the quotient overflows.
    overflows = as_float32(a.largest / b.smallest).isinf()
    return y.open_where((may_be_nan & ~is_known) | overflows)


def mantissa_and_exponent(x: Range) -> list[Range]:
    """As `frexp`. The exponent of NaN and inf is undefined, and Triton gives +0 for -0."""
    x = x.rounded_or_not()
    size = abs(x)
    exponent = size.map(lambda end: end.frexp()[1].double())
    # Zero has the exponent 0, and its neighbours the lowest.
    nears_zero = (size.low == 0) & (size.high > 0)
    low = exponent.low.masked_fill(nears_zero, -math.inf)
    high = exponent.high.where(~nears_zero, exponent.high.clamp(min=0))
    one = torch.ones_like(low)
    mantissa = x.map(lambda end: end.frexp()[0]).with_either_zero()
    is_steady = (low == high) & (x.low.signbit() == x.high.signbit())
    wrapped = Range(mantissa.value, 0.5 * ~nears_zero * one, one)
    is_special = ~size.high.isfinite()
    either = with_sign_of(abs(wrapped), x).open_where(is_special)
    value = exponent.value.masked_fill(is_special, math.nan)
    return [
        mantissa.where(x.is_certain | (is_steady & ~is_special), either),
        Range(value, low.clamp(min=-1074), high).open_where(is_special),
    ]
