"""The operands that each instruction is given. They depend on its format and nothing else."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product

import numpy as np

from bitparity.conformance.core.plan import (
    both_signs,
    fixed_generator,
    limits,
    narrow,
    thinned,
    with_neighbours,
)
from bitparity.reference.base.arrays import Array, DType
from bitparity.reference.bounds.activations import TANH_ERRORS
from bitparity.reference.formats.casts import decode
from bitparity.reference.formats.table import Format, get_format

Operands = tuple[Array, Array, Array]

# How far below the large products a lone c lies: further than any adder is wide.
_FAR_BELOW = 60
_RANDOM_ROWS, _RANDOM_COLUMNS = 32, 16
_MOST_CODES, _SAMPLES = 256, 1 << 13


class Experiments:
    """For a matrix instruction of `depth` K, each gives a [M, K], b [N, K] and c [M, N]."""

    def __init__(self, format: Format, depth: int) -> None:
        assert format.dtype is not None
        self.format, self.depth = format, depth
        self.dtype: DType = format.dtype
        # Normal powers of two, whose products span up to 44 binades.
        self.top, self.bottom = min(format.emax, 10), max(format.emin, -12)
        self.generator = fixed_generator()

    def all(self) -> dict[str, Operands]:
        fractions = (1.25, 1.5, 1.75, -1.25, -1.5, -1.75)
        made = {
            "alignment": self._beside_a_cancelling_pair(range(2, self.depth), (1,)),
            "term_rounding": self._beside_a_cancelling_pair((2, 4), fractions),
            "accumulator": self._lone_accumulator(),
            "result_rounding": self._carries(),
            "subnormals": self._subnormals(),
            "gaussian": self._random(self._gaussian),
            "one_signed": self._random(lambda: np.abs(self._gaussian())),
            "wide": self._random(lambda: self._spread(self.bottom, self.top)),
            "tiny": self._tiny(),
            "specials": self._specials(),
        }
        return {
            name: (narrow(a, self.dtype), narrow(b, self.dtype), narrow(c, np.dtype(np.float32)))
            for name, (a, b, c) in made.items()
        }

    def _beside_a_cancelling_pair(
        self, places: range | tuple[int, ...], significands: tuple[float, ...]
    ) -> Operands:
        """The first two products cancel, so d is what a step leaves of one small product."""
        rows = list(product(places, range(self.bottom, self.top + 1), significands))
        a, b = np.zeros((len(rows), self.depth)), np.zeros((2, self.depth))
        for row, (place, exponent, significand) in zip(a, rows, strict=True):
            row[place] = significand * 2.0**exponent
        b[0], b[1] = 2.0**self.top, 2.0**self.bottom
        a[:, :2], b[:, :2] = (2.0**self.top, -(2.0**self.top)), 2.0**self.top
        return a, b, np.zeros((len(a), len(b)))

    def _lone_accumulator(self) -> Operands:
        """A tiny c survives a cancelling pair only if it is added afterwards."""
        a, b = np.zeros((2, 1, self.depth))
        a[0, :2], b[0, :2] = (1, -1), 1
        return a, b, np.full((1, 1), 2.0**-_FAR_BELOW)

    def _carries(self) -> Operands:
        """1.75^2 + (1 + a little) carries into two more bits than either term has."""
        little = [odd * 2.0**-bit for bit in range(3, 24) for odd in (1, 3, 5, 7)]
        a, b = np.zeros((len(little), self.depth)), np.zeros((2, self.depth))
        a[:, -1], b[:, -1] = 1.75, (1.75, -1.75)
        return a, b, np.outer(np.add(1, little), (1, -1))

    def _subnormals(self) -> Operands:
        """The first row has a subnormal operand, and the second a subnormal c."""
        a, b = np.zeros((2, self.depth)), np.full((1, self.depth), 2.0**self.top)
        a[0, 0] = 2.0 ** (self.format.emin - 1)
        return a, b, np.array([[0], [2.0**-127]])

    def _gaussian(self) -> Array:
        return self.generator.standard_normal((_RANDOM_ROWS, self.depth))

    def _spread(self, lowest: int, highest: int) -> Array:
        exponents = self.generator.integers(lowest, highest + 1, (_RANDOM_ROWS, self.depth))
        return np.ldexp(self._gaussian(), exponents)

    def _random(self, values: Callable[[], Array]) -> Operands:
        """c is zero, or up to 2^8 times smaller or larger than the sum of products."""
        a, b = values(), values()[:_RANDOM_COLUMNS]
        shape = (len(a), len(b))
        sizes = self.generator.standard_normal(shape) * (self.generator.random(shape) < 0.7)
        return a, b, np.ldexp(a @ b.T * sizes, self.generator.integers(-8, 9, shape))

    def _tiny(self) -> Operands:
        """Subnormal operands or, where the format reaches, products below float32's normals."""
        middle = max(self.format.emin, -70)
        return self._random(lambda: self._spread(middle - 4, middle + 2))

    def _specials(self) -> Operands:
        largest = limits(self.dtype)[2]
        beyond = np.inf if self.format.specials == "ieee" else largest
        values = (0.0, -0.0, 1.0, largest, -largest, beyond, -beyond, np.nan)
        pairs = np.array(list(product(values, repeat=2)))
        a, b = np.zeros((len(pairs), self.depth)), np.zeros((len(values), self.depth))
        a[:, :2], b[:, 0], b[:, 1] = pairs, values, 1
        starts = (0.0, -0.0, 1.0, np.inf, -np.inf, np.nan, 0.0)
        return a, b, np.resize(starts, (len(a), len(b)))


