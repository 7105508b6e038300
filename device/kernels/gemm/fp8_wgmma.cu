// d = a b^T of FP8 operands, on Hopper's wgmma and tensor memory accelerator.
//
//   a   [rows, depth]      b   [columns, depth]      d   [rows, columns] of Out
//   bias   [columns] of Out, or null
//
// Summing::fast runs one chain of steps over all of k. Summing::promoted restarts the chain every
// 128 values of k and adds the chains in float32. Both scale the total at the end, by one scale
// for each operand or for each of its rows: a stride of 0 or 1.
// Summing::block_scaled scales each chain instead; its scales are [rows, blocks of k] and
// [blocks of 128 columns, blocks of k].
//
// Each block of threads stays on its multiprocessor and takes tiles of 128 x 256 in turn. One
// thread fetches, and two warpgroups multiply 64 rows each. The two blocks of a cluster work one
// above the other, and each fetches half of b for both.
#include "../common/encode.cuh"
#include "hopper_instructions.cuh"

enum class Summing { fast, promoted, block_scaled };

constexpr int kTileRows = 128, kTileColumns = 256, kTileDepth = 128, kStepDepth = 32;
constexpr int kCluster = 2, kMultiplyingWarps = 8, kStages = 4;
// An operand comes in boxes of 128 rows, and a stage holds one of a and two of b.
constexpr int kBoxRows = 128, kBoxBytes = kBoxRows * kTileDepth, kStageBytes = 3 * kBoxBytes;
// Each warp sends its 16 rows out through two boxes in turn.
constexpr int kOutBoxBytes = 16 * 128;
constexpr int kOutBoxesAt = kStages * kStageBytes;
constexpr int kBarriersAt = kOutBoxesAt + kMultiplyingWarps * 2 * kOutBoxBytes;
// Clusters at work together cover a patch this many tiles high, whose operands stay in L2.
constexpr int kPatchTiles = 8;

// A place in the ring of stages, with the barriers that say it has been filled and vacated.
struct Ring {
  uint32 base, warpgroup, slot = 0, lap = 0;

  BITPARITY_INLINE uint32 stage() const { return base + slot * kStageBytes; }
  BITPARITY_INLINE uint32 filled() const { return base + kBarriersAt + 16 * slot; }
  BITPARITY_INLINE uint32 vacated() const { return filled() + 8; }
  BITPARITY_INLINE void wait_until_filled() const { wait_for_phase(filled(), lap); }
  BITPARITY_INLINE void wait_until_vacant() const { wait_for_phase(vacated(), lap ^ 1); }
  BITPARITY_INLINE void advance() {
    slot = (slot + 1) % kStages;
    lap ^= slot == 0;
  }
  // Each multiplying warp tells both blocks, since both write to its stage.
  BITPARITY_INLINE void vacate() const {
    if (threadIdx.x % 32 < kCluster) arrive_in_block(vacated(), threadIdx.x % 32);
  }
};

struct Problem {
  int rows, columns, depth;

  BITPARITY_INLINE int depth_tiles() const { return (depth + kTileDepth - 1) / kTileDepth; }

  // Calls visit(first row, first column) for each of this block's tiles.
  template <class Visit>
  BITPARITY_INLINE void for_each_tile(Visit visit) const {
    const uint32 high = (rows + kCluster * kTileRows - 1) / (kCluster * kTileRows);
    const uint32 wide = (columns + kTileColumns - 1) / kTileColumns;
    for (uint32 i = blockIdx.x / kCluster; i < high * wide; i += gridDim.x / kCluster) {
      const uint32 top = i / (kPatchTiles * wide) * kPatchTiles, within = i - top * wide;
      const uint32 height = min(kPatchTiles, high - top);
      visit(((top + within % height) * kCluster + blockIdx.x % kCluster) * kTileRows,
            within / height * kTileColumns);
    }
  }
};

struct Scales {
  const float *a, *b;
  int a_stride, b_stride;
};

using Sums = float[2][64];

// The row of this thread's first sums, within a tile.
BITPARITY_INLINE int own_row() { return threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4; }

