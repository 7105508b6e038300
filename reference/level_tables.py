"""The levels of bitsandbytes' formats, and the thresholds between them."""

import numpy as np

from bitparity.reference.arrays import Array

Table = tuple[tuple[tuple[int, float], ...], tuple[float, ...]]


def _table(values: Array, ascending: Array, thresholds: Array | None = None) -> Table:
    """`values` is by code. The thresholds default to the float32 midpoints, so ties go down."""
    levels = values[ascending]
    if thresholds is None:
        thresholds = (levels[:-1] + levels[1:]) / 2
    return tuple(zip(ascending.tolist(), levels.tolist(), strict=True)), tuple(thresholds.tolist())


def _floats(text: str) -> Array:
    return np.array(text.split(), np.float32)


NF4 = _table(
    _floats(
        "-1 -0.6961928 -0.52507305 -0.3949175 -0.28444138 -0.18477343 -0.091050036 0 "
        "0.0795803 0.1609302 0.2461123 0.33791524 0.44070983 0.562617 0.72295684 1"
    ),
    np.arange(16),
)

_FP4_MAGNITUDES = _floats("0 0.0625 8 12 4 6 2 3") / 12
_FP4_RISING = np.argsort(_FP4_MAGNITUDES)
_FP4_LIMITS = _floats("0.00260417 0.0859375 0.20833333 0.29166667 0.4166667 0.583333 0.8333333")

# The kernel compares magnitudes, so below zero a value on a threshold belongs to the level above.
FP4_CUDA = _table(
    np.concatenate([_FP4_MAGNITUDES, -_FP4_MAGNITUDES]),
    np.concatenate([_FP4_RISING[::-1] + 8, _FP4_RISING]),
    np.concatenate([np.nextafter(-_FP4_LIMITS[::-1], -1), _floats("-1e-45"), _FP4_LIMITS]),
)

# Codes 0 and 8 are both +0 here, and it is the small positive values that get code 8.
_FP4_CPU_VALUES = np.concatenate([_FP4_MAGNITUDES, 0 - _FP4_MAGNITUDES])
FP4_CPU = _table(_FP4_CPU_VALUES, np.argsort(_FP4_CPU_VALUES, kind="stable"))
