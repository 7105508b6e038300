"""LayerNorm and RMSNorm in float32, with the range that any order of summing allows.

Matrices are [rows, cols], weights [1, cols] and statistics [rows, 1]. docs/intervals.md derives
the bounds.
"""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from bitparity.reference.base.arrays import Array, DType
from bitparity.reference.bounds.intervals import (
    LARGEST,
    UNDERFLOW,
    Interval,
    error_of,
    product,
    sums_exactly,
    total,
)

# Relative errors: 2 ulp for `rsqrtf`, and 3 for an approximate root and then a division.
RSQRT_ERRORS = {"libm": 2 * 2.0**-23, "approx": 3 * 2.0**-23}

_ROUNDINGS_OF_A_MERGE = 4
_ROUNDINGS_OF_A_SQUARE = 8
_ROUNDINGS_OF_DIRECT_TERM = 8
_ROUNDINGS_OF_SUMMED_TERM = 13
_ROUNDINGS_OF_DGAMMA_TERM = 4
_SMALLEST_NORMAL = 2.0**-126

Statistics = dict[str, Interval]


class RowMoments(NamedTuple):
    """`rounding` is the relative error of summing the variance, which its interval lacks."""

    mean: Interval
    variance: Interval
    mean_square: Array
    rounding: float
    overflows: Array