BITPARITY_INLINE void fetch_tile(Ring& ring, const TensorMap& a, const TensorMap& b, int row,
                                 int column, int depth) {
  const int rank = blockIdx.x % kCluster;
  for (int k = 0; k < depth; k += kTileDepth, ring.advance()) {
    ring.wait_until_vacant();
    arrive_expecting(ring.filled(), kStageBytes);
    load_box(ring.stage(), a, row, k, ring.filled());
    load_box_for((1 << kCluster) - 1, ring.stage() + (1 + rank) * kBoxBytes, b,
                 column + rank * kBoxRows, k, ring.filled());
  }
}

// Starts the steps of one stage, for this warpgroup's rows and one half of the columns.
template <class A, class B>
BITPARITY_INLINE void start_steps(float (&sums)[64], const Ring& ring, int half, bool adds) {
  const uint64 a = swizzled_operand(ring.stage() + ring.warpgroup * (kBoxBytes / 2));
  const uint64 b = swizzled_operand(ring.stage() + (1 + half) * kBoxBytes);
#pragma unroll
  for (int k = 0; k < kTileDepth; k += kStepDepth) {
    wgmma<A, B>(sums, a + k / 16, b + k / 16, adds || k);
  }
}

template <class A, class B>
BITPARITY_INLINE void sum_in_one_chain(Sums& sums, Ring& ring, const Problem& problem) {
  const int tiles = problem.depth_tiles();
  Ring previous = ring;
  pin(sums[0]), pin(sums[1]);
  for (int tile = 0; tile < tiles; ++tile, previous = ring, ring.advance()) {
    ring.wait_until_filled();
    begin_wgmmas();
    start_steps<A, B>(sums[0], ring, 0, tile > 0);
    start_steps<A, B>(sums[1], ring, 1, tile > 0);
    commit_wgmmas();
    wait_for_wgmmas<1>();
    if (tile > 0) previous.vacate();
  }
  wait_for_wgmmas<0>();
  pin(sums[0]), pin(sums[1]);
  previous.vacate();
}

// While one warpgroup adds up a chain, the other keeps the tensor cores busy.
template <class A, class B, bool kScaled>
BITPARITY_INLINE void sum_chains(Sums& sums, Ring& ring, const Problem& problem,
                                 const Scales& scales, int row, int column) {
  const int tiles = problem.depth_tiles();
  // Those of this thread's two rows, then of the two halves. They are read one stage ahead.
  const float* sources[4];
  float now[4], next[4];
  if constexpr (kScaled) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      sources[i] = scales.a + int64(min(row + own_row() + 8 * i, problem.rows - 1)) * tiles;
      sources[2 + i] = scales.b + int64(min(column / 128 + i, (problem.columns - 1) / 128)) * tiles;
      next[i] = __ldg(sources[i]), next[2 + i] = __ldg(sources[2 + i]);
    }
  }
  float chain[64];
  // Unrolled, the loop needs no copy of `next`, which would wait for its loads.
#pragma unroll(kScaled ? 2 : 1)
  for (int tile = 0; tile < tiles; ++tile, ring.advance()) {
    if constexpr (kScaled) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        now[i] = next[i];
        next[i] = __ldg(sources[i] + min(tile + 1, tiles - 1));
      }
    }
    ring.wait_until_filled();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      pin(chain);
      begin_wgmmas();
      start_steps<A, B>(chain, ring, half, false);
      commit_wgmmas();
      wait_for_wgmmas<0>();
      pin(chain);
      if (half == 1) ring.vacate();
#pragma unroll
      for (int i = 0; i < 64; ++i) {
        float& sum = sums[half][i];
        sum = kScaled ? __fmaf_rn(__fmul_rn(now[i / 2 % 2], now[2 + half]), chain[i], sum)
                      : __fadd_rn(sum, chain[i]);
      }
    }
  }
}

