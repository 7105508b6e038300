"""Hard values for the floating tensors of an example.

A *limit* is a constant of the function at which it clamps or by which it scales, such as 448. In a
block whose amax is a limit times a power of two, the scale is exact, and so are the ties.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from bitparity.conformance.core.plan import limits, narrow
from bitparity.reference.base.arrays import Array, DType, Shape, bits_of

# Squares of such values, and sums of those, stay among float32's normal numbers.
_MOST_EXPONENT = 50
_SMALLEST_BLOCK = 16

# From [rows, columns], the function's limits and the tensor's dtype, to values.
Fill = Callable[[Generator, Shape, Sequence[float], DType], Array]


class Kind(NamedTuple):
    check: str
    fill: Fill
    # It goes into one tensor at a time, beside others that change it exactly or not at all.
    is_alone: bool = False
    # It shows only where sums are short, since the range of a long one is wide.
    needs_short_sums: bool = False


def _signs(generator: Generator, shape: Shape) -> Array:
    return np.asarray(generator.integers(0, 2, shape) * 2.0 - 1)


def _by_row(generator: Generator, shape: Shape, choices: Sequence[float] | Array) -> Array:
    """Each choice as often as the others."""
    return np.resize(generator.permutation(np.asarray(choices)), (shape[0], 1))


def _nudged(generator: Generator, x: Array, dtype: DType) -> Array:
    """A quarter of the magnitudes move to a neighbouring value of the dtype."""
    own = narrow(x, dtype)
    steps = generator.choice([-1, 1, 0, 0, 0, 0, 0, 0], x.shape) * (own != 0)
    moved = (bits_of(own) + steps).astype(bits_of(own).dtype).view(dtype).astype(np.float64)
    return np.where(np.isfinite(moved), moved, x)


@cache
def _tie_points(limit: float) -> Array:
    """Every float format of up to 8 bits has its midpoints among the numbers of 5 bits."""
    top = int(np.log2(limit))
    floats = np.outer(2.0 ** np.arange(top - 22, top - 3), np.arange(16, 32)).ravel()
    halves = np.resize(np.arange(0.5, min(limit, 256), 0.5), len(floats))
    points = np.concatenate([floats, halves])
    return np.asarray(points[points < limit])


def _ties(generator: Generator, shape: Shape, among: Sequence[float], dtype: DType) -> Array:
    limit = among[0]
    x = _nudged(generator, generator.choice(_tie_points(limit), shape), dtype).clip(0, limit)
    x[:, generator.integers(min(_SMALLEST_BLOCK, shape[1])) :: _SMALLEST_BLOCK] = limit
    steps = _by_row(generator, shape, [1, 1, 1, 2**-3, 2**-7]) if shape[0] > 4 else 1
    return np.asarray(x * steps * _signs(generator, shape))


def _at_limits(generator: Generator, shape: Shape, among: Sequence[float], dtype: DType) -> Array:
    near = np.outer(among, [1, 1, 1, 0.5, 0.97, 1.04, 1.07, 1.15, 2, 16, 100]).ravel()
    x = _nudged(generator, generator.choice(near, shape), dtype) * _signs(generator, shape)
    return np.where(generator.random(shape) < 0.5, x, generator.standard_normal(shape))


def _scaled(*exponents: int) -> Fill:
    def fill(generator: Generator, shape: Shape, among: Sequence[float], dtype: DType) -> Array:
        smallest, _, largest = limits(dtype)
        factors = np.clip(2.0 ** np.array(exponents), 4 * smallest, largest / 8)
        return generator.standard_normal(shape) * _by_row(generator, shape, factors)

    return fill


def _few_bits(generator: Generator, shape: Shape, among: Sequence[float], dtype: DType) -> Array:
    """Equal values, and sums and products that lie on the ties of 16-bit formats."""
    bits = _by_row(generator, shape, [1, 2, 4, 9, 12]).astype(int)
    mantissas, exponents = np.frexp(generator.standard_normal(shape))
    return np.asarray(np.ldexp(np.rint(np.ldexp(mantissas, bits)), exponents - bits))


def _one_sign(generator: Generator, shape: Shape, among: Sequence[float], dtype: DType) -> Array:
    magnitudes = np.abs(generator.standard_normal(shape)) + 0.25
    return np.asarray(magnitudes * _by_row(generator, shape, [-1, 1, -16, 16]))


def _offset(generator: Generator, shape: Shape, among: Sequence[float], dtype: DType) -> Array:
    """A variance that is taken as a difference of two means loses its digits here."""
    offsets = np.clip([16, -128, 512, -2048], -limits(dtype)[2] / 2, limits(dtype)[2] / 2)
    return np.asarray(generator.standard_normal(shape) + _by_row(generator, shape, offsets))


def with_peaks(generator: Generator, x: Array, times: float = 1.7) -> Array:
    """Each row's amax stands alone, so a reduction that skips any part of a long row shows."""
    places = generator.integers(0, x.shape[1], len(x))
    places[:2] = [x.shape[1] - 1, 0][: len(x)]
    x[np.arange(len(x)), places] = np.abs(x).max(axis=1) * times * _signs(generator, (len(x),))
    return x


