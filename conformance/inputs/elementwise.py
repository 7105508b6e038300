"""Fixed inputs for a cast. `scale` is what the kernel multiplies by before it rounds."""

from collections.abc import Callable
from functools import cache

import ml_dtypes
import numpy as np

from bitparity.conformance.core.plan import (
    Labelled,
    Plan,
    both_signs,
    limits,
    narrow,
    thinned,
    with_neighbours,
)
from bitparity.reference.base.arrays import Array, DType
from bitparity.reference.formats.casts import decode
from bitparity.reference.formats.table import Format

_FLOAT32_CHUNK = 1 << 22


@cache
def turning_points(format: Format) -> Array:
    """Each magnitude of the format, the one that would follow the largest, and their midpoints."""
    values = decode(np.arange(format.max_code + 1), format).astype(np.float64)
    step = values[-1] if format.kind == "exponent" else values[-1] - values[-2]
    values = np.append(values, [values[-1] + step, values[-1] + 2 * step])
    return np.sort(np.concatenate([values, (values[:-1] + values[1:]) / 2]))


def smallest_ordinary(format: Format) -> float:
    """Below this, a value belongs to the `tiny` check."""
    return 0.0 if format.kind == "integer" else 2.0 ** max(format.emin, -120)


def span_of(format: Format, dtype: DType) -> tuple[float, float]:
    _, smallest_normal, largest = limits(dtype)
    lowest = max(turning_points(format)[1] / 4, smallest_normal * 2**10, 2.0**-100)
    return min(lowest, 2.0**-4), min(format.max_value * 2, largest, 2.0**100)


def every_pattern(dtype: DType, nonfinite: bool) -> Array:
    values = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    with np.errstate(invalid="ignore"):
        return values if nonfinite else values[np.isfinite(values)]


def every_float32(nonfinite: bool) -> Labelled:
    for start in range(0, 1 << 32, _FLOAT32_CHUNK):
        values = (np.arange(_FLOAT32_CHUNK, dtype=np.uint32) + np.uint32(start)).view(np.float32)
        if nonfinite or np.isfinite(values[0]):
            yield f"every float32 from {start:#010x}", values


def _around(magnitudes: Array, plan: Plan) -> Array:
    kept = thinned(magnitudes, plan.profile.case_elements // 10)
    return plan.matrix_of(both_signs(with_neighbours(narrow(kept, plan.dtype), 2)))


def _boundaries(format: Format, plan: Plan, scale: float = 1.0) -> Labelled:
    points = turning_points(format)
    ordinary = points[(points >= smallest_ordinary(format)) & (points > 0)]
    yield "each value and midpoint, with neighbours", _around(ordinary[:-4] / scale, plan)
    top = limits(plan.dtype)[2]
    beyond = np.geomspace(min(points[-1], top / 2), top / 2, 50)
    yield "overflow", _around(np.concatenate([points[-6:] / scale, beyond, [top]]), plan)


def _tiny(format: Format, plan: Plan, scale: float = 1.0) -> Labelled:
    points = turning_points(format)
    lowest = points[: max(np.searchsorted(points, smallest_ordinary(format), "right"), 2)] / scale
    smallest = limits(plan.dtype)[0]
    powers = 2.0 ** np.arange(np.log2(smallest), np.log2(max(points[1], 2 * smallest)))
    yield (
        "zeros, subnormals and underflow",
        _around(np.concatenate([lowest, powers, 1.2 * powers]), plan),
    )
    yield "all zeros", plan.matrix_of(np.zeros(1, plan.dtype))


def _nonfinite(format: Format, plan: Plan, scale: float = 1.0) -> Labelled:
    unsigned = np.dtype(f"u{plan.dtype.itemsize}")
    infinity = np.array(np.inf, plan.dtype).view(unsigned)
    sign = unsigned.type(1 << (8 * unsigned.itemsize - 1))
    payload_bits = ml_dtypes.finfo(plan.dtype).nmant
    # A payload in the low bits alone turns into inf if a cast only truncates.
    payloads = np.array(
        [*(1 << bit for bit in range(payload_bits)), (1 << payload_bits) - 1], unsigned
    )
    one = np.ones(1, plan.dtype)
    nans = np.concatenate([infinity | payloads, sign | infinity | payloads]).view(plan.dtype)
    yield "NaN", plan.matrix_of(np.concatenate([nans, one]))
    yield "infinities", plan.matrix_of(np.array([np.inf, -np.inf, 1], plan.dtype))


def _exhaustive(format: Format, plan: Plan, scale: float = 1.0) -> Labelled:
    if plan.dtype.itemsize == 2:
        yield f"every {plan.dtype}", plan.matrix_of(every_pattern(plan.dtype, plan.nonfinite))
    elif plan.dtype == np.float32 and plan.profile.name == "exhaustive":
        for label, values in every_float32(plan.nonfinite):
            yield label, plan.matrix_of(values)


CASES: dict[str, Callable[..., Labelled]] = {
    "boundaries": _boundaries,
    "tiny": _tiny,
    "nonfinite": _nonfinite,
    "exhaustive": _exhaustive,
}
