// Values to codes: the chip's instruction where it has one, and the shortest way round elsewhere.
#pragma once

#include "software_encode.cuh"

// A narrow float's code, ties to even, for formats that a chip may have no instruction for.
// Adding a power of two whose last place is the target's step makes the adder do the rounding.
// Only the lowest byte of the result counts.
template <class F, bool kSaturate>
BITPARITY_INLINE uint32 encode_by_addition(float x) {
  constexpr bool kFnuz = F::specials == Specials::fnuz;
  static_assert(kFnuz || kSaturate, "only fnuz has its overflow code next above the largest");
  constexpr int kDropped = 23 - F::mantissa;
  const float limit = kSaturate ? largest_value<F>() : power_of_two(F::highest_exponent + 1);
  const float v = fminf(fabsf(x), limit);
  const uint32 binade = binade_of<F>(v), lowest = binade_of<F>(0);
  const float sum = __fmaf_rn(__uint_as_float(binade), power_of_two(kDropped), v);
  const uint32 magnitude = __float_as_uint(sum) + ((binade - lowest) >> kDropped);
  // Neither test holds for NaN, which has become the limit.
  const bool negative = kFnuz ? x < -power_of_two(F::lowest_exponent - F::mantissa - 1)
                              : __float_as_int(x) <= int(0xFF800000u);
  if (kFnuz && kSaturate && is_nan(x)) return F::nan;
  return negative ? magnitude | F::sign_bit : magnitude;
}

// Buckets divide a table format's range evenly from the top down. Each says where to start
// bisecting, and brings the first threshold along, since a second load would wait for this one.
struct alignas(8) Bucket {
  uint32 first_level;
  float middle;
};

// The nearest level of a table format. NaN gives the highest.
template <class F>
BITPARITY_INLINE uint32 encode_by_search(float x) {
  const float depth = __saturatef(__fmaf_rn(x, -0.5f / largest_value<F>(), 0.5f));
  // The bits of a subnormal are a whole number of its steps.
  const Bucket bucket = F::bucket(__float_as_uint(__fmul_rn(depth, F::last_bucket * 0x1p-149f)));
  uint32 below = bucket.first_level + F::levels_in_reach / 2 * !(x <= bucket.middle);
#pragma unroll
  for (int step = F::levels_in_reach / 4; step; step /= 2) {
    below += step * !(x <= F::threshold(below + step - 1));
  }
  return F::rising_code(below);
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
  const auto side_by_side = [](uint32 first, uint32 second) -> Unsigned<2 * sizeof(Code)> {
    // Left to the compiler, each byte is masked first.
    if (sizeof(Code) == 1) return __byte_perm(first, second, 0x40);
    return Code(first) | Unsigned<2 * sizeof(Code)>(Code(second)) << 8 * sizeof(Code);
  };
  if constexpr (same<F, FP32> && same<Real, float>) {
    const auto code = [](float x) {
      const uint32 bits = __float_as_uint(x);
      return bits - (kSaturate && (bits & FP32::magnitude_mask) == FP32::largest + 1);
    };
    return side_by_side(code(low), code(high));
  } else if constexpr (F::kind == Kind::table) {
    return side_by_side(encode_by_search<F>(low), encode_by_search<F>(high));
  } else if constexpr (same<Real, float> && F::kind == Kind::integer && F::is_signed &&
                       (kNearest || kRounding == Rounding::toward_zero)) {
    const auto whole = [](float x) {
      const float steps = F::mantissa ? __fmul_rn(x, power_of_two(F::mantissa)) : x;
      return kNearest ? __float2int_rn(steps) : __float2int_rz(steps);
    };
#if BITPARITY_HAS_PTX
    if (F::bits == 8) return cvt_to_int8x2(whole(low), whole(high));
#endif
    const auto code = [&](float x) {
      return uint32(min(max(whole(x), -int(F::sign_bit)), int(F::largest)));
    };
    return side_by_side(code(low), code(high));
  } else if constexpr (same<Real, float> && !kNearest && has_normal_steps<F>) {
    return encode_pair<F, Rounding::nearest_even, kSaturate>(
        prerounded<F, kRounding>(low, low_dither), prerounded<F, kRounding>(high, high_dither));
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
  else if constexpr (same<F, E8M0> && same<Real, float> && kSaturate && kRounding == Rounding::up) {
    // Any bit of the mantissa carries into the exponent. The lowest code is the subnormal 2**-127.
    const auto code = [](float x) {
      const uint32 bits = __float_as_uint(fabsf(x));
      return is_nan(x) ? F::nan : bits <= 0x400000 ? 0 : min((bits + 0x7FFFFF) >> 23, F::largest);
    };
    return side_by_side(code(low), code(high));
  } else if constexpr (kNearest && same<F, E2M1>) {
    const auto code = [](float x) {
      return (biased_e2m1_magnitude(x) & 7) | (is_nan(x) ? 0 : __float_as_uint(x) >> 31 << 3);
    };
    return side_by_side(code(low), code(high));
  } else if constexpr (kNearest && kByAddition) {
    return side_by_side(encode_by_addition<F, kSaturate>(low),
                        encode_by_addition<F, kSaturate>(high));
  } else if constexpr (kNearest && F::kind == Kind::integer && !F::is_signed) {
    // Adding rounds too, and conversions to integer are slow. `fmaxf` takes NaN to zero.
    const auto code = [](float x) {
      const float held = fminf(fmaxf(x, 0.0f), largest_value<F>());
      return __float_as_uint(__fmaf_rn(held, power_of_two(F::mantissa), 0x1p23f));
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
