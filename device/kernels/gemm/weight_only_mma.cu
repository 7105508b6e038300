// y = activation(x w + bias) on mma.sync, with w = T(q * scale + zero) made in registers.
//
//   x              [rows, depth] of T; depth is a multiple of 64
//   weight         the codes q, [depth, columns], in layout ft.sm80.int4 or ft.sm80.int8
//   scales, zeros  [depth / group, columns] of T; group is 64 << group_shift; zeros may be null
//   bias           [columns] of T, or null
//   y              [rows, columns] of T; columns is a multiple of 64
//
// With experts each of those has a first axis, unless `ends` lays the rows of x and y end to end.
// Rows past an expert's `counts` are not written.
//
// K is split into runs of `run_tiles` tiles. Each run is one chain of steps, and the runs' sums are
// added in order in float32, so an output's bits depend on nothing else in the shape or the launch.
// A block has one or more teams of warps, which take the runs in turn: many teams keep the GPU busy
// on a small product, and one team shares more of x on a large one. In a team, some warps multiply
// 32 columns each and the others only copy. The weights are the instruction's first operand, so
// that a batch of up to 8 rows costs a single instruction.
#include "../common/activations.cuh"
#include "../common/encode.cuh"
#include "experts.cuh"
#include "weight_only_stages.cuh"

__device__ constexpr uint32 twice(uint32 half) { return half << 16 | half; }

// Pair number `pair` of a word of biased codes, as two signed integers in T. Each code goes into
// the mantissa of a power of two whose last bit is worth 1, and that power is then taken away.
template <class T, int kBits>
BITPARITY_INLINE uint32 signed_pair(uint32 word, int pair) {
  constexpr uint32 kOne = T::bias << T::mantissa, kPower = (T::bias + T::mantissa) << T::mantissa;
  constexpr uint32 kBias = 1 << (kBits - 1), kMinusPower = T::sign_bit | kPower;
  word >>= kBits * pair;
  if constexpr (kBits <= T::mantissa) {
    const uint32 raised = and_then_xor(word, twice(2 * kBias - 1), twice(kPower));
    return multiply_add_pair<T>(raised, twice(kOne), twice(kMinusPower + kBias));
  } else {
    // The top bit does not fit, so it chooses between taking away 128 and 256.
    const uint32 raised = and_then_xor(word, twice(kBias - 1), twice(kPower));
    const uint32 offset = and_then_xor(word, twice(kBias), twice(kMinusPower + kBias));
    return multiply_add_pair<T>(raised, twice(kOne), offset);
  }
}

// A lane's part of 8 rows and 16 columns of y. The instruction's rows g and g + 8 stand for the
// columns 2g and 2g + 1, which makes a lane's scales, and its outputs in a row, one word.
struct alignas(16) Fragment {
  float sums[4];
};

// A warp's sums over one run, and where in a stage each lane reads. Rows past the last of x are
// whatever shared memory holds, and their sums are never stored.
template <class T, class S>
struct Multiplier {
  static constexpr int kDown = S::kRows / 8, kAcross = kWarpColumns / 16;
  static constexpr int kFragments = kDown * kAcross;
  static constexpr int kRowLoads = S::kIsTall ? 4 : kDown;

  Fragment fragments[kFragments] = {};
  int lane, warp, scales_at;
  bool has_zeros;

  BITPARITY_INLINE Multiplier(const S& stage, int lane, int warp, bool has_zeros)
      : lane(lane), warp(warp), scales_at(stage.scales_at(warp) + lane / 4 * 4),
        has_zeros(has_zeros) {}

  BITPARITY_INLINE void add_tiles(const uint8* stage, int count) {
    if (!S::kIsTall && count == S::kTiles) {
#pragma unroll
      for (int tile = 0; tile < S::kTiles; ++tile) add_tile(stage, tile);
    } else {
#pragma unroll 1
      for (int tile = 0; tile < count; ++tile) add_tile(stage, tile);
    }
  }

  // One tile of 16 columns. words[2m + p] belongs to column 2g + p, and to the m-th run of
  // 8 * kPairs values of k.
  struct Codes {
    static constexpr int kPairs = 16 / S::kBits;
    uint32 words[S::kBits], scales, zeros;

