"""LayerNorm and RMSNorm in float32, with the range that any order of summing allows.

Matrices are [rows, cols], weights [1, cols] and statistics [rows, 1]. docs/intervals.md derives
the bounds.
"""

import math
from dataclasses import dataclass
from functools import lru_cache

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


@dataclass(frozen=True, kw_only=True)
class Norm:
    """LayerNorm if `centred`, or else RMSNorm. `chain` is the longest run of additions in a row's
    sum, and None allows any order."""

    centred: bool
    eps: float = 1e-5
    zero_centered_gamma: bool = False
    chain: int | None = None
    math: str = "libm"
    # Only the diagnosis sets this, to model a fault.
    fault: str | None = None

    @property
    def statistic_names(self) -> tuple[str, ...]:
        return ("mu", "rsigma") if self.centred else ("rsigma",)

    def statistics(self, x: Array) -> Statistics:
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
            rounding = error_of(steps + _ROUNDINGS_OF_A_SQUARE)
            rsigma = self._inverse_root(variance, square, width, rounding)
            overflows = undefined | (4 * width * square > LARGEST)
        named = {"mu": mean.with_either_zero().open_where(undefined)} if self.centred else {}
        return named | {"rsigma": rsigma.open_where(overflows)}

    def _inverse_root(
        self, variance: Interval, square: Array, width: int, rounding: float
    ) -> Interval:
        if self.fault == "unbiased-variance":
            variance = variance * (np.float64(width) / (width - 1))
        if self.fault == "one-pass-variance":
            variance = variance + Interval.around(0 * square, 3 * rounding * square)
        if self.fault == "eps-outside-root":
            squared = variance.map(lambda end: (np.sqrt(end) + self.eps) ** 2)
        else:
            squared = variance + self.eps
        squared = squared.within(rounding) + Interval.around(np.zeros(()), _SMALLEST_NORMAL)
        rsigma = -squared.map(lambda end: -1 / np.sqrt(end))
        return rsigma.within(RSQRT_ERRORS[self.math]).open_where(squared.low <= 0)

    def forward(
        self,
        x: Array,
        gamma: Array,
        beta: Array | None,
        statistics: Statistics,
        factor_dtype: DType | None = None,
    ) -> Interval:
        """With `factor_dtype`, the normalised value is rounded to it before it meets gamma."""
        # A kernel may hold a statistic more exactly than it returns it, or form mu * rsigma first.
        centred = Interval.of(x) - statistics["mu"].after(2) if self.centred else Interval.of(x)
        factors = centred, statistics["rsigma"]
        if factor_dtype is None:
            scaled = product(*factors, self._gain(gamma), roundings=5)
        else:
            normalised = product(*factors, roundings=3).rounded(factor_dtype)
            scaled = normalised * self._gain(gamma).rounded()
            scaled = scaled.hull(scaled.rounded())
        return scaled.rounded() if beta is None else (scaled + beta).rounded().with_either_zero()

    def backward(
        self,
        dz: Array,
        x: Array,
        mu: Array | None,
        rsigma: Array,
        gamma: Array,
        repeats: Array | int = 1,
    ) -> dict[str, Interval]:
        """dx [rows, cols], and dgamma and dbeta [1, cols], from the statistics as they are given.

        Each is a sum of products, so its error is a share of those products' magnitudes.
        `repeats` [rows, 1] says how often each row occurs.
        """
        gradient, wide, r = (Interval.of(each).value for each in (dz, x, rsigma))
        mean = np.zeros(()) if mu is None else Interval.of(mu).value
        summed = slice(-1 if self.fault == "sum-skips-last-row" else None)
        counts = np.broadcast_to(repeats, (len(dz), 1))[summed]
        with np.errstate(all="ignore"):
            y = (wide - mean) * r
            # This also covers a kernel that sums with x and takes mu off afterwards.
            y_size = (np.abs(wide) + np.abs(mean)) * np.abs(r)
            dx = self._dx(gradient * self._gain(gamma).value, y, y_size, r)
            # Under these statistics a product of dz and x is the whole term.
            plain = bool(((mean == 0) & (np.frexp(r)[0] == 0.5)).all())
            sizes = (np.abs(gradient) * y_size)[summed]
            dgamma = _dgamma((gradient * y)[summed], sizes, counts, plain)
        dbeta = {"dbeta": total(Interval.of(gradient[summed]), 0, counts)} if self.centred else {}
        return {"dx": dx, "dgamma": dgamma, **dbeta}

    def _dx(self, d: Array, y: Array, y_size: Array, r: Array) -> Interval:
        width, d_size = max(d.shape[1], 1), np.abs(d)
        exact = d - _mean(d * y) * y
        summed_size = _mean(d_size * y_size) * y_size
        if self.centred and self.fault != "dx-skips-mean":
            exact, summed_size = exact - _mean(d), summed_size + _mean(d_size)
        roundings = min(self.chain or width, width - 1) + _ROUNDINGS_OF_SUMMED_TERM
        radius = error_of(_ROUNDINGS_OF_DIRECT_TERM) * d_size + error_of(roundings) * summed_size
        # No partial product is larger than this many times a term, or smaller.
        reach = np.maximum(np.abs(r), 1) ** 3 * np.maximum(y_size / np.minimum(np.abs(r), 1), 1)
        radius = np.abs(r) * radius + roundings * UNDERFLOW * reach * (summed_size + d_size > 0)
        overflows = width * reach * (summed_size + d_size) > LARGEST
        return Interval.around(r * exact, radius).open_where(overflows).rounded().with_either_zero()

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


def _dgamma(terms: Array, sizes: Array, repeats: Array, may_be_exact: bool) -> Interval:
    size = (sizes * repeats).sum(axis=0, keepdims=True)
    roundings = int(repeats.sum()) - 1 + _ROUNDINGS_OF_DGAMMA_TERM
    # A factor that is applied last magnifies an underflow; none is larger than this.
    radius = error_of(roundings) * size + roundings * _SMALLEST_NORMAL * (size > 0)
    if may_be_exact:
        radius[sums_exactly(Interval.of(terms), size, 0) & (size > 2.0**-64)] = 0
    exact = (terms * repeats).sum(axis=0, keepdims=True)
    return Interval.around(exact, radius).open_where(size > LARGEST).rounded().with_either_zero()
