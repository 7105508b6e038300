"""Errors that stay within the bound, but lean one way further than truncation explains."""

import numpy as np

from bitparity.conformance.core.allowed import Allowed
from bitparity.conformance.core.plan import thinned
from bitparity.conformance.ops.gemm.sums.epilogue import as_values
from bitparity.conformance.ops.gemm.sums.problem import Problem
from bitparity.conformance.ops.gemm.sums.product import Product
from bitparity.reference.base.arrays import Array
from bitparity.reference.bounds.intervals import Interval
from bitparity.reference.bounds.sums import error_in, paired_terms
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
def narrowed_by_bias(product: Product, allowed: Allowed, d: Array) -> Allowed | None:
    """If the errors are systematic, a range that those which lean furthest lie outside."""
    rows, columns = (thinned(np.arange(count), _MOST_ROWS) for count in d.shape)
    where = np.ix_(rows, columns)
    codes, part = d[where], allowed.map(lambda array: array[where])
    got, middle = as_values(codes, part.format), as_values(part.expected, part.format)
    outward = np.where(middle < 0, -1, 1)
    signs = np.sign(np.nan_to_num(got - middle)) * outward
    if abs(signs.sum()) <= _BIASED_SHARE * _LEAST_SUMS or part.rejects(codes).any():
        return None
    problem, summation = product.part(rows, columns), product.summation
    bound = summation.bound(problem)
    inexact = (bound.low < bound.high) & ~bound.is_open
    if not _lean(signs[inexact], bound.value[inexact]):
        return None
    usual = _usual_loss(problem, summation.weakest(product.operands), bound, inexact)
    sums = Interval.around(bound.value, usual)
    narrow = product.epilogue.apply(sums, problem, summation.scale_order)["d"]
    is_low = got < as_values(narrow.expected, part.format)
    excess = narrow.rejects(codes) * np.where(is_low, -1, 1) * outward
    if not (direction := _lean(excess[inexact], bound.value[inexact])):
        return None
    at = np.nonzero(inexact & (excess == direction))
    return allowed.with_parts(((rows[at[0]], columns[at[1]]), narrow.map(lambda array: array[at])))


def _lean(outward: Array, exact: Array) -> int:
    """1 if errors lean away from zero, -1 if toward it, else 0. `outward` holds their signs."""
    balance = int(outward.sum())
    if abs(balance) <= _BIASED_SHARE * outward.size:
        return 0
    # Equal sums have equal errors, and so count as one.
    return int(np.sign(balance)) if len(np.unique(exact)) >= _LEAST_SUMS else 0


def _usual_loss(problem: Problem, model: Accumulation, bound: Interval, inexact: Array) -> Array:
    """A margin over what `model` loses on a few outputs, in the worse of two orders of K."""
    left, right = (
        np.where(np.isfinite(terms), terms, 0) for terms, _ in paired_terms(problem.a, problem.b)
    )
    size = np.abs(left @ right.T) + np.sqrt(left**2 @ right.T**2)
    rows, columns = (thinned(np.flatnonzero(inexact.any(axis=axis)), _SIMULATED) for axis in (1, 0))
    few = np.ix_(rows, columns)
    a_emin, b_emin = (x.emin if x.scales is None else _NO_EMIN for x in (problem.a, problem.b))
    # The second order lets partial sums grow as far as structure in the data allows.
    orders = np.arange(left.shape[1]), np.argsort(left.sum(axis=0) * right.sum(axis=0))
    sums = [
        run_chains(left[rows][:, k], right[columns][:, k], model, len(k), (a_emin, b_emin))[0]
        for k in orders
    ]
    counted = inexact[few]
    losses = np.abs(np.array(sums) - bound.value[few]).max(axis=0)[counted] / size[few][counted]
    share = _MARGIN * np.quantile(losses, 0.9) if losses.size else 1
    # Even rounding to nearest can err the same way K times, if the same products keep coming.
    share += (left.shape[1] + 2) * 2.0**-24
    return np.asarray(np.fmin(error_in(bound), share * size + problem.operand_error))
