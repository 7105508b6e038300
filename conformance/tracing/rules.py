"""One rule for each ATen operator: from its operands' ranges to its result's, before any cast."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch.fx.node import map_aggregate
from torch.utils._pytree import tree_leaves

from bitparity.conformance.tracing import arithmetic
from bitparity.conformance.tracing.arithmetic import (
    add,
    divide,
    less,
    magnitude,
    maximum,
    minimum,
    multiply,
)
from bitparity.conformance.tracing.choices import Choices, choices_of
from bitparity.reference.base.arrays import Array, Shape
from bitparity.reference.bounds.intervals import Interval

_ONE = Interval.of(1.0)


class NoRule(Exception):
    """The message says what cannot be followed, and a way round."""


@dataclass(frozen=True)
class Context:
    """The operator, its result's shape and kind, and what the kernel declares."""

    target: Callable[..., Any]
    shape: Shape
    is_whole: bool
    is_fast: bool
    chain: int | None


Rule = Callable[..., Any]


def _clamp(
    c: Context, x: Interval, min: Interval | None = None, max: Interval | None = None
) -> Interval:
    x = x if min is None else maximum(x, min)
    return x if max is None else minimum(x, max)


def _add(c: Context, a: Interval, b: Interval, alpha: Interval | None = None) -> Interval:
    return add(a, b if alpha is None else multiply(b, alpha))


def _divide(c: Context, a: Interval, b: Interval, rounding_mode: str | None = None) -> Interval:
    if rounding_mode:
        raise NoRule("A rounded division of floats has no rule; write torch.floor(a / b).")
    return divide(a, b)


def _power(c: Context, x: Interval, exponent: Interval) -> Interval:
    if x.value.ndim == 0 and x.low == x.high == 2:
        return arithmetic.FUNCTIONS["exp2"](exponent, c.is_fast)
    if x.value.ndim == 0 and x.low == x.high > 0 and exponent.value.ndim:
        logarithm = Interval.of(np.log(x.value)).after(2)
        return arithmetic.FUNCTIONS["exp"](multiply(logarithm, exponent), c.is_fast)

    def as_root(root: Callable[[Interval], Interval]) -> Interval:
        """C's `pow` ignores the sign of zero and of inf, and a square root does not."""
        is_odd = np.signbit(x.low) & ((x.low == 0) | np.isinf(x.low))
        return root(x).open_where(np.asarray(is_odd))

    powers: dict[float, Callable[[], Interval]] = {
        1: lambda: x,
        2: lambda: multiply(magnitude(x), magnitude(x)),
        -1: lambda: divide(_ONE, x),
        0.5: lambda: as_root(partial(arithmetic.FUNCTIONS["sqrt"], is_fast=c.is_fast)),
        -0.5: lambda: as_root(arithmetic.reciprocal_root),
    }
    if exponent.value.ndim or float(exponent.value) not in powers:
        raise NoRule("This power has no rule; write it with torch.exp and torch.log.")
    return powers[float(exponent.value)]()


def _round(c: Context, x: Interval, decimals: Interval | None = None) -> Interval:
    if decimals is not None:
        raise NoRule("Rounding to decimals has no rule; multiply, round and divide.")
    return x.map(np.rint)


# Their numbers become intervals too. Where an operand may be anything, so may the result.
ELEMENTWISE: dict[str, Rule] = {
    "add": _add,
    "sub": lambda c, a, b, alpha=None: _add(c, a, -b, alpha),
    "mul": lambda c, a, b: multiply(a, b),
    "div": _divide,
    "reciprocal": lambda c, x: divide(_ONE, x),
    "pow": _power,
    "rsqrt": lambda c, x: arithmetic.reciprocal_root(x),
    **{name: lambda c, x, f=f: f(x, c.is_fast) for name, f in arithmetic.FUNCTIONS.items()},
    "sigmoid": lambda c, x: arithmetic.sigmoid(x, c.is_fast),
    "sin": lambda c, x: arithmetic.wave(np.sin, x, c.is_fast),
    "cos": lambda c, x: arithmetic.wave(np.cos, x, c.is_fast),
    "neg": lambda c, x: -x,
    "abs": lambda c, x: magnitude(x),
    "maximum": lambda c, a, b: maximum(a, b),
    "minimum": lambda c, a, b: minimum(a, b),
    "clamp": _clamp,
    "relu": lambda c, x: maximum(x, Interval.of(0.0)),
    "round": _round,
    "floor": lambda c, x: x.map(np.floor),
    "ceil": lambda c, x: x.map(np.ceil),
    "trunc": lambda c, x: x.map(np.trunc),
    "lt": lambda c, a, b: less(a, b),
    "gt": lambda c, a, b: less(b, a),
    "le": lambda c, a, b: less(a, b, np.less_equal),
    "ge": lambda c, a, b: less(b, a, np.less_equal),
    "eq": lambda c, a, b: arithmetic.equal(a, b),
    "ne": lambda c, a, b: 1 - arithmetic.equal(a, b),
    "isnan": lambda c, x: Interval.of(np.isnan(x.low)),
}


def _by_rows(reduce: Callable[[Context, Interval], Any]) -> Rule:
    """From a reduction along the last axis to one along any axes."""

    def rule(c: Context, x: Interval, dim: Any = None, keepdim: bool = False, **dtype: Any) -> Any:
        rows = _as_rows(x, dim)
        return reduce(c, rows).map(lambda end: end.reshape(c.shape))

    return rule


