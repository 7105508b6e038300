"""A GEMM's operands, before a contract puts its own scales and layouts around them."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from enum import Enum, auto

import numpy as np

from bitparity.reference.base.arrays import Array, Shape
from bitparity.reference.formats.casts import decode, encode
from bitparity.reference.formats.table import Format

Sizes = tuple[int, int, int]

# In ordinary operands, the rows at this interval are small integers under scales that are powers
# of two. Their sums are exact, so a shape is checked to the bit whatever the accumulator.
EXACT_EVERY = 3


class Factors(Enum):
    """How scales vary."""

    ANY = auto()
    ORDINARY = auto()
    POWERS_OF_TWO = auto()
    EQUAL = auto()


@dataclass(frozen=True, eq=False)
class Draft:
    """One product in the making: `a` [M, K] and `b` [N, K] are float32 values of `formats`."""

    formats: tuple[Format, Format]
    sizes: Sizes
    generator: np.random.Generator
    expert: int
    a: Array = field(default_factory=lambda: np.zeros((0, 0)))
    b: Array = field(default_factory=lambda: np.zeros((0, 0)))
    varying: Factors = Factors.ANY
    cancels: bool = False

    @property
    def shapes(self) -> tuple[Shape, Shape]:
        rows, columns, depth = self.sizes
        return (rows, depth), (columns, depth)

    def holding(self, a: Array, b: Array, varying: Factors = Factors.ANY) -> "Draft":
        a, b = (nearest(x, format) for x, format in zip((a, b), self.formats, strict=True))
        return replace(self, a=a, b=b, varying=varying)

    def factors(self, *shape: int) -> Array:
        """Scales from 1 to 4, for an array whose rows go with an operand's."""
        powers = 2.0 ** self.generator.integers(0, 2, shape)
        if self.varying is Factors.EQUAL:
            return np.ones(shape)
        if self.varying is Factors.POWERS_OF_TWO:
            return np.asarray(powers * 2.0 ** self.generator.integers(0, 2, shape))
        factors = np.asarray(powers * self.generator.uniform(1, 2, shape))
        if self.varying is Factors.ORDINARY and shape:
            factors[::EXACT_EVERY] = powers[::EXACT_EVERY]
        return factors

    @property
    def exponent(self) -> int:
        """The power of two that brings the products' sums to about 1, times such factors."""
        size = math.sqrt(self.sizes[2]) * _spread(self.a) * _spread(self.b)
        return -round(math.log2(size)) - 2 if size else 0

    def addends(self, format: Format, *shape: int) -> Array:
        """A bias, or the like."""
        return nearest(self.generator.standard_normal(shape), format)


Maker = Callable[[Draft], Draft]


def nearest(values: Array, format: Format) -> Array:
    """As float32. Finite values stay finite."""
    with np.errstate(all="ignore"):
        narrow = np.asarray(values, np.float32)
        if format.bits < 16:
            rounded = decode(encode(narrow, format, overflow="saturate"), format)
        else:
            rounded = narrow.clip(-format.max_value, format.max_value).astype(format.dtype)
    return np.where(np.isfinite(narrow), rounded.astype(np.float32), narrow)


def _spread(values: Array) -> float:
    finite = values[np.isfinite(values)].astype(np.float64)
    return math.sqrt(np.square(finite).sum() / max(finite.size, 1))
