"""The signed 16-point Hadamard transform that spreads outliers before quantising."""

import numpy as np

from bitparity.reference.base.arrays import FLOAT_DTYPES, Array, chunks
from bitparity.reference.base.errors import InputError
from bitparity.reference.recipes.record import Recipe

POINTS = 16


def transform_matrix(signs: int) -> Array:
    i, j = np.indices((POINTS, POINTS))
    return np.asarray((-1.0) ** (np.bitwise_count(i & j) + (signs >> i & 1)) / 4)


def transformed(x: Array, recipe: Recipe) -> Array:
    """Each run of 16 along the last axis times diag(signs) H / 4, if the recipe has signs.

    The sum is taken in float64 in the order of the elements, and rounded to float32 and then to
    bfloat16.
    """
    if recipe.hadamard_signs is None:
        return x
    if x.shape[-1] % POINTS:
        raise InputError(
            f"x has shape {x.shape}, but {recipe.name} transforms runs of {POINTS} along the last "
            f"axis; pad it to a multiple of {POINTS}."
        )
    matrix = transform_matrix(recipe.hadamard_signs)
    runs = x.reshape(-1, POINTS)
    result = np.empty(runs.shape, FLOAT_DTYPES["bfloat16"])
    with np.errstate(all="ignore"):
        for part in chunks(*runs.shape):
            wide = runs[part].astype(np.float64)
            total = np.zeros(wide.shape)
            for place, row in enumerate(matrix):
                total += wide[:, place, None] * row
            result[part] = total.astype(np.float32)
    return result.reshape(x.shape)


def with_exact_sums(x: Array) -> Array:
    """`x` without the bits that are 2**19 times smaller than the largest of their run.

    Every partial sum of the transform is then a float32, so the order of adding cannot matter.
    """
    with np.errstate(invalid="ignore"):
        runs = x.astype(np.float64).reshape(-1, POINTS)
        largest = np.where(np.isfinite(runs), np.abs(runs), 0).max(axis=1, keepdims=True)
        # The products are quarters, which must not fall below the smallest float32 either.
        step = 2.0 ** np.maximum(np.frexp(largest)[1] - 20, -147)
        return np.asarray((np.trunc(runs / step) * step).astype(x.dtype).reshape(x.shape))
