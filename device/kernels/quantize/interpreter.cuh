// Formats and recipes as run-time data, so that one build serves them all.
// device/codegen/recipe_words.py writes these records, a 32-bit word to a field and in this order.
#pragma once

#include "recipes.cuh"

// The members of `Format`. A table format has `levels` > 0, and leaves the rest unused.
struct AnyFormat {
  Kind kind;
  Specials specials;
  int bits, mantissa, bias, is_signed;
  int levels;
  float thresholds[256], values[256];
  uint32 rising_codes[256];
};

// An `AnyFormat` with the constants that follow from its fields.
struct DerivedFormat {
  const AnyFormat& fields;
  const Kind kind = fields.kind;
  const Specials specials = fields.specials;
  const int bits = fields.bits, mantissa = fields.mantissa, bias = fields.bias;
  const bool is_signed = fields.is_signed;
  const uint32 magnitude_mask = magnitude_mask_of(bits, is_signed);
  const uint32 sign_bit = is_signed ? magnitude_mask + 1 : 0;
  const uint32 largest = largest_code_of(magnitude_mask, mantissa, specials);
  const uint32 nan = specials == Specials::fnuz ? sign_bit : magnitude_mask;
  const int lowest_exponent = kind == Kind::exponent ? -bias : 1 - bias;
  const int highest_exponent = highest_exponent_of(kind, bits - is_signed, mantissa, bias, largest);

  BITPARITY_INLINE explicit DerivedFormat(const AnyFormat& format) : fields(format) {}

  BITPARITY_INLINE float value_of(uint32 code) const {
    if (fields.levels) return fields.values[code % fields.levels];
    return bits == 32 ? __uint_as_float(code) : decode_in_software(*this, code);
  }

  BITPARITY_INLINE float max_value() const {
    return value_of(fields.levels ? fields.rising_codes[fields.levels - 1] : largest);
  }

  BITPARITY_INLINE uint32 code_of(float x, Rounding rounding, bool saturate,
                                  uint32 dither = 0) const {
    if (bits == 32) return __float_as_uint(x);
    if (!fields.levels) return encode_in_software(*this, rounding, saturate, unpack(x), dither);
    int below = 0;
    for (int step = fields.levels / 2; step; step /= 2) {
      if (!(x <= fields.thresholds[below + step - 1])) below += step;
    }
    return fields.rising_codes[below];
  }

  BITPARITY_INLINE uint32 load(const void* array, int64 index) const {
    if (bits <= 8) return static_cast<const uint8*>(array)[index];
    if (bits <= 16) return static_cast<const uint16*>(array)[index];
    return static_cast<const uint32*>(array)[index];
  }

  BITPARITY_INLINE void store(void* array, int64 index, uint32 code) const {
    if (bits <= 8) static_cast<uint8*>(array)[index] = code;
    else if (bits <= 16) static_cast<uint16*>(array)[index] = code;
    else static_cast<uint32*>(array)[index] = code;
  }
};

// The type of the values that a kernel reads or writes.
enum class ValueType : int64 { fp32, fp16, bf16 };

BITPARITY_INLINE float load_value(const void* array, int64 index, ValueType type) {
  if (type == ValueType::fp32) return static_cast<const float*>(array)[index];
  const uint16 code = static_cast<const uint16*>(array)[index];
  return type == ValueType::fp16 ? decode<FP16>(code) : decode<BF16>(code);
}

BITPARITY_INLINE void store_value(void* array, int64 index, ValueType type, float value) {
  constexpr Rounding kNearest = Rounding::nearest_even;
  if (type == ValueType::fp32) {
    static_cast<float*>(array)[index] = value;
  } else {
    static_cast<uint16*>(array)[index] = type == ValueType::fp16
                                             ? encode<FP16, kNearest, false>(value)
                                             : encode<BF16, kNearest, false>(value);
  }
}

enum class Op {
  // These push a value. The operand is its bits, or its place in `Variables`.
  constant, variable,
  // The operand is how many steps to skip; `skip_unless` pops its condition.
  skip, skip_unless,
  negate, abs, floor, ceil, round, pow2, pow2_down, pow2_up, log2, rcp, flush, fp16, bf16, narrow,
  add, subtract, multiply, divide, div_full, scalar_div, min, max,
  equal, unequal, less, at_most, greater, at_least,
  clamp,
  stop,
};

