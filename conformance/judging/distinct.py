"""Finding the distinct rows of a large call: a row that comes again has the same verdict."""

from dataclasses import dataclass
from itertools import chain

import numpy as np

from bitparity.reference.base.arrays import Array, chunks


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
        parts.append(np.zeros((count, 1), np.uint8))
        width = sum(part.shape[1] for part in parts)
        # A few rows at a time, so that those which come again take no memory.
        joined = (np.hstack([part[some] for part in parts]) for some in chunks(count, width))
        each_row = chain.from_iterable(rows.view(f"V{width}").ravel().tolist() for rows in joined)
        seen: dict[bytes, int] = {}
        first_equal = np.fromiter(map(seen.setdefault, each_row, range(count)), np.intp, count)
        return Distinct(*np.unique(first_equal, return_inverse=True))

    @property
    def counts(self) -> Array:
        return np.bincount(self.index)
