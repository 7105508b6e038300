"""Suspects for `stats/tensor`: another definition of one statistic, or elements left out."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from bitparity.conformance.core.suspect import Suspect
from bitparity.conformance.ops.stats.contract import Bounds, Mistake, Statistics
from bitparity.conformance.ops.suspects import changing, input_suspects
from bitparity.reference.base.arrays import Array
from bitparity.reference.bounds.intervals import ROUNDOFF
from bitparity.reference.bounds.statistics import Bound

_PIECES = (2, 4, 8, 16, 32, 64, 128, 256, 512, 1024)


def _population_std(bounds: Bounds, x: Array) -> Bounds:
    std = bounds["std"]
    if x.size == 1:
        return {"std": Bound(0 * float(x[0, 0]))}
    return {"std": replace(std, value=std.value * math.sqrt(1 - 1 / max(x.size, 1)))}


def _cancelled_std(bounds: Bounds, x: Array) -> Bounds:
    std, lost = bounds["std"], bounds["l2_norm"].value * math.sqrt(4 * ROUNDOFF)
    # Under a smaller mean, what cancels is within the slack of a sound method.
    if not abs(bounds["mean"].value) > x.size * std.value:
        return {"std": replace(std, may_overflow=bounds["l2_norm"].may_overflow)}
    return {"std": Bound(std.value, std.slack + lost, may_overflow=True)}


def _zeros_in_range(bounds: Bounds, x: Array) -> Bounds:
    amax = bounds["cur_amax"].value
    return {} if x.all() else {"dynamic_range": Bound(math.inf if amax > 0 else math.nan)}


def _extremes_from_zero(bounds: Bounds, x: Array) -> Bounds:
    lowest, highest = bounds["min"].value, bounds["max"].value
    return {"min": Bound(min(lowest, 0)), "max": Bound(max(highest, 0))}


def _extremes_without_nan(bounds: Bounds, x: Array) -> Bounds:
    numbers = x[~np.isnan(x)].astype(np.float64)
    return {
        "min": Bound(numbers.min(initial=np.inf)),
        "max": Bound(numbers.max(initial=-np.inf)),
        "cur_amax": Bound(np.abs(numbers).max(initial=0)),
    }


def _taken_from(name: str, other: str) -> Mistake:
    return lambda bounds, x: {name: bounds[other]} if other in bounds else {}


_MISTAKES: dict[str, tuple[str, Mistake]] = {
    "population-std": ("std divides by n, not by n - 1", _population_std),
    "variance-cancels": (
        "std cancels under a large mean, as when it comes from sum(x**2) - n * mean**2",
        _cancelled_std,
    ),
    "zeros-in-range": ("dynamic_range takes the logarithm of a zero", _zeros_in_range),
    "extremes-from-zero": ("min and max start from 0", _extremes_from_zero),
    "extremes-skip-nan": ("min, max and cur_amax pass over a NaN", _extremes_without_nan),
    "signed-amax": (
        "cur_amax is the largest value, not the largest magnitude",
        _taken_from("cur_amax", "max"),
    ),
    "underflows-without-zeros": (
        "its underflows% is what bitparity calls nonzero_underflows%",
        _taken_from("underflows%", "nonzero_underflows%"),
    ),
}


def statistics_suspects(contract: Statistics) -> Iterator[Suspect]:
    for cause, (text, mistake) in _MISTAKES.items():
        yield Suspect(cause, cause, text, replace(contract, mistakes=(*contract.mistakes, mistake)))
    yield from input_suspects(contract)
    for piece in _PIECES:
        text = f"it leaves out the last partial tile of {piece} elements"
        whole = changing("x", partial(_whole_pieces, piece))
        yield Suspect("partial-tile", "tail", text, contract, whole)


def _whole_pieces(piece: int, x: Array) -> Array:
    return x.reshape(-1)[: x.size // piece * piece]