struct Step {
  Op op;
  uint32 operand;
};

constexpr int kStackDepth = 16;

// Runs a postfix program. The top of the stack stays in a register.
__device__ float evaluate(const Step* step, const Variables& v, ValueType input) {
  float stack[kStackDepth], top = 0;
  int depth = 0;
  for (;; ++step) {
    switch (step->op) {
      case Op::constant: stack[depth++] = top, top = __uint_as_float(step->operand); break;
      case Op::variable:
        stack[depth++] = top, top = reinterpret_cast<const float*>(&v)[step->operand];
        break;
      case Op::skip: step += step->operand; break;
      case Op::skip_unless: step += top ? 0 : step->operand, top = stack[--depth]; break;
      case Op::negate: top = -top; break;
      case Op::abs: top = formula::abs(top); break;
      case Op::floor: top = formula::floor(top); break;
      case Op::ceil: top = formula::ceil(top); break;
      case Op::round: top = formula::round(top); break;
      case Op::pow2: top = formula::pow2(top); break;
      case Op::pow2_down: top = formula::pow2_down(top); break;
      case Op::pow2_up: top = formula::pow2_up(top); break;
      case Op::log2: top = formula::log2(top); break;
      case Op::rcp: top = formula::rcp(top); break;
      case Op::flush: top = formula::flush(top); break;
      case Op::fp16: top = formula::fp16(top); break;
      case Op::bf16: top = formula::bf16(top); break;
      case Op::narrow:
        if (input == ValueType::fp16) top = formula::fp16(top);
        if (input == ValueType::bf16) top = formula::bf16(top);
        break;
      case Op::add: top = __fadd_rn(stack[--depth], top); break;
      case Op::subtract: top = __fsub_rn(stack[--depth], top); break;
      case Op::multiply: top = __fmul_rn(stack[--depth], top); break;
      case Op::divide: top = __fdiv_rn(stack[--depth], top); break;
      case Op::div_full: top = formula::div_full(stack[--depth], top); break;
      case Op::scalar_div: top = formula::scalar_div(stack[--depth], top); break;
      case Op::min: top = formula::min(stack[--depth], top); break;
      case Op::max: top = formula::max(stack[--depth], top); break;
      case Op::equal: top = stack[--depth] == top; break;
      case Op::unequal: top = stack[--depth] != top; break;
      case Op::less: top = stack[--depth] < top; break;
      case Op::at_most: top = stack[--depth] <= top; break;
      case Op::greater: top = stack[--depth] > top; break;
      case Op::at_least: top = stack[--depth] >= top; break;
      case Op::clamp: depth -= 2, top = formula::clamp(stack[depth], stack[depth + 1], top); break;
      case Op::stop: return top;
    }
  }
}

enum class Formula { tensor_scale, amax, raw_scale, zero_point, factor, scaled, decoded, count };

struct AnyRecipe {
  AnyFormat element, scale, zero_point;
  ScaleRule scale_rule;
  float scale_min;
  Rounding scale_rounding, rounding;
  int saturate, negative_zero, exact;
  Nonfinite nonfinite;
  float amax_limit;
  // Where each formula starts among the steps, which follow this record.
  int starts[int(Formula::count)];

  BITPARITY_INLINE float run(Formula formula, const Variables& v, ValueType input) const {
    return evaluate(reinterpret_cast<const Step*>(this + 1) + starts[int(formula)], v, input);
  }

  BITPARITY_INLINE Variables starting_variables(float tensor_wide, ValueType input) const {
    Variables v = {};
    v.element_max = DerivedFormat(element).max_value();
    v.tensor_amax = v.encode_scale = v.decode_scale = tensor_wide;
    const bool is_fp16 = input == ValueType::fp16, is_bf16 = input == ValueType::bf16;
    v.input_max = __uint_as_float(is_fp16 ? 0x477FE000 : is_bf16 ? 0x7F7F0000 : 0x7F7FFFFF);
    v.input_epsilon = power_of_two(is_fp16 ? -10 : is_bf16 ? -7 : -23);
    return v;
  }
};
