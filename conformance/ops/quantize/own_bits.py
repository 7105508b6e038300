"""Whether a stochastic rounding that draws its own random bits is unbiased."""

import math

import numpy as np

from bitparity.reference.base.arrays import Array

# The chance that one call of a correct kernel is called biased.
FALSE_ALARM_RATE = 1e-9
# One hardware conversion rounds four elements from one random word, so these may be dependent.
_DEPENDENT_ELEMENTS = 4
_QUARTERS = 4


def biased(scaled: Array, inner: Array, outer: Array, chosen: Array, random_width: int) -> Array:
    """The elements that make a class of them round outward too often or too seldom.

    `inner` and `outer` are the values of each element's neighbours, and `chosen` the kernel's.
    A class has one sign and one quarter of the step. By Hoeffding's inequality a correct kernel
    exceeds the bound at no more than `FALSE_ALARM_RATE`.
    """
    with np.errstate(all="ignore"):
        chance = (scaled.astype(np.float64) - inner) / (outer - inner)
        counted = (chance > 0) & (chance < 1) & ((chosen == inner) | (chosen == outer))
    went_out = chosen[counted] == outer[counted]
    classes = (chance[counted] * _QUARTERS).astype(np.intp) * 2 + (scaled[counted] < 0)
    counts = np.bincount(classes)
    excess = np.bincount(classes, went_out - chance[counted])
    # Each class can stray on either side.
    odds = 2 * (2 * _QUARTERS) / FALSE_ALARM_RATE
    noise = np.sqrt(_DEPENDENT_ELEMENTS * counts * math.log(odds) / 2)
    # A finite number of random bits moves each chance by up to one part in 2**width.
    strays = np.abs(excess) > noise + counts / 2**random_width
    wrong = np.zeros(scaled.shape, bool)
    wrong[counted] = strays[classes] & (went_out == (excess > 0)[classes])
    return wrong
