"""Finding the distinct rows of a large call: a row that comes again has the same verdict."""

from dataclasses import dataclass

import numpy as np

from bitparity.reference.base.arrays import Array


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


def take_bands(array: Array, axis: int, bands: int, picks: Array) -> Array:
    """These of the `bands` equal parts of an axis."""
    before, after = array.shape[:axis], array.shape[axis:][1:]
    taken = array.reshape(*before, bands, -1, *after).take(picks, axis=len(before))
    return taken.reshape(*before, -1, *after)