def _as_rows(x: Interval, dim: int | Sequence[int] | None) -> Interval:
    shape = x.value.shape
    axes = np.ravel(dim).tolist() if shape and dim not in (None, [], ()) else range(len(shape))
    count, last = math.prod(shape[axis] for axis in axes), range(-len(axes), 0)
    moved = x.map(lambda end: np.moveaxis(end, list(axes), list(last)))
    return moved.map(lambda end: end.reshape(*end.shape[: end.ndim - len(axes)], count))


def _mean(c: Context, x: Interval) -> Interval:
    return divide(arithmetic.row_sum(x, c.chain), Interval.of(x.value.shape[-1]))


def _moments(
    c: Context, x: Interval, dim: Any = None, correction: Any = 1, keepdim: bool = False
) -> Any:
    both = arithmetic.moments(_as_rows(x, dim), 1 if correction is None else correction, c.chain)
    return [each.map(lambda end: end.reshape(c.shape)) for each in both]


def _running_sum(c: Context, x: Interval, dim: int, **dtype: Any) -> Interval:
    sums = arithmetic.running_sum(x.map(lambda end: np.moveaxis(np.atleast_1d(end), dim, -1)))
    return sums.map(lambda end: np.moveaxis(end, -1, dim).reshape(c.shape))


def _with_indices(extreme: Rule) -> Rule:
    """Along one axis, `max` and `min` also return indices, which have no rule."""
    return lambda c, x, *dim, **more: (extreme(c, x, *dim, **more), None) if dim else extreme(c, x)


def _filled(c: Context, value: float | Interval) -> Interval:
    filling = value if isinstance(value, Interval) else arithmetic.number(value)
    return filling.map(lambda end: np.broadcast_to(end, c.shape))


def _steps(c: Context, *limits: float, **placement: Any) -> Interval:
    steps = c.target(*limits, dtype=torch.float64).numpy()
    if (steps != np.rint(steps)).any():
        raise NoRule("Steps that are not whole have no rule; multiply whole ones by the step.")
    return Interval.of(steps)


_largest = _by_rows(lambda c, x: arithmetic.row_maximum(x))
_smallest = _by_rows(lambda c, x: -arithmetic.row_maximum(-x))

OTHERS: dict[str, Rule] = {
    "sum": _by_rows(lambda c, x: arithmetic.row_sum(x, c.chain)),
    "mean": _by_rows(_mean),
    "var": lambda *given, **more: _moments(*given, **more)[0],
    "var_mean": _moments,
    "cumsum": _running_sum,
    "amax": _largest,
    "amin": _smallest,
    "max": _with_indices(_largest),
    "min": _with_indices(_smallest),
    "where": lambda c, condition, a, b: arithmetic.choose(condition, a, b),
    "_to_copy": lambda c, x, **placement: x,
    "copy": lambda c, old, new, non_blocking=False: _filled(c, new),
    "scalar_tensor": lambda c, value, **placement: _filled(c, value),
    "full": lambda c, size, value, **placement: _filled(c, value),
    "full_like": lambda c, x, value, **placement: _filled(c, value),
    "arange": _steps,
    **dict.fromkeys(
        ("empty", "empty_permuted", "empty_strided"),
        lambda c, *size, **placement: _filled(c, 0.0).open_where(np.ones(c.shape, bool)),
    ),
}

MOVES = {
    *("view", "_unsafe_view", "permute", "expand", "squeeze", "unsqueeze", "alias", "clone"),
    *(
        "lift_fresh_copy",
        "slice",
        "select",
        "split_with_sizes",
        "cat",
        "repeat",
        "flip",
        "diagonal",
    ),
    *("index", "index_select", "gather", "embedding", "constant_pad_nd"),
    *("index_put", "scatter", "slice_scatter", "select_scatter"),
}
# These give one of their operands' values, so that no rounding can follow.
SELECTIONS = MOVES | {
    "neg",
    "abs",
    "maximum",
    "minimum",
    "relu",
    "where",
    "amax",
    "amin",
    "max",
    "min",
}


def moved(c: Context, *given: Any, **more: Any) -> Any:
    """The operator itself moves each end. Its indices come as tensors."""
    if c.target == torch.ops.aten.index_put.default and (any(given[3:]) or more.get("accumulate")):
        raise NoRule("Adding at indices has no rule; gather the terms, and sum them.")
    # The ends are laid out row by row, whatever strides the traced tensors had.
    is_view = c.target in (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default)
    move = torch.reshape if is_view else c.target

    def results_for(part: Callable[[Interval], Array]) -> list[Array]:
        def as_tensor(each: Any) -> Any:
            is_range = isinstance(each, Interval)
            return torch.from_numpy(np.require(part(each), None, ["C", "W"])) if is_range else each

        results = move(*map_aggregate(given, as_tensor), **more)
        return [
            each.numpy() for each in ([results] if isinstance(results, torch.Tensor) else results)
        ]

    def choice(number: int, x: Interval) -> Array:
        return np.asarray(choices_of(x).take(number, axis=0, mode="clip"))

    ends = [results_for(attrgetter(name)) for name in ("value", "low", "high")]
    operands = [each for each in tree_leaves(given) if isinstance(each, Interval)]
    results = list(map(Interval, *ends))
    if c.is_whole and any(isinstance(x, Choices) for x in operands):
        count = max(len(choices_of(x)) for x in operands)
        each = zip(*(results_for(partial(choice, number)) for number in range(count)), strict=True)
        results = list(map(Choices, *ends, map(np.stack, each)))
    return results if c.target == torch.ops.aten.split_with_sizes.default else results[0]
