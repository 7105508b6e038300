"""One product of a GEMM, and a survey of all its outputs beside the float64 result.

An output's *typical* size is the root of the sum of its products' squares: what it would be, give
or take, if their signs were random.
"""

import itertools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from bitparity.conformance.core.allowed import Allowed
from bitparity.conformance.judging.distinct import Distinct
from bitparity.conformance.ops.gemm.sums.epilogue import Epilogue, as_values
from bitparity.conformance.ops.gemm.sums.problem import Problem, hull
from bitparity.conformance.ops.gemm.sums.summation import Summation
from bitparity.reference.base.arrays import Array, DType, chunks
from bitparity.reference.bounds.intervals import Interval
from bitparity.reference.bounds.sums import error_in, paired_terms

_TILE_OPERAND_ELEMENTS, _TILE_SIDES = 1 << 24, (256, 2048)
_MOST_THREADS = 8
# Beyond these, float32 itself underflows or overflows, and nothing is an ordinary value.
_ORDINARY_SIZES = (2.0**-100, 2.0**100)


@dataclass(frozen=True, eq=False)
class Product:
    """`problem_of` sets out some rows and columns for a way of summing.

    Only the distinct `rows` and `columns` are computed, and the methods count in those.
    """

    summation: Summation
    epilogue: Epilogue
    operands: DType
    problem_of: Callable[[Array, Array, Summation], Problem]
    rows: Distinct
    columns: Distinct
    depth: int

    @property
    def distinct_shape(self) -> tuple[int, int]:
        return len(self.rows.firsts), len(self.columns.firsts)

    def part(self, rows: Array, columns: Array) -> Problem:
        problem = self.problem_of(
            self.rows.firsts[rows], self.columns.firsts[columns], self.summation
        )
        repeats, rows_in_all = self.rows.counts[rows, None], np.asarray(len(self.rows.index))
        return replace(problem, repeats=repeats, rows_in_all=rows_in_all)

    def allowed(self, rows: Array, columns: Array) -> dict[str, Allowed]:
        """By the model, or without one by the bound."""
        problem, summation = self.part(rows, columns), self.summation
        return self.epilogue.apply(summation.sums(problem), problem, summation.scale_order)

    def representatives(self, codes: Array) -> Array:
        """Of an output of shape [M, N], the first at each distinct row and column."""
        is_whole = self.distinct_shape == codes.shape
        return codes if is_whole else codes[np.ix_(self.rows.firsts, self.columns.firsts)]

    def spread(self, array: Array) -> Array:
        """From the distinct rows and columns to all. A vector runs along the columns."""
        for axis, distinct in zip((-1, -2)[: array.ndim], (self.columns, self.rows), strict=False):
            if len(distinct.firsts) < len(distinct.index):
                array = array.take(distinct.index, axis)
        return array


@dataclass(frozen=True, eq=False)
class Survey:
    """At the distinct rows and columns.

    `bound` is what any order of summing allows. Where that would accept zero in place of a typical
    value, an output is `vague`; it is still judged if it lies in `near`, the range of float32.

    The kernel's d `deviates` where exact sums do not give it, by a `distance` that leaves out the
    last rounding. That, and the `size` of the exact result, are in typical sizes.
    """

    bound: dict[str, Allowed]
    near: dict[str, Allowed]
    vague: Array
    distance: Array
    deviates: Array
    size: Array


def survey(product: Product, d: Array | None) -> Survey:
    """A tile at a time. `d` holds the kernel's codes, if they are to be compared."""
    side = int(np.clip(_TILE_OPERAND_ELEMENTS // max(product.depth, 1), *_TILE_SIDES))
    rows, columns = (
        list(chunks(n, elements=side)) or [slice(0, 0)] for n in product.distinct_shape
    )
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as threads:
        each = map if len(rows) == len(columns) == 1 else threads.map
        tiles = list(each(partial(_tile, product, d), itertools.product(rows, columns)))

    def joined(parts: list[Array]) -> Array:
        return np.block(
            [parts[at : at + len(columns)] for at in range(0, len(parts), len(columns))]
        )

    def output(name: str, parts: list[Any]) -> Allowed:
        if isinstance(parts[0], Allowed):
            return Allowed.joined(parts, joined)
        # An amax is the largest of every tile's, and a column's sum adds up those of its tiles.
        axis, total = (None, np.max) if name == "amax" else (0, np.sum)
        low, high = joined([p.low for p in parts]), joined([p.high for p in parts])
        with np.errstate(invalid="ignore"):
            values = hull(total(low, axis), total(high, axis))
        is_open = np.asarray(joined([p.is_open for p in parts]).any(axis))
        return product.epilogue.allowed(name, values.open_where(is_open))

    bounds, nears, *arrays = zip(*tiles, strict=True)
    bound, near = (
        {name: output(name, [tile[name] for tile in each]) for name in each[0]}
        for each in (bounds, nears)
    )
    return Survey(bound, near, *(joined(list(parts)) for parts in arrays))


@np.errstate(all="ignore")
def _tile(product: Product, d: Array | None, where: tuple[slice, slice]) -> tuple[Any, ...]:
    """The fields of its `Survey`. An output that spans several tiles is not rounded yet."""
    problem = product.part(*(np.arange(part.start, part.stop) for part in where))
    epilogue, order = product.epilogue, product.summation.scale_order
    bound = product.summation.bound(problem)
    exact, typical = bound.value, np.zeros(bound.value.shape)
    if not bound.is_point:
        (left, _), (right, _) = paired_terms(problem.a, problem.b)
        typical = np.sqrt(np.square(left) @ np.square(right).T)
        typical[~np.isfinite(typical)] = 0
    is_ordinary = (_ORDINARY_SIZES[0] < typical) & (typical < _ORDINARY_SIZES[1])
    vague = is_ordinary & (error_in(bound) >= np.maximum(typical, np.abs(exact)))

    # K float32 roundings of at most W each, where W is at most sqrt(K) typical sizes.
    near_share = min(product.depth**1.5 * 2.0**-24, 0.5)
    near = epilogue.values(Interval.around(exact, near_share * typical), problem, order)
    distance, deviates, size = (np.zeros(exact.shape, kind) for kind in ("f4", bool, "f4"))
    if d is not None and not bound.is_point:
        deviates = epilogue.apply(Interval.of(exact), problem, order)["d"].rejects(d[where])
        # The width of `near` gives the typical size, as d has it.
        format, low, high = epilogue.format, near["d"].low, near["d"].high
        centre, unit = low / 2 + high / 2, (high - low) / (2 * near_share)
        got = as_values(d[where][deviates], format)
        exponents = np.maximum(np.frexp(got)[1] - 1, format.emin)
        gap = np.abs(got - centre[deviates]) - np.ldexp(0.5, exponents - format.mantissa_bits)
        distance[deviates] = np.nan_to_num(gap / unit[deviates], nan=np.inf).clip(0, 2.0**100)
        size = (np.abs(centre) / unit).astype(np.float32)

    def rounded(outputs: dict[str, Interval]) -> dict[str, Allowed | Interval]:
        return {n: epilogue.allowed(n, v) if v.low.ndim == 2 else v for n, v in outputs.items()}

    by_bound = epilogue.values(bound, problem, order)
    return rounded(by_bound), rounded(near), vague, distance, deviates, size
