// One scale for a whole tensor: a pass that gathers a statistic, then one thread that decides.
// The gathering kernels add to zeroed memory, and each block takes kTurns * kThreads elements.
#include "../common/pieces.cuh"

constexpr int kTurns = 64;
constexpr int kMostLog2Scale = 31;

// The largest magnitude, ignoring NaN.
template <class Input>
__global__ void __launch_bounds__(kThreads) gather_amax(
    const typename Input::Code* __restrict__ x, float* __restrict__ amax, int64 count) {
  float largest = 0.0f;
  for (int turn = 0; turn < kTurns; ++turn) {
    const int64 index = piece_index<kTurns>(turn);
    if (index < count) largest = fmaxf(largest, fabsf(decode<Input>(x[index])));
  }
  merge_amax(amax, largest);
}

// TransformerEngine's current scaling.
__global__ void current_scale(const float* __restrict__ amax, float* __restrict__ scale,
                              float limit, float epsilon, int64 is_power_of_two) {
  const float floored = *amax < epsilon ? epsilon : *amax;
  const bool usable = floored > 0.0f && __float_as_uint(floored) < 0x7F800000u;
  const uint32 bits = min(__float_as_uint(usable ? __fdiv_rn(limit, floored) : 1.0f), 0x7F7FFFFFu);
  *scale = __uint_as_float(is_power_of_two ? bits >> 23 << 23 : bits);
}

// Graphcore's amax rule. Positive floats order as their bits do, so the whole binades between two
// of them are the high bits of the difference; zero, subnormals and inf fall outside the range.
__global__ void amax_log2_scale(const float* __restrict__ amax, int* __restrict__ log2_scale,
                                float limit) {
  const int binades = (__float_as_int(limit) - __float_as_int(*amax)) >> 23;
  *log2_scale = max(-kMostLog2Scale, min(binades, kMostLog2Scale));
}

// counts[f] is the number of elements whose float32 exponent field is f, up to 253.
template <class Input>
__global__ void __launch_bounds__(kThreads) gather_exponents(
    const typename Input::Code* __restrict__ x, uint64* __restrict__ counts, int64 count) {
  static_assert(kThreads == 256, "each thread looks after one exponent field");
  __shared__ uint32 in_block[kThreads];
  in_block[threadIdx.x] = 0;
  __syncthreads();
  for (int turn = 0; turn < kTurns; ++turn) {
    const int64 index = piece_index<kTurns>(turn);
    if (index >= count) break;
    const float value = decode<Input>(x[index]);
    atomicAdd(&in_block[is_nan(value) ? 126u : min(__float_as_uint(value) << 1 >> 24, 253u)], 1u);
  }
  __syncthreads();
  if (in_block[threadIdx.x]) atomicAdd(&counts[threadIdx.x], uint64(in_block[threadIdx.x]));
}

BITPARITY_INLINE double two_to(int exponent) {
  return __longlong_as_double(int64(exponent + 1023) << 52);
}

// Graphcore's MSE search. Exact ties between costs decide it, so each sum runs in rising order.
__global__ void mse_log2_scale(const uint64* __restrict__ counts, int* __restrict__ log2_scale,
                               int64 count, int64 lowest, int64 span, int64 dropped_bits) {
  int tied[2 * kMostLog2Scale + 1], ties = 0;
  double least = 0;
  for (int bias = -kMostLog2Scale; bias <= kMostLog2Scale; ++bias) {
    double cost = two_to(-254);
    for (int exponent = -126; exponent <= 126; ++exponent) {
      if (!counts[exponent + 127]) continue;
      const int64 place = exponent - lowest - bias;
      const double error = place < 0      ? two_to(exponent)
                           : place < span ? two_to(exponent - dropped_bits)
                                          : two_to(bias + span - 96) - two_to(exponent);
      cost += error * error * (double(counts[exponent + 127]) / double(count));
    }
    if (!ties || cost < least) least = cost, ties = 0;
    if (cost == least) tied[ties++] = bias;
  }
  *log2_scale = -tied[ties / 2];
}
