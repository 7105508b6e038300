"""The rules for operators that work along axes: sums, extremes and sorts."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from operator import itemgetter
from typing import Any

import torch

from bitparity.conformance.tracing.nodes import dtype_of
from bitparity.conformance.tracing.ranges import casts, sums
from bitparity.conformance.tracing.ranges.arithmetic import (
    truth,
)
from bitparity.conformance.tracing.ranges.context import Context, Rule
from bitparity.conformance.tracing.ranges.integers import Choices, combined, moving
from bitparity.conformance.tracing.ranges.range import Range
from bitparity.conformance.tracing.ranges.ranking import Ranking

# A longer sum of integers is no packing of fields into a word.
_MOST_FIELDS = 32


def converted(c: Context, x: Range, source: Any = None) -> Range:
    """To the step's dtype. The evaluation rounds to narrower floats."""
    given, dtype = dtype_of(source or c.step.node.args[0]), c.step.dtype
    if not dtype.is_floating_point:
        return casts.cast(x, dtype) if given.is_floating_point else casts.wrapped(x, dtype)
    return x.rounded_or_not() if given.itemsize >= 4 and given != torch.float32 else x


def _as_rows(x: Range, dim: int | Sequence[int] | None) -> Range:
    """With these axes, or all, as one last axis."""
    rank = len(x.shape)
    axes = [dim] if isinstance(dim, int) else list(dim or ())
    axes = axes if rank and axes else list(range(rank))
    count, last = math.prod(x.shape[axis] for axis in axes), list(range(-len(axes), 0))

    def as_rows(end: torch.Tensor) -> torch.Tensor:
        moved = end.movedim(axes, last)
        return moved.reshape(*moved.shape[: rank - len(axes)], count)

    return moving(x, as_rows)


def _by_rows(reduction: Callable[[Context, Range], Range]) -> Rule:
    """From a reduction along the last axis to one along any axes."""

    def rule(c: Context, x: Range, dim: Any = None, keepdim: bool = False, **dtype: Any) -> Range:
        y = reduction(c, _as_rows(converted(c, x) if dtype.get("dtype") else x, dim))
        return moving(y, lambda end: end.reshape(c.step.shape))

    return rule


def _sum(c: Context, x: Range) -> Range:
    if c.step.dtype.is_floating_point:
        return sums.total(x, c.options.chain)
    if not isinstance(x, Choices) or not 0 < x.shape[-1] <= _MOST_FIELDS:
        return x.map(lambda end: end.sum(-1))
    fields = (moving(x, itemgetter((..., place))) for place in range(x.shape[-1]))
    return reduce(lambda a, b: combined(torch.add, [a, b], torch.int64, Range.__add__), fields)


def _moments(
    c: Context, x: Range, dim: Any = None, correction: Any = 1, keepdim: bool = False
) -> list[Range]:
    both = sums.moments(_as_rows(x, dim), 1 if correction is None else correction, c.options.chain)
    return [each.map(lambda end: end.reshape(c.step.shape)) for each in both]


def _from_rows(c: Context, x: Range, dim: int) -> Range:
    return moving(x, lambda end: end.movedim(-1, dim).reshape(c.step.shape))


def _running_sum(c: Context, x: Range, dim: int, dtype: torch.dtype | None = None) -> Range:
    rows = _as_rows(converted(c, x) if dtype else x, dim)
    if not c.step.dtype.is_floating_point:
        return _from_rows(c, rows.map(lambda end: end.cumsum(-1)), dim)
    return _from_rows(c, sums.running_sum(rows, c.options.chain, c.step.dtype), dim)


def _ranked(c: Context, x: Range, dim: int, ranking: Ranking) -> list[Range]:
    own = None if c.own is None else _as_rows(Range.of(c.own), dim).low
    return [_from_rows(c, each, dim) for each in ranking(_as_rows(x, dim), own)]


def _topk(
    c: Context, x: Range, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> list[Range]:
    return _ranked(c, x, dim, Ranking(count=k, descending=largest, in_order=sorted))


def _sort(
    c: Context, x: Range, dim: int = -1, descending: bool = False, stable: bool | None = None
) -> list[Range]:
    # Integers have so many ties that some order must be taken, unless the kernel shows its own.
    is_stable = bool(stable) or (c.step.is_whole and c.own is None)
    count = (x.shape or (1,))[dim]
    # On a GPU, torch sorts a NaN by its sign.
    x = x if x.is_finite else x.open_where(x.low.isnan())
    return _ranked(c, x, dim, Ranking(count=count, descending=descending, is_stable=is_stable))


def _position(largest: bool, c: Context, x: Range, dim: Any = None, keepdim: bool = False) -> Range:
    rows = _as_rows(x, dim)
    own = None if c.own is None else c.own.reshape(*rows.shape[:-1], 1)
    first = Ranking(count=1, descending=largest, is_stable=True, nan_always_wins=True)
    return moving(first(rows, own)[1], lambda end: end.reshape(c.step.shape))


_largest = _by_rows(lambda c, x: sums.row_maximum(x))
_smallest = _by_rows(lambda c, x: -sums.row_maximum(-x))


def _extreme(largest: bool, c: Context, x: Range, *dim: Any, **more: Any) -> Any:
    """Along one axis, `max` and `min` also return indices, which are seldom used."""
    values = (_largest if largest else _smallest)(c, x, *dim, **more)
    if not dim:
        return values
    is_used = any(user.args[1] == 1 for user in c.step.node.users)
    return [values, _position(largest, c, x, *dim, **more) if is_used else None]


RULES: dict[str, Rule] = {
    "sum": _by_rows(_sum),
    "mean": _by_rows(lambda c, x: sums.mean(x, c.options.chain)),
    "any": _by_rows(lambda c, x: truth(truth(x).map(lambda end: end.sum(-1)))),
    "var": lambda *given, **more: _moments(*given, **more)[0],
    "var_mean": _moments,
    "cumsum": _running_sum,
    "amax": _largest,
    "amin": _smallest,
    "max": partial(_extreme, True),
    "min": partial(_extreme, False),
    "argmax": partial(_position, True),
    "argmin": partial(_position, False),
    "topk": _topk,
    "sort": _sort,
}
