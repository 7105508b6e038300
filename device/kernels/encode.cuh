// Values to codes: the chip's instruction where it has one, integer arithmetic elsewhere.
#pragma once

#include "formats.cuh"

enum class Rounding {
  nearest_even, ties_away, ties_toward_zero, toward_zero, up, down, stochastic
};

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

template <class F>
BITPARITY_INLINE uint32 with_sign(const F& f, uint32 magnitude, bool negative) {
  const bool drops_sign = f.specials == Specials::fnuz && magnitude == 0;
  return magnitude | (negative && !drops_sign ? f.sign_bit : 0);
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
    return with_sign(f, magnitude, negative);
  }
}

// A narrow float's code, ties to even, for formats that a chip may have no instruction for.
// Adding a power of two whose last place is the target's step makes the adder do the rounding.
template <class F, bool kSaturate>
BITPARITY_INLINE uint32 encode_by_addition(float x) {
  constexpr int kDropped = 23 - F::mantissa;
  const float v = fminf(fabsf(x), decode_in_software(F{}, F::largest) * (kSaturate ? 1 : 2));
  const uint32 lowest = __float_as_uint(power_of_two(F::lowest_exponent));
  const uint32 binade = __float_as_uint(fmaxf(v, __uint_as_float(lowest))) & 0x7F800000u;
  const float sum = __fmaf_rn(__uint_as_float(binade), power_of_two(kDropped), v);
  uint32 magnitude = (__float_as_uint(sum) + ((binade - lowest) >> kDropped)) & 0xFFFF;
  if (!kSaturate) magnitude = min(magnitude, F::largest + 1);
  const uint32 code = with_sign(F{}, magnitude, __float_as_int(x) < 0);
  // NaN has overflowed, and unless that saturates, fnuz has one code for both.
  return (kSaturate || F::specials != Specials::fnuz) && is_nan(x) ? F::nan : code;
}

constexpr uint32 kTwoTo23Bits = 0x4B000000u;

// The saturated E2M1 code of |x|, ties to even, plus kTwoTo23Bits.
// As a function of the magnitude v, the unrounded code is min(2v, v + 2, v / 2 + 4, 7). Adding
// 2**23 rounds each line to an integer in one step. As integers, NaN and inf lose every `min`.
BITPARITY_INLINE uint32 biased_e2m1_magnitude(float x) {
  constexpr float kTwoTo23 = 8388608.0f;
  const float v = fabsf(x);
  const uint32 below_2 = __float_as_uint(__fmaf_rn(v, 2.0f, kTwoTo23));
  const uint32 below_4 = __float_as_uint(__fadd_rn(v, kTwoTo23 + 2));
  const uint32 below_6 = __float_as_uint(__fmaf_rn(v, 0.5f, kTwoTo23 + 4));
  return min(min(below_2, below_4), min(below_6, kTwoTo23Bits + 7));
}

#if BITPARITY_HAS_FP8
// The FP8 instructions always saturate, so overflow is put back by hand.
template <class F, bool kSaturate>
BITPARITY_INLINE uint32 fp8_pair(float low, float high) {
  const uint32 pair = same<F, E4M3> ? cvt_to_e4m3x2(low, high) : cvt_to_e5m2x2(low, high);
  if (kSaturate) return pair;
  const auto overflows = [](float x) {
    return same<F, E4M3> ? fabsf(x) > 464.0f : fabsf(x) >= 61440.0f;
  };
  return pair + overflows(low) + (overflows(high) << 8);
}
#endif

