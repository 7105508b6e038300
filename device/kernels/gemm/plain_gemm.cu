// A plain GEMM for any GPU and the host, in two steps.
//
// `multiply` sums a @ b.T with one float32 multiply-add for each k in turn, or exactly in int32.
// Under block scales, each block's sum starts from zero and joins the total in one multiply-add
// by the product of its two scales; or else the elements are scaled as they are loaded. `finish`
// applies the epilogue to those sums.
//
// Blocks are multiples of 16. Elements of 4 bits are packed two to a byte, the even one low.
#include "../common/activations.cuh"
#include "../common/layouts.cuh"
#include "../common/pieces.cuh"
#include "experts.cuh"

constexpr int kTile = 64, kDepth = 16, kEach = 4, kAcross = kTile / kEach;
static_assert(kAcross * kAcross == kThreads, "each thread owns 4 x 4 outputs of a tile");

struct TF32 : FP32 {};
// In the place of a format of scales, or of the type that scaled elements are rounded to.
struct Absent : FP32 {};
using INT8 = Format<Kind::integer, 8, 0, 0, true, Specials::none>;

template <class F>
BITPARITY_INLINE auto element(const typename F::Code* codes, int64 at) {
  if constexpr (same<F, INT8>) return int(static_cast<signed char>(codes[at]));
  else if constexpr (F::bits == 4) return decode<F>(codes[at / 2] >> 4 * (at % 2) & 15);
  else if constexpr (same<F, TF32>) {
    const float value = decode<FP32>(codes[at]);
    return value == value ? decode<FP32>(codes[at] & 0xFFFFE000u) : value;
  } else return decode<F>(codes[at]);
}

template <class F>
BITPARITY_INLINE float expanded(float element, float scale) {
  return decode<F>(encode<F, Rounding::nearest_even, F::bits == 8>(__fmul_rn(element, scale)));
}

BITPARITY_INLINE float accumulate(float a, float b, float sum) { return __fmaf_rn(a, b, sum); }
BITPARITY_INLINE int accumulate(int a, int b, int sum) { return int(uint32(a * b) + uint32(sum)); }

// `value(row, k)` gives an element. Those past the ends read as zero.
template <class Sum, class Value>
BITPARITY_INLINE void load_tile(Sum (&tile)[kDepth][kTile], int64 first_row, int64 rows,
                                int64 first_k, int64 depth, bool k_first, Value value) {
  for (int i = threadIdx.x; i < kDepth * kTile; i += kThreads) {
    const int own_row = k_first ? i % kTile : i / kDepth, own_k = k_first ? i / kTile : i % kDepth;
    const int64 row = first_row + own_row, k = first_k + own_k;
    tile[own_k][own_row] = row < rows && k < depth ? value(row, k) : Sum(0);
  }
}

// `block` is 0 without block scales. One of b's covers `b_block_rows` rows. `k_first` means that a
// matrix is stored as [K, rows]; if a is, `counts` and `ends` divide K among the experts, and else
// M. Zero points may be null, and have a stride as the scales of `finish` do.
template <class A, class B, class Sum, class AScale, class BScale, class ScaleLayout,
          class Expanded>
