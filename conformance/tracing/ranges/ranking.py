"""Sorting, and choosing the largest, where a near tie may go either way. Along the last axis."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from bitparity.conformance.tracing.ranges.integers import MOST_CHOICES, Choices
from bitparity.conformance.tracing.ranges.range import Range, any_of
from bitparity.conformance.tracing.ranges.sums import either_zero_of_row

# Keys beyond any number: for inf, for NaN, and for an element that may be anything.
_INFINITE, _NAN, _ANYTHING = 1e300, 2e300, 3e300


@dataclass(frozen=True, kw_only=True)
class Ranking:
    """The first `count` of each row. NaN is larger than any number, unless it `always_wins`."""

    count: int
    descending: bool
    in_order: bool = True
    # Equal values come in the order of their indices.
    is_stable: bool = False
    nan_always_wins: bool = False

    def __call__(self, x: Range, own: Tensor | None) -> list[Range]:
        """The values and the indices. `own` are the kernel's indices, with NaN for any not known.

        Rows in which they are right have just those, and the others those of the exact values.
        """
        keys = self._keys(x)
        order = _falling_order(keys.value)
        limits = _by_index(keys) if self.is_stable else keys
        if own is not None:
            indices = self._own_or(order, own, limits)[..., : self.count]
            return [x.map(lambda end: end.gather(-1, indices)), Range.of(indices)]

        def first(end: Tensor, key: Tensor) -> Tensor:
            return end.gather(-1, _falling_order(key)[..., : self.count])

        values = Range.of(x.value.gather(-1, order[..., : self.count]))
        if not x.is_point:
            low, high = (keys.low, keys.high) if self.descending else (keys.high, keys.low)
            values = Range(values.value, first(x.low, low), first(x.high, high))
        return [either_zero_of_row(values, x), self._choices(order, limits)]

    def _keys(self, x: Range) -> Range:
        """Finite, and largest for the element that comes first."""
        x = x if x.is_point else Range(x.known_value, x.low, x.high)
        keys = x if self.descending else -x
        if x.is_finite:
            return keys
        nan = _NAN if self.descending or self.nan_always_wins else -_NAN
        finite = keys.map(lambda end: end.nan_to_num(nan, _INFINITE, -_INFINITE))
        low = finite.low.masked_fill(x.is_open, -_ANYTHING)
        high = finite.high.masked_fill(x.is_open, _ANYTHING)
        return Range(finite.value.clamp(low, high), low, high)

    def _own_or(self, order: Tensor, own: Tensor, keys: Range) -> Tensor:
        length = order.shape[-1]
        if not order.numel():
            return order
        own = torch.nn.functional.pad(own, (0, length - self.count), value=math.nan)
        is_known = ~own.isnan()
        picks = own.nan_to_num().clamp(0, length - 1).long()
        uses = torch.zeros_like(order).scatter_add_(-1, picks, is_known.long())
        # The places that are not known take the other elements, largest first.
        others = order.gather(-1, uses.gather(-1, order).sort(dim=-1, stable=True).indices)
        whole = picks.where(is_known, others.gather(-1, ((~is_known).cumsum(-1) - 1).clamp_(min=0)))
        low, ceiling = keys.low.gather(-1, whole), keys.high.gather(-1, whole).cummin(-1).values
        is_wrong = low > ceiling
        is_wrong[..., : self.count] &= self.in_order
        is_wrong |= (uses > 1) | (is_known & (own != picks))
        return order.where(is_wrong.any(-1, keepdim=True), whole)

    def _choices(self, order: Tensor, keys: Range) -> Range:
        """Neighbours whose ranges overlap form a group, and its members take each place in turn."""
        exact, length = Range.of(order[..., : self.count]), order.shape[-1]
        floor = keys.low.gather(-1, order).cummin(-1).values
        ceiling = keys.high.gather(-1, order).flip(-1).cummax(-1).values.flip(-1)
        is_tied = floor[..., :-1] <= ceiling[..., 1:]
        if not any_of(is_tied[..., : self.count]):
            return exact
        groups = torch.nn.functional.pad((~is_tied).cumsum(-1), (1, 0)).contiguous()
        chosen = groups[..., : self.count].contiguous()
        start = torch.searchsorted(groups, chosen)
        size = torch.searchsorted(groups, chosen, right=True) - start
        is_listed = size <= MOST_CHOICES
        place = torch.arange(self.count, device=order.device) - start
        turns = range(int(size.where(is_listed, 1).amax()))
        each = torch.stack([order.gather(-1, start + (place + turn) % size) for turn in turns])
        anywhere = Range(exact.value, exact.constant(0).low, exact.constant(length - 1).low)
        return Choices.among(each.double().where(is_listed, math.nan), anywhere, whole_orders=True)


def _falling_order(keys: Tensor) -> Tensor:
    return keys.sort(dim=-1, descending=True, stable=True).indices


def _by_index(keys: Range) -> Range:
    """Ends in the same order, of which no two are equal: the one with the lower index is larger."""
    order = _falling_order(torch.stack([keys.high, keys.low], -1).flatten(-2))
    falling = -torch.arange(order.shape[-1], device=order.device).expand_as(order)
    ends = torch.empty_like(order).scatter_(-1, order, falling).double()
    return Range(ends[..., 0::2], ends[..., 1::2], ends[..., 0::2])
