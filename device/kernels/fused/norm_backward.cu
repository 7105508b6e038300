// The backward pass of LayerNorm or RMSNorm, in one pass over memory.
//
//   dz, x, dx     [rows, columns], 16-byte aligned
//   mu, rsigma    [rows]; RMSNorm has no mu
//   block_sums    [blocks, 1 or 2, columns]: each block's share of dgamma, then of dbeta
//
// A block of whole warps takes every gridDim.x-th row; launch no more blocks than rows. It keeps
// the sums of a thread's first kHeld pieces in registers, and any further ones in `block_sums`.
//
// That leaves no registers to load ahead, so those pieces of the next kStages rows are copied to
// shared memory. Gamma is there too, since a load from L1 would queue behind the copies. Each
// thread has its own 2 * kStages + 1 places for each piece that it holds, and needs no barrier.
#include "../common/runs.cuh"
#include "../gemm/warp_instructions.cuh"
#include "steps.cuh"

constexpr int kHeld = 4, kMostRowThreads = 512;

// kAligned promises that a row's bytes are a multiple of 16.
template <class Input, bool kAligned, bool kCentred, bool kZeroCentredGamma, int kStages>
__global__ void __launch_bounds__(kMostRowThreads) norm_backward(
    const typename Input::Code* dz, const typename Input::Code* x, const float* mus,
    const float* rsigmas, const typename Input::Code* gamma, typename Input::Code* dx,
    float* block_sums, int64 rows, int64 width) {
  using Code = typename Input::Code;
  constexpr int kPiece = 16 / sizeof(Code), kSums = kCentred ? 2 : 1;
  using Loaded = Piece<Code, kPiece>;
  using Sums = float[kSums][kPiece];
  __shared__ float shared[2][kSums][32];
  const int columns = int(width), stride = blockDim.x * kPiece, first = threadIdx.x * kPiece;
  const float share = __fdiv_rn(1.0f, float(columns));
  block_sums += blockIdx.x * kSums * width;

  const auto count_from = [&](int at) { return count_in_row<kPiece, kAligned>(at, columns); };
  const auto load = [&](const Code* from, int column) {
    return load_run<kPiece>(from + column, count_from(column), kAligned);
  };
  const auto store_sums = [&](int column, const Sums& sums, bool adds) {
#pragma unroll
    for (int which = 0; which < kSums; ++which) {
      uint32* const at = reinterpret_cast<uint32*>(block_sums + which * width + column);
      auto bits = load_run<kPiece>(at, adds ? count_from(column) : 0, kAligned);
#pragma unroll
      for (int i = 0; i < kPiece; ++i) {
        const float sum = sums[which][i];
        bits.words[i] = __float_as_uint(adds ? __fadd_rn(__uint_as_float(bits[i]), sum) : sum);
      }
      store_run(at, count_from(column), kAligned, bits);
    }
  };

  // A warp's places lie side by side: those of gamma, and then of dz and x for each stage.
  constexpr int kPlaces = 2 * kStages + 1;
  const int turn_places = blockDim.x * kPlaces;
  Loaded* const own_places = reinterpret_cast<Loaded*>(dynamic_shared()) +
                             threadIdx.x / 32 * 32 * kPlaces + threadIdx.x % 32;
  const auto gamma_at = [&](int turn) -> Loaded& { return own_places[turn * turn_places]; };
  const auto dz_at = [&](int turn, int stage) -> Loaded& {
    return own_places[turn * turn_places + (2 * stage + 1) * 32];
  };
  const auto x_at = [&](int turn, int stage) -> Loaded& { return (&dz_at(turn, stage))[32]; };
  const auto copy = [&](Loaded& to, const Code* from, int column) {
    if (kAligned) copy_16_bytes_async(&to, from + column);
    else to = load(from, column);
  };
  // Each call is a group of copies, even an empty one, so that a wait can count them.
  const auto fetch = [&](int64 row, int stage, int turn) {
    const int column = first + turn * stride;
    if (row < rows && column < columns) {
      copy(dz_at(turn, stage), dz + row * width, column);
      copy(x_at(turn, stage), x + row * width, column);
    }
    commit_copies();
  };

  await_earlier_kernels();
#pragma unroll
  for (int turn = 0; turn < kHeld; ++turn) {
    if (first + turn * stride < columns) copy(gamma_at(turn), gamma, first + turn * stride);
  }
#pragma unroll 1
  for (int i = 0; i < kStages * kHeld; ++i) {
    fetch(blockIdx.x + i / kHeld * gridDim.x, i / kHeld, i % kHeld);
  }

  Sums held_sums[kHeld] = {};
  float lane_mu = 0.0f, lane_rsigma = 0.0f;
  uint32 done = 0;
  for (int64 row = blockIdx.x; row < rows; row += gridDim.x, ++done) {
    // These loads queue behind the copies too, so each lane makes them for one of 32 rows.
    if (const int64 later = row + threadIdx.x % 32 * gridDim.x; done % 32 == 0 && later < rows) {
      if (kCentred) lane_mu = mus[later];
      lane_rsigma = rsigmas[later];
    }
    const float mu = kCentred ? __shfl_sync(kWholeWarp, lane_mu, done % 32) : 0.0f;
    const float rsigma = __shfl_sync(kWholeWarp, lane_rsigma, done % 32);
    const int64 start = row * width;
    const int stage = done % kStages;
    const auto normalised = [&](Loaded xs, int i) {
      const float value = decode<Input>(xs[i]);
      return __fmul_rn(rsigma, kCentred ? __fsub_rn(value, mu) : value);
    };
    const auto gained = [&](Loaded dzs, Loaded gammas, int i) {
      return __fmul_rn(gain_of<kZeroCentredGamma>(decode<Input>(gammas[i])), decode<Input>(dzs[i]));
    };

    float means[kSums] = {};
    const auto gather = [&](Loaded dzs, Loaded xs, Loaded gammas, Sums& sums) {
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
    wait_for_copies<(kStages - 1) * kHeld>();
#pragma unroll
    for (int turn = 0; turn < kHeld; ++turn) {
      if (first + turn * stride >= columns) continue;
      gather(dz_at(turn, stage), x_at(turn, stage), gamma_at(turn), held_sums[turn]);
    }
#pragma unroll 1
    for (int column = first + kHeld * stride; column < columns; column += stride) {
      Sums sums = {};
      gather(load(dz + start, column), load(x + start, column), load(gamma, column), sums);
      store_sums(column, sums, done > 0);
    }
    across_block(means, shared[done % 2], blockDim.x, Add{});

    const float slope = __fmul_rn(means[0], share);
    const float offset = kCentred ? __fmul_rn(means[kSums - 1], share) : 0.0f;
    const auto emit = [&](int column, Loaded dzs, Loaded xs, Loaded gammas) {
      const auto value = [&](int i) {
        const float fitted = __fmaf_rn(slope, normalised(xs, i), offset);
        return __fmul_rn(rsigma, __fsub_rn(gained(dzs, gammas, i), fitted));
      };
      store_run(dx + start + column, count_from(column), kAligned,
                encode_piece<Input, Rounding::nearest_even, false, kPiece>(value));
    };
#pragma unroll
    for (int turn = 0; turn < kHeld; ++turn) {
      if (const int column = first + turn * stride; column < columns) {
        emit(column, dz_at(turn, stage), x_at(turn, stage), gamma_at(turn));
      }
      fetch(row + kStages * gridDim.x, stage, turn);
    }
#pragma unroll 1
    for (int column = first + kHeld * stride; column < columns; column += stride) {
      emit(column, load(dz + start, column), load(x + start, column), load(gamma, column));
    }
  }
#pragma unroll
  for (int turn = 0; turn < kHeld; ++turn) {
    store_sums(first + turn * stride, held_sums[turn], false);
  }
}