def conversion_inputs(format: str) -> Array:
    """Values, ties and their neighbours from zero to beyond the largest, infinity and NaN."""
    chosen = get_format(format)
    codes = np.arange(chosen.max_code)
    codes = np.union1d(thinned(codes, _MOST_CODES), [*codes[:8], *codes[-8:]])
    low, high = (decode(each, chosen).astype(np.float64) for each in (codes, codes + 1))
    beyond = high[-1] + (high[-1] - low[-1]) * np.array([0, 0.5, 1, 4])
    with np.errstate(over="ignore"):
        points = np.concatenate([[0], low, (low + high) / 2, beyond]).astype(np.float32)
    magnitudes = np.append(with_neighbours(points, 1), np.array([np.inf, np.nan], "f4"))
    return both_signs(magnitudes) if chosen.signed else magnitudes


@dataclass(frozen=True)
class Function:
    """Inputs have these binary exponents. An error is relative to `least_size` at the least."""

    exact: Callable[[Array], Array]
    exponents: range
    signed: bool
    least_size: float = 0.0
    allowed_ulps: float = np.inf
    allowed_error: float = np.inf


FUNCTIONS = {
    # Acceptance allows the correctly rounded result and its two neighbours.
    "rcp": Function(np.reciprocal, range(-100, 100), True, allowed_ulps=1.5),
    "sqrt": Function(np.sqrt, range(-100, 100), False),
    "rsqrt": Function(lambda x: 1 / np.sqrt(x), range(-100, 100), False),
    "ex2": Function(np.exp2, range(-12, 6), True),
    "lg2": Function(np.log2, range(-12, 12), False, least_size=1.0),
    "tanh": Function(np.tanh, range(-12, 4), True, allowed_error=TANH_ERRORS["approx"][1]),
}


def approximation_inputs(function: str) -> Array:
    generator, chosen = fixed_generator(), FUNCTIONS[function]
    x = np.ldexp(1 + generator.random(_SAMPLES), generator.choice(chosen.exponents, _SAMPLES))
    return np.asarray(x * generator.choice((1, -1 if chosen.signed else 1), _SAMPLES), np.float32)
