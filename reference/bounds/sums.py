"""How far a GEMM's sums can be from exact when their order is unknown, and where they are exact.

Let W be the sum of the products' magnitudes, counting a subnormal as the smallest normal, where a
tensor core aligns it. Truncation never enlarges a partial sum, so no step's exponent exceeds W's.
Each of a chain's terms then loses under 2**-fraction_bits of W, each step's result under
2**-result_bits, and each float32 operation under 2**-24. If every product is a multiple of q and
W / q fits in the accumulator, nothing is lost in any order.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bitparity.reference.base.arrays import Array, ceil_div, quieted
from bitparity.reference.bounds.intervals import Interval
from bitparity.reference.formats.table import Format, get_format
from bitparity.reference.gemm.accumulations import Accumulation

_FLOAT32 = get_format("fp32")
_MANTISSA = (1 << 52) - 1
# A group is aligned by its two scales, and a subnormal E4M3 one is up to 8 times less than that.
_BITS_OF_SUBNORMAL_SCALES = 6


@dataclass(frozen=True, eq=False)
class Operand:
    """[rows, K] floats, each standing for value * scale + offset of its `block` along K."""

    values: Array
    block: int = 0
    scales: Array | None = None
    offsets: Array | None = None

    @property
    def emin(self) -> int:
        return get_format(self.values.dtype).emin

    @property
    def largest_scales(self) -> Array:
        if self.scales is None:
            return np.ones(len(self.values))
        sizes = np.abs(quieted(self.scales))
        return np.asarray(np.fmax.reduce(sizes, axis=1, initial=0), np.float64)

    @cached_property
    def terms(self) -> tuple[Array, Array]:
        """float64 values and sizes. Offsets follow as terms of their own: they may be summed so."""
        values = self.values.astype(np.float64)
        sizes = np.maximum(np.abs(values), 2.0**self.emin) * (values != 0)
        if self.scales is not None:
            scales = self._spread(self.scales)
            values, sizes = values * scales, sizes * np.abs(scales)
        if self.offsets is None:
            return values, sizes
        offsets = self._spread(self.offsets)
        return np.hstack([values, offsets]), np.hstack([sizes, np.abs(offsets)])

    def _spread(self, per_block: Array) -> Array:
        return np.repeat(per_block.astype(np.float64), self.block, axis=1)


@dataclass(frozen=True, eq=False)
class Held:
    """Partial sums are rounded to `bits`, in the range of `format`, up to `slices` times.

    By then they may have been multiplied by `factor`, and may include `addend`.
    """

    format: Format
    bits: int
    slices: int
    factor: Array
    addend: Array


def error_in(bound: Interval) -> Array:
    """How far a sum may be from exact: 0 where no order errs, and inf where one may overflow."""
    with np.errstate(invalid="ignore"):
        return np.where(bound.is_open, np.inf, np.fmax(bound.high - bound.value, 0))


def paired_terms(a: Operand, b: Operand) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    """The terms of both, those of `a` repeated to meet any offsets of `b`."""
    with np.errstate(invalid="ignore"):
        values, sizes = a.terms
        copies = 1 if b.offsets is None else 2
        return (np.tile(values, copies), np.tile(sizes, copies)), b.terms


def bound_sums(
    a: Operand,
    b: Operand,
    model: Accumulation,
    chain: int | None = None,
    held: Held | None = None,
    rescaled: Array | bool = False,
    operand_error: Array | float = 0.0,
) -> Interval:
    """For a @ b.T under `model`, in chains of at most `chain` products that are joined anyhow.

    Where `rescaled` holds, the operands may instead be scaled in float32 and summed in float32.
    `operand_error` is what the rounding of the operands adds.
    """
    (left, left_sizes), (right, right_sizes) = paired_terms(a, b)
    with np.errstate(all="ignore"):
        exact = left @ right.T
        size = left_sizes @ right_sizes.T
        count = ((left != 0).astype(np.float32) @ (right != 0).astype(np.float32).T).astype(float)
        quantum = _common_quantum(left, right)
        # What underflows before a block's scales is magnified by them.
        smallest = 2.0**_FLOAT32.emin * np.maximum(np.outer(a.largest_scales, b.largest_scales), 1)

        # Each product may be rounded and added, and each scale may round it once more.
        roundings = count * (1 + (a.scales is not None) + (b.scales is not None))
        share, bits = roundings * 2.0**-24, 24
        growth = np.exp(share)
        if model.unit == "tensor_core":
            in_chains, bits = chain_error(model, count, chain, left.shape[1])
            share = share + in_chains
            if model.sum_bits or {model.term_rounding, model.result_rounding} != {"toward_zero"}:
                growth = np.exp(share)
        error = growth * share * (size + count * smallest)
        is_exact = (size < quantum * 2.0**bits) & (quantum >= smallest)
        overflows = size >= 2.0**_FLOAT32.emax
        if held:
            lost, loses_nothing, too_large = _while_held(held, size, count, quantum)
            error += lost
            is_exact &= loses_nothing
            overflows |= too_large
        in_float32 = np.expm1((roundings + 2) * 2.0**-24) * (size + count * smallest) * rescaled
        error = np.where(
            np.isfinite(exact), np.maximum(np.where(is_exact, 0, error), in_float32), 0
        )
    # Summed apart, an offset turns an infinity into NaN.
    is_open = overflows & np.isfinite(exact)
    if b.offsets is not None:
        is_open |= np.isinf(left).any(axis=1, keepdims=True)
    error = np.where(is_open, np.inf, error + operand_error)
    return Interval.around(exact, error) if error.any() else Interval.of(exact)


def chain_error(
    model: Accumulation, count: Array, chain: int | None, depth: int
) -> tuple[Array, int]:
    """The share of W that a tensor core may lose of `count` products, and the bits it keeps."""
    products = np.minimum(count, chain or np.inf)
    steps = np.minimum(products, ceil_div(chain or depth, model.products))
    kept = model.fraction_bits - _BITS_OF_SUBNORMAL_SCALES * (model.group > 1)
    # Each step cuts c too, and any sums that it forms apart from c.
    cuts = products + steps * (1 + (model.interleave if model.sum_bits else 0))
    return cuts * 2.0**-kept + steps * 2.0**-model.result_bits, 1 + min(kept, model.result_bits)


def _common_quantum(left: Array, right: Array) -> Array:
    """At most the largest power of two that divides every product of each output."""
    inverses = [np.where(values == 0, 0, 1 / lowest_bit(values)) for values in (left, right)]
    # The first is tight for dense rows, and the second for a lone product.
    by_rows = np.outer(*(inverse.max(axis=1, initial=0) for inverse in inverses))
    return np.asarray(1 / np.minimum(by_rows, inverses[0] @ inverses[1].T))


def lowest_bit(values: Array) -> Array:
    magnitudes = np.abs(values)
    bits = magnitudes.view(np.int64)
    without_it = (bits & (bits - 1)).view(np.float64)
    return np.where(bits & _MANTISSA, magnitudes - without_it, magnitudes)


def _while_held(
    held: Held, size: Array, count: Array, quantum: Array
) -> tuple[Array, Array, Array]:
    """The further error, where there is none, and where a partial sum may overflow."""
    format, factor = held.format, np.where(held.factor == 0, 1, np.abs(held.factor))
    size = size + np.abs(held.addend) / factor
    # Each slice may be rounded alone, and again as it joins the rest.
    roundings = 2 * np.clip(count, 1, held.slices) - 1
    step = 2.0 ** (format.emin + 1 - held.bits) / np.minimum(factor, 1)
    lost = np.expm1(roundings * 2.0**-held.bits) * size + roundings * step
    fits = (size < quantum * 2.0**held.bits) & (quantum >= step) & (np.frexp(factor)[0] == 0.5)
    too_large = (size + lost) * np.maximum(factor, 1) > format.max_value
    return lost, (fits | (count == 0)) & (held.addend == 0), too_large
