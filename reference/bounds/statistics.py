"""How far float32 arithmetic can move each statistic, whatever the order of its sums."""

import math
from dataclasses import dataclass

import numpy as np

from bitparity.reference.base.arrays import Array, chunks
from bitparity.reference.bounds.intervals import LARGEST, ROUNDOFF
from bitparity.reference.recipes.statistics import Moments

_LEAST = 2.0**-149
# Besides a sum's own: forming a term, converting n, dividing or a reciprocal, and a root.
_FURTHER_ROUNDINGS = 8


@dataclass(frozen=True)
class Bound:
    """`value` give or take `slack`, or else NaN or inf if a float32 on the way `may_overflow`."""

    value: float
    slack: float = 0.0
    may_overflow: bool = False


def value_bounds(x: Array, moments: Moments) -> dict[str, Bound]:
    exact, n = moments.of_values(), moments.count
    bounds = {name: Bound(value) for name, value in exact.items()}
    amax = exact["cur_amax"]
    if not 0 < amax < math.inf:
        # A running mean turns inf into NaN.
        return bounds | {"mean": Bound(exact["mean"], may_overflow=amax == math.inf)}

    terms, step = int(np.count_nonzero(x)), _common_step(x)
    l1_slack = _sum_slack(moments.magnitudes, terms - 1, step)
    squares_slack = _sum_slack(moments.squares, terms, step * step) + terms * _LEAST
    # A sum is off by (n - 1) u l1, and a running mean by at most u l1 (1 + 2 (1 + ln n) / n).
    mean_slack = (2 * n + _FURTHER_ROUNDINGS) * ROUNDOFF * moments.magnitudes / n + n * _LEAST
    logarithms = abs(math.log2(amax)) + abs(math.log2(moments.smallest))
    l2 = exact["l2_norm"]
    bounds |= {
        "mean": Bound(exact["mean"], mean_slack, moments.magnitudes + l1_slack > LARGEST),
        "l1_norm": Bound(exact["l1_norm"], l1_slack),
        "l2_norm": Bound(
            l2,
            l2 * 4 * ROUNDOFF + min(squares_slack / l2, math.sqrt(squares_slack)),
            moments.squares + squares_slack > LARGEST,
        ),
        # CUDA's fast log2 is within 2 ulps, or within 2**-22 near 1.
        "dynamic_range": Bound(exact["dynamic_range"], (5 * logarithms + 8) * ROUNDOFF),
    }
    if n > 1:
        root, slack = _root_of_squares(moments.deviations, n, math.sqrt(n) * mean_slack)
        overflows = root + slack > math.sqrt(LARGEST / n)  # merging multiplies by a count
        bounds["std"] = Bound(exact["std"], slack / math.sqrt(n - 1), overflows)
    return bounds


def loss_bounds(moments: Moments) -> dict[str, Bound]:
    exact, n = moments.of_losses(), moments.quantized
    bounds = {
        name: Bound(value, value * _FURTHER_ROUNDINGS * ROUNDOFF) for name, value in exact.items()
    }
    if not math.isfinite(exact["mse"]):
        return bounds | {"mse": Bound(exact["mse"])}
    # A kernel may divide by the scale, or fuse the product into the subtraction.
    restored = math.sqrt(moments.squares) + math.sqrt(moments.squared_error)
    root, slack = _root_of_squares(moments.squared_error, n, 3 * ROUNDOFF * restored)
    most = (root + slack) ** 2
    return bounds | {"mse": Bound(exact["mse"], most / n - exact["mse"], most > LARGEST)}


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
