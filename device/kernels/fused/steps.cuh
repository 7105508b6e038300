// What a fused kernel does to a value before it scales it.
#pragma once

#include "../common/activations.cuh"
#include "../common/encode.cuh"

template <class F>
BITPARITY_INLINE float rounded_to(float x) {
  if constexpr (same<F, FP32>) return x;
  else return decode<F>(encode<F, Rounding::nearest_even, false>(x));
}

// The types that a factor and the result pass through, and which side of the result's rounding
// amax and the column sums see.
template <class Factor, class Result, bool kAmaxAfter, bool kSumAfter>
struct Roundings {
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
