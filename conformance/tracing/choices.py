"""Ranges on the host, as the judge and the messages take them."""

from dataclasses import dataclass
from typing import Any

from bitparity.conformance.tracing.ranges import integers
from bitparity.conformance.tracing.ranges.range import Range
from bitparity.reference.base.arrays import Array
from bitparity.reference.bounds.intervals import Interval


@dataclass(frozen=True, eq=False)
class Choices(Interval):
    """An element is one of `each` along its first axis; where that holds NaN, any in its range."""

    each: Array


def on_host(x: Any) -> Any:
    """For a node's result, which may be a list. An undefined value becomes one in its range."""
    if not isinstance(x, Range):
        return x and list(map(on_host, x))
    if x.is_point:
        value = x.value.cpu().numpy()
        return Interval(value, value, value)
    ends = (end.cpu().numpy() for end in (x.known_value, x.low, x.high))
    if isinstance(x, integers.Choices):
        return Choices(*ends, each=x.each.cpu().numpy())  # type: ignore[misc]
    return Interval(*ends)