def _outliers(generator: Generator, shape: Shape, among: Sequence[float], dtype: DType) -> Array:
    return with_peaks(generator, generator.standard_normal(shape), 100)


def _zero_blocks(generator: Generator, shape: Shape, among: Sequence[float], dtype: DType) -> Array:
    x = generator.standard_normal(shape)
    runs = np.arange(shape[1]) // _by_row(generator, shape, [256, 128, 32, 1, shape[1]])
    return np.asarray(
        np.where(runs % 2 == 0, np.copysign(0, _by_row(generator, shape, [1, 1, -1])), x)
    )


def _zeros(generator: Generator, shape: Shape, among: Sequence[float], dtype: DType) -> Array:
    return np.zeros(shape)


def _sprinkled(*special: float) -> Fill:
    def fill(generator: Generator, shape: Shape, among: Sequence[float], dtype: DType) -> Array:
        x, rows = generator.standard_normal(shape), np.arange(0, shape[0], 2)
        x[rows, generator.integers(0, shape[1], len(rows))] = np.resize(special, len(rows))
        return x

    return fill


KINDS = {
    "ties after scaling": Kind("boundaries", _ties, is_alone=True),
    "values at and past the limits": Kind("boundaries", _at_limits),
    "few bits": Kind("boundaries", _few_bits),
    "one sign": Kind("boundaries", _one_sign),
    "a large common offset": Kind("boundaries", _offset, needs_short_sums=True),
    "outliers": Kind("boundaries", _outliers),
    "values up to 100": Kind("boundaries", _scaled(2, 3, 4, 5)),
    "large values": Kind("boundaries", _scaled(7, 10, 14)),
    "huge values": Kind("boundaries", _scaled(20, 30, _MOST_EXPONENT - 10)),
    "zero blocks": Kind("tiny", _zero_blocks),
    "all zeros": Kind("tiny", _zeros),
    "small values": Kind("tiny", _scaled(-6, -9, -11, -14)),
    "tiny values": Kind("tiny", _scaled(-18, -22, -27, -33, -40, -_MOST_EXPONENT)),
    "NaN": Kind("nonfinite", _sprinkled(np.nan)),
    "infinities": Kind("nonfinite", _sprinkled(np.inf, -np.inf)),
}


def every_value(dtype: DType) -> Array:
    """Of an 8- or 16-bit dtype, within the span of the hard values, in order of magnitude."""
    with np.errstate(invalid="ignore"):
        x = np.arange(1 << 8 * dtype.itemsize, dtype=f"u{dtype.itemsize}").view(dtype).astype(float)
    x = x[(np.abs(x) >= 2.0**-_MOST_EXPONENT) & (np.abs(x) <= 2.0 ** (_MOST_EXPONENT - 10))]
    return np.asarray(x[np.argsort(np.abs(x), kind="stable")])


def in_place_of(given: Array, values: Array) -> Array:
    """`values`, held to what the example shows: no negative number, or infinities that mask."""
    old = given.astype(np.float64)
    new = values.reshape(given.shape)
    is_unsigned = old.size and old.min() >= 0 and np.ptp(old) > 0
    new = np.abs(new) if is_unsigned else new
    return narrow(np.where(np.isfinite(old), new, old), given.dtype)


def varied(generator: Generator, given: Array) -> Array:
    """Other values for a gain, a scale or a buffer, of about the size of the example's.

    Whole numbers may be a mask or zero points, and powers of two may be all that a kernel takes.
    """
    old = given.astype(np.float64)
    finite = old[np.isfinite(old)]
    if not finite.any():
        return in_place_of(given, generator.standard_normal(old.shape))
    is_constant = np.ptp(finite) == 0
    if not is_constant and (finite == np.rint(finite)).all():
        return given
    is_exponent = given.dtype.name.startswith("float8_e8m0")
    if is_exponent or (not is_constant and (np.frexp(finite)[0] == 0.5).all()):
        return narrow(old * 2.0 ** generator.integers(-1, 2, old.shape), given.dtype)
    return narrow(old * generator.uniform(0.5, 1.5, old.shape), given.dtype)


def is_constant(array: Array) -> bool:
    return not array.size or bool((bits_of(array) == bits_of(array).flat[0]).all())
