"""The range of a GEMM whose left operand is itself only known to lie in a range.

The bound is that of `bounds/sums.py`. Zero weights cost no time, so that a layer of production
size can be judged in full if its weights are sparse.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from bitparity.reference.base.arrays import Array, DType, bits_of, chunks
from bitparity.reference.bounds.intervals import LARGEST, ROUNDOFF, Interval, error_of
from bitparity.reference.bounds.sums import chain_error, lowest_bit
from bitparity.reference.formats.casts import decode, encode
from bitparity.reference.formats.table import get_format
from bitparity.reference.gemm.accumulations import Accumulation
from bitparity.reference.moe.table import Scaling

E4M3 = get_format("e4m3fn")

# A division of 2 ulp and a reciprocal, in a scale and again in each quotient.
_QUOTIENT_ERROR = error_of(5)
# A term meets two scales, their product, and the routing weight if that is folded in.
_SCALING_ROUNDINGS = 4
_SMALLEST_NORMAL = 2.0**-126
# As the inverse of a quantum, it makes no sum exact.
_UNKNOWN = 2.0**400
_SPARSE_SHARE = 1 / 8
_ELEMENTS_AT_ONCE = 1 << 20


@dataclass(frozen=True, eq=False)
class Rows:
    """A left operand [pairs, K]. Its `values` are `codes` of `dtype` times `scales`."""

    values: Interval
    codes: Interval
    scales: Interval
    dtype: DType

    @staticmethod
    def unquantized(values: Interval, dtype: DType) -> "Rows":
        return Rows(values, values, Interval.of(1.0), dtype)

    @staticmethod
    def quantized(values: Interval, scaling: Scaling, given: Array | None) -> "Rows":
        """As saturated E4M3, under the `given` scale or else under amax / 448."""
        scales = _amax_scales(values, scaling) if given is None else Interval.of(given)
        quotients = (values / scales).within(_QUOTIENT_ERROR).rounded()
        codes = quotients.map(
            lambda end: decode(encode(end, E4M3, overflow="saturate"), E4M3).astype(np.float64)
        )
        decoded = codes * scales
        if given is None:
            # Under a scale that is itself uncertain, half a step is the tighter bound.
            step = 2.0 ** -(E4M3.mantissa_bits + 1)
            radius = step * (
                values.largest * (1 + 4 * _QUOTIENT_ERROR) + 2.0**E4M3.emin * scales.high
            )
            near = values.widened(radius)
            low, high = np.maximum(decoded.low, near.low), np.minimum(decoded.high, near.high)
            decoded = Interval(decoded.value, low, high)
        is_lost = ~np.isfinite(values.largest)
        return Rows(decoded.open_where(is_lost), codes, scales, np.dtype(E4M3.dtype))


@dataclass(frozen=True, eq=False)
class Matrices:
    """Each expert's [N, K] weights: values, or E4M3 `codes` under `scales` for equal cells."""

    codes: Array
    scales: Array | None = None

    def scales_at(self, expert: Array | int, rows: Array, columns: Array) -> Array:
        if self.scales is None:
            return np.ones(())
        scales = self.scales.reshape((*self.scales.shape, 1, 1)[:3])
        (_, height, width), (_, down, across) = self.codes.shape, scales.shape
        cells = rows // (height // down), columns // (width // across)
        return np.asarray(scales[(expert, *cells)], np.float64)

    def pieces(self, expert: int) -> Iterator[tuple[slice, Array | None, Array, Array]]:
        """Some rows, the columns of their terms unless that is all, and their codes and scales."""
        matrix = self.codes[expert]
        height, width = matrix.shape
        is_term = bits_of(matrix) != 0
        if np.count_nonzero(is_term) <= _SPARSE_SHARE * matrix.size:
            rows, columns = np.divmod(np.flatnonzero(is_term), width)
            turns = np.arange(len(rows)) - np.searchsorted(rows, rows)
            if (most := turns.max(initial=0) + 1) <= _SPARSE_SHARE * width:
                places, codes = np.zeros((height, most), np.intp), np.zeros((height, most))
                places[rows, turns], codes[rows, turns] = columns, matrix[rows, columns]
                scales = self.scales_at(expert, np.arange(height)[:, None], places)
                yield slice(height), places, codes, scales
                return
        for part in chunks(height, width, _ELEMENTS_AT_ONCE):
            scales = self.scales_at(expert, np.arange(height)[part, None], np.arange(width))
            yield part, None, Interval.of(matrix[part]).value, scales


