"""Fixed inputs for operations that sum along rows or columns."""

from collections.abc import Iterator
from functools import lru_cache

import ml_dtypes
import numpy as np

from bitparity.conformance.core.plan import (
    Labelled,
    Plan,
    both_signs,
    limits,
    narrow,
    repeated,
    with_neighbours,
)
from bitparity.reference.base.arrays import Array, DType, Shape, round_up

NEAR_OVERFLOW = "rows whose squares reach the top of the range"


@lru_cache(maxsize=8)
def _gaussian(shape: Shape, stream: int = 0) -> Array:
    """Unrelated to `ordinary_values`, so that two operands are not alike."""
    return np.random.default_rng([0xF05E, stream]).standard_normal(shape, np.float32)


def noise(shape: Shape, dtype: DType, spread: float = 1.0) -> Array:
    return (_gaussian(shape, round(16 * spread)) * np.float32(spread)).astype(dtype)


def activations(shape: Shape, dtype: DType) -> Array:
    """Each row has a mean and a spread of its own."""
    per_row = _gaussian((shape[0], 2), 1)
    return ((_gaussian(shape) + per_row[:, :1] / 2) * np.exp2(per_row[:, 1:])).astype(dtype)


def gamma(width: int, dtype: DType, zero_centered: bool) -> Array:
    """Gains around 1, a few of them negative."""
    return (_gaussian((1, width), 2) / 2 + (not zero_centered)).astype(dtype)


def gamma_of(gain: Array | float, like: Array, zero_centered: bool) -> Array:
    """The gamma that gives this gain, in the shape and dtype of `like`."""
    return narrow(np.broadcast_to(gain, like.shape) - zero_centered, like.dtype)


# Eight runs fill the plain shape.
_GAIN_EXPONENTS = {
    "boundaries": {"gains of many sizes": range(-8, 0), "large gains": range(1, 9)},
    "tiny": {"gains of many sizes": range(-134, -6, 16)},
}


def gains(check: str, width: int) -> Labelled:
    """Runs of 32 columns share a size, so that whole blocks of a quantiser do."""
    for label, exponents in _GAIN_EXPONENTS.get(check, {}).items():
        sizes = repeated(np.repeat(2.0 ** np.array(exponents), 32), (1, width))
        yield label, _gaussian((1, width), 2) * sizes
    if check == "tiny":
        yield "gains of zero", np.where(np.arange(width) % 256 < 160, 0.0, 1.0)
    if check == "nonfinite":
        yield "a gain of NaN", np.where(np.arange(width) == 37, np.nan, 1.0)


def _column(values: Array, shape: Shape) -> Array:
    return repeated(values, (shape[0], 1))


def _almost_constant(shape: Shape, dtype: DType) -> Array:
    """In 16 bits, the mean outweighs the spread most when a few elements differ by one step."""
    levels = narrow(_column(np.linspace(1, 1.95, 61), shape), dtype).astype(np.float64)
    differs = np.argsort(_gaussian(shape), axis=1) < _column(np.arange(4), shape)
    return narrow((levels + differs * 2.0 ** -min(ml_dtypes.finfo(dtype).nmant, 10)) * 512, dtype)


def _boundaries(plan: Plan) -> Labelled:
    shape, dtype = plan.plain_shape(), plan.dtype
    plain, bits = _gaussian(shape).astype(np.float64), ml_dtypes.finfo(dtype).nmant
    constants = np.array([1, -1, 0.1, 3, -7.3, 1000, 2.0**-7, -24000])
    yield "constant rows", narrow(np.broadcast_to(_column(constants, shape), shape), dtype)

    means = _column(2.0 ** np.arange(2, min(bits, 16) + 1, 0.25), shape)
    signs = _column(np.array([1, 1, -1]), shape)
    yield "rows with a large mean", narrow(signs * means * 1.3 + plain, dtype)
    # With a power of two for a width, the moments of 16-bit values would not round at all.
    for width, kind in (
        (3 * shape[1], ""),
        (3 * round_up(8, plan.shape_multiple[1]), ", in narrow rows"),
    ):
        yield f"almost constant values{kind}", _almost_constant((shape[0], width), dtype)

    yield "variances around eps", narrow(plain * _column(2.0 ** np.arange(-22, -2), shape), dtype)
    spikes = plain.copy()
    spikes[np.arange(shape[0]), (np.arange(shape[0]) * 37 - 1) % shape[1]] = -3000
    yield "rows with one outlier", narrow(spikes, dtype)
    top = min(np.log2(limits(dtype)[2]) - 2, 62)
    yield NEAR_OVERFLOW, narrow(plain * _column(2 ** (top - np.arange(16)), shape), dtype)


