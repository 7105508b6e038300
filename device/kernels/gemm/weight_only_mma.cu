// y = activation(x w + bias) on mma.sync, with w = T(q * scale + zero) made in registers.
//
//   x              [rows, depth] of T; depth is a multiple of 64
//   weight         the codes q, [depth, columns], in layout ft.sm80.int4 or ft.sm80.int8
//   scales, zeros  [depth / group, columns] of T; group is 64 << group_shift; zeros may be null
//   bias           [columns] of T, or null
//   y              [rows, columns] of T; columns is a multiple of 64
//
// With kExperts each of those has a first axis, unless `ends` lays the rows of x and y end to end.
// Rows past an expert's `counts` are not written.
//
// A warp takes 16 columns through all of k, in order. So each output is one chain of steps, and
// its bits depend on neither the shape nor the launch. The weights are the instruction's first
// operand, so that a batch of up to 8 rows costs a single instruction.
#include "../common/activations.cuh"
#include "../common/encode.cuh"
#include "experts.cuh"
#include "warp_instructions.cuh"

// A block's last two warps do all the copying, since the others' arithmetic is the limit.
constexpr int kMostMultipliers = 16, kFetchingThreads = 64;
constexpr int kWarpColumns = 16, kStages = 3;
// 64 values of k take 128 bytes, both in a row of x and in a strip of interleaved columns.
constexpr int kTileDepth = 64, kTileBytes = 128;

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

// A block's share of kTiles tiles of k, in shared memory: its rows of x, its strips of weights, and
// then for each warp the scales of each tile followed by the zeros of each.
template <int kBits, int kRowTiles, int kTiles>
struct Stage {
  static constexpr int kRows = 8 * kRowTiles, kStripColumns = 16 / kBits;
  // A line is a row of x or a strip. 16 spare bytes spread a matrix's rows over all the banks.
  static constexpr int kPitch = kTiles * kTileBytes + 16, kStripsAt = kRows * kPitch;
  static constexpr int kTileScaleBytes = 2 * kWarpColumns, kZerosAt = kTiles * kTileScaleBytes;

  int width;  // in columns

  BITPARITY_INLINE int scales_at(int column) const {
    return kStripsAt + width / kStripColumns * kPitch + column / kWarpColumns * 2 * kZerosAt;
  }
  BITPARITY_INLINE int bytes() const { return scales_at(width); }

  // Fetcher number `me` copies its share of the first `tiles` tiles of `count` lines.
  static BITPARITY_INLINE void copy_lines(uint8* to, const uint8* from, int64 line_bytes, int count,
                                          int tiles, uint32 me) {
    constexpr int kChunks = kTiles * kTileBytes / 16, kApart = kFetchingThreads / kChunks;
    static_assert(kFetchingThreads % kChunks == 0, "a thread has one chunk of each of its lines");
    const int at = me % kChunks * 16, first = me / kChunks;
    if (at >= tiles * kTileBytes) return;
    to += first * kPitch + at, from += first * line_bytes + at;
#pragma unroll 4
    for (int line = first; line < count; line += kApart) {
      copy_16_bytes_async(to, from);
      to += kApart * kPitch, from += kApart * line_bytes;
    }
  }
};

// A warp's sums, and where in shared memory each lane reads. The instruction's rows g and g + 8
// stand for the columns 2g and 2g + 1, which makes a lane's scales, and its outputs, one word.
template <class T, int kBits, int kRowTiles, class S>
struct Multiplier {
  float sums[kRowTiles][4] = {};
  int strip_at, scales_at, row_at[kRowTiles];

  BITPARITY_INLINE Multiplier(const S& stage, int first_column, int rows) {
    const int lane = threadIdx.x % 32, column = first_column + lane % 8 * 2 + lane / 8 % 2;
    strip_at = S::kStripsAt + column / S::kStripColumns * S::kPitch +
               column % S::kStripColumns * (kTileBytes / S::kStripColumns) + lane / 16 * 16;
    scales_at = stage.scales_at(first_column) + lane / 4 * 4;
#pragma unroll
    for (int r = 0; r < kRowTiles; ++r) {
      row_at[r] = min(8 * r + lane % 8, rows - 1) * S::kPitch + lane / 8 * 16;
    }
  }

  BITPARITY_INLINE void move(int bytes) {
    strip_at += bytes, scales_at += bytes;
#pragma unroll
    for (int r = 0; r < kRowTiles; ++r) row_at[r] += bytes;
  }

  BITPARITY_INLINE void add_tile(const uint8* shared, int tile, bool has_zeros) {
    // words[2m + p] belongs to column 2g + p, and to the m-th run of 8 * kPairs values of k.
    constexpr int kPairs = 16 / kBits;
    uint32 words[kBits];
#pragma unroll
    for (int i = 0; i < kBits; i += 4) {
      load_matrices(words + i, shared + strip_at + tile * kTileBytes + 8 * i);
    }
    const uint8* bytes = shared + scales_at + tile * S::kTileScaleBytes;
    const auto* own = reinterpret_cast<const uint32*>(bytes);
    const uint32 scales = *own, zeros = has_zeros ? own[S::kZerosAt / 4] : twice(T::sign_bit);

#pragma unroll
    for (int half = 0; half < 2; ++half) {
      uint32 inputs[kRowTiles][4];
#pragma unroll
      for (int r = 0; r < kRowTiles; ++r) {
        load_matrices(inputs[r], shared + row_at[r] + tile * kTileBytes + 64 * half);
      }
#pragma unroll
      for (int step = 0; step < 2; ++step) {
        uint32 weights[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int octet = 4 * half + 2 * step + i / 2, p = i % 2;
          const uint32 q = signed_pair<T, kBits>(words[octet / kPairs * 2 + p], octet % kPairs);
          weights[i] = multiply_add_pair<T>(q, repeat_half(scales, p), repeat_half(zeros, p));
        }
#pragma unroll
        for (int r = 0; r < kRowTiles; ++r) mma_sync<T>(sums[r], weights, inputs[r] + 2 * step);
      }
    }
  }
};

