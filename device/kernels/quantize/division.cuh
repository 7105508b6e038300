// Two ways to the correctly rounded quotients of a piece of elements.
#pragma once

#include "../common/instructions.cuh"

// The compiler takes a reciprocal and a branch for each quotient, and a long detour for a zero.
struct IeeeDivision {
  static constexpr bool gives_nan = true;
  BITPARITY_INLINE float operator()(float a, float b) const { return __fdiv_rn(a, b); }
  BITPARITY_INLINE bool rarely(bool condition) const { return condition; }
};

// For many quotients with one divisor, whose reciprocal is then taken once.
//
// Corrected by its remainder, a * (1 / b) is within 2**-46 of the quotient before the last
// rounding. That is close enough, as trying every quotient so near to a tie shows. It holds while
// nothing overflows or underflows, and where the estimate is zero. If `is_exact` cannot promise
// that, divide again the other way.
//
// A quotient below 2**-50 is still about right, and has the right sign. If kTinyIsZero, the caller
// rounds it to a zero anyway, and so it is not looked for.
template <bool kTinyIsZero = false>
class SharedDivision {
 public:
  // Not if it `is_exact`.
  static constexpr bool gives_nan = false;

  BITPARITY_INLINE float operator()(float a, float b) {
    const float reciprocal = __frcp_rn((b >= 0x1p-50f) & (b <= 0x1p50f) ? b : quiet_nan());
    const float estimate = __fmul_rn(a, reciprocal);
    if (!kTinyIsZero) least_key = min(least_key, key_of(estimate));
    squares = __fmaf_rn(estimate, estimate, squares);
    // With the signs this way round, -0 stays -0.
    return __fmaf_rn(-__fmaf_rn(estimate, b, -a), reciprocal, estimate);
  }

  // Leaves a rare case to the other way too, which spares each element a branch.
  BITPARITY_INLINE bool rarely(bool condition) {
    met_rare_case |= condition;
    return false;
  }

  BITPARITY_INLINE bool is_exact() const {
    return !met_rare_case && least_key >= key_of(0x1p-50f) && squares < 0x1p127f;
  }

 private:
  // Rises with the magnitude, except that a zero wraps to the top.
  static BITPARITY_INLINE uint32 key_of(float x) { return 2 * __float_as_uint(x) - 1; }

  uint32 least_key = ~0u;
  float squares = 0;
  bool met_rare_case = false;
};
