"""Sums in any order, and the other reductions. Each works along the last axis, which stays."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from bitparity.conformance.tracing.ranges.arithmetic import add, divide, square
from bitparity.conformance.tracing.ranges.range import SMALLEST_NORMAL, Range, any_of
from bitparity.reference.bounds.intervals import LARGEST, ROUNDOFF, error_of

_MANTISSA = (1 << 52) - 1
_SAMPLED_TERMS = 16


def total(terms: Range, chain: int | None) -> Range:
    """`chain` is the most additions that any term goes through, if that is known."""
    count = terms.shape[-1]
    size = terms.finite_size.sum(-1, keepdim=True)
    radius = size * error_of(min(max(count - 1, 0), chain or count))
    # Most rows show in their first few terms that they are not exact.
    if any_of(_on_grid(terms.map(lambda end: end[..., :_SAMPLED_TERMS]), size)):
        radius.masked_fill_(_on_grid(terms, size), 0)
    sums = terms.map(lambda end: end.sum(-1, keepdim=True))
    return summed(sums, radius, size).open_where(_any_open(terms))


def summed(exact: Range, radius: Tensor, size: Tensor, largest: float = LARGEST) -> Range:
    """Exact sums with their error. `size` is the sum of the terms' finite magnitudes."""
    sums = exact.widened(radius.masked_fill(size + radius > largest, math.inf)).with_either_zero()
    return sums if exact.is_finite else sums.open_where(exact.low.isnan() != exact.high.isnan())


def _on_grid(terms: Range, size: Tensor) -> Tensor:
    """Where the terms are known, and are multiples of a float32 step of their total magnitude."""
    step = (size.frexp()[1] - 24).clamp_(min=-149).double().exp2()
    off_grid = (terms.low / step).frac_().abs_()
    return (off_grid if terms.is_point else off_grid + (terms.high - terms.low)).sum(-1, True) == 0


def _any_open(x: Range) -> Tensor:
    return x.low.new_zeros((), dtype=torch.bool) if x.is_finite else x.is_open.any(-1, True)


@dataclass(frozen=True, eq=False)
class PartialSum(Range):
    """A sum to which more will be added, so that a kernel may take its terms in another order."""

    exact: Range
    size: Tensor
    step: Tensor
    count: int


def add_in_any_order(a: Range, b: Range) -> PartialSum:
    first, second = (
        x if isinstance(x, PartialSum) else PartialSum(x.value, x.low, x.high, *_as_term(x))
        for x in (a, b)
    )
    exact, size = first.exact + second.exact, first.size + second.size
    step, count = torch.minimum(first.step, second.step), first.count + second.count
    radius = (size * error_of(count - 1)).masked_fill_(size < step / ROUNDOFF, 0)
    sums = summed(exact, radius, size)
    return PartialSum(sums.value, sums.low, sums.high, exact, size, step, count)


def _as_term(x: Range) -> tuple[Range, Tensor, Tensor, int]:
    return x, x.finite_size, step_of(x), 1


def step_of(x: Range) -> Tensor:
    """The largest power of two that divides each element: inf for 0, and 0 if it is not known."""
    size = x.low.abs()
    bits = size.view(torch.int64)
    lowest_bit = (size - (bits & (bits - 1)).view(torch.float64)).where(bits & _MANTISSA != 0, size)
    step = lowest_bit.nan_to_num_(0, 0).masked_fill_(size == 0, math.inf)
    return step.masked_fill_((x.low != x.high) | (step < 2.0**-149), 0)


def accumulated(
    place: Callable[[Tensor, Tensor], Tensor], start: Range, terms: Range, held: torch.dtype
) -> Range:
    """`place` adds terms to a start. torch holds such partial sums in the tensor's own dtype."""
    ends = (start.value, terms.value), (start.low, terms.low), (start.high, terms.high)
    exact = Range(*(place(*pair) for pair in ends))
    if not held.is_floating_point:
        return exact
    size = place(start.finite_size, terms.finite_size)
    count = place(torch.zeros_like(start.low), torch.ones_like(terms.low))
    additions = (count - (start.largest == 0).double()).clamp_(min=0)
    limits = torch.finfo(held if held.itemsize == 2 else torch.float32)
    share = additions * ROUNDOFF
    if held.itemsize == 2:
        share += (additions - 1).clamp_(min=0) * (limits.eps / 2)
    # The sum of the steps' inverses is at least the largest of them.
    step = 1 / place(1 / step_of(start), 1 / step_of(terms))
    radius = (share.expm1_() * size).masked_fill_(size < step * (2 / limits.eps), 0)
    if held == torch.float32:
        # A GPU's atomic addition flushes subnormal terms and sums.
        radius += 2 * SMALLEST_NORMAL * count * (step < SMALLEST_NORMAL) * size.sign()
    sums = summed(exact, radius, size, limits.max).where(count > 0, exact)
    if start.is_finite and terms.is_finite:
        return sums
    return sums.open_where(place(start.is_open.double(), terms.is_open.double()) > 0)


def running_sum(terms: Range, chain: int | None, held: torch.dtype) -> Range:
    """On a GPU torch holds the partial sums in the tensor's own dtype."""
    size = terms.finite_size.cumsum(-1)
    additions = torch.arange(terms.shape[-1]).to(size).clamp_(max=chain or math.inf)
    limits = torch.finfo(held if held.itemsize == 2 else torch.float32)
    radius = (additions * (limits.eps / 2)).expm1_() * size
    if size.numel():
        is_exact = size < step_of(terms).cummin(-1).values * (2 / limits.eps)
        radius.masked_fill_(is_exact, 0)
    sums = summed(terms.map(lambda end: end.cumsum(-1)), radius, size, limits.max)
    return sums if terms.is_finite else sums.open_where(terms.is_open.cumsum(-1) > 0)


def mean(x: Range, chain: int | None) -> Range:
    return divide(total(x, chain), x.constant(x.shape[-1]))


def moments(x: Range, correction: float, chain: int | None) -> tuple[Range, Range]:
    """The variance and the mean. The mean may be a running one, which is never exact."""
    count = x.shape[-1]
    size = x.finite_size.mean(-1, keepdim=True).nan_to_num_()
    centre = mean(x, chain).widened(error_of(2 * min(chain or count, count) + 8) * size)
    squares = total(square(add(x, -centre)), chain)
    variance = divide(squares, x.constant(max(count - correction, 0)))
    # Running moments turn an inf into NaN.
    is_unknown = centre.largest.isinf()
    return variance.open_where(is_unknown | variance.high.isinf()), centre.open_where(is_unknown)


def row_maximum(x: Range) -> Range:
    return either_zero_of_row(x.map(lambda end: end.amax(-1, keepdim=True)), x)


def either_zero_of_row(chosen: Range, x: Range) -> Range:
    """For values that were `chosen` from each row of `x` by size, in which the zeros are equal."""
    if any_of(chosen.holds_zero):
        negative, positive = x.holds_zero & x.low.signbit(), x.holds_zero & ~x.high.signbit()
        has_both = negative.any(-1, keepdim=True) & positive.any(-1, keepdim=True)
        chosen = chosen.with_either_zero().where(has_both, chosen)
    return chosen.open_where(_any_open(x))
