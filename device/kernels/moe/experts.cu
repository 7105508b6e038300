// The steps of an expert, written to be read: quantise, multiply, activate. Each computes in
// float32, and rounds once to the activations' type T or to E4M3.
#include "../common/activations.cuh"
#include "../common/pieces.cuh"

// Rows are multiplied in blocks of kPairs pairs by kColumns columns, kDepth values of k at a time.
constexpr int kPairs = 16, kColumns = 64, kDepth = 16;

// For each pair, a copy of its token's row times its routing weight.
template <class T>
__global__ void __launch_bounds__(kThreads) weigh_tokens(
    const typename T::Code* __restrict__ x, const float* __restrict__ weights,
    typename T::Code* __restrict__ out, int64 pairs, int64 top_k, int64 width) {
  const int64 at = piece_index(), pair = at / width;
  if (pair >= pairs) return;
  const float value = decode<T>(x[pair / top_k * width + at % width]);
  out[at] = encode<T, Rounding::nearest_even, false>(value * weights[pair]);
}

// A thread takes `block` neighbouring values. Their scale is *given, or else amax / 448.
template <class T>
__global__ void __launch_bounds__(kThreads) quantize_rows(
    const typename T::Code* __restrict__ values, const float* __restrict__ given,
    uint8* __restrict__ codes, float* __restrict__ scales, int64 blocks, int64 block) {
  const int64 own = piece_index(), first = own * block;
  if (own >= blocks) return;
  float amax = 1e-10f;
  for (int i = 0; i < block; ++i) amax = fmaxf(amax, fabsf(decode<T>(values[first + i])));
  const float scale = scales[own] = given ? *given : amax / largest_value<E4M3>();
  for (int i = 0; i < block; ++i) {
    const float quotient = decode<T>(values[first + i]) / scale;
    codes[first + i] = encode<E4M3, Rounding::nearest_even, true>(quotient);
  }
}

// out[pair] = (a[pair / pairs_per_row] @ w[expert].T + bias[expert]) * weights[pair]
//
//   a           [rows, depth]                       depth is a multiple of kDepth
//   a_scales    [rows, depth / chain] or null
//   w           [experts, columns, depth]
//   w_scales    [experts, columns / cell_rows, depth / chain] or null
//   bias        [experts, columns] or null
//   weights     [pairs] or null
//   sorted_ids  and expert_ids are align.cu's, for blocks of kPairs
//
// A thread owns one column for all the pairs of its block. Products of two 16-bit or E4M3 values
// are exact. The sum of each `chain` of them joins the total under its scales.
template <class A, class W, class T>
__global__ void __launch_bounds__(kColumns) multiply(
    const typename A::Code* __restrict__ a, const float* __restrict__ a_scales,
    const typename W::Code* __restrict__ w, const float* __restrict__ w_scales,
    const typename T::Code* __restrict__ bias, const float* __restrict__ weights,
    const int* __restrict__ sorted_ids, const int* __restrict__ expert_ids,
    typename T::Code* __restrict__ out, int64 pairs, int64 pairs_per_row, int64 experts,
    int64 columns, int64 depth, int64 chain, int64 cell_rows) {
  __shared__ float tile[kDepth][kPairs];
  const int64 across = (columns + kColumns - 1) / kColumns, block = blockIdx.x / across;
  const int64 expert = expert_ids[block];
  if (expert < 0 || expert >= experts) return;
  const int* own_pairs = sorted_ids + block * kPairs;
  // A thread past the last column still helps to load the tile.
  const int64 column = blockIdx.x % across * kColumns + threadIdx.x;
  const int64 w_row = expert * columns + min(column, columns - 1), chains = depth / chain;

  float sums[kPairs] = {}, totals[kPairs] = {};
  for (int64 first_k = 0; first_k < depth; first_k += kDepth) {
    for (int i = threadIdx.x; i < kPairs * kDepth; i += kColumns) {
      const int64 pair = own_pairs[i / kDepth], row = pair / pairs_per_row, k = i % kDepth;
      tile[k][i / kDepth] = pair < pairs ? decode<A>(a[row * depth + first_k + k]) : 0;
    }
    __syncthreads();
    for (int k = 0; k < kDepth; ++k) {
      const float weight = decode<W>(w[w_row * depth + first_k + k]);
      for (int i = 0; i < kPairs; ++i) sums[i] += tile[k][i] * weight;
    }
    __syncthreads();
    if ((first_k + kDepth) % chain) continue;

    const float w_scale = w_scales ? w_scales[w_row / cell_rows * chains + first_k / chain] : 1;
    for (int i = 0; i < kPairs && own_pairs[i] < pairs; ++i) {
      const int64 row = own_pairs[i] / pairs_per_row;
      totals[i] += sums[i] * (a_scales ? a_scales[row * chains + first_k / chain] : 1) * w_scale;
      sums[i] = 0;
    }
  }
  for (int i = 0; i < kPairs && own_pairs[i] < pairs && column < columns; ++i) {
    const int64 pair = own_pairs[i];
    const float biased = totals[i] + (bias ? decode<T>(bias[w_row]) : 0);
    const float y = biased * (weights ? weights[pair] : 1);
    out[pair * columns + column] = encode<T, Rounding::nearest_even, false>(y);
  }
}

enum Function { kSilu, kErfGelu, kTanhGelu };

// h = function(min(gate, limit)) * (clamp(up, -limit, limit) + up_offset) * weights[pair].
// Column c of the gate is at gate_at + c * step in a row of `gate_up`, and so for up.
template <class T>
__global__ void __launch_bounds__(kThreads) activate_rows(
    const typename T::Code* __restrict__ gate_up, const float* __restrict__ weights,
    typename T::Code* __restrict__ h, int64 pairs, int64 width, int64 gate_at, int64 up_at,
    int64 step, int64 function, float alpha, float limit, float up_offset) {
  const int64 at = piece_index(), pair = at / width;
  if (pair >= pairs) return;
  const typename T::Code* own = gate_up + pair * 2 * width + at % width * step;
  const float gate = fminf(decode<T>(own[gate_at]), limit);
  const float up = fmaxf(fminf(decode<T>(own[up_at]), limit), -limit) + up_offset;
  const float factor = function == kSilu      ? gate / (1 + expf(-alpha * gate))
                       : function == kErfGelu ? gate * (0.5f + 0.5f * erff(gate * 0.70710678f))
                                              : gelu(gate);
  h[at] = encode<T, Rounding::nearest_even, false>(factor * up * (weights ? weights[pair] : 1));
}
