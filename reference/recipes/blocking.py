"""Cutting an array into the blocks that share a scale."""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from bitparity.reference.base.arrays import Array, Shape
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
                f"axis={recipe.axis}) needs at least {needed} dimension(s); reshape it."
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
                    f"{recipe.name}'s block of {extent}; pad it to {size + -size % extent}, "
                    "or take the recipe with ragged=True."
                )
        return _kept(shape, tuple(cell))

    @cached_property
    def grid(self) -> Shape:
        """The shape of the scales."""
        return tuple(-(-size // extent) for size, extent in zip(self.shape, self.cell, strict=True))

    @cached_property
    def size(self) -> int:
        return math.prod(self.cell)

    @cached_property
    def _padded(self) -> Shape:
        return tuple(count * extent for count, extent in zip(self.grid, self.cell, strict=True))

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
        return grid_first.reshape(math.prod(self.grid), self.size)

    def join(self, blocks: Array) -> Array:
        if self._along_rows and self._padded == self.shape:
            return np.ascontiguousarray(blocks.reshape(self.shape))
        rank = len(self.shape)
        order = [axis + half for axis in range(rank) for half in (0, rank)]
        padded = blocks.reshape(self.grid + self.cell).transpose(order).reshape(self._padded)
        return np.ascontiguousarray(padded[tuple(map(slice, self.shape))])

    def spread(self, per_block: Array) -> Array:
        """Each block's entry at every one of its elements."""
        return self.join(np.repeat(per_block.reshape(-1, 1), self.size, axis=1))

    def per_block(self, per_matrix: Array) -> Array:
        """A scalar as it is, or one value per matrix as a column with a row per block."""
        if per_matrix.ndim == 0:
            return per_matrix
        return np.broadcast_to(per_matrix[..., None, None], self.grid).reshape(-1, 1)


# One call asks for the same blocking many times, and each keeps what it has worked out.
_kept = lru_cache(maxsize=1024)(Blocking)
