"""Integers near a tie, as a few choices each.

A range will not do for them: the bytes between two that differ in one nibble differ in both.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor

from bitparity.conformance.tracing.ranges.range import Range, any_of

MOST_CHOICES = 16


@dataclass(frozen=True, eq=False)
class Choices(Range):
    """An element is one of `each` along its first axis; where that holds NaN, any in its range.

    If they are `whole_orders`, each entry of `each` is one order in which a sort may end.
    """

    each: Tensor
    whole_orders: bool = False

    @staticmethod
    def among(each: Tensor, otherwise: Range, whole_orders: bool = False) -> "Choices":
        """`otherwise` gives the value, and the range of the elements that are not listed."""
        is_listed = ~each.isnan().any(0)
        low, high = each.amin(0), each.amax(0)
        ends = low.where(is_listed, otherwise.low), high.where(is_listed, otherwise.high)
        return Choices(otherwise.value, *ends, each.where(is_listed, math.nan), whole_orders)

    def admits(self, own: Tensor) -> Tensor:
        return super().admits(own) & ((self.each == own).any(0) | self.each[0].isnan())


def moving(x: Range, move: Callable[[Tensor], Tensor]) -> Range:
    """As `x.map`, which forgets the choices."""
    y = x.map(move)
    if not isinstance(x, Choices):
        return y
    return Choices(y.value, y.low, y.high, torch.stack(list(map(move, x.each))), x.whole_orders)


def choices_of(x: Range) -> Tensor:
    if isinstance(x, Choices):
        return x.each
    if x.is_point or not x.value.numel():
        return x.low[None]
    steps = x.high - x.low
    is_listed = steps < MOST_CHOICES
    count = 1 + int(steps.where(is_listed, 0).amax())
    listed = torch.stack([torch.minimum(x.low + step, x.high) for step in range(count)])
    return listed.where(is_listed, math.nan)


def limits_of(dtype: torch.dtype) -> tuple[int, int]:
    return (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)


def fits(x: Range, dtype: torch.dtype) -> bool:
    least, most = limits_of(dtype)
    return not x.value.numel() or bool(x.low.amin() >= least and x.high.amax() <= most)


def held_in(x: Range, dtype: torch.dtype) -> Range:
    """Whole numbers. One that may be NaN or may overflow is any; one that surely is, undefined."""
    if fits(x, dtype):
        return x
    least, most = map(float, limits_of(dtype))
    is_held = (x.low >= least) & (x.high <= most)
    value = x.value.where((x.value >= least) & (x.value <= most), math.nan)
    y = Range(value, x.low.where(is_held, least), x.high.where(is_held, most))
    return Choices.among(x.each.where(is_held, math.nan), y) if isinstance(x, Choices) else y


def combined(
    operation: Callable[..., Tensor],
    operands: Sequence[Range],
    dtype: torch.dtype,
    on_ranges: Callable[..., Range] | None = None,
) -> Range:
    """An elementwise operation on every combination of choices, from and to float64.

    Where there are too many, `on_ranges` gives the result, or else it may be any of its `dtype`.
    """
    if all(x.is_point for x in operands):
        return Range.of(operation(*(x.low for x in operands)))
    value = operation(*(x.known_value for x in operands)).contiguous()
    is_uncertain = reduce(torch.logical_or, (x.low != x.high for x in operands if not x.is_point))
    if not any_of(is_uncertain):
        return Range.of(value)
    # The rest works on the uncertain elements alone, which are few.
    at = is_uncertain.expand_as(value).reshape(-1).nonzero()[:, 0]
    few = [moving(x, lambda end: end.expand_as(value).take(at)) for x in operands]
    is_undefined = reduce(torch.logical_or, (x.value.isnan() for x in few))
    unlisted = Range.of(value.take(at)).open_where(torch.ones_like(is_undefined))
    unlisted = held_in(on_ranges(*few) if on_ranges else unlisted, dtype)
    result = Choices.among(_results(operation, few), unlisted)

    def spread(part: Tensor) -> Tensor:
        return value.put(at, part)

    value_there = value.take(at).masked_fill_(is_undefined & (result.low != result.high), math.nan)
    ends = spread(value_there), spread(result.low), spread(result.high)
    if not any_of(result.each.diff(dim=0) > 1):
        return Range(*ends)
    return Choices(*ends, torch.stack(list(map(spread, result.each))))


def _results(operation: Callable[..., Tensor], operands: Sequence[Range]) -> Tensor:
    """Each element's distinct results, rising, and then its largest again. NaN for too many."""
    choices = [choices_of(x) for x in operands]
    is_open = reduce(torch.logical_or, (each[0].isnan() for each in choices))
    numbers = torch.meshgrid(
        *(torch.arange(len(each), device=each.device) for each in choices), indexing="ij"
    )
    # 1 in place of NaN is safe as a divisor too.
    known = (each.nan_to_num(1)[n.reshape(-1)] for each, n in zip(choices, numbers, strict=True))
    results = operation(*known).sort(0).values
    places = (results.diff(dim=0, prepend=results[:1]) != 0).cumsum(0)
    is_open = is_open | (places[-1] >= MOST_CHOICES)
    places.masked_fill_(is_open, 0)
    each = results[-1:].repeat(1 + int(places.amax()), 1).scatter_(0, places, results)
    return each.masked_fill_(is_open, math.nan)


def bitwise(name: str, a: Range, b: Range, dtype: torch.dtype) -> Range:
    """`name` is "and", "or" or "xor". A range is followed where the other operand is certain.

    The result then rises with it if, of the bits that vary, the mask fixes only the lowest ones.
    """
    x, mask = a.where(b.is_certain, b), b.where(b.is_certain, a)
    bits, low, high = (end.nan_to_num().long() for end in (mask.low, x.low, x.high))
    operation = getattr(torch, f"bitwise_{name}")
    y = x.map(lambda end: operation(end.nan_to_num().long(), bits).to(dtype).double())
    ends = Range(y.value, torch.minimum(y.low, y.high), torch.maximum(y.low, y.high))
    differing = low ^ high
    varying = ((1 << differing.double().frexp().exponent.long()) - 1).where(differing >= 0, -1)
    changed = (~bits if name == "and" else bits) & varying
    is_followed = changed == 0 if name == "xor" else changed & (changed + 1) == 0
    otherwise = y.open_where(torch.ones_like(is_followed))
    if name == "and":
        # Within one step of the mask's lowest bit, the ends give the only two results.
        step = (bits & -bits).double().clamp_(min=1)
        is_followed |= (x.high / step).floor() - (x.low / step).floor() <= 1
        most = mask.high.long().to(dtype).double()
        within = Range(y.value, torch.zeros_like(most), most)
        otherwise = within.open_where((mask.low < 0) | (most != mask.high))
    return ends.where(is_followed & mask.is_certain & (x.largest < 2.0**53), otherwise)
