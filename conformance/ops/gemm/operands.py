"""The operands on which GEMMs go wrong, before a contract puts its scales around them."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import partial

import numpy as np

from bitparity.conformance.core.plan import Plan, repeated
from bitparity.reference.base.arrays import Array, Shape, ceil_div
from bitparity.reference.formats.casts import decode, encode
from bitparity.reference.formats.table import Format

Sizes = tuple[int, int, int]

# In ordinary operands, the rows at this interval are small integers under scales that are powers
# of two. Their sums are exact, so a shape is checked to the bit whatever the accumulator.
_EXACT_EVERY = 3
_PLAIN = (128, 128, 256)
_UNPOOLED_PRODUCTS, _UNPOOLED_ELEMENTS = 1 << 24, 1 << 20
_POOL_PRODUCTS, _POOL_SIDES = 1 << 22, (24, 128)
_POOL_BLOCKS = 4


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
    # The powers of two by which a's scales and b's move the outputs away from 1.
    shifts: tuple[int, int] = (0, 0)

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
            factors[::_EXACT_EVERY] = powers[::_EXACT_EVERY]
        return factors

    @property
    def exponent(self) -> int:
        """The power of two that brings the products' sums to about 1, times such factors."""
        size = math.sqrt(self.sizes[2]) * _spread(self.a) * _spread(self.b)
        return -round(math.log2(size)) - 2 if size else 0

    def addends(self, format: Format, *shape: int) -> Array:
        """A bias, or the like."""
        return nearest(np.ldexp(self.generator.standard_normal(shape), sum(self.shifts)), format)

    def pre_activations(self, format: Format, *shape: int) -> Array:
        """Beside exact scales, some lie far out on the activation's flat ends."""
        values = self.generator.standard_normal(shape)
        if self.varying is Factors.POWERS_OF_TWO:
            values[..., 3::8] *= 16
            values[..., 7::16] *= 4096
        return nearest(values, format)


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


def _top(format: Format) -> float:
    """The size of a large element: wide formats are not filled, so that nothing overflows."""
    return min(format.max_value, 448) if format.bits <= 8 else 16


def _noise(draft: Draft, which: int) -> Array:
    format, shape = draft.formats[which], draft.shapes[which]
    if format.kind == "integer":
        return draft.generator.integers(*format.code_range, shape, endpoint=True)
    return draft.generator.standard_normal(shape, np.float32) * np.float32(_top(format) / 4)


def around(matrices: Array, draft: Draft) -> Draft:
    """`a` is the expert's matrix, stretched over a narrow format. A float `b` is drawn from it."""
    with np.errstate(invalid="ignore"):
        x = matrices[draft.expert].astype(np.float64) if len(matrices) else _noise(draft, 0)
    amax = np.abs(x[np.isfinite(x)]).max(initial=0) or 1

    def stretched(values: Array, format: Format) -> Array:
        fitted = values * (format.max_value / amax) if format.bits <= 8 else values
        return np.nan_to_num(fitted) if format.nan_code is None else fitted

    b = _noise(draft, 1)
    if draft.formats[1].kind != "integer" and x.size:
        b = stretched(draft.generator.choice(x.ravel(), b.shape), draft.formats[1])
    return draft.holding(stretched(x, draft.formats[0]), b)


def ordinary(draft: Draft) -> Draft:
    a, b = _noise(draft, 0), _noise(draft, 1)
    for operand, format in zip((a, b), draft.formats, strict=True):
        if format.kind != "integer":
            exact = operand[::_EXACT_EVERY]
            step = 2.0 ** math.floor(math.log2(_top(format) / 4))
            exact[...] = draft.generator.integers(-2, 3, exact.shape) * step
    return draft.holding(a, b, Factors.ORDINARY)


def hard(nonfinite: bool, draft: Draft) -> Draft:
    """Ordinary operands, in which some rows are zero, subnormal, of one sign, lone, or hold NaN."""
    made = ordinary(draft)
    large = _one_signed(draft)
    made.a[6::8], made.b[6::8] = large.a[6::8], large.b[6::8]
    for which, (operand, format) in enumerate(zip((made.a, made.b), draft.formats, strict=True)):
        operand[1::8] = 0
        operand[2::8] = _top(format)
        operand[4::8, :-1] = 0
        if format.kind == "float" and format.emax < 100:
            operand[5::8] = _subnormal_values(draft, which)[5::8]
        if nonfinite and format.nan_code is not None:
            operand[7::24, -1] = np.nan
    return made


