"""Judging a large call by its distinct rows: a row that comes again has the same verdict."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from bitparity.conformance.core.comparison import Comparison
from bitparity.conformance.core.plan import Inputs
from bitparity.conformance.inputs.pools import runs_along_rows, take_bands, with_bands
from bitparity.reference.base.arrays import Array

if TYPE_CHECKING:
    from bitparity.conformance.core.contract import Contract

_WORTH_IT_ELEMENTS = 1 << 18


@dataclass(frozen=True, eq=False)
class Distinct:
    """Row i equals row `firsts[index[i]]`, which is the first of its kind."""

    firsts: Array
    index: Array

    @staticmethod
    def among(count: int, *arrays: tuple[Array, int]) -> "Distinct":
        """Each array comes with the axis along which it has `count` equal parts."""
        parts = [
            np.ascontiguousarray(np.moveaxis(array, axis, 0)).reshape(count, -1).view(np.uint8)
            for array, axis in arrays
            if array.size
        ]
        rows = np.hstack([np.zeros((count, 1), np.uint8), *parts])
        seen: dict[bytes, int] = {}
        each_row = rows.view(f"V{rows.shape[1]}").ravel().tolist()
        first_equal = np.fromiter(map(seen.setdefault, each_row, range(count)), np.intp, count)
        return Distinct(*np.unique(first_equal, return_inverse=True))

    @property
    def counts(self) -> Array:
        return np.bincount(self.index)


def compare_distinct(
    contract: "Contract", inputs: Inputs, actual: Mapping[str, Array]
) -> list[Comparison]:
    """As `contract.compare`. Bands of rows with the same inputs and outputs are judged once."""
    main = next(iter(inputs.values()))
    if main.ndim < 2 or main.size < _WORTH_IT_ELEMENTS:
        return contract.compare(inputs, actual)
    bands, ragged = divmod(main.shape[-2], contract.reach.band)
    if contract.reach.in_order or ragged or bands < 2:
        return contract.compare(inputs, actual)
    one_band = contract.storage(with_bands(inputs, bands, np.zeros(1, np.intp)))
    axes = {
        name: axis
        for name, codes in actual.items()
        for axis, (whole, part) in enumerate(zip(codes.shape, one_band[name].shape, strict=True))
        if whole != part
    }
    distinct = Distinct.among(
        bands,
        *((array, -2) for array in inputs.values() if runs_along_rows(array, main, bands)),
        *((actual[name], axis) for name, axis in axes.items()),
    )
    if 2 * len(distinct.firsts) > bands:
        return contract.compare(inputs, actual)
    kept = {name: take_bands(actual[name], at, bands, distinct.firsts) for name, at in axes.items()}
    comparisons = contract.compare_repeated(
        with_bands(inputs, bands, distinct.firsts),
        {**actual, **kept},
        distinct.counts.repeat(contract.reach.band)[:, None],
    )
    return [
        _for_every_band(each, axes[each.output], distinct) if each.output in axes else each
        for each in comparisons
    ]


def _for_every_band(comparison: Comparison, axis: int, distinct: Distinct) -> Comparison:
    """The count of open elements is scaled, since only their number is known."""
    spread: dict[int, Array] = {}
    ends = comparison.ends or ()
    for array in (comparison.expected, comparison.actual, comparison.wrong, *ends):
        if id(array) not in spread:
            spread[id(array)] = take_bands(array, axis, len(distinct.firsts), distinct.index)
    return replace(
        comparison,
        expected=spread[id(comparison.expected)],
        actual=spread[id(comparison.actual)],
        wrong=spread[id(comparison.wrong)],
        ends=(spread[id(ends[0])], spread[id(ends[1])]) if ends else None,
        open=math.ceil(comparison.open * len(distinct.index) / len(distinct.firsts)),
    )
