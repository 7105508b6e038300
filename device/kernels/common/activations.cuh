// GELU, its derivative and SiLU in float32. GELU is the tanh form.
#pragma once

#include "instructions.cuh"

// `libm` is accurate to a few ulp. `approx` is the chip's one-instruction tanh.
enum class Math { libm, approx };

template <Math kMath>
BITPARITY_INLINE float hyperbolic_tangent(float x) {
  return kMath == Math::approx ? approximate_tanh(x) : tanhf(x);
}

template <Math kMath>
BITPARITY_INLINE float gelu_tanh(float x) {
  const float factor = __fmaf_rn(__fmul_rn(0.0356774081f, x), x, 0.797884561f);
  return hyperbolic_tangent<kMath>(__fmul_rn(x, factor));
}

template <Math kMath = Math::libm>
BITPARITY_INLINE float gelu(float x) {
  return __fmul_rn(x, __fmaf_rn(0.5f, gelu_tanh<kMath>(x), 0.5f));
}

template <Math kMath = Math::libm>
BITPARITY_INLINE float dgelu(float x) {
  const float t = gelu_tanh<kMath>(x);
  const float half_steepness = __fmaf_rn(__fmul_rn(0.0535161122f, x), x, 0.398942280f);
  const float slope = __fmul_rn(__fmaf_rn(-t, t, 1.0f), half_steepness);
  return __fmaf_rn(x, slope, __fmaf_rn(0.5f, t, 0.5f));
}

template <Math kMath = Math::libm>
BITPARITY_INLINE float sigmoid(float x) {
  return kMath == Math::approx
             ? __fmaf_rn(0.5f, approximate_tanh(__fmul_rn(0.5f, x)), 0.5f)
             // Within 1 ulp and exact at 1, at a fifth of the cost of a division.
             : approximate_reciprocal(__fadd_rn(1.0f, expf(-x)));
}

template <Math kMath = Math::libm>
BITPARITY_INLINE float silu(float x) {
  return __fmul_rn(x, sigmoid<kMath>(x));
}

// dGELU multiplies another value, so `activate` leaves it to its caller.
enum class Activation { identity, relu, gelu, silu, dgelu };

template <Math kMath = Math::libm>
BITPARITY_INLINE float activate(Activation activation, float x) {
  switch (activation) {
    case Activation::relu: return fmaxf(x, 0.0f);
    case Activation::gelu: return gelu<kMath>(x);
    case Activation::silu: return silu<kMath>(x);
    default: return x;
  }
}
