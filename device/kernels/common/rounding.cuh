// Every rounding of a float32, by way of the one that the chips have: to nearest, ties to even.
#pragma once

#include "formats.cuh"

enum class Rounding {
  nearest_even, ties_away, ties_toward_zero, toward_zero, up, down, stochastic
};

// bfloat16 and E8M0 reach below float32's normal numbers, where steps have no reciprocal.
template <class F>
constexpr bool has_normal_steps =
    F::kind == Kind::integer || (F::kind == Kind::floating && F::lowest_exponent > -126);

// A tie has an even last bit, so setting that bit moves it and takes nothing else past one.
template <bool kAway>
BITPARITY_INLINE float off_the_tie(float x) {
  const bool has_neighbours = fabsf(x) < fabsf(__fmul_rn(x, 2.0f));
  return has_neighbours ? __uint_as_float((__float_as_uint(x) - !kAway) | 1) : x;
}

// `dither` is a fraction of one in 32 bits.
template <Rounding kRounding>
BITPARITY_INLINE float whole_number(float x, uint32 dither) {
  if (kRounding == Rounding::up) return ceilf(x);
  if (kRounding == Rounding::down) return floorf(x);
  const float whole = truncf(x);
  if (kRounding == Rounding::toward_zero) return whole;
  const uint32 fraction = __float2uint_rz(__fmul_rn(fabsf(__fsub_rn(x, whole)), 0x1p32f));
  return fraction > ~dither ? __fadd_rn(whole, copysignf(1.0f, x)) : whole;
}

// A value whose nearest code in F, ties to even, is the code that kRounding gives x.
template <class F, Rounding kRounding>
BITPARITY_INLINE float prerounded(float x, uint32 dither) {
  static_assert(has_normal_steps<F> && kRounding != Rounding::nearest_even);
  if constexpr (kRounding == Rounding::ties_away || kRounding == Rounding::ties_toward_zero) {
    return off_the_tie<kRounding == Rounding::ties_away>(x);
  } else if constexpr (F::kind == Kind::integer) {
    const float steps = __fmul_rn(x, power_of_two(F::mantissa));
    return __fmul_rn(whole_number<kRounding>(steps, dither), power_of_two(-F::mantissa));
  } else {
    // On a side that rounds toward zero, no finite value overflows.
    constexpr bool kStopsAbove = kRounding == Rounding::toward_zero || kRounding == Rounding::down;
    constexpr bool kStopsBelow = kRounding == Rounding::toward_zero || kRounding == Rounding::up;
    const float held = fminf(fmaxf(x, largest_value<F>() * (kStopsBelow ? -1 : -2)),
                             largest_value<F>() * (kStopsAbove ? 1 : 2));
    const uint32 binade = binade_of<F>(held);
    const float inverse_step = __uint_as_float(((254 + F::mantissa) << 23) - binade);
    const float steps = whole_number<kRounding>(__fmul_rn(held, inverse_step), dither);
    const float rounded =
        __fmul_rn(__fmul_rn(steps, power_of_two(-F::mantissa)), __uint_as_float(binade));
    // This brings NaN and inf back. Of a finite x, it adds too little to change a code.
    return __fmaf_rn(x, 0x1p-149f, rounded);
  }
}