@np.errstate(all="ignore")
def products(
    left: Rows, matrices: Matrices, experts: Array, model: Accumulation, chain: int | None
) -> Interval:
    """[pairs, N]: each row times the transposed matrix of its expert, in float32.

    `model` is the weakest that the kernel may sum by, in chains of at most `chain` products.
    """
    is_lost = ~np.isfinite(left.values.largest).all(axis=1, keepdims=True)
    factors = np.where(is_lost, 0, _left_factors(left))
    sums = np.zeros((len(factors), len(experts), matrices.codes.shape[1]))
    for expert in np.unique(experts).tolist():
        pairs = np.flatnonzero(experts == expert)
        own = factors[:, pairs]
        for rows, columns, codes, scales in matrices.pieces(expert):
            right = _right_factors(codes, scales, matrices.codes.dtype)
            if columns is None:
                sums[:, pairs, rows] = own @ right.swapaxes(1, 2)
            else:
                terms = zip(columns.T, np.moveaxis(right, 2, 0), strict=True)
                sums[:, pairs, rows] = sum(own[:, :, at] * each[:, None] for at, each in terms)
    value, middle, radius, size, count, inverse_quantum = sums

    share, bits = count * ROUNDOFF, 24
    if model.unit == "tensor_core":
        in_chains, bits = chain_error(model, count, chain, matrices.codes.shape[2])
        share = share + in_chains
    is_exact = (size * inverse_quantum < 2.0**bits) & (inverse_quantum * _SMALLEST_NORMAL <= 1)
    share = np.where(is_exact, 0, share)
    if matrices.scales is not None:
        # Operands that are scaled first are no longer multiples of one quantum.
        share += (count + _SCALING_ROUNDINGS) * ROUNDOFF
        if left.dtype != E4M3.dtype and (np.frexp(matrices.scales)[0] != 0.5).any():
            # Beside 16-bit activations, a scale and then a weight may be rounded to their type.
            share += float(ml_dtypes.finfo(left.dtype).eps)
    radius += np.expm1(share) * size + (share > 0) * count * _SMALLEST_NORMAL
    bound = Interval(value, middle - radius, middle + radius)
    return bound.open_where(is_lost | ~(size < LARGEST))


def _left_factors(left: Rows) -> Array:
    """For the sums of: values, middles, radii, sizes, terms and inverse quanta."""
    values, codes = left.values, left.codes
    middle, is_term = (values.low + values.high) / 2, values.largest > 0
    sizes = np.maximum(values.largest, is_term * _least_size(left.dtype) * left.scales.high)
    inverses = np.where(
        codes.low == codes.high, _inverse_quanta(codes.low, left.scales.low), _UNKNOWN
    )
    return np.stack([values.value, middle, values.high - middle, sizes, is_term, inverses])


def _right_factors(codes: Array, scales: Array, dtype: DType) -> Array:
    values, is_term = codes * scales, codes != 0
    sizes = np.maximum(np.abs(codes), is_term * _least_size(dtype)) * np.abs(scales)
    return np.stack(
        [values, values, np.abs(values), sizes, is_term, _inverse_quanta(codes, scales)]
    )


def _least_size(dtype: DType) -> float:
    """A tensor core aligns a subnormal as the smallest normal."""
    return float(ml_dtypes.finfo(dtype).smallest_normal)


def _inverse_quanta(codes: Array, scales: Array) -> Array:
    """A chain shares its scales, so the power of two below each may stand for it."""
    quanta = np.ldexp(lowest_bit(codes), np.frexp(scales)[1] - 1)
    return np.where(codes == 0, 0, np.minimum(1 / quanta, _UNKNOWN))


def _amax_scales(values: Interval, scaling: Scaling) -> Interval:
    pairs, width = values.value.shape
    block = scaling.block or width

    def scale(sizes: Array, floor: float) -> Array:
        amax = sizes.reshape(pairs, width // block, block).max(axis=2, initial=floor)
        return np.asarray(amax / E4M3.max_value)

    # Zeros have the code zero under any scale that is not itself zero.
    least = 1 / _UNKNOWN
    scales = Interval(
        scale(np.abs(values.value), least),
        scale(values.smallest, least),
        scale(values.largest, scaling.amax_floor),
    )
    return scales.within(_QUOTIENT_ERROR).map(lambda end: end.repeat(block, axis=1))
