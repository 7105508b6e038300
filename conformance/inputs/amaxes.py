"""Fixed inputs for a rule that turns an amax into a scale."""

import numpy as np

from bitparity.conformance.core.plan import limits, narrow, with_neighbours
from bitparity.reference.base.arrays import Array, DType


def amaxes_for(check: str, limit: float, dtype: DType) -> Array:
    """`limit` is the value onto which the rule scales an amax."""
    smallest, smallest_normal, largest = limits(dtype)
    if check == "nonfinite":
        return np.array([np.inf, np.nan], dtype)
    if check == "tiny":
        # Near the last two, a reciprocal and then the quotient overflow.
        edges = [0, smallest, smallest_normal, 2.0**-128, limit * 2.0**-128]
        return np.unique(with_neighbours(narrow(edges, dtype), 1))
    steps = limit * 2.0 ** np.array([-100, -32, -31, -20, -9, -1, 0, 1, 6, 31, 32, 100])
    return np.unique(with_neighbours(narrow([*steps, 1, 1000, largest], dtype), 1))


def earlier_amax(x: Array) -> float:
    """As in delayed scaling, close to the amax of `x` but not current."""
    with np.errstate(invalid="ignore"):
        amax = float(np.abs(x.reshape(-1)[::7].astype(np.float64)).max(initial=0))
    return amax if 2.0**-60 < amax < 2.0**60 else 1.0
