"""Rounding to a format, and the way between values and their codes."""

import math
from functools import cache, reduce
from operator import itemgetter

import numpy as np
import torch
from torch import Tensor

from bitparity.conformance.tracing.ranges.arithmetic import truth
from bitparity.conformance.tracing.ranges.integers import (
    choices_of,
    combined,
    fits,
    held_in,
    moving,
)
from bitparity.conformance.tracing.ranges.range import Range, at_corners
from bitparity.reference.formats.casts import decode, encode
from bitparity.reference.formats.table import Format, get_format

HALVES = (torch.float16, torch.bfloat16)
_WIDE_FLOATS = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}
_SIGNED = {2: torch.int16, 4: torch.int32}
_LEAST_E8M0 = 2.0**-127


def cast(x: Range, dtype: torch.dtype) -> Range:
    """From floats. To 16 or 8 bits it goes through float32, as in torch."""
    if dtype == torch.float64:
        return x
    if dtype == torch.float32 or dtype in HALVES:
        return x.map(lambda end: end.float().to(dtype).double())
    if dtype == torch.bool:
        return truth(x)
    if not dtype.is_floating_point:
        return held_in(x.map(lambda end: end.trunc().add_(0.0)), dtype)
    format = get_format(dtype)
    if format.kind == "exponent":
        # torch rounds up whatever lies between the two least values.
        size = abs(x)
        is_between = (size.high > _LEAST_E8M0) & (size.high < 2 * _LEAST_E8M0)
        x = Range(size.value, size.low, size.high.masked_fill(is_between, 2 * _LEAST_E8M0))
    y = to_format(x, format, "nearest_even", _overflow_in_torch(dtype))
    if y.is_finite or format.kind == "exponent":
        return y
    # torch.compile saturates on a GPU, even where torch itself does not.
    return y.hull(to_format(x, format, "nearest_even", "saturate"))


@cache
def _overflow_in_torch(dtype: torch.dtype) -> str:
    """That differs between its releases."""
    saturates = torch.tensor(math.inf, device="cpu").to(dtype).float().isfinite()
    return "saturate" if saturates else "nonfinite"


def to_format(x: Range, format: Format, rounding: str, overflow: str | None) -> Range:
    """To the values of a format of at most 8 bits."""
    _, values = _tables(format, rounding, overflow, x.value.device)
    y = (abs(x) if format.kind == "exponent" else x).through(lambda end: _looked_up(values, end))
    return y if x.is_finite else y.open_where(x.is_open)


@cache
def _tables(
    format: Format, rounding: str, overflow: str | None, device: torch.device
) -> tuple[Tensor, Tensor]:
    """The code and the value for each bfloat16 pattern, and for the floats just beyond each."""
    members = (np.arange(1 << 17, dtype=np.uint32) << 15).view(np.float32)
    codes = encode(members, format, rounding=rounding, overflow=overflow)
    first, second = (
        torch.tensor(each, dtype=torch.float64, device=device)
        for each in (codes, decode(codes, format))
    )
    return first, second


def _looked_up(table: Tensor, x: Tensor) -> Tensor:
    bits = x.float().reshape(-1).view(torch.int32)
    index = (bits & 0x7FFF).add_(0x7FFF).bitwise_or_(bits).bitwise_right_shift_(15)
    return table.index_select(0, index.bitwise_and_(len(table) - 1)).view(x.shape)


def codes_of(x: Range, format: Format) -> Range:
    """For values of the format. A float's code is its bit pattern, without a sign."""
    sign = format.sign_bit
    if format.name in _WIDE_FLOATS:
        dtype = _WIDE_FLOATS[format.name]
        codes = x.map(lambda end: end.to(dtype).view(_SIGNED[dtype.itemsize]).double() % (2 * sign))
    else:
        table, _ = _tables(format, "nearest_even", None, x.value.device)
        codes = x.map(lambda end: _looked_up(table, end))

    def flipped(code: Tensor) -> Tensor:
        """Between codes and integers that rise with the values, in either direction."""
        return code.where((code >= 0) & (code < sign), sign - 1 - code) if sign else code

    def between_ends(rank: Range) -> Range:
        first, second = (Range.of(flipped(end)) for end in (rank.low, rank.high))
        return first.hull(second).open_where((rank.low < 0) & (rank.high >= 0))

    if x.is_point and x.is_finite:
        return codes
    ranks, held, is_nan = codes.map(flipped), getattr(torch, format.code_dtype.name), x.low.isnan()
    if not x.is_finite:
        # An IEEE format has many patterns for NaN.
        is_any = x.is_open | (is_nan & (format.specials == "ieee"))
        least, most = (
            x.constant(n).low for n in ((-sign, sign - 1) if sign else format.code_range)
        )
        ranks = Range(ranks.value.masked_fill(is_nan, math.nan), least, most).where(is_any, ranks)
    codes = combined(flipped, [ranks], held, between_ends)
    if x.is_finite or format.specials != "fn" or not sign:
        return codes
    # E4M3 has one of either sign.
    never = torch.zeros_like(x.low)
    flips = Range(never, never, is_nan.double())
    return combined(lambda code, flip: (code + flip * sign) % (2 * sign), [codes, flips], held)


