// What a recipe's fields mean on the device. A generated struct supplies the fields, with each
// formula as a function of `Variables` built from the `formula` operations below.
#pragma once

#include "../common/encode.cuh"

enum class ScaleRule { formula, floor, ceil, rceil, even };
enum class Nonfinite { poison, propagate, skip, skip_unless_all, refuse };

struct Variables {
  float element_max, input_max, input_epsilon, tensor_amax, encode_scale, decode_scale;
  float amax, lowest, highest, peak;
  float raw_scale, scale, scale_code, zero_point, factor;
  float x, element;
};

namespace formula {
BITPARITY_INLINE float abs(float x) { return fabsf(x); }
BITPARITY_INLINE float min(float a, float b) { return fminf(a, b); }
BITPARITY_INLINE float max(float a, float b) { return fmaxf(a, b); }
BITPARITY_INLINE float clamp(float x, float least, float most) {
  return x < least ? least : x > most ? most : x;
}
BITPARITY_INLINE float select(bool which, float a, float b) { return which ? a : b; }
BITPARITY_INLINE float floor(float x) { return floorf(x); }
BITPARITY_INLINE float ceil(float x) { return ceilf(x); }
BITPARITY_INLINE float round(float x) { return rintf(x); }
BITPARITY_INLINE float pow2_down(float x) {
  return is_nan(x) ? x : __uint_as_float(__float_as_uint(x) >> 23 << 23);
}
BITPARITY_INLINE float pow2_up(float x) {
  return pow2_down(x) == x || is_nan(x) ? x : __uint_as_float((__float_as_uint(x) | 0x7FFFFF) + 1);
}
BITPARITY_INLINE float pow2(float n) {
  if (is_nan(n)) return n;
  return n > 127 ? __uint_as_float(0x7F800000u) : n < -149 ? 0.0f : power_of_two(int(n));
}
BITPARITY_INLINE float log2(float x) { return float(::log2(double(x))); }
BITPARITY_INLINE float rcp(float x) { return approximate_reciprocal(x); }
BITPARITY_INLINE float div_full(float a, float b) { return full_range_quotient(a, b); }
BITPARITY_INLINE float scalar_div(float a, float b) { return __fdiv_rn(a, b); }
BITPARITY_INLINE float flush(float x) { return flush_subnormal(x); }
BITPARITY_INLINE float fp16(float x) {
  return decode<FP16>(encode<FP16, Rounding::nearest_even, false>(x));
}
BITPARITY_INLINE float bf16(float x) {
  return decode<BF16>(encode<BF16, Rounding::nearest_even, false>(x));
}
// To x's own type, which its epsilon tells.
BITPARITY_INLINE float narrow(const Variables& v, float x) {
  return v.input_epsilon == 0x1p-7f ? bf16(x) : v.input_epsilon == 0x1p-10f ? fp16(x) : x;
}
}  // namespace formula

template <class Recipe, class Input = FP32>
BITPARITY_INLINE Variables starting_variables(float tensor_wide) {
  Variables v = {};
  v.element_max = largest_value<typename Recipe::Element>();
  v.input_max = largest_value<Input>();
  v.input_epsilon = power_of_two(-Input::mantissa);
  // A formula can name only the one that its kernel is given.
  v.tensor_amax = v.encode_scale = v.decode_scale = tensor_wide;
  return v;
}

template <class Recipe>
BITPARITY_INLINE float empty_amax() {
  return Recipe::nonfinite == Nonfinite::skip_unless_all ? quiet_nan() : 0.0f;
}

template <class Recipe>
constexpr bool skips_nan =
    Recipe::nonfinite == Nonfinite::skip || Recipe::nonfinite == Nonfinite::skip_unless_all;

template <class Recipe>
BITPARITY_INLINE float widen_amax(float amax, float x) {
  return skips_nan<Recipe> ? fmaxf(amax, fabsf(x)) : max_keeping_nan(amax, fabsf(x));
}

BITPARITY_INLINE bool is_finite_magnitude(float amax) {
  return __float_as_uint(amax) < 0x7F800000u;
}

BITPARITY_INLINE bool is_refused(Nonfinite nonfinite, float amax_limit, float amax) {
  return (nonfinite == Nonfinite::refuse && !is_finite_magnitude(amax)) ||
         (amax_limit > 0 && amax >= amax_limit);
}

