"""The levels of bitsandbytes' formats, and the thresholds between them."""

import numpy as np

from bitparity.reference.base.arrays import Array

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


def _decade(power: int) -> Array:
    """The middles of 2**power equal parts of [0.1, 1], times 10**(power - 6)."""
    parts, start = 2**power, np.float32(0.1)
    step, place = float((1 - start) / parts), np.arange(parts + 1)
    # torch.linspace steps inward from both ends, and rounds each point once.
    edges = np.where(place < (parts + 1) // 2, start + step * place, 1 - step * (parts - place))
    edges = edges.astype(np.float32)
    return np.asarray((edges[:-1] + edges[1:]) / 2 * np.float32(10.0 ** (power - 6)))


_DECADES = np.concatenate([_decade(power) for power in range(7)])
DYNAMIC8 = _table(
    np.concatenate([-_DECADES[::-1], _floats("0"), _DECADES, _floats("1")]), np.arange(256)
)
