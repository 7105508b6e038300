"""Every output of a product beside the float64 result, a tile at a time.

An output's *typical* size is the root of the sum of its products' squares: what it would be, give
or take, if their signs were random.
"""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import product as pairs

import numpy as np

from bitparity.conformance.ops.gemm.sums.epilogue import Allowed, as_values
from bitparity.conformance.ops.gemm.sums.product import Product, around
from bitparity.conformance.ops.gemm.sums.ranges import Range, Ranges
from bitparity.reference.base.arrays import Array, chunks
from bitparity.reference.bounds.sums import paired_terms

_TILE_OPERAND_ELEMENTS, _TILE_SIDES = 1 << 24, (256, 2048)
_MOST_THREADS = 8
# Beyond these, float32 itself underflows or overflows, and nothing is an ordinary value.
_ORDINARY_SIZES = (2.0**-100, 2.0**100)


@dataclass(frozen=True, eq=False)
class Survey:
    """At the distinct rows and columns.

    `bound` is what any order of summing allows. Where that would accept zero in place of a typical
    value, an output is `vague`; it is still judged if it lies in `near`, the range of float32.

    The kernel's d `deviates` where exact sums do not give it, by a `distance` that leaves out the
    last rounding. That, and the `size` of the exact result, are in typical sizes.
    """

    bound: Ranges
    near: Ranges
    vague: Array
    distance: Array
    deviates: Array
    size: Array


@dataclass(frozen=True, eq=False)
class _Tile:
    """Outputs that sum over several tiles are not rounded yet."""

    survey: Survey
    bound_totals: dict[str, Allowed]
    near_totals: dict[str, Allowed]


def survey(product: Product, d: Array | None) -> Survey:
    """`d` holds the kernel's codes at the distinct rows and columns, if they are to be compared."""
    side = int(np.clip(_TILE_OPERAND_ELEMENTS // max(product.shape[2], 1), *_TILE_SIDES))
    rows, columns = (
        list(chunks(n, elements=side)) or [slice(0, 0)] for n in product.distinct_shape
    )
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as threads:
        each = map if len(rows) == len(columns) == 1 else threads.map
        flat = list(each(partial(_tile, product, d), pairs(rows, columns)))
    tiles = [flat[at : at + len(columns)] for at in range(0, len(flat), len(columns))]

    def ranges(kind: str) -> Ranges:
        joined = {
            name: Range.of_tiles([[getattr(t.survey, kind)[name] for t in row] for row in tiles])
            for name in getattr(flat[0].survey, kind)
        }
        for name in getattr(flat[0], f"{kind}_totals"):
            parts = [[getattr(tile, f"{kind}_totals")[name] for tile in row] for row in tiles]
            joined[name] = Range.of(_total(parts))
        return joined

    arrays = (
        np.block([[getattr(tile.survey, name) for tile in row] for row in tiles])
        for name in ("vague", "distance", "deviates", "size")
    )
    return Survey(ranges("bound"), ranges("near"), *arrays)


@np.errstate(all="ignore")
def _tile(product: Product, d: Array | None, where: tuple[slice, slice]) -> _Tile:
    problem = product.part(*(np.arange(part.start, part.stop) for part in where))
    bound = product.summation.bound(problem)
    exact, error, typical = bound.exact, bound.error, np.zeros(bound.exact.shape)
    if error.any():
        (left, _), (right, _) = paired_terms(problem.a, problem.b)
        typical = np.sqrt(np.square(left) @ np.square(right).T)
        typical[~np.isfinite(typical)] = 0
    is_ordinary = (_ORDINARY_SIZES[0] < typical) & (typical < _ORDINARY_SIZES[1])
    vague = is_ordinary & (error >= np.maximum(typical, np.abs(exact)))

    # K float32 roundings of at most W each, where W is at most sqrt(K) typical sizes.
    near_share = min(product.shape[2] ** 1.5 * 2.0**-24, 0.5)
    by_bound = product.allowed(problem, around(exact, error))
    near = product.allowed(problem, around(exact, near_share * typical))
    distance, deviates, size = (np.zeros(exact.shape, kind) for kind in ("f4", bool, "f4"))
    if d is not None and error.any():
        by_exact_sums = Range.of(product.allowed(problem, (exact, exact))["d"])
        distance, deviates, size = _compared(d[where], by_exact_sums, near["d"], near_share)

    def split(allowed: dict[str, Allowed]) -> tuple[Ranges, dict[str, Allowed]]:
        totals = {name: each for name, each in allowed.items() if each.low.ndim < 2}
        return {n: Range.of(each) for n, each in allowed.items() if n not in totals}, totals

    (bounded, bound_totals), (nearby, near_totals) = split(by_bound), split(near)
    return _Tile(
        Survey(bounded, nearby, vague, distance, deviates, size), bound_totals, near_totals
    )


def _compared(d: Array, exact: Range, near: Allowed, near_share: float) -> tuple[Array, ...]:
    """As in `Survey`. The width of `near` gives the typical size, as d has it."""
    format, unit = exact.format, (near.high - near.low) / (2 * near_share)
    centre, deviates = near.low / 2 + near.high / 2, exact.refuses(d)
    distance, got = np.zeros(d.shape, np.float32), as_values(d[deviates], format)
    half_step = np.ldexp(0.5, np.maximum(np.frexp(got)[1] - 1, format.emin) - format.mantissa_bits)
    gap = np.abs(got - centre[deviates]) - half_step
    distance[deviates] = np.nan_to_num(gap / unit[deviates], nan=np.inf).clip(0, 2.0**100)
    return distance, deviates, (np.abs(centre) / unit).astype(np.float32)


def _total(tiles: Sequence[Sequence[Allowed]]) -> Allowed:
    """An amax is the largest of every tile's. A column's sum adds up those of its tiles."""
    first = tiles[0][0]

    def gathered(name: str) -> Array:
        return np.block([[np.atleast_2d(getattr(tile, name)) for tile in row] for row in tiles])

    low, high, is_free = gathered("low"), gathered("high"), gathered("may_be_nan")
    axis, combine = (0, np.sum) if first.low.ndim else (None, np.max)
    is_free = np.asarray(is_free.any(axis=axis))
    with np.errstate(invalid="ignore"):
        low, high = np.where(is_free, -np.inf, combine(low, axis)), np.asarray(combine(high, axis))
    return replace(first, low=low, high=np.where(is_free, np.inf, high), may_be_nan=is_free)