def exact_in(bits: int, draft: Draft) -> Draft:
    """Small integers, and so few on the left that their sums need fewer than `bits`.

    Each row spreads its own over all of K, from a start that differs from row to row.
    """
    rows, depth = draft.shapes[0]
    count = min(1 << bits - 5, depth)
    starts = np.linspace(1, 0, rows)[:, None] * (1 - count / max(depth, 1))
    places = np.ceil((np.arange(count) + starts) * depth / max(count, 1)).astype(np.intp)
    a = np.zeros((rows, depth))
    values = draft.generator.choice([-2, -1, 1, 2], places.shape)
    np.put_along_axis(a, places.clip(0, depth - 1), values, axis=1)
    return draft.holding(a, _integers(draft, 1, -3, 3), Factors.POWERS_OF_TWO)


def _integers(draft: Draft, which: int, least: int, most: int) -> Array:
    return draft.generator.integers(least, most, draft.shapes[which], endpoint=True)


def small_integers(varying: Factors, draft: Draft) -> Draft:
    return draft.holding(_integers(draft, 0, -2, 2), _integers(draft, 1, -3, 3), varying)


def shifted(shifts: tuple[int, int], draft: Draft) -> Draft:
    return replace(small_integers(Factors.POWERS_OF_TWO, draft), shifts=shifts)


def _one_hot(which: int, draft: Draft) -> Draft:
    """Each output is one element of the other operand, so a misplaced element shows by itself."""
    operands = [_noise(draft, 0), _noise(draft, 1)]
    rows, depth = draft.shapes[which]
    operands[which] = np.arange(rows)[:, None] % depth == np.arange(depth)
    return draft.holding(operands[0], operands[1], Factors.POWERS_OF_TWO)


def _lone_products(draft: Draft) -> Draft:
    """With nothing to sum, only the roundings around the scales are left."""
    rows, depth = draft.shapes[0]
    lone = draft.generator.integers(0, depth, (rows, 1)) == np.arange(depth)
    return draft.holding(_noise(draft, 0) * lone, _noise(draft, 1))


