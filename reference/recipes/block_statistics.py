"""The per-block values from which a recipe derives its scale."""

from collections.abc import Callable

import numpy as np

from bitparity.reference.base.arrays import Array, bits_of, chunks, quieted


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
