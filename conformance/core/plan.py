"""What an input generator is asked for, and the small tools that all of them use."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike

from bitparity.conformance.core.keeping import kept
from bitparity.conformance.core.settings import Profile
from bitparity.reference.base.arrays import Array, DType, Shape, bits_of, ceil_div, chunks, round_up

Inputs = dict[str, Array]
Labelled = Iterator[tuple[str, Array]]

# Checks of values use shapes that any kernel takes; only `shapes` tries awkward ones.
_PLAIN_SHAPE = (128, 256)
_PLAIN_EXPERTS = 2
# A larger array repeats this many draws. It is prime, so that no wrapped index meets its own value.
_MOST_DRAWS = (1 << 19) + 21


@dataclass(frozen=True, eq=False)
class Case:
    label: str
    inputs: Inputs
    # Plain random data, in which a mismatch owes nothing to where a crafted value was put.
    is_ordinary: bool = False
    # Its values need a shape that is not plain. A refusal of that is for `shapes` to report.
    is_narrow: bool = False
    # No order of summing rounds, so that a long sum is still judged to the bit.
    sums_exactly: bool = False
    # A declared shape, a production shape or a real tensor: to refuse it is an error.
    is_required: bool = False
    # A user's own values, for which no other input can stand in.
    is_real: bool = False

    @property
    def main(self) -> Array:
        """The input that has the shape of the whole problem."""
        return next(iter(self.inputs.values()))


@dataclass(frozen=True)
class Plan:
    """Rows and columns are multiples of `shape_multiple`, for both the contract and the kernel.

    `units` says the same of every dimension but the experts, and `limits` is the most that the
    kernel takes of each. A plan that is for no kernel has neither.
    """

    profile: Profile
    dtype: DType
    shape_multiple: tuple[int, int] = (1, 1)
    experts: bool = False
    nonfinite: bool = True
    units: Shape = ()
    limits: Shape = ()

    def plain_shape(self, elements: int = 1) -> Shape:
        """The smallest plain shape that holds `elements`."""
        row_step, columns = map(math.lcm, _PLAIN_SHAPE, self.shape_multiple)
        leading = (_PLAIN_EXPERTS,) if self.experts else ()
        rows = ceil_div(max(elements, 1), (columns * math.prod(leading)))
        return (*leading, round_up(rows, row_step), columns)

    def is_narrow(self, x: Array) -> bool:
        """Whether its rows end part of the way through those of a plain shape."""
        return bool(x.shape[-1] % self.plain_shape()[-1])

    def matrix_of(self, elements: Array) -> Array:
        """The elements in a plain shape, repeated to fill it."""
        return repeated(elements, self.plain_shape(elements.size))

    def per_expert(self, scale: ArrayLike, shape: Shape) -> Array:
        """A tensor-wide scale that differs between experts by powers of two, which keep ties."""
        steps = 2.0 ** (np.arange(math.prod(shape[:-2])) % 3).reshape(shape[:-2])
        return np.asarray(np.asarray(scale) * steps, np.float32)


def repeated(elements: Array, shape: Shape) -> Array:
    size = math.prod(shape)
    return np.tile(elements.reshape(-1), ceil_div(size, max(elements.size, 1)))[:size].reshape(
        shape
    )


def take_bands(array: Array, axis: int, bands: int, picks: Array) -> Array:
    """These of the `bands` equal parts of an axis."""
    before, after = array.shape[:axis], array.shape[axis:][1:]
    taken = array.reshape(*before, bands, -1, *after).take(picks, axis=len(before))
    return taken.reshape(*before, -1, *after)


def fixed_generator() -> np.random.Generator:
    """Fixed cases ignore the run's seed, so that a known kind of fault is found on every run."""
    return np.random.default_rng(0xB17)


@cache
def limits(dtype: DType) -> tuple[float, float, float]:
    """The smallest subnormal, the smallest normal and the largest finite value."""
    info = ml_dtypes.finfo(dtype)
    return float(info.smallest_subnormal), float(info.smallest_normal), float(info.max)


