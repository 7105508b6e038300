// What a fused kernel does to a value before it scales it.
#pragma once

#include "../common/activations.cuh"
#include "../common/encode.cuh"

template <class F>
BITPARITY_INLINE float rounded_to(float x) {
  if constexpr (same<F, FP32>) return x;
  // In the high half of a pair, a bfloat16 is already a float32.
  else if constexpr (same<F, BF16>) {
    return __uint_as_float(encode_pair<F, Rounding::nearest_even, false>(0.0f, x));
  } else return decode<F>(encode<F, Rounding::nearest_even, false>(x));
}

// The types that a factor and the result pass through, and which side of the result's rounding
// amax and the column sums see.
template <class Factor, class ResultType, bool kAmaxAfter, bool kSumAfter>
struct Roundings {
  using Result = ResultType;
  static BITPARITY_INLINE float factor(float x) { return rounded_to<Factor>(x); }
  static BITPARITY_INLINE float result(float x) { return rounded_to<Result>(x); }
  static BITPARITY_INLINE float for_amax(float x) { return kAmaxAfter ? result(x) : x; }
  static BITPARITY_INLINE float for_sum(float x) { return kSumAfter ? result(x) : x; }
};

template <bool kZeroCentred>
BITPARITY_INLINE float gain_of(float gamma) {
  return kZeroCentred ? __fadd_rn(gamma, 1.0f) : gamma;
}

struct Unchanged {
  static BITPARITY_INLINE float of(float x) { return x; }
};

template <Math kMath>
struct Gelu {
  static BITPARITY_INLINE float of(float x) { return gelu<kMath>(x); }
};

template <Math kMath>
struct GeluSlope {
  static BITPARITY_INLINE float of(float x) { return dgelu<kMath>(x); }
};

enum class Limit { none, before_activation, after_activation };

// silu(gate) * (up + offset), with the sigmoid of alpha * gate. The limit caps the gate from above
// and up from both sides. The numbers are float32 bits: as constants, the usual ones cost nothing.
template <Math kMath, Limit kLimit, uint32 kLimitBits, uint32 kAlphaBits, uint32 kOffsetBits>
struct Swiglu {
  static BITPARITY_INLINE float factor(float gate) {
    if (kLimit == Limit::before_activation) gate = fminf(gate, limit());
    constexpr uint32 kOne = 0x3F800000;
    const float argument = kAlphaBits == kOne ? gate : __fmul_rn(gate, __uint_as_float(kAlphaBits));
    const float activated = __fmul_rn(gate, sigmoid<kMath>(argument));
    return kLimit == Limit::after_activation ? fminf(activated, limit()) : activated;
  }

  static BITPARITY_INLINE float multiplier(float up) {
    if (kLimit != Limit::none) up = fmaxf(fminf(up, limit()), -limit());
    constexpr uint32 kMinusZero = 0x80000000;
    return kOffsetBits == kMinusZero ? up : __fadd_rn(up, __uint_as_float(kOffsetBits));
  }

 private:
  static BITPARITY_INLINE float limit() { return __uint_as_float(kLimitBits); }
};
