"""How far float32 arithmetic can move each statistic, whatever the order of its sums."""

import math
from typing import NamedTuple

import numpy as np

from bitparity.reference.base.arrays import Array, chunks
from bitparity.reference.bounds.intervals import LARGEST, ROUNDOFF, Interval
from bitparity.reference.recipes.statistics import Moments

_LEAST = 2.0**-149
# Besides a sum's own: forming a term, converting n, dividing or a reciprocal, and a root.
_FURTHER_ROUNDINGS = 8


class Bounds(NamedTuple):
    """Each statistic's interval. One that `may_overflow` on the way may also be NaN or inf."""

    intervals: dict[str, Interval]
    may_overflow: dict[str, bool]

    def updated(self, other: "Bounds") -> "Bounds":
        return Bounds(self.intervals | other.intervals, self.may_overflow | other.may_overflow)


def value_bounds(x: Array, moments: Moments) -> Bounds:
    exact, n = moments.of_values(), moments.count
    amax, l2 = exact["cur_amax"], exact["l2_norm"]
    if not 0 < amax < math.inf:
        # A running mean turns inf into NaN.
        return Bounds(_intervals(exact, {}), {"mean": amax == math.inf})

    terms, step = int(np.count_nonzero(x)), _common_step(x)
    squares_slack = _sum_slack(moments.squares, terms, step * step) + terms * _LEAST
    logarithms = abs(math.log2(amax)) + abs(math.log2(moments.smallest))
    slack = {
        # A sum is off by (n - 1) u l1, and a running mean by at most u l1 (1 + 2 (1 + ln n) / n).
        "mean": (2 * n + _FURTHER_ROUNDINGS) * ROUNDOFF * moments.magnitudes / n + n * _LEAST,
        "l1_norm": _sum_slack(moments.magnitudes, terms - 1, step),
        "l2_norm": l2 * 4 * ROUNDOFF + min(squares_slack / l2, math.sqrt(squares_slack)),
        # CUDA's fast log2 is within 2 ulps, or within 2**-22 near 1.
        "dynamic_range": (5 * logarithms + 8) * ROUNDOFF,
    }
    may_overflow = {
        "mean": moments.magnitudes + slack["l1_norm"] > LARGEST,
        "l2_norm": moments.squares + squares_slack > LARGEST,
    }
    if n > 1:
        root, moved = _root_of_squares(moments.deviations, n, math.sqrt(n) * slack["mean"])
        slack["std"] = moved / math.sqrt(n - 1)
        may_overflow["std"] = root + moved > math.sqrt(LARGEST / n)  # merging multiplies by a count
    return Bounds(_intervals(exact, slack), may_overflow)


def loss_bounds(moments: Moments) -> Bounds:
    exact, n = moments.of_losses(), moments.quantized
    slack = {name: value * _FURTHER_ROUNDINGS * ROUNDOFF for name, value in exact.items()}
    if not math.isfinite(exact["mse"]):
        return Bounds(_intervals(exact, slack | {"mse": 0}), {})
    # A kernel may divide by the scale, or fuse the product into the subtraction.
    restored = math.sqrt(moments.squares) + math.sqrt(moments.squared_error)
    most = sum(_root_of_squares(moments.squared_error, n, 3 * ROUNDOFF * restored)) ** 2
    slack["mse"] = most / n - exact["mse"]
    return Bounds(_intervals(exact, slack), {"mse": most > LARGEST})


def _intervals(exact: dict[str, float], slack: dict[str, float]) -> dict[str, Interval]:
    intervals = {name: Interval.of(value) for name, value in exact.items()}
    return intervals | {n: intervals[n].widened(radius) for n, radius in slack.items() if radius}


def _root_of_squares(squares: float, count: float, moved: float) -> tuple[float, float]:
    """The norm of some differences and its slack, if they are off by a vector of norm `moved`."""
    root = math.sqrt(squares)
    relative = (count + _FURTHER_ROUNDINGS) * ROUNDOFF
    return root, moved + (root + moved) * relative + math.sqrt(2 * count * _LEAST)


def _sum_slack(total: float, roundings: int, step: float) -> float:
    """For terms of one sign. None is rounded if all are multiples of a large enough `step`."""
    return 0.0 if total <= step / ROUNDOFF else roundings * ROUNDOFF * total


def _common_step(x: Array) -> float:
    """The largest power of two that divides every element."""
    flat, step = x.reshape(-1), math.inf
    for part in chunks(flat.size):
        fractions, exponents = np.frexp(flat[part].astype(np.float32))
        whole = (fractions / ROUNDOFF).astype(np.int32)
        steps = np.ldexp((whole & -whole) * ROUNDOFF, exponents)
        step = min(step, float(steps.min(initial=np.inf, where=whole != 0)))
    return step
