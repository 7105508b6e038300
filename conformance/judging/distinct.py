"""Finding the distinct rows of a large call: a row that comes again has the same verdict."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np

from bitparity.reference.base.arrays import Array, ceil_div, chunks, row_major

_SAMPLED_WORDS = 16


@dataclass(frozen=True, eq=False)
class Distinct:
    """Row i equals row `firsts[index[i]]`, which is the first of its kind."""

    firsts: Array
    index: Array

    @staticmethod
    def among(count: int, *arrays: tuple[Array, int]) -> "Distinct":
        """Each array comes with the axis along which it has `count` equal parts."""
        parts = [_in_rows(array, axis, count) for array, axis in arrays if array.size]
        # A few words of each row give a guess, which is far cheaper to test than rows are to hash.
        first_equal = _first_equal(count, [_sample_of(part) for part in parts])
        doubtful = np.flatnonzero(_unlike(parts, first_equal))
        rest = [part.take(doubtful, axis=1) for part in parts]
        first_equal[doubtful] = doubtful[_first_equal(len(doubtful), rest)]
        is_first = first_equal == np.arange(count)
        return Distinct(np.flatnonzero(is_first), is_first.cumsum()[first_equal] - 1)

    @property
    def counts(self) -> Array:
        return np.bincount(self.index)


def _in_rows(array: Array, axis: int, count: int) -> Array:
    """[whatever lies before the axis, row, word]."""
    rows = row_major(array).reshape(math.prod(array.shape[:axis]), count, -1)
    return rows.view(f"u{math.gcd(rows.shape[2] * rows.itemsize, 8)}")


def _sample_of(part: Array) -> Array:
    outer, _, inner = (ceil_div(length, _SAMPLED_WORDS) for length in part.shape)
    return part[::outer, :, ::inner]


def _unlike(parts: Sequence[Array], others: Array) -> Array:
    """Whether each row differs from its one of `others`."""
    unlike = np.zeros(len(others), bool)
    for part in parts:
        for slab in (part[some] for some in chunks(len(part), part[0].size)):
            for some in chunks(len(others), slab[:, 0].size):
                differences = slab[:, some] != slab.take(others[some], axis=1)
                if differences.any():
                    unlike[some] |= differences.any(axis=(0, 2))
    return unlike


def _first_equal(count: int, parts: Sequence[Array]) -> Array:
    if not (count and parts):
        return np.zeros(count, np.intp)
    rows = [row_major(p.swapaxes(0, 1)).reshape(count, -1).view(np.uint8) for p in parts]
    width = sum(each.shape[1] for each in rows)
    # A few rows at a time, so that those which come again take no memory.
    joined = (np.hstack([each[some] for each in rows]) for some in chunks(count, width))
    each_row = chain.from_iterable(some.view(f"V{width}").ravel().tolist() for some in joined)
    seen: dict[bytes, int] = {}
    return np.fromiter(map(seen.setdefault, each_row, range(count)), np.intp, count)