// The exponent of an MX scale, for a normal `amax`. Each rule is a constant that carries into
// amax's exponent field exactly when the scale must double.
BITPARITY_INLINE int mx_exponent(ScaleRule rule, int mantissa, float element_max, float amax) {
  constexpr uint32 kMantissa = 0x7FFFFF;
  uint32 carry = 0;
  if (rule == ScaleRule::ceil) carry = kMantissa;
  if (rule == ScaleRule::rceil) carry = ~__float_as_uint(element_max) & kMantissa;
  if (rule == ScaleRule::even) carry = 1u << (22 - mantissa);
  return int((__float_as_uint(amax) + carry) >> 23) - int(__float_as_uint(element_max) >> 23);
}

// That scale for any `v.amax`, before it is limited to its format. Zero, inf and NaN pass through.
BITPARITY_INLINE float mx_scale(ScaleRule rule, int mantissa, const Variables& v) {
  if (!is_finite_magnitude(v.amax) || v.amax == 0) return v.amax;
  const int lift = v.amax < 0x1p-126f ? 32 : 0;
  const float normal = __fmul_rn(v.amax, power_of_two(lift));
  return formula::pow2(min(mx_exponent(rule, mantissa, v.element_max, normal) - lift, 127));
}

// Whether a block with this amax gets zero codes.
template <class Recipe>
BITPARITY_INLINE bool is_poisoned(float amax) {
  return Recipe::nonfinite == Nonfinite::poison && !is_finite_magnitude(amax);
}

// Turns the block's statistics in `v` into its scale, and returns the code to store.
template <class Recipe>
BITPARITY_INLINE typename Recipe::Scale::Code choose_scale(Variables& v) {
  using Element = typename Recipe::Element;
  using Scale = typename Recipe::Scale;
  constexpr bool kPoisons = Recipe::nonfinite == Nonfinite::poison;
  const bool finite = is_finite_magnitude(v.amax);
  v.amax = Recipe::amax(v);
  typename Scale::Code code;
  // If elements reach 2, a subnormal amax lands on E8M0's lowest code or below it.
  if constexpr (Recipe::scale_rule != ScaleRule::formula && same<Scale, E8M0> && kPoisons &&
                Recipe::scale_min == 0 && Element::kind != Kind::table &&
                Element::highest_exponent > 0) {
    const int exponent = mx_exponent(Recipe::scale_rule, Element::mantissa, v.element_max, v.amax);
    code = min(max(exponent + 127, 0), 254);
    v.raw_scale = finite && v.amax != 0 ? power_of_two(code - 127) : v.amax;
    if (!finite) v.raw_scale = quiet_nan(), code = Scale::nan;
  } else {
    if constexpr (Recipe::scale_rule == ScaleRule::formula) v.raw_scale = Recipe::raw_scale(v);
    else v.raw_scale = mx_scale(Recipe::scale_rule, Element::mantissa, v);
    if (Recipe::scale_min > 0) v.raw_scale = max_keeping_nan(v.raw_scale, Recipe::scale_min);
    if (kPoisons && !finite) v.raw_scale = quiet_nan();
    code = encode<Scale, Recipe::scale_rounding, Scale::bits <= 8>(v.raw_scale);
  }
  v.scale = decode<Scale>(code);
  v.scale_code = code;
  return code;
}

// The step after `choose_scale`.
template <class Recipe>
BITPARITY_INLINE typename Recipe::ZeroPoint::Code choose_zero_point(Variables& v) {
  using ZeroPoint = typename Recipe::ZeroPoint;
  if constexpr (Recipe::has_zero_point) {
    const auto code =
        encode<ZeroPoint, Rounding::nearest_even, ZeroPoint::bits <= 8>(Recipe::zero_point(v));
    v.zero_point = decode<ZeroPoint>(code);
    return code;
  }
  return 0;
}

// In exact arithmetic a product never underflows to zero. Only rounding up or down can tell.
BITPARITY_INLINE float without_underflow(float scaled, float x, Rounding rounding) {
  const bool directed = rounding == Rounding::up || rounding == Rounding::down;
  return directed && scaled == 0 && x != 0 ? __uint_as_float(__float_as_uint(scaled) | 1) : scaled;
}

template <class Recipe, class Output>
BITPARITY_INLINE float decoded_element(uint8 code, uint32 scale_code, uint32 zero_point_code,
                                       float tensor_wide) {
  Variables v = starting_variables<Recipe, Output>(tensor_wide);
  v.scale = decode<typename Recipe::Scale>(scale_code);
  v.scale_code = scale_code;
  v.zero_point = decode<typename Recipe::ZeroPoint>(zero_point_code);
  v.element = decode<typename Recipe::Element>(code);
  return Recipe::decoded(v);
}