def _tiny(plan: Plan) -> Labelled:
    shape, dtype = plan.plain_shape(), plan.dtype
    holed = _gaussian(shape).astype(np.float64)
    holed[1::8], holed[2::8], holed[:, 5::64] = 0.0, -0.0, 0.0
    yield "zero rows and columns", narrow(holed, dtype)
    yield "an all-zero tensor", np.zeros(shape, dtype)
    lowest = np.log2(limits(dtype)[0])
    sizes = _column(2 ** np.linspace(lowest, lowest / 3, 32), shape)
    yield "rows of subnormals and tiny values", narrow(holed * sizes, dtype)


def _nonfinite(plan: Plan) -> Labelled:
    shape = plan.plain_shape()
    for label, special in (("NaN", np.nan), ("infinities", np.inf)):
        x = _gaussian(shape).astype(np.float64)
        x[3, 0] = x[-1, 77] = x[64, 130] = special
        x[40, -1] = x[64, 131] = -special
        yield label, narrow(x, plan.dtype)


CASES = {"boundaries": _boundaries, "tiny": _tiny, "nonfinite": _nonfinite}


def residual_for(x: Array, dtype: DType) -> Array:
    """Of the size of x's row, and unlike it. Most of their sums round in 16 bits."""
    with np.errstate(all="ignore"):
        return narrow(x[:, ::-1].astype(np.float32) * _gaussian(x.shape, 3), dtype)


def as_sum(total: Array) -> tuple[Array, Array]:
    """Two terms that add up to it exactly. The larger, and so any NaN or inf, is in either."""
    with np.errstate(invalid="ignore"):
        wide = total.astype(np.float64)
        # The difference of two numbers within a factor of two is exact.
        larger = narrow(wide * (0.8 + 0.2 * np.sin(_gaussian(total.shape, 4))), total.dtype)
        smaller = narrow(np.where(np.isfinite(wide), wide - larger, 0), total.dtype)
    is_odd = np.arange(total.shape[1]) % 2 == 1
    return np.where(is_odd, smaller, larger), np.where(is_odd, larger, smaller)


def hard_sums(check: str, plan: Plan) -> Iterator[tuple[str, Array, Array]]:
    """Pairs of x and a residual whose addition is itself the hard part."""
    shape, dtype = plan.plain_shape(), plan.dtype
    x, bits = noise(shape, dtype), ml_dtypes.finfo(dtype).nmant
    wide, other = x.astype(np.float64), _gaussian(shape, 3).astype(np.float64)
    if check == "boundaries":
        half_steps = np.ldexp(np.sign(other), np.frexp(wide)[1] - bits - 2)
        yield "sums on ties", x, narrow(half_steps, dtype)
        yield "a residual that nearly cancels x", x, narrow(other / 32 - wide, dtype)
        yield "a residual far above x", x, narrow(other * 300, dtype)
    elif check == "tiny":
        yield "a residual that cancels x", x, -x
    else:
        top = narrow(np.where(np.abs(other) > 3, limits(dtype)[2], wide), dtype)
        yield "sums that overflow", top, top


def around_limit(limit: float, plan: Plan) -> tuple[Array, Array]:
    """Gates and ups: every pair of values at, near and far from either limit."""
    near = with_neighbours(narrow([limit, limit * 2, limit * 1000, 1], plan.dtype), 2)
    values = both_signs(np.append(near, narrow(limit * np.linspace(0, 1.5, 44), plan.dtype)))
    gates, ups = np.meshgrid(values, values)
    return plan.matrix_of(gates.ravel()), plan.matrix_of(ups.ravel())


def peaks(plan: Plan) -> Labelled:
    """One element far above the others, at the edges of a warp, a tile and the matrix."""
    rows, columns = shape = plan.plain_shape()
    places = ((0, 0), (7, 255), (rows // 2, 31), (rows - 1, 1), (rows - 1, columns - 1))
    for number, place in enumerate(places):
        x = _gaussian(shape).astype(np.float64)
        x[place] = 33.3 * (-1) ** number
        yield f"amax at {list(place)}", narrow(x, plan.dtype)


def exact_sums(plan: Plan) -> Labelled:
    """Small whole multiples of a power of two, whose sums and products round in no order."""
    rows, columns = plan.plain_shape()
    shape = (3 * rows, columns)
    whole = np.rint(np.clip(_gaussian(shape) * 20, -63, 63))
    yield "sums that are exact in any order", narrow(whole / 8, plan.dtype)
    # The small total keeps every bit when it is rounded to 16, so no term can hide.
    cancelling = np.concatenate([whole[:rows], np.rint(whole[rows:-rows] / 40), -whole[:rows]])
    yield "exact sums that nearly cancel", narrow(cancelling / 8, plan.dtype)
