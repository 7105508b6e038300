// Any value to any format, in any rounding, by integer arithmetic alone. It is slow.
#pragma once

#include "rounding.cuh"

// A value as significand * 2**(exponent - 55), with the leading one at bit 55 unless it is zero.
struct Unpacked {
  uint64 significand;
  int exponent;
  bool negative, infinite, nan;
};

template <int kMantissa, int kExponent>
BITPARITY_INLINE Unpacked unpack_ieee(uint64 bits) {
  constexpr int kTop = (1 << kExponent) - 1;
  const int field = int(bits >> kMantissa) & kTop;
  const uint64 fraction = bits & ((1ull << kMantissa) - 1);
  Unpacked value{(fraction | uint64(field != 0) << kMantissa) << (55 - kMantissa),
                 max(field, 1) - kTop / 2, bool(bits >> (kMantissa + kExponent)),
                 field == kTop && !fraction, field == kTop && fraction};
  if (field == 0 && fraction) {
    const int leading_zeros = __clzll(value.significand) - 8;
    value.significand <<= leading_zeros;
    value.exponent -= leading_zeros;
  }
  return value;
}

BITPARITY_INLINE Unpacked unpack(float x) { return unpack_ieee<23, 8>(__float_as_uint(x)); }
BITPARITY_INLINE Unpacked unpack(double x) { return unpack_ieee<52, 11>(__double_as_longlong(x)); }

// What to add below the last kept bit, in 2**-32 of a step, so that truncating rounds.
BITPARITY_INLINE uint32 rounding_increment(Rounding rounding, bool odd, bool negative,
                                           uint32 dither) {
  constexpr uint32 kHalf = 0x80000000u, kAlmostOne = 0xFFFFFFFFu;
  switch (rounding) {
    case Rounding::nearest_even: return kHalf - 1 + odd;
    case Rounding::ties_away: return kHalf;
    case Rounding::ties_toward_zero: return kHalf - 1;
    case Rounding::up: return negative ? 0 : kAlmostOne;
    case Rounding::down: return negative ? kAlmostOne : 0;
    case Rounding::stochastic: return dither;
    default: return 0;
  }
}

// `dither` is a fraction of a step in 32 bits, whose lowest bit must be clear.
template <class F>
BITPARITY_INLINE uint32 encode_in_software(const F& f, Rounding rounding, bool saturate, Unpacked x,
                                           uint32 dither) {
  const bool is_integer = f.kind == Kind::integer;
  if (x.nan) return is_integer ? 0 : f.nan;
  const bool negative = x.negative && f.kind != Kind::exponent;

  // The exponent at which the target holds this value. Anything larger overflows all the same.
  const int exponent = min(x.exponent, f.highest_exponent + 2);
  const int held_at = is_integer ? 0 : max(exponent, f.lowest_exponent);
  const int shift = min(23 - f.mantissa + held_at - exponent, 63);
  uint64 steps = x.significand >> shift;  // 32 bits of fraction
  steps |= (steps << shift) != x.significand;
  steps += rounding_increment(rounding, steps >> 32 & 1, negative, dither);
  const uint32 kept = steps >> 32;

  if (is_integer) {
    return negative ? -min(kept, f.sign_bit) : min(kept, f.largest);
  } else {
    uint64 magnitude = kept ? (uint64(held_at - f.lowest_exponent) << f.mantissa) + kept : 0;
    if (f.kind == Kind::exponent && magnitude) magnitude -= 1;
    if (magnitude > f.largest || x.infinite) {
      const bool inward = rounding != Rounding::stochastic &&
                          rounding_increment(rounding, false, negative, 0) == 0;
      magnitude = f.largest + !(saturate || (inward && !x.infinite));
    }
    const bool drops_sign = f.specials == Specials::fnuz && magnitude == 0;
    return uint32(magnitude) | (negative && !drops_sign ? f.sign_bit : 0);
  }
}
