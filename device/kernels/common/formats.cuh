// Number formats as template parameters, and their values.
#pragma once

#include "instructions.cuh"

enum class Kind { floating, exponent, integer, table };
enum class Specials { ieee, fn, fnuz, none };

template <class A, class B> constexpr bool same = false;
template <class A> constexpr bool same<A, A> = true;

template <int kBytes> struct UnsignedOfSize;
template <> struct UnsignedOfSize<1> { using type = uint8; };
template <> struct UnsignedOfSize<2> { using type = uint16; };
template <> struct UnsignedOfSize<4> { using type = uint32; };
template <> struct UnsignedOfSize<8> { using type = uint64; };
template <int kBytes> using Unsigned = typename UnsignedOfSize<kBytes>::type;

__device__ constexpr uint32 magnitude_mask_of(int bits, bool is_signed) {
  return uint32((1ull << (bits - is_signed)) - 1);
}

__device__ constexpr uint32 largest_code_of(uint32 magnitude_mask, int mantissa,
                                            Specials specials) {
  return magnitude_mask - (specials == Specials::ieee ? 1u << mantissa : specials == Specials::fn);
}

__device__ constexpr int highest_exponent_of(Kind kind, int magnitude_bits, int mantissa, int bias,
                                             uint32 largest) {
  return kind == Kind::integer ? magnitude_bits - 1 - mantissa : int(largest >> mantissa) - bias;
}

// A table format derives from this, and adds the tables that declarations.py writes.
template <Kind kKind, int kBits, int kMantissa, int kBias, bool kSigned, Specials kSpecials>
struct Format {
  static constexpr Kind kind = kKind;
  static constexpr Specials specials = kSpecials;
  static constexpr int bits = kBits;
  static constexpr int mantissa = kMantissa;
  static constexpr int bias = kBias;
  static constexpr bool is_signed = kSigned;

  using Code = Unsigned<(kBits + 7) / 8>;
  static constexpr uint32 magnitude_mask = magnitude_mask_of(kBits, kSigned);
  static constexpr uint32 sign_bit = kSigned ? magnitude_mask + 1 : 0;
  static constexpr uint32 largest = largest_code_of(magnitude_mask, kMantissa, kSpecials);
  static constexpr uint32 nan = kSpecials == Specials::fnuz ? sign_bit : magnitude_mask;
  static constexpr int lowest_exponent = kKind == Kind::exponent ? -kBias : 1 - kBias;
  static constexpr int highest_exponent =
      highest_exponent_of(kKind, kBits - kSigned, kMantissa, kBias, largest);
};

using E4M3 = Format<Kind::floating, 8, 3, 7, true, Specials::fn>;
using E5M2 = Format<Kind::floating, 8, 2, 15, true, Specials::ieee>;
using E4M3Fnuz = Format<Kind::floating, 8, 3, 8, true, Specials::fnuz>;
using E5M2Fnuz = Format<Kind::floating, 8, 2, 16, true, Specials::fnuz>;
using E2M1 = Format<Kind::floating, 4, 1, 1, true, Specials::none>;
using E2M3 = Format<Kind::floating, 6, 3, 1, true, Specials::none>;
using E3M2 = Format<Kind::floating, 6, 2, 3, true, Specials::none>;
using E8M0 = Format<Kind::exponent, 8, 0, 127, false, Specials::fn>;
using BF16 = Format<Kind::floating, 16, 7, 127, true, Specials::ieee>;
using FP16 = Format<Kind::floating, 16, 10, 15, true, Specials::ieee>;
using FP32 = Format<Kind::floating, 32, 23, 127, true, Specials::ieee>;
struct FP64 {
  using Code = uint64;
};

// 2**exponent for exponents from -149 to 127.
BITPARITY_INLINE float power_of_two(int exponent) {
  return __uint_as_float(exponent >= -126 ? uint32(exponent + 127) << 23 : 1u << (exponent + 149));
}

// `f` is a `Format`, or has the same members with values known only at run time.
template <class F>
BITPARITY_INLINE float decode_in_software(const F& f, uint32 code) {
  if (f.kind == Kind::integer) {
    const uint32 aligned = code << (32 - f.bits);
    const int steps = f.is_signed ? int(aligned) >> (32 - f.bits) : aligned >> (32 - f.bits);
    return float(steps) * power_of_two(-f.mantissa);
  } else if (f.kind == Kind::exponent) {
    return code == f.nan ? quiet_nan() : power_of_two(int(code) - f.bias);
  } else {
    const uint32 magnitude = code & f.magnitude_mask;
    const uint32 sign = (code & f.sign_bit) << (32 - f.bits);
    if (f.specials == Specials::fnuz && code == f.nan) return quiet_nan();
    if (magnitude > f.largest) {
      const bool infinite = f.specials == Specials::ieee && magnitude == f.largest + 1;
      return infinite ? __uint_as_float(sign | 0x7F800000u) : quiet_nan();
    }
    // Read as a float32, the fields have the wrong bias; subnormals line up with subnormals.
    const float misbiased = __uint_as_float(sign | magnitude << (23 - f.mantissa));
    return __fmul_rn(misbiased, power_of_two(127 - f.bias));
  }
}

// The value of a code: a float, or a double for FP64.
template <class F>
BITPARITY_INLINE auto decode(typename F::Code code) {
  if constexpr (same<F, FP64>) return __longlong_as_double(int64(code));
  else if constexpr (same<F, FP32>) return __uint_as_float(code);
  else if constexpr (same<F, BF16>) return __uint_as_float(uint32(code) << 16);
#if BITPARITY_HAS_PTX
  else if constexpr (same<F, FP16>) return cvt_from_fp16(code);
#endif
#if BITPARITY_HAS_FP8
  else if constexpr (same<F, E4M3>) return cvt_from_fp16(cvt_from_e4m3x2(code));
  else if constexpr (same<F, E5M2>) return cvt_from_fp16(cvt_from_e5m2x2(code));
#endif
#if BITPARITY_HAS_MX
  else if constexpr (same<F, E2M1>) return cvt_from_fp16(cvt_from_e2m1x2(code));
  else if constexpr (same<F, E2M3>) return cvt_from_fp16(cvt_from_e2m3x2(code));
  else if constexpr (same<F, E3M2>) return cvt_from_fp16(cvt_from_e3m2x2(code));
#endif
  else if constexpr (F::kind == Kind::table) return F::value(code & F::largest);
  else return decode_in_software(F{}, code);
}

template <class F>
BITPARITY_INLINE float largest_value() {
  if constexpr (F::kind == Kind::table) return F::value(F::rising_code(F::largest));
  else return decode_in_software(F{}, F::largest);
}

// The bits of the power of two that sets F's step at x.
template <class F>
BITPARITY_INLINE uint32 binade_of(float x) {
  return __float_as_uint(fmaxf(fabsf(x), power_of_two(F::lowest_exponent))) & 0x7F800000u;
}