// The grid's x counts blocks of columns first, then blocks of 8 * kRowTiles rows; its y, experts.
template <class T, int kBits, int kRowTiles, int kTiles, bool kExperts = false>
__global__ void __launch_bounds__(32 * kMostMultipliers + kFetchingThreads, 1) weight_only_mma(
    const uint8* __restrict__ x, const uint8* __restrict__ weight,
    const uint16* __restrict__ scales, const uint16* __restrict__ zeros,
    const uint16* __restrict__ bias, uint16* __restrict__ y,
    int rows, int columns, int depth, int group_shift, Activation activation,
    const int* __restrict__ counts, const int* __restrict__ ends) {
  using S = Stage<kBits, kRowTiles, kTiles>;
  const S stage{int(blockDim.x - kFetchingThreads) / 32 * kWarpColumns};
  const int across = (columns + stage.width - 1) / stage.width, tiles = depth / kTileDepth;
  const int first_row = blockIdx.x / across * S::kRows;
  const int first_column = blockIdx.x % across * stage.width;
  if constexpr (kExperts) {
    const int64 expert = blockIdx.y, groups = ((tiles - 1) >> group_shift) + 1;
    const Span own = span_of(expert, rows, counts, ends);
    rows = int(own.count);
    if (first_row >= rows) return;
    x += 2 * own.first * depth, y += own.first * columns;
    weight += expert * depth * columns * kBits / 8;
    scales += expert * groups * columns;
    if (zeros) zeros += expert * groups * columns;
    if (bias) bias += expert * columns;
  }
  const int own_rows = min(rows - first_row, S::kRows);
  const int own_columns = min(columns - first_column, stage.width);
  const int fetcher = threadIdx.x - (blockDim.x - kFetchingThreads);
  uint8* const shared = dynamic_shared();

  const int64 line_bytes = 2 * int64(depth);
  x += first_row * line_bytes;
  weight += first_column / S::kStripColumns * line_bytes;
  const auto fetch = [&](int slot, int first) {
    uint8* to = shared + slot * stage.bytes();
    const int count = min(tiles - first, kTiles), tile = fetcher % kTiles;
    const int64 skipped = int64(first) * kTileBytes;
    S::copy_lines(to + S::kStripsAt, weight + skipped, line_bytes, own_columns / S::kStripColumns,
                  count, fetcher);
    S::copy_lines(to, x + skipped, line_bytes, own_rows, count, fetcher);
    const int64 group_at = int64((first + tile) >> group_shift) * columns + first_column;
    for (int column = fetcher / kTiles * 8; column < own_columns && tile < count;
         column += kFetchingThreads / kTiles * 8) {
      uint8* place = to + stage.scales_at(column) + tile * S::kTileScaleBytes + column % 16 * 2;
      copy_16_bytes_async(place, scales + group_at + column);
      if (zeros) copy_16_bytes_async(place + S::kZerosAt, zeros + group_at + column);
    }
    commit_copies();
  };

  const int warp_column = threadIdx.x / 32 * kWarpColumns;
  Multiplier<T, kBits, kRowTiles, S> multiplier(stage, warp_column, own_rows);
  for (int slot = 0; fetcher >= 0 && slot < kStages - 1; ++slot) fetch(slot, slot * kTiles);
  for (int first = 0, slot = 0, vacant = kStages - 1; first < tiles; first += kTiles) {
    wait_for_copies<kStages - 2>();
    __syncthreads();
    if (fetcher >= 0) {
      fetch(vacant, first + (kStages - 1) * kTiles);
    } else if (first + kTiles <= tiles) {
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) multiplier.add_tile(shared, tile, zeros);
    } else {
#pragma unroll 1
      for (int tile = 0; first + tile < tiles; ++tile) multiplier.add_tile(shared, tile, zeros);
    }
    vacant = slot;
    slot = slot + 1 == kStages ? 0 : slot + 1;
    multiplier.move((slot - vacant) * stage.bytes());
  }
  if (warp_column >= own_columns) return;

  const int column = first_column + warp_column + threadIdx.x % 32 / 4 * 2;
#pragma unroll
  for (int i = 0; i < 2 * kRowTiles; ++i) {
    const int row = i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2;
    const auto output = [&](int p) {
      const float sum = multiplier.sums[i / 2][2 * p + i % 2];
      return activate(activation, bias ? __fadd_rn(sum, decode<T>(bias[column + p])) : sum);
    };
    if (row < own_rows) {
      *reinterpret_cast<uint32*>(y + int64(first_row + row) * columns + column) =
          encode_pair<T, Rounding::nearest_even, false>(output(0), output(1));
    }
  }
}
