"""Comparing codes: which are NaN, which differ, and in what order they stand."""

import numpy as np

from bitparity.reference.base.arrays import Array, bits_of, chunks
from bitparity.reference.formats.casts import decode, encode
from bitparity.reference.formats.table import Format


def codes_at(
    values: Array, format: Format, rounding: str = "nearest_even", overflow: str | None = None
) -> Array:
    """The codes of float64 values that pass through float32 first."""
    with np.errstate(all="ignore"):
        narrow = np.asarray(values, np.float32)
        if format.bits == 16 and rounding == "nearest_even" and overflow != "saturate":
            # Many times faster than `encode`, which tests hold equal to this conversion.
            return np.where(
                np.isnan(narrow), format.nan_code or 0, bits_of(narrow.astype(format.dtype))
            )
    return encode(narrow, format, rounding=rounding, overflow=overflow)


def differs(format: Format, expected: Array, actual: Array) -> Array:
    """Unequal codes, the sign of zero included. Any NaN equals any NaN."""
    unequal = np.asarray(expected != actual)
    if format.nan_code is not None and unequal.any() and (nan := is_nan(format, actual)).any():
        unequal &= ~(is_nan(format, expected) & nan)
    return unequal


def outside(format: Format, ends: tuple[Array, Array], actual: Array) -> Array:
    """Where `actual` is neither end of the interval, nor a code between them."""
    if ends[0] is ends[1]:
        return differs(format, ends[0], actual)
    places = list(chunks(actual.size))
    if len(places) > 1 and ends[0].shape == ends[1].shape == actual.shape:
        # Many times faster in parts that stay in the cache.
        low, high, got = (codes.reshape(-1) for codes in (*ends, actual))
        parts = [outside(format, (low[at], high[at]), got[at]) for at in places]
        return np.concatenate(parts).reshape(actual.shape)
    wrong = differs(format, ends[0], actual) & differs(format, ends[1], actual)
    if wrong.any():
        first, second, got = (rank_of(format, codes) for codes in (*ends, actual))
        between = (np.minimum(first, second) < got) & (got < np.maximum(first, second))
        wrong &= ~(between & is_code(format, actual) & ~is_nan(format, actual))
    return np.asarray(wrong)


def is_nan(format: Format, codes: Array) -> Array:
    if format.nan_code is None:
        return np.zeros(np.shape(codes), bool)
    if format.specials == "fnuz":
        return np.asarray(codes == format.nan_code, bool)
    magnitudes = codes & ((1 << (format.bits - format.signed)) - 1)
    return np.asarray(magnitudes > format.max_code + (format.specials == "ieee"))


def is_code(format: Format, codes: Array) -> Array:
    least, most = format.code_range
    if least == 0 and codes.dtype.kind == "u":
        return np.asarray(codes <= most)
    return np.asarray((codes >= least) & (codes <= most))


def values_of(format: Format, codes: Array) -> Array:
    """Like `decode`, for a kernel's output: a byte with stray bits reads as zero."""
    return decode(np.where(is_code(format, codes), codes, 0).astype(format.code_dtype), format)


def rank_of(format: Format, codes: Array) -> Array:
    """Integers in the order of the codes' values, with -0 just below +0."""
    if format.kind == "table":
        return np.asarray(np.argsort([code for code, _ in format.levels]).take(codes, mode="clip"))
    if format.kind == "float" and format.sign_bit == 1 << (8 * codes.itemsize - 1):
        # The same integers as below, without widening a large array to 64 bits.
        signed = codes.view(f"i{codes.itemsize}")
        return np.asarray(signed ^ ((signed >> (format.bits - 1)) & (format.sign_bit - 1)))
    wide = codes.astype(np.int64)
    return np.where(wide & format.sign_bit, format.sign_bit - 1 - wide, wide)
