"""Errors that stay within the bound, but lean one way further than truncation explains."""

from dataclasses import replace

import numpy as np

from bitparity.conformance.core.plan import thinned
from bitparity.conformance.ops.gemm.sums.epilogue import as_values
from bitparity.conformance.ops.gemm.sums.problem import Problem
from bitparity.conformance.ops.gemm.sums.product import Product, around
from bitparity.conformance.ops.gemm.sums.ranges import Range
from bitparity.reference.base.arrays import Array
from bitparity.reference.bounds.sums import SumBound, paired_terms
from bitparity.reference.gemm.accumulations import Accumulation
from bitparity.reference.gemm.chains import run_chains

BIASED = (
    "Its errors lean one way: over a quarter of the sums are off in one direction, by more than "
    "four times what the accumulator loses on these operands."
)
_MARGIN = 4
_BIASED_SHARE = 0.25
_LEAST_SUMS = 256
_SIMULATED = 12
_MOST_ROWS = 512
# Scaled elements are aligned by their own exponents, however small.
_NO_EMIN = -500


@np.errstate(all="ignore")
def narrowed_by_bias(product: Product, allowed: Range, d: Array) -> Range | None:
    """If the errors are systematic, a range that those which lean furthest lie outside."""
    rows, columns = (thinned(np.arange(count), _MOST_ROWS) for count in d.shape)
    where = np.ix_(rows, columns)
    codes, part = d[where], allowed.map(lambda array: array[where])
    middle = as_values(part.middle, part.format)
    outward = np.where(middle < 0, -1, 1)
    signs = np.sign(np.nan_to_num(as_values(codes, part.format) - middle)) * outward
    if abs(signs.sum()) <= _BIASED_SHARE * _LEAST_SUMS or part.refuses(codes).any():
        return None
    problem = product.part(rows, columns)
    bound = product.summation.bound(problem)
    if not lean(signs, bound):
        return None
    usual = usual_loss(problem, product.summation.weakest(product.operands), bound)
    narrow = Range.of(product.allowed(problem, around(bound.exact, usual))["d"])
    excess = narrow.excess(codes) * outward
    if not (direction := lean(excess, bound)):
        return None
    leans = bound.is_inexact & (excess == direction)
    low, high = np.where(leans, narrow.low, part.low), np.where(leans, narrow.high, part.high)
    return allowed.with_part(where, replace(part, low=low, high=high))


def lean(outward: Array, bound: SumBound) -> int:
    """1 if errors lean away from zero, -1 if toward it, else 0. `outward` holds their signs."""
    inexact = bound.is_inexact
    balance = int(outward[inexact].sum())
    if abs(balance) <= _BIASED_SHARE * np.count_nonzero(inexact):
        return 0
    # Equal sums have equal errors, and so count as one.
    return int(np.sign(balance)) if len(np.unique(bound.exact[inexact])) >= _LEAST_SUMS else 0


def usual_loss(problem: Problem, model: Accumulation, bound: SumBound) -> Array:
    """A margin over what `model` loses on a few outputs, in the worse of two orders of K."""
    left, right = (
        np.where(np.isfinite(terms), terms, 0) for terms, _ in paired_terms(problem.a, problem.b)
    )
    size = np.abs(left @ right.T) + np.sqrt(left**2 @ right.T**2)
    rows, columns = (
        thinned(np.flatnonzero(bound.is_inexact.any(axis=axis)), _SIMULATED) for axis in (1, 0)
    )
    few = np.ix_(rows, columns)
    a_emin, b_emin = (x.emin if x.scales is None else _NO_EMIN for x in (problem.a, problem.b))
    # The second order lets partial sums grow as far as structure in the data allows.
    orders = np.arange(left.shape[1]), np.argsort(left.sum(axis=0) * right.sum(axis=0))
    sums = [
        run_chains(left[rows][:, k], right[columns][:, k], model, len(k), (a_emin, b_emin))[0]
        for k in orders
    ]
    counted = bound.is_inexact[few]
    losses = np.abs(np.array(sums) - bound.exact[few]).max(axis=0)[counted] / size[few][counted]
    share = _MARGIN * np.quantile(losses, 0.9) if losses.size else 1
    # Even rounding to nearest can err the same way K times, if the same products keep coming.
    share += (left.shape[1] + 2) * 2.0**-24
    return np.asarray(np.fmin(bound.error, share * size + problem.doubt))
