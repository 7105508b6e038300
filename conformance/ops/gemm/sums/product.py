"""One product of a GEMM, and the outputs that follow from any account of its sums."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from bitparity.conformance.judging.distinct import Distinct
from bitparity.conformance.ops.gemm.sums.epilogue import Allowed, Epilogue
from bitparity.conformance.ops.gemm.sums.problem import Ends, Problem
from bitparity.conformance.ops.gemm.sums.ranges import Ranges, ranges_of
from bitparity.conformance.ops.gemm.sums.summation import Summation
from bitparity.reference.base.arrays import Array, DType
from bitparity.reference.bounds.sums import SumBound
from bitparity.reference.formats.table import Format


@dataclass(frozen=True, eq=False)
class Product:
    """Of `shape`, (M, N, K). `problem_of` sets out some rows and columns for a way of summing.

    `find_distinct` tells which rows, and which columns, have the same inputs as earlier ones.
    """

    summation: Summation
    epilogue: Epilogue
    format: Format
    operands: DType
    shape: tuple[int, int, int]
    problem_of: Callable[[Array, Array, Summation], Problem]
    find_distinct: Callable[[], tuple[Distinct, Distinct]]

    @cached_property
    def distinct(self) -> tuple[Distinct, Distinct]:
        return self.find_distinct()

    @property
    def distinct_shape(self) -> tuple[int, int]:
        rows, columns = self.distinct
        return len(rows.firsts), len(columns.firsts)

    @property
    def has_model(self) -> bool:
        return self.operands != np.int8 and self.summation.fixes_bits(self.operands)

    def under(self, summation: Summation) -> "Product":
        return replace(self, summation=summation, find_distinct=lambda: self.distinct)

    def part(self, rows: Array, columns: Array) -> Problem:
        """For these of the distinct rows and columns."""
        along_m, along_n = self.distinct
        problem = self.problem_of(along_m.firsts[rows], along_n.firsts[columns], self.summation)
        repeats, rows_in_all = along_m.counts[rows, None], np.asarray(self.shape[0])
        return replace(problem, repeats=repeats, rows_in_all=rows_in_all)

    def allowed(self, problem: Problem, sums: Ends) -> dict[str, Allowed]:
        return self.epilogue.apply(sums, problem, self.format, self.summation.scale_order)

    def sums(self, problem: Problem) -> tuple[Ends, SumBound]:
        """The sums that the model gives, or without one those that the bound allows."""
        bound = self.summation.bound(problem)
        if self.has_model and (bound.error.any() or self.summation.flushes(self.operands)):
            with np.errstate(all="ignore"):
                return self.summation.modelled(problem), bound
        return around(bound.exact, bound.error), bound

    def ranges(self, rows: Array, columns: Array) -> Ranges:
        problem = self.part(rows, columns)
        return ranges_of(self.allowed(problem, self.sums(problem)[0]))

    def representatives(self, codes: Array) -> Array:
        """Of an output of shape [M, N], the first at each distinct row and column."""
        rows, columns = self.distinct
        is_whole = self.distinct_shape == self.shape[:2]
        return codes if is_whole else codes[np.ix_(rows.firsts, columns.firsts)]

    def spread(self, array: Array) -> Array:
        """From the distinct rows and columns to all. A vector runs along the columns."""
        for axis, distinct in zip((-1, -2)[: array.ndim], self.distinct[::-1], strict=False):
            if len(distinct.firsts) < len(distinct.index):
                array = array.take(distinct.index, axis)
        return array

    def expected(self) -> dict[str, Array]:
        ranges = self.ranges(*map(np.arange, self.distinct_shape))
        return {name: self.spread(each.middle) for name, each in ranges.items()}


def around(exact: Array, radius: Array) -> Ends:
    with np.errstate(invalid="ignore"):
        is_open = np.isinf(radius)
        return np.where(is_open, -np.inf, exact - radius), np.where(is_open, np.inf, exact + radius)
