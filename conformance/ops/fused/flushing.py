"""What a kernel may give under `subnormals="flushed"`, as one built with fast math does.

Flushing moves an operand or a result by less than the smallest normal float32, and whatever
multiplies it afterwards magnifies that.
"""

import math

import numpy as np

from bitparity.reference.base.arrays import Array
from bitparity.reference.bounds.intervals import Interval
from bitparity.reference.recipes.arithmetic import flush

RULE = "Any subnormal operand or result may be flushed, and a zero may have either sign."

# LayerNorm with a residual has the most: three in the sum, six in its mean, one in the
# difference, and one each for gamma, beta, two products and the result.
_MOST_FLUSHES = 15
_SMALLEST_NORMAL = 2.0**-126


def with_flushes(values: Interval, *multipliers: Array | float) -> Interval:
    """`multipliers` bound each factor that can follow a flush. An exact zero stays zero."""
    with np.errstate(all="ignore"):
        reach = math.prod(1 + np.abs(np.asarray(each, np.float64)) for each in multipliers)
        can_move = np.isfinite(reach) & (values.largest > 0)
        radius = np.where(can_move, _MOST_FLUSHES * _SMALLEST_NORMAL * reach, 0)
    return values.widened(radius).rounded().with_either_zero()


def sum_with_flushes(x: Array, y: Array) -> Interval:
    """From the float32 sum to the one that flushes its operands and itself."""
    x, y = x.astype(np.float32), y.astype(np.float32)
    with np.errstate(all="ignore"):
        return Interval.of(x + y).hull(Interval.of(flush(flush(x) + flush(y))))