def _filling(bits: int, draft: Draft) -> Draft:
    """Integers whose sums need all of `bits`. In odd rows, the second half of K takes most back."""
    depth = draft.sizes[2]
    room = 4 * 0.75 * 2**bits / depth
    b_most = int(min(math.sqrt(room), draft.formats[1].max_value))
    a = _integers(draft, 0, 0, round(min(room / b_most, draft.formats[0].max_value, 2048)))
    a[1::2, depth // 2 :] *= -1
    return draft.holding(a, _integers(draft, 1, 0, b_most), Factors.EQUAL)


def _one_signed(draft: Draft) -> Draft:
    """Truncation has nothing to cancel against, and int8 sums pass 2**24."""
    a, b = (
        draft.generator.uniform(0.7, 1, shape) * _top(format)
        for shape, format in zip(draft.shapes, draft.formats, strict=True)
    )
    return draft.holding(a, b)


def gaussian(draft: Draft) -> Draft:
    return draft.holding(_noise(draft, 0), _noise(draft, 1), Factors.POWERS_OF_TWO)


def cancelling(draft: Draft) -> Draft:
    """Sums of zero, so that even a 16-bit output shows what the accumulator lost."""
    a = _noise(draft, 0)
    if draft.formats[0].kind == "integer":
        # The lowest integer has no negative.
        a = np.maximum(a, -draft.formats[0].max_value)
    else:
        a = a * 2.0 ** draft.generator.integers(-10, 1, a.shape)
    return replace(draft.holding(a, _noise(draft, 1), Factors.POWERS_OF_TWO), cancels=True)


def _zero_rows(draft: Draft) -> Draft:
    made = ordinary(draft)
    made.a[1::4], made.b[2::4] = 0, -0.0
    made.a[:, 32:160] = 0
    return made


def _all_zeros(draft: Draft) -> Draft:
    return draft.holding(np.zeros(draft.shapes[0]), np.zeros(draft.shapes[1]))


def _subnormal_values(draft: Draft, which: int) -> Array:
    """Sparse, since a subnormal takes up as much of an accumulator as the smallest normal."""
    own = draft.formats[which]
    most = min((1 << own.mantissa_bits) - 1, 7)
    tiny = _integers(draft, which, -most, most) * (_integers(draft, which, 0, 7) == 0)
    return np.asarray(tiny * 2.0 ** (own.emin - own.mantissa_bits))


def _subnormal(which: int, draft: Draft) -> Draft:
    # Products stay normal, which some CPUs need.
    lift = 2.0**100 if draft.formats[1 - which].emax > 100 else 1
    operands = [_subnormal_values(draft, which), _integers(draft, 1 - which, -3, 3) * lift]
    return draft.holding(operands[which], operands[1 - which], Factors.POWERS_OF_TWO)


def _nonfinite(value: float, draft: Draft) -> Draft:
    made = ordinary(draft)
    for operand, format in zip((made.a, made.b), draft.formats, strict=True):
        if format.specials == "ieee" or (math.isnan(value) and format.nan_code is not None):
            operand[[0, 5, 70, -1], [0, 131, 17, -1]] = value, value, -value, value
            operand[5, 200] = -value
    return made


def _every_pair(draft: Draft) -> Draft:
    """Every finite code of one operand times every one of the other, each product alone."""
    operands = []
    for format, shape in zip(draft.formats, draft.shapes, strict=True):
        values = decode(np.arange(format.code_range[0], format.code_range[1] + 1), format)
        operands.append(np.zeros(shape))
        operands[-1][:, 3] = repeated(values[np.isfinite(values)], shape[:1])
    return draft.holding(operands[0], operands[1], Factors.EQUAL)


def _every_value(draft: Draft) -> Draft:
    """Every finite 16-bit code of `a`, passed through by an identity."""
    format = draft.formats[0]
    values = decode(np.arange(1 << 16), format)
    a = repeated(values[np.isfinite(values)], draft.shapes[0])
    return draft.holding(a, np.eye(draft.sizes[1], draft.sizes[2]), Factors.EQUAL)


def fixed_cases(
    check: str, plan: Plan, formats: tuple[Format, Format]
) -> Iterator[tuple[str, Maker, Sizes]]:
    if check == "boundaries":
        long_rows = 32 if plan.profile.name == "quick" else 128
        yield "small integers", partial(small_integers, Factors.POWERS_OF_TWO), _PLAIN
        yield "an identity on the left", partial(_one_hot, 0), (256, 128, 256)
        yield "an identity on the right", partial(_one_hot, 1), (128, 256, 256)
        yield "one product in each sum", _lone_products, _PLAIN
        # float16 holds the first, Hopper's FP8 accumulator the second, and float32 the third.
        for bits in (11, 14, 24):
            yield f"integers whose sums fill {bits} bits", partial(_filling, bits), _PLAIN
        yield "large values of one sign", _one_signed, (long_rows, 128, 2048)
        yield "a long sum that cancels", cancelling, (long_rows, 128, 4096)
    elif check == "tiny":
        yield "zero rows and columns", _zero_rows, _PLAIN
        yield "all zeros", _all_zeros, _PLAIN
        for which, side in enumerate(("left", "right")):
            if formats[which].kind == "float":
                yield f"subnormals on the {side}", partial(_subnormal, which), _PLAIN
    elif check == "nonfinite":
        yield "NaN", partial(_nonfinite, math.nan), _PLAIN
        if any(format.specials == "ieee" for format in formats):
            yield "infinities", partial(_nonfinite, math.inf), _PLAIN
    elif formats[0].bits <= 8:
        yield "every pair of codes", _every_pair, (256, 256, 128)
    elif formats[0].bits == 16:
        yield "every value on the left", _every_value, (512, 128, 128)


def pool_side(sizes: Sizes) -> int:
    """How many distinct rows each operand of a product gets."""
    rows, columns, depth = sizes
    most = max(rows, columns)
    if math.prod(sizes) <= _UNPOOLED_PRODUCTS and most * depth <= _UNPOOLED_ELEMENTS:
        return most
    return int(np.clip(math.isqrt(_POOL_PRODUCTS // depth), *_POOL_SIDES))


def pool_of(
    count: int, side: int, block: int, generator: np.random.Generator
) -> tuple[int, Array | None]:
    """The rows to make, and which of them each of `count` rows is: None if they are all made.

    Each `block` of rows shares a scale, and so comes from one block of the pool.
    """
    if count <= side:
        return count, None
    if block == 1:
        return side, generator.integers(0, side, count)
    blocks = np.repeat(generator.integers(0, _POOL_BLOCKS, ceil_div(count, block)), block)[:count]
    within = generator.integers(0, min(side // 2, block), count)
    return _POOL_BLOCKS * block, blocks * block + within
