"""The part of a large product that is checked."""

import math

import numpy as np

from bitparity.conformance.inputs.plan import fixed_generator
from bitparity.reference.arrays import Array

Patch = tuple[Array, Array]

# Every kernel's tiles are multiples of this.
TILE = 16
_SHORT = 4 * TILE


def patches(rows: int, columns: int, depth: int, products: int) -> list[Patch]:
    """The whole output if it takes at most so many products, or else patches of rows x columns.

    Between them the patches hold both edges of every tile, and at least one row and column from
    inside it.
    """
    if rows * columns * depth <= products:
        return [(np.arange(rows), np.arange(columns))]
    generator = fixed_generator()
    inner = max(int(TILE * math.sqrt(products / (rows * columns * depth))) - 2, 1)
    chosen = [generator.permutation(_telling(size, inner, generator)) for size in (rows, columns)]
    needed = -(-len(chosen[0]) * len(chosen[1]) * depth // products)
    count = max(1, min(needed, *(len(indices) // TILE for indices in chosen)))
    return [(np.sort(chosen[0][i::count]), np.sort(chosen[1][i::count])) for i in range(count)]


def _telling(size: int, inner: int, generator: np.random.Generator) -> Array:
    if size <= _SHORT:
        return np.arange(size)
    starts = np.arange(0, size, TILE)[:, None]
    inside = generator.permuted(starts + np.arange(1, TILE - 1), axis=1)[:, :inner]
    return np.unique(np.minimum(np.hstack([starts, inside, starts + TILE - 1]), size - 1))
