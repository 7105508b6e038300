"""The codes that an output of a GEMM may have."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from bitparity.conformance.judging.judge import Comparison
from bitparity.conformance.ops.gemm.sums.epilogue import Allowed
from bitparity.reference.base.arrays import Array
from bitparity.reference.formats.table import Format


@dataclass(frozen=True, eq=False)
class Range:
    """Codes from `low` to `high`. NaN at the ends demands NaN."""

    format: Format
    low: Array
    middle: Array
    high: Array
    may_be_nan: Array

    @staticmethod
    def of(allowed: Allowed) -> "Range":
        low, middle, high = map(np.asarray, allowed.codes())
        return Range(
            allowed.format, low, middle, high, np.broadcast_to(allowed.may_be_nan, low.shape)
        )

    @staticmethod
    def of_tiles(tiles: Sequence[Sequence["Range"]]) -> "Range":
        parts = (np.block([[tile._arrays[n] for tile in row] for row in tiles]) for n in range(4))
        return Range(tiles[0][0].format, *parts)

    @property
    def _arrays(self) -> tuple[Array, ...]:
        return self.low, self.middle, self.high, self.may_be_nan

    def map(self, change: Callable[[Array], Array]) -> "Range":
        # A range of one code holds one array three times.
        changed = {key: change(array) for key, array in {id(a): a for a in self._arrays}.items()}
        return Range(self.format, *(changed[id(array)] for array in self._arrays))

    def with_part(self, where: tuple[Array, ...], part: "Range") -> "Range":
        arrays = [array.copy() for array in self._arrays]
        for array, new in zip(arrays, part._arrays, strict=True):
            array[where] = new
        return Range(self.format, *arrays)

    def at_least(self, other: "Range") -> "Range":
        return replace(self, low=other.low, middle=other.middle)

    def _values(self, codes: Array) -> Array:
        values = codes.view(np.dtype(self.format.dtype))
        with np.errstate(invalid="ignore"):
            return values if self.format.bits == 32 else values.astype(np.float32)

    @property
    def is_open(self) -> Array:
        return np.asarray(self._values(self.low) < self._values(self.high))

    def refuses(self, codes: Array, spread: Callable[[Array], Array] = np.asarray) -> Array:
        """`spread` takes the range to the shape of `codes`.

        The sign of a zero is free: it depends on whether a zero bias is added.
        """
        got, low = self._values(codes), self._values(self.low)
        fits = spread(low) <= got
        fits &= got <= spread(self._values(self.high))
        if (takes_nan := np.isnan(low) | self.may_be_nan).any():
            fits |= np.isnan(got) & spread(takes_nan)
        return np.asarray(~fits)

    def excess(self, codes: Array) -> Array:
        """0 where a code is allowed, else -1 if it is too low and 1 if it is anything else."""
        return np.where(self._values(codes) < self._values(self.low), -1, self.refuses(codes))

    def compared(self, output: str, codes: Array, spread: Callable[[Array], Array]) -> Comparison:
        whole, left_open = self.map(spread), int(np.count_nonzero(spread(self.is_open)))
        wrong, ends = self.refuses(codes, spread), (whole.low, whole.high)
        return Comparison(output, self.format, whole.middle, codes, wrong, left_open, ends)


Ranges = dict[str, Range]


def ranges_of(allowed: Mapping[str, Allowed]) -> Ranges:
    return {name: Range.of(each) for name, each in allowed.items()}
