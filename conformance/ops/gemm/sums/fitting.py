"""Which accumulation gives the bits that a kernel gave?"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from bitparity.conformance.core.plan import Inputs
from bitparity.conformance.ops.gemm.options import read_accumulation
from bitparity.conformance.ops.gemm.sums.problem import Problem
from bitparity.conformance.ops.gemm.sums.product import Product
from bitparity.conformance.ops.gemm.sums.ranges import Range
from bitparity.conformance.ops.gemm.sums.summation import Summation
from bitparity.reference.base.arrays import Array
from bitparity.reference.base.errors import InputError
from bitparity.reference.gemm.accumulations import ACCUMULATIONS, Accumulation, operand_kind

if TYPE_CHECKING:
    from bitparity.conformance.ops.gemm.base import Gemm

_INTERVALS = (None, 16, 32, 64, 128, 256, 512, 1024)
_SPLITS = (2, 3, 4, 5, 6, 7, 8, 16)
_PRODUCTS = (32, 16, 8, 4, 64)
_FRACTION_BITS = range(8, 29)
_IN_ORDER = "float32.in_order"


@dataclass(frozen=True, eq=False)
class Sample:
    """A few outputs of one call, on which a candidate is quick to try."""

    product: Product
    problem: Problem
    codes: Array

    @staticmethod
    def at(product: Product, d: Array, rows: Array, columns: Array) -> "Sample":
        """`d`, `rows` and `columns` go by the product's distinct rows and columns."""
        # Any model will do here: it only makes the contract set out the problem for one.
        product = product.under(replace(product.summation, accumulation=_IN_ORDER, split_k=1))
        return Sample(product, product.part(rows, columns), d[np.ix_(rows, columns)])

    @staticmethod
    def of(contract: "Gemm", inputs: Inputs, codes: Array, rows: Array, columns: Array) -> "Sample":
        part = contract.product_of(contract.taken(inputs, rows, columns))
        d = part.representatives(codes[np.ix_(rows, columns)])
        return Sample.at(part, d, *map(np.arange, d.shape))

    def matches(self, summation: Summation) -> Array:
        """Which outputs the summation gives."""
        b = self.problem.b
        with suppress(InputError), np.errstate(all="ignore"):
            summation.require_fit(operand_kind(b.values.dtype), 0 if b.scales is None else b.block)
            if b.offsets is None:
                sums = summation.modelled(self.problem)
                allowed = self.product.under(summation).allowed(self.problem, sums)
                return ~Range.of(allowed["d"]).refuses(self.codes)
        return np.zeros(self.codes.shape, bool)

    def fits(self, summation: Summation) -> bool:
        return bool(self.matches(summation).all())


def known_summations(like: Summation, operands: object, split: bool = False) -> Iterator[Summation]:
    """Each named model at each interval: in one run of K, or else in each likely `split`."""
    kind = operand_kind(operands)
    names = [name for name, models in ACCUMULATIONS.items() if kind in models and name != "float32"]
    return _varied(like, names, _SPLITS if split else (1,))


def unnamed_summations(like: Summation) -> Iterator[Summation]:
    models = (
        Accumulation(products=products, fraction_bits=bits, result_bits=min(bits, 23))
        for products, bits in itertools.product(_PRODUCTS, _FRACTION_BITS)
    )
    return _varied(like, list(models), (1,))


def _varied(
    like: Summation, models: Sequence[str | Accumulation], splits: Sequence[int]
) -> Iterator[Summation]:
    for model, interval, split in itertools.product(models, _INTERVALS, splits):
        yield replace(like, accumulation=model, promote_every=interval, split_k=split)


def fitting(candidates: Iterable[Summation], samples: Sequence[Sample]) -> list[Summation]:
    """Those that give every sample, without a promotion that makes no difference to them."""
    found = [each for each in candidates if all(sample.fits(each) for sample in samples)]
    return [s for s in found if not s.promote_every or replace(s, promote_every=None) not in found]


def declaration(summation: Summation, instead_of: Summation) -> dict[str, Any]:
    """The options that turn one into the other."""
    declared: dict[str, Any] = {"accumulation": read_accumulation(summation.accumulation)}
    for name in ("promote_every", "split_k", "split_k_tile"):
        if getattr(summation, name) != getattr(instead_of, name):
            declared[name] = getattr(summation, name)
    return declared
