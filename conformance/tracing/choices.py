"""Integers near a tie, as a few choices each.

A range will not do for them: the bytes between two that differ in one nibble differ in both.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from bitparity.reference.base.arrays import Array
from bitparity.reference.bounds.intervals import Interval

_MOST_CHOICES = 16


@dataclass(frozen=True, eq=False)
class Choices(Interval):
    """An element is one of `each` along its first axis; where that holds NaN, any in its range."""

    each: Array


def choices_of(x: Interval) -> Array:
    if isinstance(x, Choices):
        return x.each
    steps = x.high - x.low
    is_listed = steps < _MOST_CHOICES
    count = 1 + int(np.where(is_listed, steps, 0).max(initial=0))
    listed = [np.where(is_listed, np.minimum(x.low + n, x.high), np.nan) for n in range(count)]
    return np.stack(listed)


def combined(
    operation: Callable[..., Array], values: Sequence[Array], choices: Sequence[Array]
) -> Choices:
    """An elementwise operation on every combination. Too many results allow any."""
    is_open = reduce(np.logical_or, (np.isnan(each).any(0) for each in choices))
    known = (
        np.where(np.isnan(each), value, each) for each, value in zip(choices, values, strict=True)
    )
    results = np.sort([operation(*one) for one in itertools.product(*known)], axis=0)
    # Each element's distinct results move to the front, and its largest fills the rest.
    places = np.cumsum(np.diff(results, axis=0, prepend=results[:1]) != 0, axis=0)
    each = np.repeat(results[-1:], min(int(places.max(initial=0)) + 1, _MOST_CHOICES), axis=0)
    np.put_along_axis(each, np.minimum(places, _MOST_CHOICES - 1), results, axis=0)
    is_open = np.asarray(is_open | (places[-1] >= _MOST_CHOICES))
    whole = Interval(
        operation(*values), np.asarray(results[0]), np.asarray(results[-1])
    ).open_where(is_open)
    return Choices(whole.value, whole.low, whole.high, np.where(is_open, np.nan, each))
