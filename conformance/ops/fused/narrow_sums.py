"""For the diagnosis: how far a sum over rows strays if it is kept in a 16-bit type."""

import ml_dtypes
import numpy as np

from bitparity.reference.base.arrays import FLOAT_DTYPES, Array
from bitparity.reference.bounds.intervals import Interval


def kept_in(dtype: str, allowed: Interval, terms: Array) -> Interval:
    """Widens a float32 sum of each column by a rounding of every partial sum.

    This covers adding the rows in turn from either end, or as a tree. The bound for any order
    would hold nearly every wrong answer.
    """
    limits = ml_dtypes.finfo(FLOAT_DTYPES[dtype])
    with np.errstate(all="ignore"):
        size = np.abs(terms).sum(axis=0)
        in_turn = (np.abs(np.cumsum(each, axis=0)).sum(axis=0) for each in (terms, terms[::-1]))
        partial_sums = np.maximum(*in_turn) + len(terms).bit_length() * size
        radius = float(limits.eps) / 2 * partial_sums
        radius += len(terms) * float(limits.smallest_subnormal) * (size > 0)
        radius[~(size <= float(limits.max))] = np.inf
    return allowed + Interval.around(np.zeros_like(radius), radius)