@dataclass(frozen=True, kw_only=True)
class Norm:
    """LayerNorm if `centred`, or else RMSNorm. `chain` is the longest run of additions in a row's
    sum, and None allows any order."""

    centred: bool
    eps: float = 1e-5
    zero_centered_gamma: bool = False
    chain: int | None = None
    math: str = "libm"

    @property
    def statistic_names(self) -> tuple[str, ...]:
        return ("mu", "rsigma") if self.centred else ("rsigma",)

    def moments(self, x: Array) -> RowMoments:
        """What two passes, or Welford's updates and merges, can give."""
        wide, width = Interval.of(x).value, max(x.shape[1], 1)
        steps, drifting_steps = _mean_roundings(width, self.chain or width)
        with np.errstate(all="ignore"):
            mu, size, square = (_mean(terms) for terms in (wide, np.abs(wide), wide * wide))
            # A sum of inf, or of nothing, has no answer that all methods share.
            undefined = (2 * width * size > LARGEST) | (x.shape[1] == 0)
            mean = Interval.around(mu, error_of(steps) * size + steps * UNDERFLOW * (size > 0))

            sigma = np.sqrt(_mean((wide - mu) ** 2) if self.centred else square)
            drift = error_of(drifting_steps) * np.sqrt(square)
            variance = Interval.around(sigma, drift).map(lambda end: np.maximum(end, 0) ** 2)
            overflows = undefined | (4 * width * square > LARGEST)
        mean = mean.with_either_zero().open_where(undefined)
        rounding = error_of(steps + _ROUNDINGS_OF_A_SQUARE)
        return RowMoments(mean, variance, square, rounding, overflows)

    def statistics(self, moments: RowMoments) -> Statistics:
        squared = (moments.variance + self.eps).within(moments.rounding).widened(_SMALLEST_NORMAL)
        rsigma = (-squared.map(lambda end: -1 / np.sqrt(end))).within(RSQRT_ERRORS[self.math])
        rsigma = rsigma.open_where((squared.low <= 0) | moments.overflows)
        return {"mu": moments.mean, "rsigma": rsigma} if self.centred else {"rsigma": rsigma}

    def forward(
        self,
        x: Array,
        gamma: Array,
        beta: Array | None,
        statistics: Statistics,
        factor_dtype: DType,
    ) -> Interval:
        """The normalised value is rounded to a 16-bit `factor_dtype` before it meets gamma."""
        # A kernel may hold a statistic more exactly than it returns it, or form mu * rsigma first.
        centred = Interval.of(x) - statistics["mu"].after(2) if self.centred else Interval.of(x)
        factors = centred, statistics["rsigma"]
        if factor_dtype == np.float32:
            scaled = product(*factors, self._gain(gamma), roundings=5)
        else:
            normalised = product(*factors, roundings=3).rounded(factor_dtype)
            scaled = normalised * self._gain(gamma).rounded()
            scaled = scaled.hull(scaled.rounded())
        return scaled.rounded() if beta is None else (scaled + beta).rounded().with_either_zero()

    def input_gradient(
        self, dz: Array, x: Array, gamma: Array, rsigma: Array, mu: Array | None = None
    ) -> Interval:
        """dx, from the statistics as they are given.

        It is a sum of products, so its error is a share of those products' magnitudes.
        """
        width, r = max(x.shape[1], 1), Interval.of(rsigma).value
        with np.errstate(all="ignore"):
            y, y_size = _normalised(x, r, mu)
            d = Interval.of(dz).value * self._gain(gamma).value
            d_size = np.abs(d)
            exact, summed = d - _mean(d * y) * y, _mean(d_size * y_size) * y_size
            if self.centred:
                exact, summed = exact - _mean(d), summed + _mean(d_size)
            roundings = min(self.chain or width, width - 1) + _ROUNDINGS_OF_SUMMED_TERM
            radius = error_of(_ROUNDINGS_OF_DIRECT_TERM) * d_size + error_of(roundings) * summed
            # No partial product is larger than this many times a term, or smaller.
            reach = np.maximum(np.abs(r), 1) ** 3 * np.maximum(y_size / np.minimum(np.abs(r), 1), 1)
            radius = np.abs(r) * radius + roundings * UNDERFLOW * reach * (summed + d_size > 0)
            dx = Interval.around(r * exact, radius)
            overflows = width * reach * (summed + d_size) > LARGEST
        return dx.open_where(overflows).rounded().with_either_zero()

    def weight_gradients(
        self, dz: Array, x: Array, rsigma: Array, mu: Array | None, repeats: Array | int = 1
    ) -> dict[str, Interval]:
        """dgamma, and dbeta if `centred`. `repeats` [rows, 1] says how often each row occurs."""
        gradient, r = Interval.of(dz), Interval.of(rsigma).value
        counts = np.broadcast_to(repeats, (len(dz), 1))
        with np.errstate(all="ignore"):
            y, y_size = _normalised(x, r, mu)
            terms = gradient.value * y
            size = (gradient.largest * y_size * counts).sum(axis=0, keepdims=True)
            roundings = int(counts.sum()) - 1 + _ROUNDINGS_OF_DGAMMA_TERM
            # A factor that is applied last magnifies an underflow; none is larger than this.
            radius = error_of(roundings) * size + roundings * _SMALLEST_NORMAL * (size > 0)
            # Under these statistics a product of dz and x is the whole term.
            if (mu is None or not mu.any()) and (np.frexp(r)[0] == 0.5).all():
                radius[sums_exactly(Interval.of(terms), size, 0) & (size > 2.0**-64)] = 0
            dgamma = Interval.around((terms * counts).sum(axis=0, keepdims=True), radius)
        sums = {"dgamma": dgamma.open_where(size > LARGEST).rounded().with_either_zero()}
        return sums | {"dbeta": total(gradient, 0, counts)} if self.centred else sums

    def _gain(self, gamma: Array) -> Interval:
        return Interval.of(gamma) + 1 if self.zero_centered_gamma else Interval.of(gamma)


@lru_cache(maxsize=64)
def _mean_roundings(width: int, chain: int) -> tuple[float, float]:
    """The roundings that bound the error of a row's mean, and those that bound how far the errors
    of all its partial means move the standard deviation."""
    sizes = np.arange(1, width + 1)
    steps = np.minimum(sizes - 1, chain) + 2 + _ROUNDINGS_OF_A_MERGE * np.log2(sizes)
    return steps[-1], math.sqrt(2 * (steps**2 / sizes)[:-1].sum() + steps[-1] ** 2)


def _mean(terms: Array) -> Array:
    return np.asarray(terms.sum(axis=1, keepdims=True) / terms.shape[1])


def _normalised(x: Array, rsigma: Array, mu: Array | None) -> tuple[Array, Array]:
    """y, and a size that also covers a kernel which sums with x and takes mu off afterwards."""
    wide, mean = Interval.of(x).value, Interval.of(0.0 if mu is None else mu).value
    return (wide - mean) * rsigma, (np.abs(wide) + np.abs(mean)) * np.abs(rsigma)
