"""Values to codes and back."""

from functools import cache

import numpy as np
from numpy.typing import ArrayLike

from bitparity.reference.base.arrays import Array, as_array, as_floats, as_integers, bits_of, chunks
from bitparity.reference.base.errors import InputError, one_of, whole_number
from bitparity.reference.formats.rounding import round_to_codes
from bitparity.reference.formats.table import OVERFLOWS, ROUNDINGS, Format, get_format

# With their indices, these fit a cache of 1 MB.
_LOOKUPS_AT_ONCE = 1 << 15


def encode(
    x: ArrayLike,
    format: object,
    *,
    rounding: str = "nearest_even",
    overflow: str | None = None,
    random_bits: ArrayLike | None = None,
    random_width: int | None = None,
) -> Array:
    """Round each element of `x` to `format`, once, and return its code.

    `overflow="saturate"` sends large values and infinities to the largest finite value, and
    "nonfinite" to infinity, or to NaN in a format without one. NaN into a format without one
    gives what PTX gives: the largest positive value, or 0 for integers. E8M0 ignores the sign,
    gives code 0 for zero, and sends "nearest_even" ties up, since its significand is always 1.

    Stochastic rounding adds `random_bits / 2**random_width` of a step to the magnitude and
    truncates. `random_width` defaults to the size of an unsigned `random_bits` dtype.
    """
    chosen = get_format(format)
    values = as_floats("x", x)
    rounding = rounding_rule(chosen, rounding)
    overflow = overflow_rule(chosen, overflow)
    dither = dither_from(random_bits, random_width, rounding, values.shape)
    flat = values.reshape(-1)
    codes = np.empty(flat.shape, chosen.code_dtype)
    for part in chunks(flat.size):
        part_dither = None if dither is None else dither[part]
        encode_chunk(flat[part], chosen, rounding, overflow, part_dither, codes[part])
    return codes.reshape(values.shape)


def decode(codes: ArrayLike, format: object) -> Array:
    """Return the float32 value of each code. Arrays of the format's dtype are read as codes."""
    chosen = get_format(format)
    checked = as_codes("codes", codes, chosen)
    if chosen.bits == 32:
        return checked.copy().view(np.float32)
    # A negative integer code counts from the end of the table, which is where it belongs.
    return np.asarray(_values_of_codes(chosen).take(checked))


def as_codes(argument: str, codes: ArrayLike, format: Format) -> Array:
    array = as_array(argument, codes)
    if format.dtype is not None and array.dtype == format.dtype:
        array = array.astype(format.code_dtype) if format.kind == "integer" else bits_of(array)
    array = as_integers(argument, array, *format.code_range, f"{format.name} codes")
    return array.astype(format.code_dtype, copy=False)


def rounding_rule(format: Format, rounding: object) -> str:
    if one_of("rounding", rounding, ROUNDINGS) == "stochastic" and format.kind == "table":
        raise InputError(
            f"rounding is 'stochastic', but {format.name} has no uniform steps; round to nearest."
        )
    return str(rounding)


def overflow_rule(format: Format, overflow: object) -> str:
    if overflow is None:
        return format.default_overflow
    if one_of("overflow", overflow, OVERFLOWS) == "nonfinite" and format.nan_code is None:
        raise InputError(
            f"overflow is 'nonfinite', but {format.name} has no infinity or NaN; use 'saturate'."
        )
    return str(overflow)


def dither_from(
    random_bits: ArrayLike | None, random_width: int | None, rounding: str, shape: tuple[int, ...]
) -> Array | None:
    """Random bits as flat fractions of a step, or None for a deterministic rounding."""
    if rounding != "stochastic":
        if random_bits is not None:
            raise InputError(
                f"random_bits is given, but rounding is {rounding!r}: use 'stochastic'."
            )
        return None
    if random_bits is None:
        raise InputError("rounding is 'stochastic'; pass random_bits, one integer per element.")
    bits = as_array("random_bits", random_bits)
    if random_width is None and bits.dtype.kind == "u" and bits.itemsize <= 4:
        random_width = 8 * bits.itemsize
    width = whole_number("random_width", random_width, 1, 32)
    bits = as_integers("random_bits", bits, 0, (1 << width) - 1, f"{width} random bits")
    try:
        return np.asarray(np.broadcast_to(bits, shape).reshape(-1) / 2.0**width)
    except ValueError:
        raise InputError(
            f"random_bits has shape {bits.shape}; give it x's shape {shape}."
        ) from None


def encode_chunk(
    x: Array,
    format: Format,
    rounding: str,
    overflow: str,
    dither: Array | None = None,
    out: Array | None = None,
) -> Array:
    """`encode` without its checks, for an array small enough to stay in cache."""
    out = np.empty(x.shape, format.code_dtype) if out is None else out
    if format.bits == 32 and x.dtype == np.float32 and overflow == "nonfinite":
        out[...] = np.where(np.isnan(x), np.uint32(format.nan_code or 0), bits_of(x))
        return out
    if dither is not None or x.dtype == np.float64 or not steps_are_bfloat16(format):
        with np.errstate(invalid="ignore"):
            out[...] = round_to_codes(x.astype(np.float64), format, rounding, overflow, dither)
        return out
    table = _codes_of_float32_classes(format, rounding, overflow)
    bits, codes = bits_of(x.astype(np.float32, copy=False)).reshape(-1), out.reshape(-1)
    for part in chunks(bits.size, elements=_LOOKUPS_AT_ONCE):
        index = bits[part] & np.uint32(0x7FFF)
        index += np.uint32(0x7FFF)
        index |= bits[part]
        index >>= np.uint32(15)
        # Every index is in range. Converting it here and skipping the check is the fastest lookup.
        table.take(index.astype(np.intp), out=codes[part], mode="clip")
    return out


def steps_are_bfloat16(format: Format) -> bool:
    """Whether every value of the format, and every midpoint between two, is a bfloat16."""
    if format.kind == "table":
        return False
    return format.bits - (format.signed or format.kind != "integer") <= 7


@cache
def _codes_of_float32_classes(format: Format, rounding: str, overflow: str) -> Array:
    """Entry 2h is the code of bfloat16 pattern h; 2h + 1 that of each float32 just beyond it."""
    members = (np.arange(1 << 17, dtype=np.uint32) << 15).view(np.float32)
    with np.errstate(invalid="ignore"):
        return round_to_codes(members.astype(np.float64), format, rounding, overflow)


@cache
def _values_of_codes(format: Format) -> Array:
    if format.kind == "table":
        return np.array([value for _, value in sorted(format.levels)], np.float32)
    codes = np.arange(1 << format.bits)
    if format.kind == "integer":
        signed = np.where(codes > format.max_code, codes - (1 << format.bits), codes)
        return np.asarray(np.ldexp(signed, -format.mantissa_bits), np.float32)
    magnitude_codes = codes & ~format.sign_bit
    exponent, mantissa = np.divmod(magnitude_codes, 1 << format.mantissa_bits)
    normal = (exponent > 0) | (format.kind == "exponent")
    significand = mantissa + (normal << format.mantissa_bits)
    values = np.ldexp(significand, exponent + ~normal - format.bias - format.mantissa_bits)
    values[magnitude_codes > format.max_code] = np.nan
    if format.specials == "ieee":
        values[magnitude_codes == format.max_code + 1] = np.inf
    values[codes != magnitude_codes] *= -1
    if format.specials == "fnuz":
        values[format.sign_bit] = np.nan
    return np.asarray(values, np.float32)
