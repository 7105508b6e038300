// The backward pass of LayerNorm or RMSNorm, in one pass over memory.
//
//   dz, x, dx     [rows, columns], 16-byte aligned
//   mu, rsigma    [rows]; RMSNorm has no mu
//   block_sums    [blocks, 1 or 2, columns]: each block's share of dgamma, then of dbeta
//
// A block of whole warps takes every gridDim.x-th row; launch no more blocks than rows. It keeps
// the sums of its first columns in registers, and any further ones in `block_sums` itself.
#include "../common/runs.cuh"
#include "steps.cuh"

constexpr int kHeld = 4, kMostRowThreads = 512;

// kAligned promises that a row's bytes are a multiple of 16.
template <class Input, bool kAligned, bool kCentred, bool kZeroCentredGamma>
__global__ void __launch_bounds__(kMostRowThreads) norm_backward(
    const typename Input::Code* __restrict__ dz, const typename Input::Code* __restrict__ x,
    const float* __restrict__ mus, const float* __restrict__ rsigmas,
    const typename Input::Code* __restrict__ gamma, typename Input::Code* __restrict__ dx,
    float* __restrict__ block_sums, int64 rows, int64 width) {
  constexpr int kPiece = 16 / sizeof(typename Input::Code), kSums = kCentred ? 2 : 1;
  using Loaded = Piece<typename Input::Code, kPiece>;
  using Sums = float[kSums][kPiece];
  __shared__ float shared[2][kSums][32];
  const int columns = int(width), stride = blockDim.x * kPiece, first = threadIdx.x * kPiece;
  const float share = __fdiv_rn(1.0f, float(columns));
  block_sums += blockIdx.x * kSums * width;

  const auto count_from = [&](int at) { return count_in_row<kPiece, kAligned>(at, columns); };
  const auto load = [&](const typename Input::Code* from, int column) {
    return load_run<kPiece>(from + column, count_from(column), kAligned);
  };
  const auto store_sums = [&](int column, const Sums& sums, bool adds) {
#pragma unroll
    for (int i = 0; i < kSums * kPiece; ++i) {
      float* const at = block_sums + i / kPiece * width + column + i % kPiece;
      const float sum = sums[i / kPiece][i % kPiece];
      if (column + i % kPiece < columns) *at = adds ? __fadd_rn(*at, sum) : sum;
    }
  };

  Sums held_sums[kHeld] = {};
  int parity = 0;
  for (int64 row = blockIdx.x; row < rows; row += gridDim.x, parity ^= 1) {
    const int64 start = row * width, next = start + gridDim.x * width;
    Loaded held_dz[kHeld], held_x[kHeld];
#pragma unroll
    for (int turn = 0; turn < kHeld; ++turn) {
      held_dz[turn] = load(dz + start, first + turn * stride);
      held_x[turn] = load(x + start, first + turn * stride);
    }
    // The registers are full, so the next row waits in the cache while this one is worked on.
    if (kAligned && threadIdx.x == 0 && row + gridDim.x < rows && columns <= kHeld * stride) {
      prefetch_into_l2(dz + next, columns * sizeof(*dz));
      prefetch_into_l2(x + next, columns * sizeof(*x));
    }
    const float mu = kCentred ? mus[row] : 0.0f, rsigma = rsigmas[row];
    const auto normalised = [&](Loaded xs, int i) {
      const float value = decode<Input>(xs[i]);
      return __fmul_rn(rsigma, kCentred ? __fsub_rn(value, mu) : value);
    };
    const auto gained = [&](Loaded dzs, Loaded gammas, int i) {
      return __fmul_rn(gain_of<kZeroCentredGamma>(decode<Input>(gammas[i])), decode<Input>(dzs[i]));
    };

    float means[kSums] = {};
    const auto gather = [&](int column, Loaded dzs, Loaded xs, Sums& sums) {
      if (column >= columns) return;
      const Loaded gammas = load(gamma, column);
#pragma unroll
      for (int i = 0; i < kPiece; ++i) {
        const float y = normalised(xs, i), d = gained(dzs, gammas, i);
        means[0] = __fmaf_rn(d, y, means[0]);
        sums[0][i] = __fmaf_rn(decode<Input>(dzs[i]), y, sums[0][i]);
        if constexpr (kCentred) {
          means[1] = __fadd_rn(means[1], d);
          sums[1][i] = __fadd_rn(sums[1][i], decode<Input>(dzs[i]));
        }
      }
    };
#pragma unroll
    for (int turn = 0; turn < kHeld; ++turn) {
      gather(first + turn * stride, held_dz[turn], held_x[turn], held_sums[turn]);
    }
#pragma unroll 1
    for (int column = first + kHeld * stride; column < columns; column += stride) {
      Sums sums = {};
      gather(column, load(dz + start, column), load(x + start, column), sums);
      store_sums(column, sums, row != blockIdx.x);
    }
    across_block(means, shared[parity], blockDim.x, Add{});

    const float slope = __fmul_rn(means[0], share);
    const float offset = kCentred ? __fmul_rn(means[kSums - 1], share) : 0.0f;
    const auto emit = [&](int column, Loaded dzs, Loaded xs) {
      if (column >= columns) return;
      const Loaded gammas = load(gamma, column);
      const auto value = [&](int i) {
        const float fitted = __fmaf_rn(slope, normalised(xs, i), offset);
        return __fmul_rn(rsigma, __fsub_rn(gained(dzs, gammas, i), fitted));
      };
      store_run(dx + start + column, count_from(column), kAligned,
                encode_piece<Input, Rounding::nearest_even, false, kPiece>(value));
    };
#pragma unroll
    for (int turn = 0; turn < kHeld; ++turn) {
      emit(first + turn * stride, held_dz[turn], held_x[turn]);
    }
#pragma unroll 1
    for (int column = first + kHeld * stride; column < columns; column += stride) {
      emit(column, load(dz + start, column), load(x + start, column));
    }
  }
#pragma unroll
  for (int turn = 0; turn < kHeld; ++turn) {
    store_sums(first + turn * stride, held_sums[turn], false);
  }
}