def narrow(values: ArrayLike, dtype: DType) -> Array:
    """The nearest values of `dtype`. Finite ones stay finite."""
    largest = limits(dtype)[2]
    with np.errstate(invalid="ignore"):
        wide = np.asarray(values, np.float64)
        if not (wide.min(initial=0) >= -largest and wide.max(initial=0) <= largest):
            wide = np.where(np.isinf(wide), wide, np.clip(wide, -largest, largest))
        return (_off_false_ties(wide) if dtype == ml_dtypes.bfloat16 else wide).astype(dtype)


def _off_false_ties(wide: Array) -> Array:
    """As float32 values that round to the same bfloat16.

    Before 0.7, ml_dtypes rounds float64 twice, and a seed must give the same inputs in any version.
    """
    single = wide.astype(np.float32)
    is_tie = (bits_of(single) & 0xFFFF == 0x8000) & np.isfinite(single)
    if is_tie.any():
        beyond = np.sign(np.abs(wide[is_tie]) - np.abs(single[is_tie]))
        single.view(np.int32)[is_tie] += beyond.astype(np.int32)
    return single


@kept
def ordinary_values(shape: Shape, dtype: DType) -> Array:
    """Gaussian values whose spread varies from row to row and along each row. Read-only."""
    return gaussian(shape, dtype)


def gaussian(shape: Shape, dtype: DType) -> Array:
    """The same, made anew."""
    generator = fixed_generator()
    if math.prod(shape) <= _MOST_DRAWS:
        x = generator.standard_normal(shape, np.float32)
    else:
        x = repeated(_draws(), shape)
    one = np.float32(1)
    x *= np.ldexp(one, generator.integers(-3, 4, (*shape[:-1], 1)))
    x *= np.repeat(np.ldexp(one, generator.integers(-2, 3, ceil_div(shape[-1], 16))), 16)[
        : shape[-1]
    ]
    return x.astype(dtype, copy=False)


@cache
def _draws() -> Array:
    return fixed_generator().standard_normal(_MOST_DRAWS, np.float32)


def with_neighbours(magnitudes: Array, ulps: int) -> Array:
    """Each finite magnitude and the `ulps` values of its dtype on either side of it."""
    top = int(bits_of(narrow(np.finfo(np.float64).max, magnitudes.dtype)))
    patterns = bits_of(magnitudes).astype(np.int64).reshape(-1, 1) + np.arange(-ulps, ulps + 1)
    kept: Array = np.clip(patterns, 0, top).astype(f"u{magnitudes.itemsize}")
    return kept.view(magnitudes.dtype).ravel()


def with_element(background: Array, position: int, value: float) -> Array:
    """A copy with `value` at one flat position."""
    x = background.copy()
    x.flat[position] = value
    return x


def both_signs(values: Array) -> Array:
    return np.stack([values, -values], axis=-1).ravel()


def thinned(rows: Array, most: int) -> Array:
    """At most `most` rows, spread evenly and keeping the first and the last."""
    return rows if len(rows) <= most else rows[np.linspace(0, len(rows) - 1, most).astype(int)]


def scrambled(x: Array, width: int) -> Array:
    """`width` bits per element that look random, but follow from the values and their places."""
    whole: Array = bits_of(x).astype(np.uint64, order="C").reshape(-1)
    for part in chunks(x.size):
        mixed = whole[part]
        mixed += np.arange(part.start, part.stop, dtype=np.uint64)
        for _ in range(2):
            mixed ^= mixed >> 29
            mixed *= np.uint64(0x9E3779B97F4A7C15)
        mixed >>= 64 - width
    return whole.reshape(x.shape)


def random_bits_like(x: Array, width: int | None) -> Inputs:
    """A stochastic contract's `random_bits`. A quarter are values at which the rounding turns."""
    if not width:
        return {}
    top, half = (1 << width) - 1, 1 << (width - 1)
    choice = scrambled(x, width + 4).astype(np.int64)
    turning = np.array([0, half - 1, half, top])[choice % 4]
    return {"random_bits": np.where(choice % 16 < 4, turning, choice >> 4).astype(np.int32)}
