"""Suspects for `stats/tensor`: another definition of one statistic, or elements left out."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from bitparity.conformance.core.plan import Inputs
from bitparity.conformance.core.suspect import Suspect, suspects_for
from bitparity.conformance.ops.stats.contract import Statistics
from bitparity.conformance.ops.suspects import changing, input_suspects
from bitparity.reference.base.arrays import Array
from bitparity.reference.bounds.intervals import ROUNDOFF, Interval
from bitparity.reference.bounds.statistics import Bounds

# From the right bounds and the flattened x to the bounds that a faulty kernel has in their place.
Mistake = Callable[[Bounds, Array], Bounds]

_PIECES = (2, 4, 8, 16, 32, 64, 128, 256, 512, 1024)


@dataclass(frozen=True, kw_only=True)
class _Mistaken(Statistics):
    otherwise: Statistics
    mistake: Mistake

    def bounds(self, inputs: Inputs) -> Bounds:
        bounds = self.otherwise.bounds(inputs)
        return bounds.updated(self.mistake(bounds, inputs["x"].reshape(-1)))


def _exactly(**values: Array | float) -> Bounds:
    return Bounds({name: Interval.of(value) for name, value in values.items()}, {})


def _population_std(bounds: Bounds, x: Array) -> Bounds:
    if x.size == 1:
        return _exactly(std=0 * abs(float(x[0])))
    std = bounds.intervals["std"]
    return Bounds({"std": std - std.value * (1 - math.sqrt(1 - 1 / max(x.size, 1)))}, {})


def _cancelled_std(bounds: Bounds, x: Array) -> Bounds:
    std, mean, l2 = (bounds.intervals[name] for name in ("std", "mean", "l2_norm"))
    # Under a smaller mean, what cancels is within the slack of a sound method.
    if not abs(mean.value) > x.size * std.value:
        return Bounds({}, {"std": bounds.may_overflow.get("l2_norm", False)})
    return Bounds({"std": std.widened(l2.value * math.sqrt(4 * ROUNDOFF))}, {"std": True})


def _zeros_in_range(bounds: Bounds, x: Array) -> Bounds:
    amax = bounds.intervals["cur_amax"].value
    return _exactly() if x.all() else _exactly(dynamic_range=math.inf if amax > 0 else math.nan)


def _extremes_from_zero(bounds: Bounds, x: Array) -> Bounds:
    lowest, highest = bounds.intervals["min"].value, bounds.intervals["max"].value
    return _exactly(min=np.minimum(lowest, 0), max=np.maximum(highest, 0))


def _extremes_without_nan(bounds: Bounds, x: Array) -> Bounds:
    numbers = x[~np.isnan(x)].astype(np.float64)
    lowest, highest = numbers.min(initial=np.inf), numbers.max(initial=-np.inf)
    return _exactly(min=lowest, max=highest, cur_amax=np.abs(numbers).max(initial=0))


def _taken_from(name: str, other: str) -> Mistake:
    return lambda bounds, x: Bounds(
        {name: bounds.intervals[other]} if other in bounds.intervals else {}, {}
    )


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


@suspects_for.register
def _suspects(contract: Statistics) -> Iterator[Suspect]:
    for cause, (text, mistake) in _MISTAKES.items():
        mistaken = _Mistaken(
            name=contract.name, options=contract.options, otherwise=contract, mistake=mistake
        )
        yield Suspect(cause, cause, text, mistaken)
    yield from input_suspects(contract)
    for piece in _PIECES:
        text = f"it leaves out the last partial tile of {piece} elements"
        whole = changing("x", partial(_whole_pieces, piece))
        yield Suspect("partial-tile", "tail", text, contract, whole)


def _whole_pieces(piece: int, x: Array) -> Array:
    return x.reshape(-1)[: x.size // piece * piece]
