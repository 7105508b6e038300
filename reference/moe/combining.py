"""The sum of each token's rows, and the roundings that a kernel may keep or drop."""

from functools import reduce

import ml_dtypes
import numpy as np

from bitparity.reference.base.arrays import DType
from bitparity.reference.bounds.intervals import Interval, total

FLOAT32 = np.dtype(np.float32)


def maybe_rounded(values: Interval, dtype: DType) -> Interval:
    """As they are, or rounded to float32, or from there to `dtype`."""

    def outermost(pick: np.ufunc, end: np.ndarray) -> np.ndarray:
        single = end.astype(np.float32)
        return reduce(pick, (end, single, single.astype(dtype).astype(np.float32)))

    with np.errstate(all="ignore"):
        low, high = outermost(np.minimum, values.low), outermost(np.maximum, values.high)
    return Interval(values.value, low, high)


def combined(rows: Interval, sum_dtype: DType) -> Interval:
    """[tokens, top_k, hidden] summed over top_k in any order, before the last rounding."""
    sums = total(rows, axis=1)[:, 0]
    if sum_dtype == FLOAT32:
        return sums
    limits, sizes = ml_dtypes.finfo(sum_dtype), rows.largest
    with np.errstate(all="ignore"):
        size = np.where(np.isfinite(sizes), sizes, 0).sum(axis=1)
        roundings = np.maximum(np.count_nonzero(sizes, axis=1) - 2, 0)
        radius = np.expm1(roundings * float(limits.eps) / 2) * size
        return sums.widened(np.where(size + radius > float(limits.max), np.inf, radius))
