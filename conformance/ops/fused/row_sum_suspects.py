"""A fused operation's sums over rows, kept in 16 bits.

No one order of adding reproduces every such kernel, so this suspect widens an interval. A wide
interval also holds other faults, and so it needs more evidence than the others do.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import islice

import numpy as np

from bitparity.conformance.core.codes import values_of
from bitparity.conformance.core.suspect import Suspect
from bitparity.conformance.judging.judge import Comparison
from bitparity.conformance.ops.fused.backward import Backward
from bitparity.conformance.ops.fused.forward import Forward

_SUMS = ("dbias", "dgamma", "dbeta")
_TEXT = "the sums over rows err as if their terms or partial sums were kept in 16 bits"
_LEAST_SPREAD = 8


def row_sum_suspects(
    contract: Forward | Backward,
    ordinary: Iterable[Comparison],
    explains_all: Callable[[Suspect], bool],
) -> Iterator[Suspect]:
    """`ordinary` are the outputs for ordinary values."""
    if any(_errs_most_where_it_cancels(each) for each in ordinary if each.output in _SUMS):
        # float16 is the more exact, but overflows and underflows sooner.
        suspects = (
            Suspect("sums-in-16-bits", "accumulator", _TEXT, replace(contract, sums_in=dtype))
            for dtype in ("bfloat16", "float16")
        )
        yield from islice(filter(explains_all, suspects), 1)


def _errs_most_where_it_cancels(sums: Comparison) -> bool:
    """A wrong factor, or a wrong rounding at the end, errs by a like share of every sum."""
    if not sums.mismatches:
        return False
    expected, actual = (values_of(sums.format, c[sums.wrong]) for c in (sums.expected, sums.actual))
    with np.errstate(all="ignore"):
        shares = np.abs(actual / expected - 1)
        return bool(shares.max() > _LEAST_SPREAD * np.median(shares))