__global__ void __launch_bounds__(kThreads) multiply(
    const typename A::Code* __restrict__ a, const typename B::Code* __restrict__ b,
    Sum* __restrict__ sums, int64 rows, int64 columns, int64 depth, int64 a_k_first,
    int64 b_k_first, const int* __restrict__ counts, const int* __restrict__ ends,
    const int* __restrict__ a_zero, int64 a_zero_stride, const int* __restrict__ b_zero,
    int64 b_zero_stride, const typename AScale::Code* __restrict__ a_scales,
    const typename BScale::Code* __restrict__ b_scales, int64 block, int64 b_block_rows) {
  constexpr bool kExpands = !same<Expanded, Absent>;
  const bool scales_sums = block && !kExpands;
  __shared__ Sum a_tile[kDepth][kTile], b_tile[kDepth][kTile];
  const int64 tiles_down = (rows + kTile - 1) / kTile, tiles_across = (columns + kTile - 1) / kTile;
  const int64 expert = blockIdx.x / tiles_across / tiles_down;
  const int64 top = blockIdx.x / tiles_across % tiles_down * kTile;
  const int64 left = blockIdx.x % tiles_across * kTile;
  const int down = threadIdx.x / kAcross * kEach, across = threadIdx.x % kAcross * kEach;
  const Span m = span_of(expert, rows, a_k_first ? nullptr : counts, a_k_first ? nullptr : ends);
  const Span k = span_of(expert, depth, a_k_first ? counts : nullptr, a_k_first ? ends : nullptr);
  if (top >= m.count) return;

  const auto a_scale_at = [&](int64 row, int64 at) {
    if (same<AScale, Absent>) return 1.0f;
    // Contiguous experts have their scales in one matrix.
    const int64 matrix = ends ? 0 : expert, own_row = ends ? m.first + row : row;
    const ScaleLayout layout(rows, depth / block);
    return decode<AScale>(a_scales[layout.offset(matrix, own_row, at / block)]);
  };
  const auto b_scale_at = [&](int64 row, int64 at) {
    const ScaleLayout layout((columns + b_block_rows - 1) / b_block_rows, depth / block);
    return decode<BScale>(b_scales[layout.offset(expert, row / b_block_rows, at / block)]);
  };
  const auto a_at = [&](int64 row, int64 at) {
    const int64 own_row = m.first + row;
    Sum value = element<A>(a, a_k_first ? (k.first + at) * rows + row : own_row * depth + at);
    if (a_zero) value -= a_zero[a_zero_stride ? own_row : expert];
    return kExpands ? Sum(expanded<Expanded>(value, a_scale_at(row, at))) : value;
  };
  const auto b_at = [&](int64 row, int64 at) {
    const int64 own_row = expert * columns + row;
    Sum value = element<B>(b, b_k_first ? (k.first + at) * columns + row : own_row * depth + at);
    if (b_zero) value -= b_zero[b_zero_stride ? own_row : expert];
    return kExpands ? Sum(expanded<Expanded>(value, b_scale_at(row, at))) : value;
  };

  Sum chain[kEach][kEach] = {}, total[kEach][kEach] = {};
  for (int64 first_k = 0; first_k < k.count; first_k += kDepth) {
    load_tile(a_tile, top, m.count, first_k, k.count, a_k_first, a_at);
    load_tile(b_tile, left, columns, first_k, k.count, b_k_first, b_at);
    __syncthreads();
    if (top + down < m.count && left + across < columns) {
      for (int at = 0; at < kDepth; ++at) {
        for (int i = 0; i < kEach; ++i) {
          for (int j = 0; j < kEach; ++j) {
            chain[i][j] = accumulate(a_tile[at][down + i], b_tile[at][across + j], chain[i][j]);
          }
        }
      }
    }
    __syncthreads();
    if (!scales_sums || (first_k + kDepth) % block) continue;

    float a_scale[kEach], b_scale[kEach];
    for (int i = 0; i < kEach; ++i) {
      a_scale[i] = a_scale_at(min(top + down + i, m.count - 1), first_k);
      b_scale[i] = b_scale_at(min(left + across + i, columns - 1), first_k);
    }
    for (int i = 0; i < kEach; ++i) {
      for (int j = 0; j < kEach; ++j) {
        total[i][j] = __fmaf_rn(chain[i][j], __fmul_rn(a_scale[i], b_scale[j]), total[i][j]);
        chain[i][j] = 0;
      }
    }
  }
  for (int i = 0; i < kEach; ++i) {
    for (int j = 0; j < kEach; ++j) {
      const int64 row = top + down + i, column = left + across + j;
      if (row < m.count && column < columns) {
        sums[(m.first + row) * columns + column] = scales_sums ? total[i][j] : chain[i][j];
      }
    }
  }
}

// The scales have a stride of 1 if there is one for each row or column, and of 0 if there is one
// for each expert. Any pointer but `sums` and `d` may be null. `pre_activation` is read by dgelu,
// and written otherwise. `counts` and `ends` divide M, and rows past a count are zero. The sums are
// replaced by the results before rounding, for `sum_rows`.
template <class Sum, class D, class Side, Activation kActivation, Math kMath>
__global__ void __launch_bounds__(kThreads) finish(
    Sum* sums, typename D::Code* __restrict__ d, int64 count, int64 rows, int64 columns,
    int64 experts, const int* __restrict__ counts, const int* __restrict__ ends,
    const float* __restrict__ a_scale, int64 a_stride, const float* __restrict__ b_scale,
    int64 b_stride, const typename Side::Code* __restrict__ bias,
    const typename D::Code* __restrict__ c, typename Side::Code* pre_activation,
    const float* __restrict__ d_scale, float* amax) {
  const int64 at = piece_index(), row = at / columns;
  int64 expert = row / rows;
  while (ends && expert + 1 < experts && ends[expert] <= row) ++expert;
  const int64 column = expert * columns + at % columns;
  float y = 0;
  if (at < count) {
    const bool counted = !counts || row % rows < counts[expert];
    if (counted) {
      const float scale = __fmul_rn(a_scale ? a_scale[a_stride ? row : expert] : 1.0f,
                                    b_scale ? b_scale[b_stride ? column : expert] : 1.0f);
      y = __fmaf_rn(float(sums[at]), scale, bias ? decode<Side>(bias[column]) : 0.0f);
      if (c) y = __fadd_rn(y, decode<D>(c[at]));
    }
    if constexpr (kActivation == Activation::dgelu) {
      if (counted) y = __fmul_rn(y, dgelu<kMath>(decode<Side>(pre_activation[at])));
    } else if (pre_activation) {
      pre_activation[at] = encode<Side, Rounding::nearest_even, false>(y);
    }
    y = activate<kMath>(kActivation, y);
    reinterpret_cast<float*>(sums)[at] = y;
    d[at] = encode<D, Rounding::nearest_even, D::bits == 8>(d_scale ? __fmul_rn(y, *d_scale) : y);
  }
  if (amax) merge_amax(amax, fabsf(y));
}

// sums[row] = scale * (the sum over k of the matrix), for a bias gradient. A thread takes a row.
template <class F, class Side>
__global__ void __launch_bounds__(kThreads) sum_rows(
    const typename F::Code* __restrict__ codes, typename Side::Code* __restrict__ sums, int64 rows,
    int64 depth, int64 k_first, const float* __restrict__ scale, int64 scale_stride) {
  const int64 row = piece_index();
  if (row >= rows) return;
  decltype(element<F>(codes, 0)) sum = 0;
  for (int64 k = 0; k < depth; ++k) {
    sum += element<F>(codes, k_first ? k * rows + row : row * depth + k);
  }
  const float scaled = scale ? __fmul_rn(float(sum), scale[row * scale_stride]) : float(sum);
  sums[row] = encode<Side, Rounding::nearest_even, false>(scaled);
}
