// FP8 transposes, alone or behind a scaled cast.
//
//   x, slope_at   [rows, columns], 16-byte aligned; x is multiplied by Slope::of(slope_at)
//   codes         [rows, columns]
//   transposed    [columns, rows]
//   tile_sums     [ceil(rows / 128), columns], each tile's unscaled column sums; or null
//   amax          holds the running value. It is taken before scaling and ignores NaN.
//
// A thread takes a patch of 8 rows by kWidth columns, and a block a tile of 16 x 16 patches.
// The width changes no bit. Launch at least one block.
#include "../common/runs.cuh"
#include "steps.cuh"

constexpr int kHeight = 8, kPatches = 16, kTileRows = kHeight * kPatches;
static_assert(kPatches * kPatches == kThreads, "a thread for each patch");

// Blocks that run together are side by side, or one below the other if kDownFirst.
template <int kWidth, bool kDownFirst = false>
struct Patch {
  static constexpr int kTileColumns = kWidth * kPatches;
  using Bytes = Piece<uint8, kWidth>;

  int across, down, width;
  int64 rows, columns, tile_row, tile_column, row, column;

  BITPARITY_INLINE Patch(int64 rows, int64 columns) : rows(rows), columns(columns) {
    const uint32 tiles_across = max((columns + kTileColumns - 1) / kTileColumns, 1LL);
    const uint32 in_line = kDownFirst ? (rows + kTileRows - 1) / kTileRows : tiles_across;
    const uint32 slow = blockIdx.x / in_line, fast = blockIdx.x % in_line;
    tile_row = int64(kDownFirst ? fast : slow) * kTileRows;
    tile_column = int64(kDownFirst ? slow : fast) * kTileColumns;
    across = threadIdx.x % kPatches, down = threadIdx.x / kPatches;
    row = tile_row + down * kHeight, column = tile_column + across * kWidth;
    width = count_before<kWidth>(column, columns);
  }

  template <class T>
  BITPARITY_INLINE void prefetch(const T* matrix) const {
#pragma unroll
    for (int line = 0; line < kHeight; ++line) {
      if (row + line < rows && width) prefetch_line(matrix + (row + line) * columns + column);
    }
  }

  template <class T>
  BITPARITY_INLINE Piece<T, kWidth> load(const T* matrix, int line) const {
    return load_run<kWidth>(matrix + (row + line) * columns + column, row + line < rows ? width : 0,
                            columns % kWidth == 0);
  }

  BITPARITY_INLINE void store(uint8* matrix, int line, Bytes codes) const {
    store_run(matrix + (row + line) * columns + column, row + line < rows ? width : 0,
              columns % kWidth == 0, codes);
  }

  BITPARITY_INLINE void store_transposed(uint8* matrix, const Bytes (&lines)[kHeight]) const {
    // The exclusive or gives each lane a bank of its own, both when writing and when reading.
    __shared__ Piece<uint8, kHeight> tile[kTileColumns][kPatches];
#pragma unroll
    for (int j = 0; j < kWidth; ++j) {
      const uint32 pair = j % 4 < 2 ? 0x5140 : 0x7362, half = j % 2 ? 0x7632 : 0x5410;
      const auto four = [&](int i) {
        return __byte_perm(__byte_perm(lines[i].words[j / 4], lines[i + 1].words[j / 4], pair),
                           __byte_perm(lines[i + 2].words[j / 4], lines[i + 3].words[j / 4], pair),
                           half);
      };
      tile[across * kWidth + j][down ^ across] = {{four(0), four(4)}};
    }
    __syncthreads();
    const int64 first = tile_row + across * kHeight;
    const int height = count_before<kHeight>(first, rows);
#pragma unroll
    for (int turn = 0; turn < kWidth; ++turn) {
      const int line = turn * kPatches + down;
      store_run(matrix + (tile_column + line) * rows + first,
                tile_column + line < columns ? height : 0, rows % kHeight == 0,
                tile[line][across ^ line / kWidth]);
    }
  }

  BITPARITY_INLINE void store_sums(float* tile_sums, const float (&sums)[kWidth]) const {
    __shared__ float partial[kPatches][kTileColumns + kPatches];
#pragma unroll
    for (int j = 0; j < kWidth; ++j) partial[down][j * kPatches + across] = sums[j];
    __syncthreads();
    const int64 own = tile_column + across * kWidth + down;
    if (down >= kWidth || own >= columns || tile_row >= rows) return;
    float sum = 0.0f;
#pragma unroll
    for (int i = 0; i < kPatches; ++i) sum = __fadd_rn(sum, partial[i][threadIdx.x]);
    tile_sums[tile_row / kTileRows * columns + own] = sum;
  }
};

template <class Byte, int kWidth>
__global__ void __launch_bounds__(kThreads) transpose(
    const Byte* codes, Byte* __restrict__ transposed, int64 rows, int64 columns) {
  const Patch<kWidth, true> patch(rows, columns);
  await_earlier_kernels([&] { patch.prefetch(codes); });
  typename Patch<kWidth>::Bytes lines[kHeight];
#pragma unroll
  for (int i = 0; i < kHeight; ++i) lines[i] = patch.load(codes, i);
  patch.store_transposed(transposed, lines);
}

// kAhead lines of a patch are loaded at a time, which bounds the registers in use.
template <class Input, class Target, class Slope, class Rounds, int kWidth, int kAhead>
__global__ void __launch_bounds__(kThreads, 3) cast_transpose(
    const typename Input::Code* x, const typename Input::Code* slope_at,
    const float* scale, uint8* __restrict__ codes, uint8* __restrict__ transposed,
    float* __restrict__ tile_sums, float* __restrict__ amax, float* __restrict__ scale_inv,
    int64 rows, int64 columns) {
  constexpr bool kHasSlope = !same<Slope, Unchanged>, kIsSmall = kWidth < 8;
  const Patch<kWidth> patch(rows, columns);
  await_earlier_kernels([&] {
    if (kIsSmall) patch.prefetch(x);
    if (kIsSmall && kHasSlope) patch.prefetch(slope_at);
  });
  const float multiplier = *scale;
  float largest = 0.0f, sums[kWidth] = {};
  typename Patch<kWidth>::Bytes lines[kHeight] = {};
#pragma unroll
  for (int first = 0; first < kHeight; first += kAhead) {
    if (kIsSmall && patch.row >= rows) break;
    Piece<typename Input::Code, kWidth> loaded[kAhead], at[kAhead];
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      loaded[i] = patch.load(x, first + i);
      if constexpr (kHasSlope) at[i] = patch.load(slope_at, first + i);
    }
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      const auto scaled = [&](int j) {
        float value = decode<Input>(loaded[i][j]);
        if constexpr (kHasSlope) {
          value = __fmul_rn(value, Rounds::factor(Slope::of(decode<Input>(at[i][j]))));
        }
        largest = fmaxf(largest, fabsf(Rounds::for_amax(value)));
        sums[j] = __fadd_rn(sums[j], Rounds::for_sum(value));
        return __fmul_rn(Rounds::result(value), multiplier);
      };
      lines[first + i] = encode_piece<Target, Rounding::nearest_even, true, kWidth>(scaled);
      patch.store(codes, first + i, lines[first + i]);
    }
  }
  patch.store_transposed(transposed, lines);
  if (tile_sums) patch.store_sums(tile_sums, sums);
  if (piece_index() == 0) *scale_inv = __frcp_rn(multiplier);
  merge_amax(amax, largest);
}