// sum * (a's scale * b's scale) + bias, with one rounding after the scales' own.
template <class Out, bool kScaled>
BITPARITY_INLINE void finish(Sums& sums, const Problem& problem, const Scales& scales,
                             const typename Out::Code* bias, int row, int column) {
  float a_scales[2] = {1, 1};
#pragma unroll
  for (int i = 0; i < 2 * kScaled; ++i) {
    const int own = min(row + own_row() + 8 * i, problem.rows - 1);
    a_scales[i] = __ldg(scales.a + own * scales.a_stride);
  }
  if (bias || (kScaled && scales.b_stride)) {
#pragma unroll
    for (int i = 0; i < 128; ++i) {
      const int own = min(column + i / 4 * 8, problem.columns - 8) + threadIdx.x % 4 * 2 + i % 2;
      const float b_scale = kScaled ? __ldg(scales.b + own * scales.b_stride) : 1.0f;
      float& sum = sums[i / 64][i % 64];
      const float addend = bias ? decode<Out>(__ldg(bias + own)) : 0.0f;
      sum = __fmaf_rn(sum, __fmul_rn(a_scales[i / 2 % 2], b_scale), addend);
    }
  } else if (kScaled) {
    const float b_scale = __ldg(scales.b);
#pragma unroll
    for (int i = 0; i < 128; ++i) {
      float& sum = sums[i / 64][i % 64];
      sum = __fmul_rn(sum, __fmul_rn(a_scales[i / 2 % 2], b_scale));
    }
  }
}

template <class Out>
BITPARITY_INLINE void store_tile(const Sums& sums, uint8* shared, const TensorMap& d, int row,
                                 int column) {
  using Pair = Unsigned<2 * sizeof(typename Out::Code)>;
  constexpr int kBoxColumns = 128 / sizeof(typename Out::Code);
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
#pragma unroll
  for (int first = 0; first < kTileColumns; first += kBoxColumns) {
    uint8* box = shared + kOutBoxesAt + (2 * warp + first / kBoxColumns % 2) * kOutBoxBytes;
    if (lane == 0) wait_until_boxes_are_read<1>();
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kBoxColumns / 4; ++i) {
      const float* pair = sums[first / 128] + first % 128 / 2 + 2 * i;
      const int swizzled = (i / 2 * 4 + lane % 4) * sizeof(Pair) ^ lane / 4 * 16;
      *reinterpret_cast<Pair*>(box + (i % 2 * 8 + lane / 4) * 128 + swizzled) =
          encode_pair<Out, Rounding::nearest_even, false>(pair[0], pair[1]);
    }
    publish_shared_stores();
    __syncwarp();
    if (lane == 0) store_box(d, row + 16 * warp, column + first, shared_address(box));
  }
}

template <class A, class B, class Out, Summing kSumming>
__global__ void __cluster_dims__(kCluster, 1, 1) __launch_bounds__(32 * kMultiplyingWarps + 128, 1)
fp8_wgmma(const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b,
          const __grid_constant__ TensorMap d, const float* a_scale, int64 a_stride,
          const float* b_scale, int64 b_stride, const typename Out::Code* bias,
          int rows, int columns, int depth) {
  constexpr bool kByBlock = kSumming == Summing::block_scaled;
  const Problem problem{rows, columns, depth};
  const Scales scales{a_scale, b_scale, int(a_stride), int(b_stride)};
  uint8* shared = dynamic_shared() + -shared_address(dynamic_shared()) % 1024;
  // The shuffle shows the compiler that the whole warp has one value.
  Ring ring{shared_address(shared), __shfl_sync(~0u, threadIdx.x / 128, 0)};

  if (threadIdx.x == 0) {
    for (Ring each = ring; !each.lap; each.advance()) {
      init_barrier(each.filled(), 1);
      init_barrier(each.vacated(), kCluster * kMultiplyingWarps);
    }
    publish_barriers();
  }
  sync_cluster();

  if (threadIdx.x >= 32 * kMultiplyingWarps) {
    give_up_registers<24>();
    if (threadIdx.x == 32 * kMultiplyingWarps) {
      problem.for_each_tile([&](int row, int column) {
        fetch_tile(ring, a, b, row, column, depth);
      });
      // The other block must not arrive at a barrier of one that has ended.
      for (int i = 0; i < kStages; ++i, ring.advance()) ring.wait_until_vacant();
    }
  } else {
    take_registers<240>();
    problem.for_each_tile([&](int row, int column) {
      Sums sums = {};
      if constexpr (kSumming == Summing::fast) sum_in_one_chain<A, B>(sums, ring, problem);
      else sum_chains<A, B, kByBlock>(sums, ring, problem, scales, row, column);
      finish<Out, !kByBlock>(sums, problem, scales, bias, row, column);
      store_tile<Out>(sums, shared, d, row, column);
    });
    wait_until_boxes_are_read<0>();
  }
}