    // The first operand of the tile's instruction number `step`.
    BITPARITY_INLINE void dequantise(uint32* weights, int step) const {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int octet = 2 * step + i / 2, p = i % 2;
        const uint32 q = signed_pair<T, S::kBits>(words[octet / kPairs * 2 + p], octet % kPairs);
        weights[i] = multiply_add_pair<T>(q, repeat_half(scales, p), repeat_half(zeros, p));
      }
    }
  };

  BITPARITY_INLINE Codes load_codes(const uint8* stage, int tile, int first_column) const {
    constexpr int kColumnChunks = 8 / S::kStripColumns;
    const uint32 column = warp * kWarpColumns + first_column + lane % 8 * 2 + lane / 8 % 2;
    const int line = S::kRows + column / S::kStripColumns;
    const int chunk = column % S::kStripColumns * kColumnChunks + lane / 16;
    Codes codes;
#pragma unroll
    for (int i = 0; i < S::kBits; i += 4) {
      load_matrices(codes.words + i, stage + tile * kTileBytes + S::chunk_at(line, chunk + i / 2));
    }
    const uint8* bytes = stage + scales_at + tile * S::kTileScaleBytes + 2 * first_column;
    const auto* own = reinterpret_cast<const uint32*>(bytes);
    codes.scales = *own;
    codes.zeros = has_zeros ? own[S::kZerosAt / 4] : twice(T::sign_bit);
    return codes;
  }

  BITPARITY_INLINE void add_tile(const uint8* stage, int tile) {
    Codes codes[kAcross];
#pragma unroll
    for (int c = 0; c < kAcross; ++c) codes[c] = load_codes(stage, tile, 16 * c);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      uint32 weights[2][kAcross][4];
#pragma unroll
      for (int i = 0; i < 2 * kAcross; ++i) {
        codes[i % kAcross].dequantise(weights[i / kAcross][i % kAcross], 2 * half + i / kAcross);
      }
      const uint8* row = stage + tile * kTileBytes + S::chunk_at(lane % 8, 4 * half + lane / 8);
#pragma unroll
      for (int r = 0; r < kDown; r += kRowLoads) {
        multiply(fragments + r * kAcross, weights, row + 8 * r * S::kLineBytes);
        // Else the compiler starts every load at once, and runs out of registers.
        if constexpr (S::kIsTall) __syncwarp();
      }
    }
  }

  // Two steps, for 8 * kRowLoads rows. Those of one fragment are kept as far apart as can be.
  static BITPARITY_INLINE void multiply(Fragment* into, const uint32 (&weights)[2][kAcross][4],
                                        const uint8* row) {
    uint32 inputs[kRowLoads][4];
#pragma unroll
    for (int r = 0; r < kRowLoads; ++r) load_matrices(inputs[r], row + 8 * r * S::kLineBytes);
#pragma unroll
    for (int step = 0; step < 2; ++step) {
#pragma unroll
      for (int i = 0; i < kAcross * kRowLoads; ++i) {
        const int c = i / kRowLoads, r = i % kRowLoads;
        mma_sync<T>(into[r * kAcross + c].sums, weights[step][c], inputs[r] + 2 * step);
      }
    }
  }

  // `totals` is this lane's first, and a warp's lanes lie side by side.
  BITPARITY_INLINE void add_to(Fragment* totals, bool is_first) const {
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
      Fragment total = fragments[i];
      if (!is_first) {
        const Fragment before = totals[32 * i];
#pragma unroll
        for (int j = 0; j < 4; ++j) total.sums[j] = __fadd_rn(before.sums[j], total.sums[j]);
      }
      totals[32 * i] = total;
    }
  }
};

// A team's way through K. In each round the teams take one run each, a stage at a time and in
// step with one another, so a team goes on even if its run is short or empty.
template <class S>
struct Walk {
  int tiles, run_tiles, teams, team;
  int round_start = 0, done = 0, slot = 0;

  BITPARITY_INLINE int run_start() const { return round_start + team * run_tiles; }
  BITPARITY_INLINE int first() const { return run_start() + done; }
  BITPARITY_INLINE int count() const {
    return min(min(run_tiles - done, tiles - first()), S::kTiles);
  }
  BITPARITY_INLINE bool is_over() const { return round_start >= tiles; }

  // On to the next stage. Returns whether that is in the same round.
  BITPARITY_INLINE bool advance() {
    slot = slot + 1 == S::kInRing ? 0 : slot + 1;
    done += S::kTiles;
    if (done < run_tiles) return true;
    done = 0, round_start += teams * run_tiles;
    return false;
  }
};

