// FP8 transposes, alone or behind a scaled cast.
//
//   x, slope_at   [rows, columns], 16-byte aligned; x is multiplied by Slope::of(slope_at)
//   codes         [rows, columns]
//   transposed    [columns, rows]
//   tile_sums     [ceil(rows / 128), columns], each tile's unscaled column sums; or null
//   amax          holds the running value. It is taken before scaling and ignores NaN.
//
// A block takes a tile of 128 x 128, and a thread a patch of 8 x 8. Launch at least one block.
#include "../common/runs.cuh"
#include "steps.cuh"

constexpr int kPatch = 8, kPatches = 16, kTile = kPatch * kPatches;
static_assert(kPatches * kPatches == kThreads, "a thread for each patch");
using Bytes = Piece<uint8, kPatch>;

struct Patch {
  int across, down, width;
  int64 rows, columns, tile_row, tile_column, row, column;

  BITPARITY_INLINE Patch(int64 rows, int64 columns) : rows(rows), columns(columns) {
    const uint32 tiles_across = max((columns + kTile - 1) / kTile, 1LL);
    tile_row = int64(blockIdx.x / tiles_across) * kTile;
    tile_column = int64(blockIdx.x % tiles_across) * kTile;
    across = threadIdx.x % kPatches, down = threadIdx.x / kPatches;
    row = tile_row + down * kPatch, column = tile_column + across * kPatch;
    width = count_before<kPatch>(column, columns);
  }

  template <class T>
  BITPARITY_INLINE Piece<T, kPatch> load(const T* matrix, int line) const {
    return load_run<kPatch>(matrix + (row + line) * columns + column, row + line < rows ? width : 0,
                            columns % kPatch == 0);
  }

  BITPARITY_INLINE void store(uint8* matrix, int line, Bytes codes) const {
    store_run(matrix + (row + line) * columns + column, row + line < rows ? width : 0,
              columns % kPatch == 0, codes);
  }

  BITPARITY_INLINE void store_transposed(uint8* matrix, const Bytes (&lines)[kPatch]) const {
    // The exclusive or gives each lane a bank of its own, both when writing and when reading.
    __shared__ Bytes tile[kTile][kPatches];
#pragma unroll
    for (int j = 0; j < kPatch; ++j) {
      const uint32 pair = j % 4 < 2 ? 0x5140 : 0x7362, half = j % 2 ? 0x7632 : 0x5410;
      const auto four = [&](int i) {
        return __byte_perm(__byte_perm(lines[i].words[j / 4], lines[i + 1].words[j / 4], pair),
                           __byte_perm(lines[i + 2].words[j / 4], lines[i + 3].words[j / 4], pair),
                           half);
      };
      tile[across * kPatch + j][down ^ across] = {{four(0), four(4)}};
    }
    __syncthreads();
    const int64 first = tile_row + across * kPatch;
    const int height = count_before<kPatch>(first, rows);
#pragma unroll
    for (int turn = 0; turn < kPatch; ++turn) {
      const int line = turn * kPatches + down;
      store_run(matrix + (tile_column + line) * rows + first,
                tile_column + line < columns ? height : 0, rows % kPatch == 0,
                tile[line][across ^ line / kPatch]);
    }
  }

  BITPARITY_INLINE void store_sums(float* tile_sums, const float (&sums)[kPatch]) const {
    __shared__ float partial[kPatches][kTile + kPatches];
#pragma unroll
    for (int j = 0; j < kPatch; ++j) partial[down][j * kPatches + across] = sums[j];
    __syncthreads();
    const int64 own = tile_column + across * kPatch + down;
    if (down >= kPatch || own >= columns || tile_row >= rows) return;
    float sum = 0.0f;
#pragma unroll
    for (int i = 0; i < kPatches; ++i) sum = __fadd_rn(sum, partial[i][threadIdx.x]);
    tile_sums[tile_row / kTile * columns + own] = sum;
  }
};

template <class Byte>
__global__ void __launch_bounds__(kThreads) transpose(
    const Byte* codes, Byte* __restrict__ transposed, int64 rows, int64 columns) {
  const Patch patch(rows, columns);
  await_earlier_kernels();
  Bytes lines[kPatch];
#pragma unroll
  for (int i = 0; i < kPatch; ++i) lines[i] = patch.load(codes, i);
  patch.store_transposed(transposed, lines);
}

// kAhead lines of a patch are loaded at a time, which bounds the registers in use.
template <class Input, class Target, class Slope, class Rounds, int kAhead>
__global__ void __launch_bounds__(kThreads, 3) cast_transpose(
    const typename Input::Code* x, const typename Input::Code* slope_at,
    const float* scale, uint8* __restrict__ codes, uint8* __restrict__ transposed,
    float* __restrict__ tile_sums, float* __restrict__ amax, float* __restrict__ scale_inv,
    int64 rows, int64 columns) {
  constexpr bool kHasSlope = !same<Slope, Unchanged>;
  const Patch patch(rows, columns);
  await_earlier_kernels();
  const float multiplier = *scale;
  float largest = 0.0f, sums[kPatch] = {};
  Bytes lines[kPatch];
#pragma unroll
  for (int first = 0; first < kPatch; first += kAhead) {
    Piece<typename Input::Code, kPatch> loaded[kAhead], at[kAhead];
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
      lines[first + i] = encode_piece<Target, Rounding::nearest_even, true, kPatch>(scaled);
      patch.store(codes, first + i, lines[first + i]);
    }
  }
  patch.store_transposed(transposed, lines);
  if (tile_sums) patch.store_sums(tile_sums, sums);
  merge_amax(amax, largest);
  if (piece_index() == 0) *scale_inv = __fdiv_rn(1.0f, multiplier);
}
