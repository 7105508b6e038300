"""Cutting an array into the blocks that share a scale, and the statistics of each block."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from bitparity.reference.base.arrays import (
    Array,
    Shape,
    bits_of,
    ceil_div,
    chunks,
    quieted,
    round_up,
    row_major,
)
from bitparity.reference.base.counting import counted
from bitparity.reference.base.errors import InputError
from bitparity.reference.recipes.record import Recipe


@dataclass(frozen=True)
class Blocking:
    """`cell` is one block's extent along each axis of an array of `shape`."""

    shape: Shape
    cell: Shape

    @staticmethod
    def of(recipe: Recipe, shape: Shape, argument: str = "x") -> "Blocking":
        rank, block = len(shape), recipe.block
        needed = 2 if isinstance(block, tuple) else max(-recipe.axis, recipe.axis + 1)
        if rank < needed:
            raise InputError(
                f"{argument} has shape {shape}, but {recipe.name} (block={block}, "
                f"axis={recipe.axis}) needs at least {counted(needed, 'dimension')}; reshape it."
            )
        cell = [1] * rank
        if isinstance(block, tuple):
            cell[-2:] = block
        elif block == "tensor":
            cell[-2:] = [max(size, 1) for size in shape[-2:]]
        else:
            cell[recipe.axis] = block if isinstance(block, int) else max(shape[recipe.axis], 1)
        for axis, (size, extent) in enumerate(zip(shape, cell, strict=True)):
            if size % extent and not recipe.ragged:
                raise InputError(
                    f"{argument} has shape {shape}: {size} along axis {axis} is no multiple of "
                    f"{recipe.name}'s block of {extent}; pad it to {round_up(size, extent)}, "
                    "or take the recipe with ragged=True."
                )
        return _kept(shape, tuple(cell))

    @cached_property
    def grid(self) -> Shape:
        """The shape of the scales."""
        return tuple(map(ceil_div, self.shape, self.cell))

    @cached_property
    def size(self) -> int:
        return math.prod(self.cell)

    @cached_property
    def _padded(self) -> Shape:
        return tuple(map(round_up, self.shape, self.cell))

    @cached_property
    def _along_rows(self) -> bool:
        return self.size == self.cell[-1]

    def split(self, array: Array) -> Array:
        """One row per block, in the scales' order. A ragged edge repeats its last element."""
        if self._padded != self.shape:
            widths = [(0, full - size) for full, size in zip(self._padded, self.shape, strict=True)]
            array = np.pad(array, widths, mode="edge")
        if self._along_rows:
            return array.reshape(math.prod(self.grid), self.size)
        rank = len(self.shape)
        tiled = array.reshape([n for pair in zip(self.grid, self.cell, strict=True) for n in pair])
        grid_first = tiled.transpose([*range(0, 2 * rank, 2), *range(1, 2 * rank, 2)])
        return _merged(grid_first, (math.prod(self.grid), self.size))

    def join(self, blocks: Array) -> Array:
        if self._along_rows and self._padded == self.shape:
            return np.ascontiguousarray(blocks.reshape(self.shape))
        rank = len(self.shape)
        order = [axis + half for axis in range(rank) for half in (0, rank)]
        padded = _merged(blocks.reshape(self.grid + self.cell).transpose(order), self._padded)
        return np.ascontiguousarray(padded[tuple(map(slice, self.shape))])

    def spread(self, per_block: Array) -> Array:
        """Each block's entry at every one of its elements."""
        return self.join(np.repeat(per_block.reshape(-1, 1), self.size, axis=1))

    def per_block(self, per_matrix: Array) -> Array:
        """A scalar as it is, or one value per matrix as a column with a row per block."""
        if per_matrix.ndim == 0:
            return per_matrix
        return np.broadcast_to(per_matrix[..., None, None], self.grid).reshape(-1, 1)


def _merged(array: Array, shape: Shape) -> Array:
    return row_major(array.squeeze()).reshape(shape)


# One call asks for the same blocking many times, and each keeps what it has worked out.
_kept = lru_cache(maxsize=1024)(Blocking)


def amax_of_rows(blocks: Array, nonfinite: str) -> Array:
    """A column of each row's largest magnitude, with NaN treated by the recipe's rule."""
    amax = np.empty((len(blocks), 1), blocks.dtype)
    for part in chunks(*blocks.shape):
        amax[part] = _amax_of_chunk(np.abs(blocks[part]), nonfinite)
    return amax


def _amax_of_chunk(magnitudes: Array, nonfinite: str) -> Array:
    amax = _largest_by_bits(magnitudes)
    if nonfinite.startswith("skip") and np.isnan(amax).any():
        is_nan = np.isnan(magnitudes)
        amax = _largest_by_bits(np.where(is_nan, 0, magnitudes))
        if nonfinite == "skip_unless_all":
            amax[is_nan.all(axis=1)] = np.nan
    return amax


def _largest_by_bits(magnitudes: Array) -> Array:
    # NumPy reduces short rows slowly, so fold neighbours instead. As integers, NaN is largest.
    rows, width = magnitudes.shape
    bits = bits_of(magnitudes).reshape(-1)
    while 0 < width <= 128 and width % 2 == 0:
        bits, width = np.maximum(bits[0::2], bits[1::2]), width // 2
    folded = bits.reshape(rows, width)
    largest = folded.copy() if width == 1 else folded.max(axis=1, keepdims=True, initial=0)
    return np.asarray(largest).view(magnitudes.dtype)


def _extreme(
    dropping: np.ufunc, propagating: np.ufunc, zero: float
) -> Callable[[Array, str], Array]:
    def reduce(blocks: Array, nonfinite: str) -> Array:
        chosen = dropping if nonfinite.startswith("skip") else propagating
        extreme = np.asarray(chosen.reduce(quieted(blocks), axis=1, keepdims=True))
        if (extreme == 0).any():
            # NumPy leaves the order of the two zeros open; here -0 is the lower.
            winners = (blocks == 0) & (np.signbit(blocks) == np.signbit(zero))
            extreme[(extreme == 0) & winners.any(axis=1, keepdims=True)] = zero
        return extreme

    return reduce


def _peak(blocks: Array, nonfinite: str) -> Array:
    magnitudes = np.abs(blocks)
    if nonfinite.startswith("skip"):
        magnitudes[np.isnan(magnitudes)] = 0
    return np.take_along_axis(blocks, magnitudes.argmax(axis=1, keepdims=True), axis=1)


STATISTICS: dict[str, Callable[[Array, str], Array]] = {
    "amax": amax_of_rows,
    "lowest": _extreme(np.fmin, np.minimum, -0.0),
    "highest": _extreme(np.fmax, np.maximum, 0.0),
    "peak": _peak,
}