// Meets the multiplying warps at each of their barriers, with the stage that they are to read.
template <class S>
BITPARITY_INLINE void keep_ahead(const Fetcher<S>& fetcher, uint8* ring, Walk<S> walk) {
  Walk<S> ahead = walk;
  const auto fetch = [&] {
    fetcher.fetch(ring + ahead.slot * fetcher.stage.bytes(), ahead.first(), ahead.count());
    ahead.advance();
  };
#pragma unroll 1
  for (int i = 0; i < S::kInRing - 1; ++i) fetch();
  do {
    do {
      wait_for_copies<S::kInRing - 2>();
      meet_block();
      fetch();
    } while (walk.advance());
#pragma unroll 1
    for (int turn = 0; turn < walk.teams; ++turn) meet_block();
  } while (!walk.is_over());
}

// A block is [32, teams, `warps` that multiply and then those that copy]. The grid's x counts
// blocks of kRows rows first, then blocks of columns; its y, experts. Shared memory holds the
// block's totals, and then each team's ring of stages.
template <class T, int kBits, int kRows, int kTiles>
__global__ void __launch_bounds__(kRows == 128 ? 256 : 384, 1) weight_only_mma(
    const uint8* x, const uint8* weight, const uint16* scales, const uint16* zeros,
    const uint16* bias, uint16* y, int rows, int columns, int depth, int group_shift,
    Activation activation, int run_tiles, int warps, const int* counts, const int* ends) {
  using S = Stage<kBits, kRows, kTiles>;
  using M = Multiplier<T, S>;
  const S stage{warps};
  // The shuffles show the compiler that the whole warp has one value.
  const int team = __shfl_sync(~0u, threadIdx.y, 0), warp = __shfl_sync(~0u, threadIdx.z, 0);
  const int lane = threadIdx.x % 32, teams = blockDim.y, tiles = depth / kTileDepth;
  const uint32 down = (rows + kRows - 1) / kRows;
  const int first_row = blockIdx.x % down * kRows;
  const int first_column = blockIdx.x / down * warps * kWarpColumns;
  const int own_columns = min(columns - first_column, warps * kWarpColumns);

  await_earlier_kernels();
  const int64 expert = blockIdx.y;
  const Span span = counts || ends ? span_of(expert, rows, counts, ends) : Span{0, rows};
  const int own_rows = min(int(span.count) - first_row, kRows);
  if (own_rows <= 0) return;

  Fragment* totals = reinterpret_cast<Fragment*>(dynamic_shared());
  uint8* ring = reinterpret_cast<uint8*>(totals + warps * M::kFragments * 32);
  ring += team * S::kInRing * stage.bytes();
  Walk<S> walk{tiles, run_tiles, teams, team};

  if (warp >= warps) {
    const int64 groups = ((tiles - 1) >> group_shift) + 1;
    const int64 scales_at = expert * groups * columns + first_column;
    const Operands own{x + 2 * (span.first + first_row) * depth,
                       weight + (expert * columns + first_column) * (depth / 8 * kBits),
                       scales + scales_at,
                       zeros ? zeros + scales_at : nullptr,
                       own_rows, own_columns, tiles, group_shift, columns};
    const uint32 me = (warp - warps) * 32 + lane, threads = (blockDim.z - warps) * 32;
    return keep_ahead(Fetcher<S>(stage, own, me, threads), ring, walk);
  }

  totals += warp * M::kFragments * 32 + lane;
  do {
    M multiplier(stage, lane, warp, zeros);
    const int start = walk.run_start();
    do {
      meet_block();
      multiplier.add_tiles(ring + walk.slot * stage.bytes(), walk.count());
    } while (walk.advance());
#pragma unroll 1
    for (int turn = 0; turn < teams; ++turn) {
      if (turn == team && start < max(tiles, 1)) multiplier.add_to(totals, start == 0);
      meet_block();
    }
  } while (!walk.is_over());
  if (warp * kWarpColumns >= own_columns) return;

  y += (span.first + first_row) * columns;
  if (bias) bias += expert * columns;
#pragma unroll 2
  for (int i = team; i < M::kFragments; i += teams) {
    const int column = first_column + warp * kWarpColumns + i % M::kAcross * 16 + lane / 4 * 2;
    Fragment out = totals[32 * i];
    if (bias || activation != Activation::identity) {
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        if (bias) out.sums[j] = __fadd_rn(out.sums[j], decode<T>(bias[column + j / 2]));
        out.sums[j] = activate(activation, out.sums[j]);
      }
    }
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      const int row = i / M::kAcross * 8 + lane % 4 * 2 + j;
      if (row >= own_rows) continue;
      *reinterpret_cast<uint32*>(y + int64(row) * columns + column) =
          encode_pair<T, Rounding::nearest_even, false>(out.sums[j], out.sums[2 + j]);
    }
  }
}
