"""Turning arguments into arrays, and walking large ones in pieces that stay in cache."""

from collections.abc import Iterator
from contextvars import ContextVar
from functools import cache
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike, NDArray

from bitparity.reference.base.errors import InputError

Array = NDArray[Any]
DType = np.dtype[Any]
Shape = tuple[int, ...]

FLOAT_DTYPES: dict[str, DType] = {
    "float32": np.dtype(np.float32),
    "float16": np.dtype(np.float16),
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
    "float64": np.dtype(np.float64),
}
CHUNK_ELEMENTS = 1 << 17
# Threads take turns at the GIL between NumPy's calls, so each of many needs longer chunks.
LEAST_CHUNK = ContextVar("LEAST_CHUNK", default=0)
_FAR_APART_BYTES, _LINES_AT_ONCE = 512, 16
_UNSIGNED = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}


def as_array(argument: str, value: ArrayLike) -> Array:
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(
            f"{argument} is a {type(value).__name__} that NumPy cannot read ({error}); "
            "pass a NumPy array, such as tensor.detach().float().cpu().numpy()."
        ) from None
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())


def as_floats(argument: str, value: ArrayLike) -> Array:
    array = as_array(argument, value)
    if array.dtype not in FLOAT_DTYPES.values():
        raise InputError(
            f"{argument} has dtype {array.dtype}; convert it to one of {', '.join(FLOAT_DTYPES)}."
        )
    return array


def as_integers(argument: str, value: ArrayLike, least: int, most: int, holder: str) -> Array:
    """An integer array whose values all lie in [least, most], the range of `holder`."""
    array = as_array(argument, value)
    if array.dtype.kind not in "iu":
        if array.size == 0:
            return array.astype(np.int64)
        raise InputError(f"{argument} has dtype {array.dtype}; pass integers ({holder}).")
    lowest, highest = _range_of(array.dtype)
    may_exceed = array.size and (lowest < least or highest > most)
    if may_exceed and (int(array.min()) < least or int(array.max()) > most):
        index = first_index((array < least) | (array > most))
        raise InputError(
            f"{subscript(argument, index)} is {array[index]}, out of range: "
            f"{holder} run from {least} to {most}, one to an element."
        )
    return array


@cache
def _range_of(dtype: DType) -> tuple[int, int]:
    return np.iinfo(dtype).min, np.iinfo(dtype).max


def bits_of(array: Array) -> Array:
    """The same memory as unsigned integers."""
    return array.view(_UNSIGNED[array.dtype.itemsize])


def row_major(array: Array) -> Array:
    """As `np.ascontiguousarray`, but several times faster for a large transposed array."""
    is_scattered = array.size >= CHUNK_ELEMENTS and array.strides[-1] >= _FAR_APART_BYTES
    if array.flags.c_contiguous or not is_scattered:
        return np.asarray(array, order="C")
    copy = np.empty(array.shape, array.dtype)
    # Only a few lines of the source fit in the cache at once, if they are a power of two apart.
    for part in chunks(array.shape[-1], elements=_LINES_AT_ONCE):
        copy[..., part] = array[..., part]
    return copy


def quieted(values: Array) -> Array:
    """With every NaN made quiet. Whatever may hold an input's own bits needs this before `np.fmax`
    or `np.fmin`, which drop a signalling NaN in their vector loops but not in their scalar ones."""
    with np.errstate(invalid="ignore"):
        return np.asarray(values * values.dtype.type(1))


def first_index(mask: Array) -> Shape:
    return tuple(int(i) for i in np.unravel_index(np.argmax(mask), mask.shape))


def subscript(name: str, index: Shape) -> str:
    return f"{name}{list(index)}" if index else name


def chunks(count: int, elements_each: int = 1, elements: int = CHUNK_ELEMENTS) -> Iterator[slice]:
    step = max(1, max(elements, LEAST_CHUNK.get()) // max(1, elements_each))
    return (slice(start, min(start + step, count)) for start in range(0, count, step))


def ceil_div(number: int, divisor: int) -> int:
    return -(-number // divisor)


def round_up(number: int, multiple: int) -> int:
    return ceil_div(number, multiple) * multiple