def values_of(codes: Range, format: Format) -> Range:
    """From codes, which may be held in a signed type."""

    def decoded(end: Tensor) -> Tensor:
        patterns = end.nan_to_num().long()
        if format.name in _WIDE_FLOATS:
            dtype = _WIDE_FLOATS[format.name]
            return patterns.to(_SIGNED[dtype.itemsize]).view(dtype).double()
        return _values_table(format, end.device)[patterns % (1 << format.bits)]

    value = Range.of(decoded(codes.known_value))
    if codes.is_point:
        return value
    each = choices_of(codes)
    is_listed = ~each[0].isnan()
    candidates = (*each.where(is_listed, codes.low), codes.high)
    y = reduce(Range.hull, (Range.of(decoded(end)) for end in candidates))
    # Codes rise or fall with their values only while the sign stays.
    half = format.sign_bit or 1 << format.bits
    turns = (codes.low / half).floor() != (codes.high / half).floor()
    y = Range(value.value.masked_fill(codes.value.isnan(), math.nan), y.low, y.high)
    return y.open_where(turns & ~is_listed)


@cache
def _values_table(format: Format, device: torch.device) -> Tensor:
    """By bit pattern."""
    least, most = format.code_range
    codes = np.roll(np.arange(least, most + 1), least)
    return torch.tensor(decode(codes, format), dtype=torch.float64, device=device)


def wrapped(x: Range, dtype: torch.dtype) -> Range:
    """From one type of integer to another, which keeps the low bits."""
    if dtype == torch.bool:
        return truth(x)
    if fits(x, dtype):
        return x
    least, span = torch.iinfo(dtype).min, 2.0 ** (8 * dtype.itemsize)

    def wrap(end: Tensor) -> Tensor:
        return end - ((end - least) / span).floor_() * span

    def on_ranges(whole: Range) -> Range:
        y = whole.map(wrap)
        return y.open_where(y.high - y.low != whole.high - whole.low)

    return combined(wrap, [x], dtype, on_ranges)


def viewed(x: Range, source: torch.dtype, target: torch.dtype) -> Range:
    """The same bits in another dtype, where both have at most 32."""
    bits = codes_of(x, get_format(source)) if source.is_floating_point else x
    if source.itemsize != target.itemsize:
        unsigned = wrapped(bits, getattr(torch, f"uint{8 * source.itemsize}"))
        bits = _regrouped(unsigned, source.itemsize, target.itemsize)
    return (
        values_of(bits, get_format(target)) if target.is_floating_point else wrapped(bits, target)
    )


def _regrouped(x: Range, size: int, new_size: int) -> Range:
    """Little-endian words along the last axis, as words of another size."""
    unit = 256.0 ** min(size, new_size)
    if size < new_size:
        count = new_size // size
        places = ((..., slice(first, None, count)) for first in reversed(range(count)))
        parts = [moving(x, itemgetter(each)) for each in places]

        def joined(high: Range, low: Range) -> Range:
            return combined(
                lambda a, b: a * unit + b,
                [high, low],
                torch.int64,
                lambda a, b: a * a.constant(unit) + b,
            )

        return reduce(joined, parts)
    units = Range.of(x.value.new_tensor([unit**n for n in range(size // new_size)]))
    shifted = combined(
        _shifted,
        [moving(x, lambda end: end[..., None]), units],
        torch.int64,
        lambda a, b: at_corners(_shifted, a, b),
    )
    return moving(
        wrapped(shifted, getattr(torch, f"uint{8 * new_size}")), lambda end: end.flatten(-2)
    )


def _shifted(x: Tensor, place: Tensor) -> Tensor:
    return (x / place).floor_()