// Two codes side by side, each as wide as F::Code.
template <class F, Rounding kRounding, bool kSaturate, class Real>
BITPARITY_INLINE Unsigned<2 * sizeof(typename F::Code)> encode_pair(
    Real low, Real high, uint32 low_dither = 0, uint32 high_dither = 0) {
  using Code = typename F::Code;
  constexpr bool kNearest = same<Real, float> && kRounding == Rounding::nearest_even;
  constexpr bool kByAddition =
      same<F, E2M3> || same<F, E3M2> || same<F, E4M3Fnuz> || same<F, E5M2Fnuz>;
  const auto side_by_side = [](uint32 first, uint32 second) {
    return Code(first) | Unsigned<2 * sizeof(Code)>(Code(second)) << 8 * sizeof(Code);
  };
  if constexpr (same<F, FP32> && same<Real, float>) {
    return side_by_side(__float_as_uint(low), __float_as_uint(high));
  }
#if BITPARITY_HAS_16_BIT_PAIRS
  else if constexpr (kNearest && !kSaturate && same<F, FP16>) return cvt_to_fp16x2(low, high);
  else if constexpr (kNearest && !kSaturate && same<F, BF16>) return cvt_to_bf16x2(low, high);
#endif
#if BITPARITY_HAS_FP8
  else if constexpr (kNearest && (same<F, E4M3> || same<F, E5M2>)) {
    return fp8_pair<F, kSaturate>(low, high);
  }
#endif
#if BITPARITY_HAS_MX
  else if constexpr (kNearest && same<F, E2M3>) return cvt_to_e2m3x2(low, high);
  else if constexpr (kNearest && same<F, E3M2>) return cvt_to_e3m2x2(low, high);
  else if constexpr (kNearest && same<F, E2M1>) {
    const uint32 pair = cvt_to_e2m1x2(low, high);
    return side_by_side(pair & 15, pair >> 4);
  } else if constexpr (same<F, E8M0> && same<Real, float> && kSaturate &&
                       (kRounding == Rounding::up || kRounding == Rounding::toward_zero)) {
    return kRounding == Rounding::up ? cvt_up_to_e8m0x2(fabsf(low), fabsf(high))
                                     : cvt_down_to_e8m0x2(fabsf(low), fabsf(high));
  }
#endif
  else if constexpr (kNearest && same<F, E2M1>) {
    const auto code = [](float x) {
      return (biased_e2m1_magnitude(x) & 7) | (is_nan(x) ? 0 : __float_as_uint(x) >> 31 << 3);
    };
    return side_by_side(code(low), code(high));
  } else if constexpr (kNearest && kByAddition) {
    return side_by_side(encode_by_addition<F, kSaturate>(low),
                        encode_by_addition<F, kSaturate>(high));
  } else if constexpr (kNearest && F::kind == Kind::integer) {
    const auto code = [](float x) {
      const int steps = __float2int_rn(__fmul_rn(x, power_of_two(F::mantissa)));
      return uint32(min(max(steps, -int(F::sign_bit)), int(F::largest)));
    };
    return side_by_side(code(low), code(high));
  } else {
    return side_by_side(encode_in_software(F{}, kRounding, kSaturate, unpack(low), low_dither),
                        encode_in_software(F{}, kRounding, kSaturate, unpack(high), high_dither));
  }
}

template <class F, Rounding kRounding, bool kSaturate, class Real>
BITPARITY_INLINE typename F::Code encode(Real x, uint32 dither = 0) {
  return typename F::Code(encode_pair<F, kRounding, kSaturate>(x, Real(0), dither));
}

// Eight saturated E2M1 codes, ties to even, the first in the lowest nibble.
// A NaN must be positive, as the result of GPU arithmetic always is.
BITPARITY_INLINE uint32 encode_e2m1_nibbles(const float* x) {
  uint32 word = 0;
#if BITPARITY_HAS_MX
#pragma unroll
  for (int i = 0; i < 4; ++i) word |= cvt_to_e2m1x2(x[2 * i], x[2 * i + 1]) << 8 * i;
  return word;
#else
#pragma unroll
  for (int i = 7; i >= 0; --i) {
    word = __funnelshift_l(__float_as_uint(x[i]), word, 1) * 8 + biased_e2m1_magnitude(x[i]);
  }
  return word - kTwoTo23Bits * 0x11111111u;
#endif
}
