// One update of delayed scaling, out of place. One thread per tensor, so that a warp reads a row.
//
//   history, new_history   [length, tensors]; row 0 holds the amax of the step that has ended
//   scale, new_scale, scale_inv   [tensors]
#include "../common/pieces.cuh"

enum Formula { kQuotient, kReciprocal, kPowerOfTwo };

// `amax` is finite and positive.
BITPARITY_INLINE float scale_for(float amax, int formula, float limit, int margin) {
  const float largest = __uint_as_float(0x7F7FFFFFu);
  if (formula == kQuotient) {
    return fminf(__fdiv_rn(__fmul_rn(limit, power_of_two(-margin)), amax), largest);
  }
  if (formula == kReciprocal) {
    const float quotient = __fmul_rn(__fdiv_rn(1.0f, amax), limit);
    return fminf(__fdiv_rn(quotient, power_of_two(margin)), largest);
  }
  const float quotient = __fdiv_rn(limit, amax);
  const int exponent = int(__float_as_uint(quotient) >> 23) - 127 - margin;
  // A negative power is the reciprocal of a positive one, which overflows from 2**128 on.
  return quotient > largest ? quotient : exponent < -127 ? 0.0f : power_of_two(exponent);
}

__global__ void __launch_bounds__(kThreads) delayed_update(
    const float* __restrict__ history, const float* __restrict__ scale,
    float* __restrict__ new_history, float* __restrict__ new_scale, float* __restrict__ scale_inv,
    int64 length, int64 tensors, float limit, int64 margin, int64 formula, int64 most_recent,
    int64 skips_nan, int64 rests_when_idle, int64 inf_inverts) {
  const int64 tensor = piece_index();
  if (tensor >= tensors) return;
  const float newest = length ? history[tensor] : 0.0f;
  const bool rests = rests_when_idle && newest == 0.0f;
  float amax = 0.0f;
  for (int64 row = 0; row < length; ++row) {
    const float entry = history[row * tensors + tensor];
    amax = skips_nan ? fmaxf(amax, entry) : max_keeping_nan(amax, entry);
    const int64 moved_to = rests ? row : (row ? row : length) - 1;
    new_history[moved_to * tensors + tensor] = rests || moved_to ? entry : 0.0f;
  }
  amax = rests ? 0.0f : most_recent ? newest : amax;
  float chosen = scale[tensor];
  if (__float_as_uint(amax) == 0x7F800000u) {
    if (inf_inverts) chosen = __fdiv_rn(1.0f, chosen);
  } else if (amax > 0.0f) {
    chosen = scale_for(amax, formula, limit, margin);
  }
  new_scale[tensor] = chosen;
  scale_inv[tensor] = __fdiv_rn(1.0f, chosen);
}
